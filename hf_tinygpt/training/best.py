"""The best weights of a run.

In mid-run the weights are noisy, since the rate is high. Their running average is about as good as a run that had
ended there, so that is what is scored and kept.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

AVERAGE_EVERY = 4  # steps
AVERAGED_SHARE = 0.125  # of the steps so far


class BestWeights:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.average = [parameter.detach().clone() for parameter in parameters]
        self.best: list[Tensor] = []
        self.loss, self.step = math.inf, 0

    @torch.no_grad()
    def follow(self, step: int) -> None:
        if step % AVERAGE_EVERY == 0:
            for average, parameter in zip(self.average, self.parameters, strict=True):
                average.lerp_(parameter, AVERAGE_EVERY / (AVERAGE_EVERY + AVERAGED_SHARE * step))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile the model has the averaged weights."""
        own = [parameter.data for parameter in self.parameters]
        try:
            for parameter, average in zip(self.parameters, self.average, strict=True):
                parameter.data = average
            yield
        finally:
            for parameter, data in zip(self.parameters, own, strict=True):
                parameter.data = data

    def offer(self, loss: float, step: int) -> None:
        """Keep the model's present weights, if that loss is the lowest yet."""
        if loss <= self.loss:
            self.best.clear()
            self.best, self.loss, self.step = [parameter.detach().clone() for parameter in self.parameters], loss, step

    def restore(self) -> None:
        copy_into(self.parameters, self.best)

    def state(self) -> dict[str, Any]:
        return {"average": self.average, "best": self.best, "loss": self.loss, "step": self.step}

    def load(self, state: dict[str, Any]) -> None:
        copy_into(self.average, state["average"])
        self.best, self.loss, self.step = state["best"], state["loss"], state["step"]


@torch.no_grad()
def copy_into(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
