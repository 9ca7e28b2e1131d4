"""Every option of a run, declared once for the Python API, the command's help and the run record."""

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from ..devices import DEVICE_HELP
from ..errors import InputError
from ..model.configuration_tinygpt import PRESETS
from ..sampling import SEED_LIMIT
from ..text.tokenizer import MIN_BPE_VOCABULARY
from .lora import DEFAULT_RANK
from .optimizer import DEFAULT_LR
from .schedule import Schedule

DEFAULT_SECONDS = 120.0
DEMO_SECONDS = 30.0
_SECONDS_PER_UNIT = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(sec|min|[smh])\s*"

# Each check returns the value in its one normal form, or raises a ValueError that says what it must be.
Check = Callable[[Any], Any]


def _duration(value: Any) -> float:
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        seconds = sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in re.findall(_DURATION_PART, text))
    else:
        seconds = float(text) if re.fullmatch(r"\d*\.?\d+", text) else 0
    if not 0 < seconds < math.inf:
        raise ValueError("a positive duration, such as 45s, 2m or 1h30m")
    return seconds


def _integer(lowest: int, highest: int) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
            raise ValueError(f"a whole number from {lowest} to {highest}")
        return int(value)

    return check


def _number(lowest: float, highest: float) -> Check:
    def check(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not lowest <= float(value) <= highest:
            raise ValueError(f"a number from {lowest:g} to {highest:g}")
        return float(value)

    return check


def _name(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a name or a path")
    return os.path.expanduser(value)


def _preset(value: Any) -> str:
    if value not in list(PRESETS):
        raise ValueError(f"one of {', '.join(PRESETS)}")
    return str(value)


def _license(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", value.lower()):
        raise ValueError("a licence's id on the Hub, such as mit, apache-2.0 or cc-by-4.0")
    return value.lower()


def _schedule(value: Any) -> str:
    return str(Schedule.parse(str(value)))


def _option(section: str, kind: type, check: Check, help: str, default: Any = None, metavar: str | None = None) -> Any:
    metadata = {"section": section, "kind": kind, "check": check, "help": help, "metavar": metavar}
    return dataclasses.field(default=default, metadata=metadata)


def _count(section: str, lowest: int, highest: int, help: str, default: int | None = None) -> Any:
    return _option(section, int, _integer(lowest, highest), help, default, "N")


_RUN, _MODEL, _TUNING = "Run", "Model (chosen from the text and the budget unless given)", "Optimizer"
_BASE = "Fine-tuning"
_NEW_MODEL_ONLY = ("preset", "tokenizer", "vocab_size", "layers", "width", "heads", "config")


@dataclass(frozen=True)
class TrainOptions:
    """`None` leaves a choice to the run."""

    out: str | None = _option(_RUN, str, _name, "Folder to write the model to.", metavar="DIR")
    time: float | None = _option(_RUN, str, _duration, "Time budget, such as 45s or 1h30m. Default: 2m.", None, "2m")
    steps: int | None = _count(_RUN, 1, 10**9, "Train for this many steps instead; repeatable bit for bit on CPU.")
    val: str | None = _option(_RUN, str, _name, "Validation text. Default: 5% of the data, held out.", metavar="FILE")
    seed: int = _count(_RUN, 0, SEED_LIMIT - 1, "Seed for the weights and the order of the text.", default=0)
    device: str | None = _option(_RUN, str, str, DEVICE_HELP, metavar="D")
    threads: int | None = _count(_RUN, 1, 1024, "CPU threads. Default: the free cores; with --steps, all of them.")
    max_characters: int | None = _count(_RUN, 1000, 10**12, "Train on about this much of the text, spread evenly.")
    demo: bool = _option(_RUN, bool, bool, "Train on Python's language reference, for 30s by default.", False)
    overwrite: bool = _option(_RUN, bool, bool, "Replace an earlier run's model in --out.", False)
    quiet: bool = _option(_RUN, bool, bool, "Show warnings only: no plan and no progress bar.", False)
    license: str | None = _option(_RUN, str, _license, "Licence for the model card. Default: none.", metavar="ID")

    base: str | None = _option(_BASE, str, _name, "Continue this model: a folder or a Hub id.", metavar="MODEL")
    lora: bool = _option(_BASE, bool, bool, "Train LoRA adapters only, and merge them into the saved model.", False)
    lora_rank: int | None = _count(_BASE, 1, 1024, f"Rank of the adapters. Default: {DEFAULT_RANK}.")

    preset: str = _option(_MODEL, str, _preset, f"Architecture: {', '.join(PRESETS)}.", "modern", "NAME")
    tokenizer: str = _option(_MODEL, str, _name, "bpe, char, or a folder, tokenizer.json or Hub id.", "bpe", "NAME")
    vocab_size: int | None = _count(_MODEL, MIN_BPE_VOCABULARY, 2**20, "Most tokens that BPE may learn.")
    context: int | None = _count(_MODEL, 1, 2**16, "Tokens that the model sees at once.")
    layers: int | None = _count(_MODEL, 1, 256, "Number of blocks.")
    width: int | None = _count(_MODEL, 2, 2**13, "Size of each token's vector.")
    heads: int | None = _count(_MODEL, 1, 256, "Attention heads in each block.")
    config: str | None = _option(_MODEL, str, _name, "JSON of TinyGPTConfig fields, for any switch.", metavar="FILE")

    lr: float | None = _option(
        _TUNING, float, _number(1e-8, 1), f"Peak rate: Muon's, {DEFAULT_LR}; with --base AdamW's, chosen.", metavar="X"
    )
    batch_size: int | None = _count(_TUNING, 1, 2**16, "Rows in each step, over all processes. Default: chosen.")
    weight_decay: float | None = _option(
        _TUNING, float, _number(0, 100), "Default: stronger for a shorter text.", metavar="X"
    )
    schedule: str | None = _option(
        _TUNING, str, _schedule, "Where the rate starts to fall and reaches 0. Needs --steps.", metavar="START:END"
    )

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Check and normalise what the user gave, reporting every problem at once."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        values, problems = {}, []
        for name, value in keywords.items():
            if name not in fields:
                nearest = difflib.get_close_matches(name, fields, n=1, cutoff=0)[0]
                problems.append(f"{name!r} is not an option of train. The nearest one is {nearest!r}.")
            elif value is not None:
                try:
                    values[name] = fields[name].metadata["check"](value)
                except ValueError as expectation:
                    problems.append(f"{flag(name)} is {value!r}; it must be {expectation}.")
        options = cls(**values)
        if problems := problems + options._conflicts():
            raise InputError("\n".join(problems))
        return options

    def _conflicts(self) -> list[str]:
        conflicts = []
        if self.time and self.steps:
            conflicts.append("--time and --steps are both budgets. Give one of them.")
        if self.schedule and not self.steps:
            conflicts.append("--schedule needs --steps: a timed run makes its own.")
        if self.schedule and self.steps and (end := Schedule.parse(self.schedule).legs[-1][1]) < self.steps:
            conflicts.append(f"--schedule reaches 0 at step {end}, before --steps {self.steps}. Make them agree.")
        if self.vocab_size and self.tokenizer != "bpe":
            conflicts.append(f"--vocab-size applies to --tokenizer bpe, not {self.tokenizer}. Leave one of them out.")
        if self.weight_decay and (lr := self.lr or DEFAULT_LR) * self.weight_decay >= 1:
            conflicts.append(f"--weight-decay {self.weight_decay} x --lr {lr} must be below 1. Lower one.")
        if self.lora and not self.base:
            conflicts.append("--lora adapts a trained model. Name it with --base.")
        if self.lora_rank and not self.lora:
            conflicts.append("--lora-rank needs --lora.")
        if self.base:
            fixed = [flag(name) for name in _NEW_MODEL_ONLY if getattr(self, name) != getattr(TrainOptions, name)]
            if fixed:
                conflicts.append(f"--base brings its own tokenizer and sizes. Leave out {', '.join(fixed)}.")
        return conflicts

    @property
    def base_is_on_hub(self) -> bool:
        return self.base is not None and not os.path.exists(self.base)

    @property
    def seconds(self) -> float | None:
        """The time budget, or None for a run by steps."""
        return None if self.steps else self.time or (DEMO_SECONDS if self.demo else DEFAULT_SECONDS)

    def given(self) -> dict[str, Any]:
        """The options that are set, without switches that are off."""
        unused = _NEW_MODEL_ONLY if self.base else ()
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None and value is not False and name not in unused
        }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
