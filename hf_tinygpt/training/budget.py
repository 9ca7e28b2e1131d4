"""Fit a run to a time budget: the clock, the machine's speed, and the pacing of the schedule."""

import bisect
import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..runtime.terminal import say
from .schedule import PLATEAU_SHARE, WARMUP_STEPS, Schedule
from .step.precision import DTYPES

TARGET_SHARE = 0.97  # of the budget, which leaves room for drift that is too small to change the plan
DRIFT_OF_BUDGET = 0.02
DRIFT_OF_TIME_LEFT = 0.15  # early on, the machine's noise has time to average out
PROBE_SECONDS = 0.02
LARGER_PROBE = 8
TIMED_BLOCKS, FEWEST_TIMED_STEPS = 5, 15
TIMED_SHARE = 0.07  # of the budget, at most
SHORTEST_SLEEP_SECONDS, SHORTEST_SLEEP_SHARE = 2.0, 0.1  # of the budget
BUSY_SHARE = 0.1  # of a core; a process that used less was standing still


class Clock:
    """A run's time so far.

    A sleep that outlasts the budget is not counted: the run is late anyway, and would end half trained. On Linux and
    macOS, `perf_counter` itself stops while the machine sleeps, but not for Ctrl-Z. On Windows it never stops.
    """

    def __init__(self, started: float, budget: float | None, grace: float = 0.0) -> None:
        self.started = started  # by `time.perf_counter`
        self.budget = budget  # seconds; None for a run by steps
        self.grace = grace  # seconds that the run may add to its budget
        self._shortest_sleep = max(SHORTEST_SLEEP_SECONDS, SHORTEST_SLEEP_SHARE * (budget or 0))
        self._last_read = time.perf_counter(), time.process_time()

    def elapsed(self) -> float:
        before, work_before = self._last_read
        now, work = self._last_read = time.perf_counter(), time.process_time()
        gap = now - before
        slept = gap > self._shortest_sleep and work - work_before < BUSY_SHARE * gap
        if slept and self.budget and before - self.started < self.budget + self.grace < now - self.started:
            say(f"Warning: the run stood still for {gap:,.0f} s, past the end of its budget. That time is not counted.")
            self.started += gap
            self._shortest_sleep *= 2  # so that a run still ends if every step is one long wait
        return now - self.started

    def left(self) -> float:
        return float("inf") if self.budget is None else TARGET_SHARE * self.budget + self.grace - self.elapsed()

    def set_elapsed(self, seconds: float) -> None:
        self._last_read = time.perf_counter(), time.process_time()
        self.started = self._last_read[0] - seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self.elapsed()
        yield
        self.set_elapsed(before)


class StoppedClock(Clock):
    """A clock that stays at 0, for planning a sweep's runs: each will have the whole budget."""

    def __init__(self, budget: float | None) -> None:
        super().__init__(0.0, budget)

    def elapsed(self) -> float:
        return 0.0


@dataclass(frozen=True)
class Speed:
    """What a device computes in one second."""

    flops: float  # in matmuls
    elements: float  # of float32 tensors, added
    growth: float = 1.0  # of `flops`, with matmuls `LARGER_PROBE` times as large: a small one leaves most cores idle
    probed: float = 8.0 * 1024 * 128**2  # the flops of the matmul that was timed

    def flops_at(self, tokens: int, width: int) -> float:
        """The speed of matmuls in a model of that width, with that many tokens in a step."""
        return self.flops * self.growth ** min(1.5, max(0, math.log(8 * tokens * width**2 / self.probed, LARGER_PROBE)))


