"""A checkpoint: all that resuming needs, in one file whose name ends in its hash."""

import dataclasses
import json
import pickle
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.tokenizer import load_tokenizer
from ..evaluation.scoring import Score
from ..model.configuration_tinygpt import TinyGPTConfig
from ..runtime.errors import InputError
from ..runtime.terminal import say
from ..storage.atomic import PARTIAL, is_intact, writing_whole
from ..storage.saving import save_tokenizer
from .output.best import Trained, copy_into
from .plan.sizing import Plan
from .schedule import Round, Schedule

FORMAT_VERSION = 2
KEPT = 2


class DamagedCheckpoints(InputError):
    pass


@dataclass
class Checkpoint:
    """A new run starts from one at step 0."""

    # Fixed before the first step. A resumed run keeps these, whatever the clock or a later release would choose.
    plan: Plan
    identity: dict[str, Any] = field(default_factory=dict)  # of the command
    overwrite: bool = False
    split: int = 1  # the format of the validation split
    vocab_size: int | None = None
    max_characters: int | None = None
    scorable: int | None = None  # bytes of validation text
    tokenizer: dict[str, str] | None = None  # its files; a base model brings its own
    before: dict[str, float] = field(default_factory=dict)  # the base model's scores
    base_digest: str | None = None  # of a base from the Hub, whose name does not tell its revision

    # How far the run has come.
    step: int = 0
    seconds: float = 0.0
    rounds: list[Round] = field(default_factory=list)  # those that have begun
    models: list[Trained] = field(default_factory=list)  # from those that have ended
    is_out_of_time: bool = False

    # The round in progress. Between rounds these are empty.
    end: int = 0  # its last step, which a timed run moves
    weights: list[Tensor] = field(default_factory=list)
    optimizer: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] = field(default_factory=dict)  # the state of `BestWeights`

    def restore(self, parameters: list[Tensor], optimizer: torch.optim.Optimizer) -> None:
        """Load the weights and the optimizer's state of the round in progress."""
        if self.weights:
            copy_into(parameters, self.weights)
            optimizer.load_state_dict(self.optimizer)
            self.weights, self.optimizer = [], {}  # frees these copies

    def keep_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        with tempfile.TemporaryDirectory() as folder:
            save_tokenizer(tokenizer, Path(folder))
            files = (file for file in Path(folder).iterdir() if file.suffix in (".json", ".jinja", ".txt"))
            self.tokenizer = {file.name: file.read_text(encoding="utf-8") for file in files}

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in (self.tokenizer or {}).items():
                Path(folder, Path(name).name).write_text(content, encoding="utf-8")
            return load_tokenizer(folder)

    def save(self, folder: Path) -> None:
        config = self.plan.config and self.plan.config.to_json_string()
        content = vars(self) | {"plan": vars(self.plan) | {"config": config}, "format_version": FORMAT_VERSION}
        content["rounds"] = [dataclasses.asdict(each) for each in self.rounds]
        content["models"] = [vars(each) | {"score": vars(each.score)} for each in self.models]
        try:
            folder.mkdir(exist_ok=True)
            with writing_whole(folder / f"step-{self.step:010d}", with_digest=True) as stream:
                torch.save(content, stream)
        except (OSError, RuntimeError) as error:  # PyTorch reports a failed write as the second
            reason = error.__context__ or error
            raise InputError(
                f"The checkpoint of step {self.step:,} could not be written in {folder}: {reason}. Earlier ones are "
                "safe. Free some disk space, and run the same command again."
            ) from error
        for file in _newest_first(folder)[KEPT:]:
            file.unlink()


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that is intact, after a warning about any that is not. None if there are none at all."""
    for file in folder.glob(f"*{PARTIAL}"):
        file.unlink()
    files = _newest_first(folder)
    for index, file in enumerate(files):
        if checkpoint := _load(file):
            for damaged in files[:index]:
                say(f"Warning: the checkpoint {damaged} is damaged, so an earlier one is used.")
                damaged.unlink()  # or it would be kept in place of good ones
            return checkpoint
    if files:
        raise DamagedCheckpoints(f"Every checkpoint in {folder} is damaged. Add --overwrite to start again.")
    return None


def _newest_first(folder: Path) -> list[Path]:
    return sorted((f for f in folder.glob("step-*") if re.fullmatch(r"step-\d+\.[0-9a-f]+", f.name)), reverse=True)


def _load(file: Path) -> Checkpoint | None:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True) if is_intact(file) else None
    except (RuntimeError, pickle.UnpicklingError):
        return None
    if not content:
        return None
    version = content.pop("format_version")
    if version > FORMAT_VERSION:
        raise InputError(f"{file} was written by a later release of hf_tinygpt. Upgrade hf-tinygpt.")
    if version == 1:  # its plan lacks what follows from the options, which `plan_run` fills in
        content["plan"]["config"] = content.pop("config")
        content["plan"] |= {} if content["plan"]["config"] else {"optimizer": "adamw", "max_grad_norm": 1.0}
        content |= content.pop("options")
        content["rounds"] = [
            {"kind": "new", "schedule": {"legs": content.pop("legs")}, "end": content["plan"]["max_steps"]}
        ]
    content["rounds"] = [Round(**each | {"schedule": Schedule(**each["schedule"])}) for each in content["rounds"]]
    content["models"] = [Trained(**each | {"score": Score(**each["score"])}) for each in content.get("models", ())]
    plan = Plan(**content.pop("plan"))
    config = TinyGPTConfig(**json.loads(str(plan.config))) if plan.config else None
    return Checkpoint(dataclasses.replace(plan, config=config), **content)
