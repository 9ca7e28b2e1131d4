"""Look for the choice of switches with the lowest score, trying the likeliest changes first."""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .choice import Choice
from .switches import Switches, variations

Axis = tuple[str, ...]  # switches that are varied together, because neither can be judged while the other is wrong
FIRST_TOKEN_AXES: list[Axis] = [
    ("norm_placement",),
    ("activation",),
    ("embedding_scale",),
    ("norm_type",),
    ("gate_order",),
    ("norms",),
    ("tables", "positions"),
    ("qkv_order", "qkv_layout", "heads", "kv_sharing"),
    ("wiring", "qkv_order"),
]
ATTENTION_AXES: list[Axis] = [
    ("heads", "kv_sharing", "qkv_layout"),
    ("attention_scale",),
    ("qkv_order",),
    ("positions",),
    ("positions", "heads"),  # heads of an odd size cannot rotate
    ("theta",),
    ("qk_norm", "qk_norm_type"),
    ("qk_norm_eps",),
    ("positions", "rotary_size"),  # which features pair up depends on both
    ("embedding_scale",),  # with no table added, a norm can hide it from the first token
]
COMPARED = {"wiring": 6, "rotary_size": 2}  # how many of their options `rivals` gives
EXTRA_CHANGE = 6  # changing one more axis is as unlikely as an option this many times further down its list
STEPS_PER_TRIAL = 20  # bounds the time spent passing over choices that were already tried


def clamp(value: float, limits: tuple[int, int]) -> int:
    return int(min(max(value, limits[0]), limits[1]))


@dataclass
class Search:
    """Scores choices with `measure`, each only once, and moves from one choice to a better one."""

    switches: Switches
    measure: Callable[[Choice], float]
    identity: Callable[[Choice], Hashable] = Choice.identity  # equal for choices that `measure` cannot tell apart
    allows: Callable[[Choice], bool] = Choice.is_possible
    scores: dict[Hashable, float] = field(default_factory=dict)

    def score(self, choice: Choice) -> float:
        if not self.allows(choice):
            return math.inf
        key = self.identity(choice)
        if key not in self.scores:
            value = self.measure(choice)
            self.scores[key] = value if math.isfinite(value) else math.inf
        return self.scores[key]

    def changes(self, centre: Choice, axis: Axis) -> list[dict[str, Any]]:
        """The changes along one axis that each give another model."""
        distinct: dict[Hashable, dict[str, Any]] = {self.identity(centre): {}}
        for changes in variations(self.switches, axis):
            choice = centre.but(**changes)
            if self.allows(choice):
                distinct.setdefault(self.identity(choice), changes)
        return list(distinct.values())[1:]

    def rivals(self, centre: Choice, name: str) -> list[Choice]:
        """The other models that changing one switch gives."""
        changes = self.changes(centre, (name,))
        return [centre.but(**change) for change in changes[: COMPARED.get(name)]]

    def climb(self, choice: Choice, beats: Callable[[Choice, Choice], bool], held: str | None = None) -> Choice:
        """Take the best-scoring single change that `beats` the choice, until none does. `held` is not changed."""
        visited = set()
        while True:
            visited.add(self.identity(choice))
            rivals = sorted((r for n in self.switches if n != held for r in self.rivals(choice, n)), key=self.score)
            better = next((r for r in rivals if self.identity(r) not in visited and beats(r, choice)), None)
            if better is None:
                return choice
            choice = better

    def descend(self, start: Choice, axes: Sequence[Axis], trials: int, gain: float, goal: float = 0.0) -> Choice:
        """Move to any choice that scores under `gain` times the best, until `goal` is met or the trials are spent.

        A chance improvement can lead away from the answer, so every fourth trial stays around the start.
        """
        best, limit = start, len(self.scores) + trials
        around_start, around_best = self._around(start, axes), self._around(start, axes)
        for step in range(1, STEPS_PER_TRIAL * trials):
            if self.score(best) <= goal or len(self.scores) >= limit:
                break
            choice = (next(around_start, None) if step % 4 == 0 else None) or next(around_best, None)
            if choice is None:
                break
            if self.score(choice) < gain * self.score(best):
                best, around_best = choice, self._around(choice, axes)
        return best

    def _around(self, centre: Choice, axes: Sequence[Axis]) -> Iterator[Choice]:
        """Every combination of changes along the axes, likeliest first."""
        options = [[{}, *changes] for axis in axes if (changes := self.changes(centre, axis))]
        queue, seen = [(0, (0,) * len(options))], set()
        while queue:
            _, ranks = heapq.heappop(queue)
            picked = (axis[rank].items() for axis, rank in zip(options, ranks, strict=True))
            yield centre.but(**dict(itertools.chain.from_iterable(picked)))
            for index, axis in enumerate(options):
                further = (*ranks[:index], ranks[index] + 1, *ranks[index + 1 :])
                if further[index] < len(axis) and further not in seen:
                    seen.add(further)
                    heapq.heappush(queue, (math.prod(EXTRA_CHANGE * rank for rank in further if rank), further))
