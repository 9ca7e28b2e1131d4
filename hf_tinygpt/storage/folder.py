"""Writing a command's output folder, so that no crash, full disk or second command can cost the user a model."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import filelock
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..model.hub_tinygpt import TinyGPTHubMixin
from ..runtime.errors import InputError
from ..runtime.terminal import say
from . import layout
from .atomic import file_digest, flush_to_disk, writing_whole
from .layout import CARD, MODEL_FILES, ONNX_FILE
from .reading import read_record
from .saving import save_model

RECORD_FORMAT_VERSION = 1
_ANY_MODEL = (*MODEL_FILES, ONNX_FILE)
# The private files that describe the saved model, and so are removed when it is replaced.
_ABOUT_THE_MODEL = (CARD, layout.METRICS, layout.SWITCHES, layout.EXCERPTS, layout.REPORT)


def check_name(out: Path) -> None:
    """Refuse a path that is not valid UTF-8, which safetensors, tokenizers and ONNX Runtime cannot open."""
    if any("\ud800" <= character <= "\udfff" for character in str(out)):
        raise InputError(f"--out {str(out).encode(errors='backslashreplace').decode()} is not valid UTF-8. Rename it.")


def _identity(path: Path) -> tuple[int, int] | None:
    """Its device and inode, which every name of one file or folder shares. None if it does not exist."""
    try:
        return (status := path.stat()).st_dev, status.st_ino
    except (OSError, ValueError):
        return None


class OutputFolder:
    """A `with` block locks it against other commands. Inside: `check_free`, the work, then `stage` and `commit`."""

    def __init__(self, path: str | Path, undone_by: type[BaseException] = InputError) -> None:
        """An error of the kind `undone_by` removes the folders that the block created."""
        self._undone_by = undone_by
        self.path = Path(path)
        check_name(self.path)
        self.private = self.path / layout.PRIVATE
        self.unfinished = self.private / layout.UNFINISHED
        self._record_file = self.private / layout.RECORD
        self._staging = self.private / "saving"  # a copy of the folder's layout
        self._lock = filelock.FileLock(self.private / layout.LOCK, timeout=0)

    def check_spares(self, inputs: Iterable[Any], models: Iterable[Any] = ()) -> None:
        """Refuse inputs that writing this folder would replace or delete. Call it before the `with` block.

        `models` are input folders, whose model files are checked too. Anything that is not a path is ignored.
        """
        private = (
            layout.UNFINISHED,
            layout.CACHE,
            layout.SNAPSHOTS,
            layout.RECORD,
            self._staging.name,
            *_ABOUT_THE_MODEL,
        )
        targets = [*(self.path / name for name in _ANY_MODEL), *(self.private / name for name in private)]
        if not (at_risk := set(map(_identity, targets)) - {None}):
            return
        paths = [Path(each).expanduser() for each in inputs if isinstance(each, str | os.PathLike)]
        for model in (Path(each).expanduser() for each in models if isinstance(each, str | os.PathLike) and each):
            paths += [model, *(model / name for name in MODEL_FILES)]
        for path in filter(_identity, paths):
            if at_risk & set(map(_identity, [real := path.resolve(), *real.parents])):
                raise InputError(
                    f"{path} is an input, and writing --out {self.path} would replace or delete it. Copy it "
                    "elsewhere first, or choose another --out."
                )

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Name a folder.")
        self._made = [folder for folder in (self.private, *self.private.parents) if not folder.exists()]
        try:
            self.private.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(f"--out {self.path} is in use by another run. Wait for it, or choose another.") from None
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be written: {error.strerror}. Choose another.") from error
        try:
            self._move_into_place()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if not self._staged(self._record_file).exists():
            shutil.rmtree(self._staging, ignore_errors=True)
        self._lock.release()
        undone = kind is not None and issubclass(kind, self._undone_by)
        has_work = self._record_file.exists() or self.has_checkpoints() or (self.private / layout.JOURNAL).exists()
        if undone and self._made and not has_work:
            shutil.rmtree(self.private, ignore_errors=True)
            for folder in self._made[1:]:
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def record(self) -> dict[str, Any]:
        """The saved model's record; empty if there is none, or if it is damaged."""
        try:
            return read_record(self.path)
        except InputError:
            return {}

    def check_record(self, overwrite: bool) -> None:
        """Refuse a damaged record, unless it is about to be replaced."""
        try:
            read_record(self.path)
        except InputError:
            if not overwrite:
                raise
            say(f"Warning: {self._record_file} is damaged, and will be replaced.")

    def has_model(self) -> bool:
        """Whether it holds a model of ours. Anyone else's is refused."""
        taken = [name for name in _ANY_MODEL if os.path.lexists(self.path / name)]
        if taken and not self._record_file.is_file():
            raise InputError(f"--out {self.path} has a {taken[0]} that no run of ours wrote. Choose another folder.")
        return bool(taken)

    def check_unchanged(self) -> None:
        """Refuse weights that something else has saved over ours."""
        if not layout.has_own_weights(self.path, self.record()):
            raise InputError(
                f"The weights in --out {self.path} have been changed since its run. Choose another folder, or add "
                "--overwrite to replace them."
            )

    def has_finished_model(self) -> bool:
        return self.has_model() and self.record().get("finished", True)

    def has_checkpoints(self) -> bool:
        return any(self.unfinished.glob("step-*"))

    def check_free(self, overwrite: bool) -> None:
        """Refuse a folder where saving would replace anything that the user did not ask to replace."""
        self.check_record(overwrite)
        holds = "a model" if self.has_model() else "an interrupted run" if self.has_checkpoints() else None
        if holds and not overwrite:
            raise InputError(f"--out {self.path} already holds {holds}. Choose another folder, or add --overwrite.")

    def staging(self) -> Path:
        """Where the new files are written first, so that a full disk leaves an earlier model as it was."""
        self._staged(self.private).mkdir(parents=True, exist_ok=True)
        return self._staging

    def stage(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        try:
            save_model(model, tokenizer, self.staging())
        except SafetensorError as error:
            raise InputError(f"The model could not be saved in {self.path}: {error}. Free some disk space.") from error

    def stage_private(self, name: str, content: bytes | dict[str, Any]) -> None:
        with writing_whole(self._staged(self.private / name)) as file:
            file.write(content if isinstance(content, bytes) else (json.dumps(content, indent=2) + "\n").encode())

    def commit(self, record: dict[str, Any], model: PreTrainedModel) -> None:
        """Move the staged files of `model` into place, with the job's private record."""
        files = sorted(file for file in self._staging.rglob("*") if file.is_file())
        for file in files:
            flush_to_disk(file)
        digests = {file.relative_to(self._staging).as_posix(): file_digest(file) for file in files}
        identity = {"files": digests, "tokenizer_digest": getattr(model.config, "tokenizer_digest", None)}
        self.stage_private(layout.RECORD, {"format_version": RECORD_FORMAT_VERSION, **record, **identity})
        self._move_into_place()
        if isinstance(model, TinyGPTHubMixin):
            model.origin = os.path.realpath(self.path), None  # where `push_to_hub` finds the card

    def _move_into_place(self) -> None:
        """Move a complete set of staged files, also one that a crash left. The record is staged and moved last."""
        if self._staged(self._record_file).is_file():
            record = read_record(self._staging)
            files = [file for file in self._staging.rglob("*") if file.is_file() and file.name != layout.RECORD]
            # The weights go first: Windows refuses to replace them while a program has them open.
            for file in sorted(files, key=lambda file: file.suffix != ".safetensors"):
                target = self.path / file.relative_to(self._staging)
                target.parent.mkdir(exist_ok=True)
                try:
                    file.replace(target)
                except PermissionError as error:
                    raise InputError(
                        f"{target} cannot be replaced: {error.strerror}. Close any program that has it open, and run "
                        f"the command again. The new model waits in {self._staging}."
                    ) from error
            # An earlier model's chat template or tokenizer would be loaded as part of this one.
            earlier = {*_ANY_MODEL} & {*self.record().get("files", _ANY_MODEL)}
            for name in {*earlier, *(f"{layout.PRIVATE}/{name}" for name in _ABOUT_THE_MODEL)} - {*record["files"]}:
                (self.path / name).unlink(missing_ok=True)
            if record.get("finished", True):
                self._replace_snapshots(has_own="keep" in record.get("options", {}))
                shutil.rmtree(self.unfinished, ignore_errors=True)
            self._staged(self._record_file).replace(self._record_file)
        shutil.rmtree(self._staging, ignore_errors=True)

    def _replace_snapshots(self, has_own: bool) -> None:
        """Remove an earlier run's snapshots, and move in the new run's if it saved them under `unfinished`."""
        waiting, final = self.unfinished / layout.SNAPSHOTS, self.private / layout.SNAPSHOTS
        if waiting.exists() or not has_own:
            shutil.rmtree(final, ignore_errors=True)
        if waiting.exists() and has_own:
            waiting.replace(final)

    def _staged(self, target: Path) -> Path:
        return self._staging / target.relative_to(self.path)
