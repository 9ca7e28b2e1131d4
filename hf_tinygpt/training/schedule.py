"""A run's rounds, and the learning rate in each: a short warm-up, a plateau, then a straight line down to zero."""

import re
from dataclasses import dataclass, field
from typing import Self

DEFAULT_LR = 0.02  # Muon's peak; tuned on Shakespeare, at width 128
# Both tuned on Shakespeare at 400 steps.
WARMUP_STEPS = 10
PLATEAU_SHARE = 0.4
LONG_ADDITION = 1.5  # times the steps so far; a shorter one cannot make up for a return to the peak


@dataclass
class Schedule:
    """Maps a step to a multiple of the peak learning rate.

    Each leg `(start, end)` heads from the value at step `start` towards zero at step `end`, until the next leg takes
    over. A timed run adds a leg whenever it changes its plan, so the list replays it exactly.
    """

    legs: list[tuple[int, int]] = field(default_factory=list)
    first: int = 0  # the step at which it warms up

    @classmethod
    def for_steps(cls, end: int, first: int = 0) -> Self:
        """From step `first` to `end`. A short addition to a run joins the course of a run of that whole length."""
        origin = first if end >= LONG_ADDITION * first else 0
        return cls([(origin + int(PLATEAU_SHARE * (end - origin)), end)], first)

    @classmethod
    def parse(cls, text: str, first: int = 0) -> Self:
        """The inverse of `str`."""
        if not re.fullmatch(r"\d+:\d+(,\d+:\d+)*", text):
            raise ValueError("pairs START:END separated by commas, such as 400:1000")
        legs = [(int(start), int(end)) for start, end in (leg.split(":") for leg in text.split(","))]
        starts = [start for start, _ in legs]
        if starts != sorted(set(starts)) or any(start >= end for start, end in legs):
            raise ValueError("pairs START:END with each START below its END, and above the START before it")
        return cls(legs, first)

    def __str__(self) -> str:
        return ",".join(f"{start}:{end}" for start, end in self.legs)

    def __call__(self, step: int) -> float:
        level, until = 1.0, step
        for start, end in reversed(self.legs):
            if start < until:
                level *= max(0, end - until) / (end - start)
                until = start
        return level * min(1.0, (step - self.first + 1) / WARMUP_STEPS)


@dataclass
class Round:
    """A stretch of steps with a schedule and an optimizer of its own. Most runs have one.

    `new` starts from untrained weights. `more` goes on from the best model so far. `student` does too, and learns from
    all the models so far, which then give way to it.
    """

    kind: str
    schedule: Schedule
    end: int  # the last step; a timed run may end sooner
    weight_decay: float | None = None  # None is the plan's

    @property
    def first(self) -> int:
        return self.schedule.first


def write_rounds(rounds: list[Round]) -> str:
    """As `--schedule` takes them: `400:1000`, or with a second round `400:1000/more@1000x0.2=1400:2000`."""
    starts = ["", *(f"/{each.kind}@{each.first}x{each.weight_decay!r}=" for each in rounds[1:])]
    # One without legs was cut off before its learning rate began to fall.
    legs = (str(each.schedule) or f"{each.end}:{each.end + 1}" for each in rounds)
    return "".join(start + text for start, text in zip(starts, legs, strict=True))


def read_rounds(text: str, steps: int) -> list[Round]:
    """The inverse of `write_rounds`, for a run of so many steps."""
    first, *later = text.split("/")
    rounds = [Round("new", Schedule.parse(first), steps)]
    for part in later:
        found = re.fullmatch(r"(new|more|student)@(\d+)x(\d+\.?\d*(?:e-\d+)?)=(.*)", part)
        if not found or not rounds[-1].first < int(found[2]) < steps:
            raise ValueError("followed by later rounds in order, each within --steps, as in /more@1000x0.2=1400:2000")
        rounds[-1].end = int(found[2])
        rounds.append(Round(found[1], Schedule.parse(found[4], int(found[2])), steps, float(found[3])))
    return rounds
