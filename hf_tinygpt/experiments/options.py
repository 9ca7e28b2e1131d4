"""The options of `sweep` and `compare`."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from more_itertools import duplicates_everseen

from ..data.options import ReadOptions
from ..runtime.options import DEVICE_HELP, LARGEST_SEED, count, flag, option, path_or_name, plain_data, read_value
from ..training.options import MAX_STEPS, TrainOptions

DEFAULT_STEPS, DEFAULT_SEEDS = 300, 3
MOST_RUNS = 1000
TRAIN_OPTIONS = {field.name: field for field in dataclasses.fields(TrainOptions)}
_OTHER_DATA = "every run is scored on the same text"
_NO_EFFECT = "it does not change what a model learns"
_NOT_VARIED = {
    **dict.fromkeys(("column", "separator", "encoding", "val", "demo"), _OTHER_DATA),
    **dict.fromkeys(("out", "overwrite", "quiet", "license", "report_to", "device", "threads", "keep"), _NO_EFFECT),
    "seed": "--seeds gives the number of seeds, and --seed the first",
    "set": "name the config field itself, as in --vary norm_placement=pre,post",
}


def _grid(value: Any) -> dict[str, list[Any]]:
    """From a dict of lists, or from the command's `NAME=A,B` words."""
    expectation = ValueError("NAME=A,B, once for each name; or from Python, a dict with a list for each name")
    try:
        words = [value] if isinstance(value, str) else value
        pairs = list(value.items() if isinstance(value, Mapping) else map(_read_word, words))
        if any(isinstance(values, str | Mapping) or not isinstance(values, Iterable) for _, values in pairs):
            raise expectation
        grid = {_plain_name(name): plain_data(_first(values)) for name, values in pairs}
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise expectation from None
    if len(grid) < len(pairs) or not all(grid.values()):
        raise expectation
    return grid


def _first(values: Iterable[Any]) -> list[Any]:
    """Enough of them to show that a grid is too large."""
    return [value for value, _ in zip(values, range(100 * MOST_RUNS), strict=False)]


def _plain_name(name: str) -> str:
    return name.strip().removeprefix("--").replace("-", "_")


def _read_word(word: str) -> tuple[str, list[Any]]:
    name, text = word.split("=", 1)
    if text.startswith("["):  # for values that hold commas
        return name, json.loads(text)
    is_text = (field := TRAIN_OPTIONS.get(_plain_name(name))) and field.metadata["kind"] is str
    return name, [each.strip() if is_text else read_value(each) for each in text.split(",") if each.strip()]


@dataclass(frozen=True)
class SweepOptions(TrainOptions):
    job = "sweep"

    out: str | None = option(
        "Sweep", str, path_or_name, "Folder for the runs, the table and the report.", metavar="DIR"
    )
    vary: dict[str, list[Any]] | None = option(
        "Sweep", list[str], _grid, "An option or a config field, and its values. May be repeated.", metavar="NAME=A,B"
    )
    seeds: int = count("Sweep", 1, MOST_RUNS, "Runs of each setting, from --seed up.", DEFAULT_SEEDS)
    jobs: int | None = count("Sweep", 1, 1024, "Runs at once. Default: one for each core or GPU.")
    steps: int | None = count("Sweep", 1, MAX_STEPS, f"Steps for each run. Default: {DEFAULT_STEPS}.")
    time: float | None = option(
        "Sweep", str, TRAIN_OPTIONS["time"].metadata["check"], "Give each run this much time instead.", metavar="10s"
    )
    eval_every: int | None = count("Run", 1, MAX_STEPS, "Steps between validations. Default: a tenth of the run.")
    threads: int | None = count("Run", 1, 1024, "CPU threads for each run. Default: one, unless the model is large.")

    def fixed(self) -> dict[str, Any]:
        """The options of `train` that all the runs share."""
        budget = {} if self.time or self.steps or {"time", "steps"} & {*(self.vary or ())} else {"steps": DEFAULT_STEPS}
        return budget | {name: value for name, value in self.given().items() if name in TRAIN_OPTIONS}

    def _conflicts(self) -> list[str]:
        """Only those of the sweep itself. A run's own are found when its options are put together."""
        vary = self.vary or {}
        conflicts = [] if self.out else ["A sweep needs a folder for its runs. Name one with --out."]
        for name, values in vary.items():
            if name in _NOT_VARIED:
                conflicts.append(f"--vary {name} is not possible: {_NOT_VARIED[name]}.")
            elif name in (self.set or ()) or (
                name in TRAIN_OPTIONS and vars(self)[name] != TRAIN_OPTIONS[name].default
            ):
                conflicts.append(f"{name} is both given and varied. Leave one of them out.")
            elif name in TRAIN_OPTIONS:
                conflicts += _bad_values(name, values)
            elif repeated := list(duplicates_everseen(values)):
                conflicts.append(f"--vary {name} has {repeated[0]!r} twice. Give each value once.")
        if (self.time or "time" in vary) and (self.steps or "steps" in vary):
            conflicts.append("--time and --steps are both budgets. Give one of them.")
        if "optimizer" in vary and not (self.lr or "lr" in vary):
            conflicts.append("No one learning rate suits both optimizers. Add --vary lr.")
        if (runs := self.seeds * math.prod(map(len, vary.values()))) > MOST_RUNS:
            conflicts.append(
                f"The grid has {runs:,} runs, and the limit is {MOST_RUNS:,}. Give fewer values or --seeds."
            )
        if self.seed + self.seeds - 1 > LARGEST_SEED:
            conflicts.append(f"--seed {self.seed} with --seeds {self.seeds} passes {LARGEST_SEED}. Lower --seed.")
        return conflicts


def normal_value(name: str, value: Any) -> Any:
    """An option's value in the form that a run records, such as 60.0 for 1m."""
    return TRAIN_OPTIONS[name].metadata["check"](value) if name in TRAIN_OPTIONS else value


def _bad_values(name: str, values: list[Any]) -> list[str]:
    normal = []
    for value in values:
        try:
            if value is None or (TRAIN_OPTIONS[name].metadata["kind"] is bool and not isinstance(value, bool)):
                raise ValueError(f"a value of {flag(name)}")
            normal.append(normal_value(name, value))
        except ValueError as expectation:
            return [f"--vary {name} has {value!r}; it must be {expectation}."]
    return [f"--vary {name} has {each!r} twice. Give each value once." for each in duplicates_everseen(normal)][:1]


@dataclass(frozen=True)
class CompareOptions(ReadOptions):
    job = "compare"

    out: str | None = option("Comparing", str, path_or_name, "Folder for the table and the report.", metavar="DIR")
    text: str | None = option(
        "Comparing", str, path_or_name, "Score every model on this. Default: the held-out text.", metavar="FILE"
    )
    device: str | None = option("Comparing", str, str, DEVICE_HELP, metavar="D")
