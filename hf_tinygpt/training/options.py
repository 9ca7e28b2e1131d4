"""Every option of a run, declared once for the Python API, the command's help and the run record."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ..data.options import MIN_BPE_VOCABULARY, ReadOptions
from ..publishing.licenses import check_license
from ..runtime.options import (
    DEVICE_HELP,
    LARGEST_SEED,
    any_case_of,
    count,
    flag,
    number,
    option,
    path_or_name,
    plain_data,
    read_value,
)
from .schedule import DEFAULT_LR, read_rounds, write_rounds

PRESETS = ("modern", "gpt2", "lecture", "lecture-tied", "femto")  # the config's, whose module imports Transformers
DEFAULT_SECONDS = 120.0
DEMO_SECONDS = 30.0
DEFAULT_RANK = 16
MAX_STEPS = 10**9
INITS = ("random", "embeddings", "residuals", "copying")  # each adds a head start to those before it
_SECONDS_PER_UNIT = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(sec|min|[smh])\s*"


def _duration(value: Any) -> float:
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in re.findall(_DURATION_PART, text))
    else:
        seconds = float(text) if re.fullmatch(r"\d*\.?\d+", text) else 0
    if not 0 < seconds < math.inf:
        raise ValueError("a positive duration, such as 45s, 2m or 1h30m")
    return seconds


def _preset(value: Any) -> str:
    if value not in list(PRESETS):
        raise ValueError(f"one of {', '.join(PRESETS)}")
    return str(value)


def _loggers(value: Any) -> str:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError("a logger's name, such as tensorboard or wandb")
    return ",".join(name.strip().lower() for name in names if name != "none")


def _schedule(value: Any) -> str:
    return write_rounds(read_rounds(str(value), MAX_STEPS))


def _fields(value: Any) -> dict[str, Any] | None:
    """From a dict, or from the command's `FIELD=VALUE` words."""
    expectation = ValueError("FIELD=VALUE, once for each field, as in norm_placement=post; or from Python, a dict")
    try:
        if isinstance(value, Mapping):
            return plain_data(dict(value)) or None
        pairs = [each.split("=", 1) for each in ([value] if isinstance(value, str) else value)]
        fields = {name.strip().replace("-", "_"): read_value(text) for name, text in pairs}
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise expectation from None
    if len(fields) < len(pairs):
        raise expectation
    return fields or None


_RUN, _MODEL, _TUNING = "Run", "Model (chosen from the text and the budget unless given)", "Optimizer"
_BASE = "Fine-tuning"
_NEW_MODEL_ONLY = ("preset", "tokenizer", "vocab_size", "layers", "width", "heads", "config", "set", "init")