def measure_speed(device: torch.device, precision: str, processes: int = 1) -> Speed:
    """Time a few operations, on tensors shaped like those of a model that suits the device."""

    def flops(tokens: int, width: int) -> float:
        shapes = (tokens, width), (width, 4 * width)
        inputs, weight = (torch.ones(shape, device=device, dtype=DTYPES[precision]) for shape in shapes)
        return processes * 8 * tokens * width**2 / _seconds(lambda: inputs @ weight)

    tokens, width = (1024, 128) if device.type == "cpu" else (8192, 384)
    first, second, total = torch.ones(3, tokens, 4 * width, device=device)
    elements = processes * total.numel() / _seconds(lambda: torch.add(first, second, out=total))
    small, large = flops(tokens, width), flops(2 * tokens, 2 * width)
    return Speed(small, elements, max(1.0, large / small), 8 * tokens * width**2)


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    timings: list[float] = []
    while len(timings) < 3 or sum(timings[1:]) < PROBE_SECONDS:  # the first call starts threads or a GPU context
        start = time.perf_counter()
        work()[0, 0].item()  # reading a value waits for a GPU to finish
        timings.append(time.perf_counter() - start)
    return sorted(timings)[len(timings) // 4]


class Pacer:
    """Decides, from the times of the steps so far, when the learning rate starts to fall and when the run ends."""

    def __init__(
        self, clock: Clock, max_steps: int, closing_steps: float, closing_seconds: float, schedule: Schedule
    ) -> None:
        """Scoring and saving will take as long as `closing_steps` training steps, plus `closing_seconds`.

        It adds its legs to `schedule`.
        """
        self.clock = clock
        self.max_steps = max_steps
        self.closing_steps = closing_steps
        self.closing_seconds = closing_seconds
        self.schedule = schedule
        self.first_step, self.end = 0, max_steps
        self._times: list[float] = []

    def start(self, first_step: int, end: int) -> None:
        self.first_step, self.end = first_step, end
        self._times = [self.clock.elapsed()]

    def step_done(self) -> int:
        """Note that a step has ended, and plan again. Returns the last step, as the plan now stands."""
        self._times.append(self.clock.elapsed())
        timed = len(self._times) - 1
        step = self.first_step + timed
        if timed < min(WARMUP_STEPS, self.first_step, self.end - step) and self.clock.left() > 0:
            return self.end  # the plan of a resumed run, or of a later round, rests on more steps than these
        step_seconds = max(1e-9, self._step_seconds())
        left = self.clock.left() - self.closing_seconds - self.closing_steps * step_seconds
        reachable = min(self.max_steps, step + max(0, int(left / step_seconds)))
        if step == 1 and self.clock.left() > 0:
            reachable = max(reachable, min(2, self.max_steps))  # one step says too little to give up on

        falling, first = bool(self.schedule.legs), self.schedule.first
        drift = abs(reachable - self.end) * step_seconds
        tolerance = max(DRIFT_OF_BUDGET * (self.clock.budget or 0), DRIFT_OF_TIME_LEFT * left)
        overdue = left < -tolerance
        if not falling or ((drift > tolerance or overdue) and step < self.end):
            self.end = reachable
            if step < reachable and (falling or step - first >= max(2, PLATEAU_SHARE * (reachable - first))):
                self.schedule.legs.append((step, reachable))
        return self.end

    def _step_seconds(self) -> float:
        """The median, over a few blocks of recent steps, of a block's mean.

        A stall or the slow first step falls in one block and is ignored. A lasting slowdown soon fills most of them.
        """
        times, steps = self._times, len(self._times) - 1
        span = min((times[-1] - times[0]) / 4, TIMED_SHARE * (self.clock.budget or 0))
        recent = min(steps, max(FEWEST_TIMED_STEPS, steps - bisect.bisect(times, times[-1] - span)))
        edges = sorted({steps - recent * block // TIMED_BLOCKS for block in range(TIMED_BLOCKS + 1)})
        median = statistics.median_low((times[b] - times[a]) / (b - a) for a, b in itertools.pairwise(edges))
        # Several slow steps in a row are a slowdown too, which a run of few steps must follow at once.
        return max(median, min(b - a for a, b in itertools.pairwise(times[-1 - TIMED_BLOCKS :])))
