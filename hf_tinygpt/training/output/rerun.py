"""What a command does with an `--out` that was used before: resume its run, return it, replace it, or refuse."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from ...evaluation.record import RunRecord
from ...publishing.card import base_name
from ...runtime.errors import InputError
from ...runtime.options import flag
from ...runtime.terminal import say
from ...storage.atomic import file_digest
from ...storage.folder import OutputFolder
from ...storage.layout import CODE_FILES, MODEL_FILES
from ..checkpoint import Checkpoint, DamagedCheckpoints, latest_checkpoint
from ..options import TrainOptions
from ..run import Run
from .extending import Extension, is_extension
from .progress import repair_metrics
from .record import local_models

# These change where and how a run works, but not what it makes. Of `val`, `config` and `set`, the content counts.
_INCIDENTAL = ("out", "overwrite", "quiet", "device", "threads", "report_to", "val", "config", "set")
_CONTENTS = {"data": "the training text", "validation": "--val's text", "switches": "--config's or --set's content"}


def identify(options: TrainOptions, data: dict[str, Any], switches: dict[str, Any]) -> dict[str, Any]:
    """What must be equal for two commands to be the same run."""
    settings = {name: value for name, value in options.given().items() if name not in _INCIDENTAL}
    for name, path in local_models(options).items():
        settings[name] = f"{base_name(path)} ({_model_digest(Path(path))})"
    contents = {"data": data["data"]["sha256"], "switches": switches}
    return settings | contents | {"time": options.seconds, "validation": options.val and data["validation"]["sha256"]}


def _model_digest(path: Path) -> str:
    names = [*(name for name in MODEL_FILES if name not in CODE_FILES), "*.safetensors", "pytorch_model*.bin"]
    files = [path] if path.is_file() else sorted({file for name in names for file in path.glob(name)})
    return hashlib.sha256(" ".join(map(file_digest, files)).encode()).hexdigest()[:12]


def describe_changes(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    changed = [name for name in earlier | now if earlier.get(name) != now.get(name)]
    shown = {
        name: ["not given" if each.get(name) is None else each[name] for each in (earlier, now)] for name in changed
    }
    return "; ".join(
        f"{_CONTENTS[name]} has changed" if name in _CONTENTS else f"{flag(name)} was {was}, and is now {value}"
        for name, (was, value) in shown.items()
    )


def is_done(folder: OutputFolder, identity: dict[str, Any], overwrite: bool) -> bool:
    return not overwrite and folder.has_finished_model() and folder.record().get("identity") == identity


def run_to_extend(folder: OutputFolder, identity: dict[str, Any], overwrite: bool) -> Extension | None:
    """The finished run, if this command gives it a larger budget. Once that has a checkpoint, it resumes as usual."""
    if overwrite or folder.has_checkpoints() or not folder.has_finished_model():
        return None
    if not is_extension(folder.record(), identity):
        return None
    if (record := RunRecord.load(folder.path)) is None:
        raise InputError(f"Files of the run are missing from {folder.private}, so it cannot go on. Add --overwrite.")
    return Extension(folder, record, identity)


def checkpoint_to_resume(folder: OutputFolder, identity: dict[str, Any], overwrite: bool) -> Checkpoint | None:
    """This run's latest checkpoint, or None if it may start anew. A folder that holds another run is refused."""
    try:
        checkpoint = latest_checkpoint(folder.unfinished)
    except DamagedCheckpoints:
        if not overwrite:
            raise
        say("Warning: the earlier run's checkpoints are damaged, so this run starts from its beginning.")
        return None
    # `--overwrite` asks for a new start, unless the command that was interrupted had it too.
    if checkpoint and checkpoint.identity == identity and (checkpoint.overwrite or not overwrite):
        return checkpoint
    if overwrite or not (checkpoint or folder.has_model()):
        return None

    holds = "an interrupted run" if checkpoint or not folder.has_finished_model() else "a model"
    earlier = checkpoint.identity if checkpoint else folder.record().get("identity")
    if earlier == identity:
        why = ", whose checkpoints are gone"
    else:
        why = f" from another command: {describe_changes(earlier, identity)}" if earlier else ""
    undo = "Undo that to continue it, choose" if checkpoint else "Choose"
    if not checkpoint and earlier and folder.has_finished_model():
        undo = "To train it further, change only --time or --steps, to more than before. Or choose"
    raise InputError(
        f"--out {folder.path} already holds {holds}{why}. {undo} another folder, or add --overwrite to replace it."
    )


def if_same_base(checkpoint: Checkpoint | None, base_digest: str | None, run: Run) -> Checkpoint | None:
    """The checkpoint, unless its base model has changed on the Hub. Then only `--overwrite` lets the run start anew."""
    if checkpoint is None or checkpoint.base_digest in (None, base_digest):
        return checkpoint
    if not run.options.overwrite:
        raise InputError(
            f"--base {run.options.base} has changed on the Hub since the run in {run.folder.path} began, so that run "
            "cannot go on. Choose another folder, or add --overwrite to start anew."
        )
    return None


def resume(checkpoint: Checkpoint, run: Run) -> None:
    """Put the log and the clock back to where the checkpoint was written."""
    repair_metrics(run.metrics_file, checkpoint.step)
    say(f"Resuming from step {checkpoint.step}")
    run.clock.set_elapsed(checkpoint.seconds)


def start_anew(run: Run) -> None:
    """Remove what an interrupted run left, and warn if no time remains for training."""
    if run.folder.has_checkpoints():
        run.tell("Starting anew: --overwrite discards the checkpoints of an interrupted run.")
    for earlier in (run.folder.unfinished, run.snapshots):
        shutil.rmtree(earlier, ignore_errors=True)
    if run.clock.left() <= 0:
        say(f"Warning: preparing the text used up the {run.clock.budget:g} s budget. Give more --time.")