@dataclass(frozen=True)
class TrainOptions(ReadOptions):
    """What the user asks for. `None` leaves a choice to the plan."""

    job = "train"

    out: str | None = option(_RUN, str, path_or_name, "Folder to write the model to.", metavar="DIR")
    time: float | None = option(_RUN, str, _duration, "Time budget, such as 45s or 1h30m. Default: 2m.", None, "2m")
    steps: int | None = count(_RUN, 1, MAX_STEPS, "Train for this many steps instead; repeatable bit for bit on CPU.")
    val: str | None = option(
        _RUN, str, path_or_name, "Validation data. Default: 5% of the data, held out.", metavar="FILE"
    )
    eval_every: int | None = count(_RUN, 1, MAX_STEPS, "Steps between validations. Default: an epoch, or 120 at most.")
    keep: int | None = count(_RUN, 2, 1000, "Keep N models from through the run, in _run/snapshots.")
    seed: int = count(_RUN, 0, LARGEST_SEED, "Seed for the weights and the order of the text.", default=0)
    device: str | None = option(_RUN, str, str, DEVICE_HELP, metavar="D")
    threads: int | None = count(_RUN, 1, 1024, "CPU threads. Default: the free cores; with --steps, all of them.")
    precision: str | None = option(
        _RUN, str, any_case_of(("f32", "bf16")), "Of matmuls: f32 or bf16. Default: the faster.", metavar="NAME"
    )
    max_characters: int | None = count(_RUN, 1000, 10**12, "Train on about this much of the text, spread evenly.")
    demo: bool = option(_RUN, bool, bool, "Train on Python's language reference, for 30s by default.", False)
    overwrite: bool = option(_RUN, bool, bool, "Replace an earlier run in --out.", False)
    quiet: bool = option(_RUN, bool, bool, "Show warnings only: no plan and no progress bar.", False)
    license: str | None = option(_RUN, str, check_license, "Licence for the model card. Default: none.", metavar="ID")
    report_to: str | None = option(_RUN, str, _loggers, "Also log to tensorboard, wandb or the like.", metavar="NAME")

    base: str | None = option(_BASE, str, path_or_name, "Continue this model: a folder or a Hub id.", metavar="MODEL")
    lora: bool = option(_BASE, bool, bool, "Train LoRA adapters only, and merge them into the saved model.", False)
    lora_rank: int | None = count(_BASE, 1, 1024, f"Rank of the adapters. Default: {DEFAULT_RANK}.")

    preset: str = option(_MODEL, str, _preset, f"Architecture: {', '.join(PRESETS)}.", "modern", "NAME")
    tokenizer: str = option(
        _MODEL, str, path_or_name, "bpe, char, word, or a folder, tokenizer.json or Hub id.", "bpe", "NAME"
    )
    vocab_size: int | None = count(_MODEL, MIN_BPE_VOCABULARY, 2**20, "Most tokens that BPE may learn.")
    context: int | None = count(_MODEL, 1, 2**16, "Tokens that the model sees at once.")
    layers: int | None = count(_MODEL, 1, 256, "Number of blocks.")
    width: int | None = count(_MODEL, 2, 2**13, "Size of each token's vector.")
    heads: int | None = count(_MODEL, 1, 256, "Attention heads in each block.")
    config: str | None = option(
        _MODEL, str, path_or_name, "JSON of TinyGPTConfig fields, for any switch.", metavar="FILE"
    )
    set: dict[str, Any] | None = option(
        _MODEL, list[str], _fields, "One such field, as in norm_placement=post. May be repeated.", metavar="FIELD=VALUE"
    )
    init: str | None = option(
        _MODEL, str, any_case_of(INITS), f"How the weights start: {', '.join(INITS)}.", metavar="NAME"
    )

    optimizer: str | None = option(
        _TUNING, str, any_case_of(("muon", "adamw")), "For --base: muon or adamw. Default: chosen.", metavar="NAME"
    )
    lr: float | None = option(
        _TUNING, float, number(1e-8, 1), f"Peak learning rate. Default: chosen, up to {DEFAULT_LR}.", metavar="X"
    )
    batch_size: int | None = count(_TUNING, 1, 2**16, "Rows in each step, over all processes. Default: chosen.")
    weight_decay: float | None = option(
        _TUNING, float, number(0, 100), "Default: stronger for a shorter text.", metavar="X"
    )
    schedule: str | None = option(
        _TUNING, str, _schedule, "The steps over which the learning rate falls to 0.", metavar="START:END"
    )

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """From Python, `config` may also be a dict of fields, which is what `set` is."""
        if isinstance(config := keywords.get("config"), Mapping) and not keywords.get("set"):
            keywords = keywords | {"config": None, "set": config}
        return super().from_keywords(keywords)

    def _conflicts(self) -> list[str]:
        conflicts = []
        if self.keep and not self.out:
            conflicts.append("--keep saves models in the output folder. Name one with --out.")
        if self.time and self.steps:
            conflicts.append("--time and --steps are both budgets. Give one of them.")
        if self.schedule and not self.steps:
            conflicts.append("--schedule needs --steps: a timed run makes its own.")
        if self.schedule and self.steps:
            *_, last = rounds = read_rounds(self.schedule, MAX_STEPS)
            if (end := last.schedule.legs[-1][1]) < self.steps:
                conflicts.append(f"--schedule reaches 0 at step {end}, before --steps {self.steps}. Make them agree.")
            if last.first >= self.steps:
                conflicts.append(f"--schedule has a round from step {last.first}, after --steps {self.steps} ends.")
            if self.base and any(each.kind != "more" for each in rounds[1:]):
                conflicts.append("With --base, the later rounds of --schedule must be `more`.")
        if self.vocab_size and self.tokenizer != "bpe":
            conflicts.append(f"--vocab-size applies to --tokenizer bpe, not {self.tokenizer}. Leave one of them out.")
        if self.weight_decay and (lr := self.lr or DEFAULT_LR) * self.weight_decay >= 1:
            conflicts.append(f"--weight-decay {self.weight_decay} x --lr {lr} must be below 1. Lower one.")
        if self.lora and not self.base:
            conflicts.append("--lora adapts a trained model. Name it with --base.")
        if self.optimizer and not self.base:
            conflicts.append("--optimizer applies to --base. A new model always has Muon.")
        if self.lora and self.optimizer == "muon":
            conflicts.append("--lora trains with AdamW. Leave out --optimizer.")
        if self.lora_rank and not self.lora:
            conflicts.append("--lora-rank needs --lora.")
        if self.base:
            fixed = [flag(name) for name in _NEW_MODEL_ONLY if getattr(self, name) != getattr(TrainOptions, name)]
            if fixed:
                conflicts.append(f"--base brings its own tokenizer and sizes. Leave out {', '.join(fixed)}.")
        return conflicts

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
