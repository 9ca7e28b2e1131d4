"""What `sweep` and `compare` return: a row for each run, a table of the settings, and what they show."""

import csv
import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from more_itertools import consecutive_groups, map_reduce

from ..runtime.options import write_value
from ..runtime.terminal import finding_line, printable, spreadsheet_text
from ..storage import layout
from ..storage.atomic import replacing
from .fairness import other_records
from .folder import ExperimentFolder
from .trials import Arm, Trial, told_apart

if TYPE_CHECKING:
    from pandas import DataFrame

METRICS = ("bits_per_byte", "loss", "exact_match", "parameters", "steps", "trained_tokens", "seconds")
HEADINGS = {"bits_per_byte": "bits per byte", "exact_match": "exact match"}
PROBLEMS_SHOWN = 10


class Comparison:
    """Print it for the table of settings. `table` has a row for each run."""

    def __init__(
        self, trials: list[Trial], varied: list[str], shared: dict[str, Any], unfair: list[str] | None = None
    ) -> None:
        self.trials, self.varied, self.shared = trials, varied, shared
        self.unfair = other_records(trials) + (unfair or [])
        self.out: Path | None = None
        arms, matches = Arm.all_of(trials), [each.metrics.get("exact_match") for each in trials if each.metrics]
        self.has_matches = bool(matches) and None not in matches
        # Exact match cannot rank runs that all have the same, as at 0% or 100%.
        self.metric = "exact_match" if self.has_matches and len(set(matches)) > 1 else "bits_per_byte"
        self.arms = sorted(arms, key=self._rank)  # the best first
        self._told_apart = told_apart(self.arms, self.metric)
        self._has_spread = np.array([len(arm.finished) > 1 for arm in self.arms])

    def _rank(self, arm: Arm) -> tuple[float, ...]:
        """An arm that lost some runs comes last, since the mean of the rest flatters it."""
        matched = arm.mean("exact_match") if self.metric == "exact_match" else 0
        scores = (-matched, arm.mean("bits_per_byte")) if arm.finished else ()
        return 1 - len(arm.finished) / len(arm.trials), *scores

    @functools.cached_property
    def table(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame(self._rows())

    def _rows(self) -> list[dict[str, Any]]:
        metrics = [name for name in METRICS if name != "exact_match" or self.has_matches]
        return [
            {"run": str(trial.folder or ""), **trial.setting, "seed": trial.seed, "status": trial.status}
            | {name: trial.metrics.get(name, math.nan) for name in metrics if name not in trial.setting}
            | {"error": trial.error, "command": trial.command}
            for trial in self.trials
        ]

    def cells(self) -> list[list[str]]:
        """The table of settings, under its headings."""
        scores = ["exact_match"] * self.has_matches + ["bits_per_byte"]
        rows = [["#", *self.varied, *map(HEADINGS.__getitem__, scores), "parameters", "seconds", "runs"]]
        for number, arm in enumerate(self.arms, 1):
            runs = str(len(arm.trials)) if arm.finished == arm.trials else f"{len(arm.finished)} of {len(arm.trials)}"
            costs = [_shown(arm.mean("parameters"), ",.0f"), _shown(arm.mean("seconds"), ".1f")]
            values = ["-" if (value := arm.setting[name]) is None else write_value(value) for name in self.varied]
            rows.append([str(number), *values, *(_mean_and_spread(arm, each) for each in scores), *costs, runs])
        if len(self.arms) == 1 or not self._has_spread.any():
            return rows
        noise = [
            _ranges(self._ties(index)) if self._has_spread[index] else "unknown" if arm.finished else "-"
            for index, arm in enumerate(self.arms)
        ]
        return [[*row, last] for row, last in zip(rows, ["within noise of", *noise], strict=True)]

    def _ties(self, index: int) -> list[int]:
        """The numbers of the other arms that the seeds cannot tell from this one."""
        return [
            int(other) + 1 for other in np.flatnonzero(~self._told_apart[index] & self._has_spread) if other != index
        ]

    def findings(self) -> list[tuple[str, str]]:
        """In plain words, each under its heading."""
        problems = map_reduce(
            (trial for trial in self.trials if trial.error),
            lambda trial: (trial.status.capitalize(), f"{Arm(trial.setting, []).label}: {trial.error}"),
        )
        more = [("More", f"{len(problems) - PROBLEMS_SHOWN:,} other errors are in {layout.RESULTS}.")]
        errors = list(problems)[:PROBLEMS_SHOWN] + more * (len(problems) > PROBLEMS_SHOWN)
        return [*self._conclusion(), *(("Unfair", each) for each in self.unfair), *errors]

    def _conclusion(self) -> list[tuple[str, str]]:
        best, *others = [arm for arm in self.arms if arm.finished] or [self.arms[0]]
        if not best.finished:
            return [("Best", "None: no run finished.")]
        found = [("Best", f"{best.label}, at {_mean_and_spread(best, self.metric)} {HEADINGS[self.metric]}.")]
        if not others:
            return found
        if len(best.finished) < 2:
            return [*found, ("Noise", "Unknown: with one seed, any of these differences may be luck. Run more seeds.")]
        ties, single = self._ties(0), [number for number, arm in enumerate(self.arms, 1) if len(arm.finished) == 1]
        said = [f"Its difference from {_name_rows(ties)} is within the seeds' noise, so it may be luck."] * bool(ties)
        said += [f"With one seed for {_name_rows(single)}, the noise there is unknown."] * bool(single)
        if len(ties) + len(single) < len(others):
            said.append(
                f"Its difference from {'the rest' if said else 'every other setting'} is beyond the seeds' noise."
            )
        return [*found, ("Noise", " ".join([*said, "The ± is the standard deviation over seeds."]))]

    def __str__(self) -> str:
        rows = self.cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + [""]
        lines += [finding_line(*each) for each in self.findings()]
        if self.out:
            lines += [f"Results:   {self.out / layout.RESULTS}", f"Report:    {self.out / layout.REPORT}"]
        return printable("\n".join(lines))

    __repr__ = __str__

    def write(self, folder: ExperimentFolder) -> None:
        from .report import write_report

        self.out, rows = folder.path, self._rows()
        with (
            replacing(self.out / layout.RESULTS) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerows([list(rows[0]), *(map(_csv_value, row.values()) for row in rows)])
        write_report(self.out / layout.REPORT, self)


def _csv_value(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return "" if value is None or math.isnan(value) else value
    return spreadsheet_text(value if isinstance(value, str) else write_value(value))


def _shown(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)


def _mean_and_spread(arm: Arm, metric: str) -> str:
    style, spread = ".1%" if metric == "exact_match" else ".3f", arm.spread(metric)
    return _shown(arm.mean(metric), style) + ("" if math.isnan(spread) else f" ± {spread:{style}}")


def _name_rows(numbers: list[int]) -> str:
    return f"{'rows' if len(numbers) > 1 else 'row'} {_ranges(numbers)}"


def _ranges(numbers: list[int]) -> str:
    """As in 1, 2, 4-7."""
    runs = [list(map(str, each)) for each in consecutive_groups(numbers)]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs) or "-"
