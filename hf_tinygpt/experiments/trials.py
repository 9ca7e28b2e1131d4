"""One run of a comparison, and the runs of one setting together."""

import contextlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from ..runtime.options import write_setting
from ..storage import layout
from ..storage.reading import read_record

SIGNIFICANCE = 0.05


@dataclass
class Trial:
    setting: dict[str, Any]
    seed: int | None
    status: str = "waiting"  # then finished, diverged, refused or failed
    error: str = ""
    folder: Path | None = None
    command: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    curve: list[dict[str, Any]] = field(default_factory=list)  # its validations, with the loss in bits per byte too

    def end(self, status: str, error: str = "") -> None:
        self.status, self.error = status, error
        if status == "finished" and self.folder:
            self.read(self.folder, read_record(self.folder))

    def read(self, folder: Path, record: dict[str, Any]) -> None:
        self.metrics, self.command = dict(record["metrics"]), record["command"]
        bits_per_nat = self.metrics["bits_per_byte"] / (self.metrics["loss"] or math.inf)
        # Without its log a run still has its scores, and is only left out of the curves.
        with contextlib.suppress(OSError, ValueError), (folder / layout.PRIVATE / layout.METRICS).open("rb") as lines:
            rows = [json.loads(line) for line in lines if b'"validation_loss": ' in line]
            self.curve = [row | {"bits_per_byte": row["validation_loss"] * bits_per_nat} for row in rows]


@dataclass(frozen=True)
class Arm:
    """The runs that differ only in their seeds."""

    setting: dict[str, Any]
    trials: list[Trial]

    @classmethod
    def all_of(cls, trials: list[Trial]) -> list[Self]:
        arms: dict[str, Self] = {}
        for trial in trials:
            arms.setdefault(json.dumps(trial.setting), cls(trial.setting, [])).trials.append(trial)
        return list(arms.values())

    @property
    def label(self) -> str:
        return ", ".join(write_setting(*each) for each in self.setting.items()) or "all runs"

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "finished"]

    def values(self, metric: str) -> NDArray[np.float64]:
        return np.array([trial.metrics[metric] for trial in self.finished if metric in trial.metrics], dtype=float)

    def mean(self, metric: str) -> float:
        return float(values.mean()) if len(values := self.values(metric)) else math.nan

    def spread(self, metric: str) -> float:
        """The seeds' standard deviation; NaN for one seed."""
        return float(values.std(ddof=1)) if len(values := self.values(metric)) > 1 else math.nan


def told_apart(arms: list[Arm], metric: str) -> NDArray[np.bool_]:
    """For each pair of arms, whether Welch's t-test finds their means different. One seed tells nothing."""
    means, counts = np.array([arm.mean(metric) for arm in arms]), np.array([len(arm.finished) for arm in arms])
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = np.array([arm.spread(metric) for arm in arms]) ** 2 / counts  # the variance of each mean
        both, shares = np.add.outer(errors, errors), errors**2 / (counts - 1)
        t, freedom = np.abs(np.subtract.outer(means, means)) / np.sqrt(both), both**2 / np.add.outer(shares, shares)
    return np.isinf(t) | (2 * stdtr(freedom, -t) < SIGNIFICANCE)
