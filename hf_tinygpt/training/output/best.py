"""The best weights of a run.

In mid-run the weights are noisy, since the learning rate is high. Their running average is about as good as a run that
had ended there, so that is what is scored and kept.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...evaluation.scoring import Score

AVERAGE_EVERY = 4  # steps
AVERAGED_SHARE = 0.125  # of the steps so far


class BestWeights:
    def __init__(self, parameters: list[Tensor], state: dict[str, Any], every: int = AVERAGE_EVERY) -> None:
        """`state` is a checkpoint's, or empty. The average is updated once in `every` steps."""
        self.parameters, self.every = parameters, every
        self.average = [parameter.detach().clone() for parameter in parameters]
        self.best: list[Tensor] = state.get("best", [])
        self.loss, self.step = state.get("loss", math.inf), state.get("step", 0)
        if state:
            copy_into(self.average, state["average"])

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        if step % self.every == 0:
            for average, parameter in zip(self.average, self.parameters, strict=True):
                average.lerp_(parameter, self.every / (self.every + AVERAGED_SHARE * step))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model the averaged weights, until the block ends."""
        own = [parameter.data for parameter in self.parameters]
        try:
            for parameter, average in zip(self.parameters, self.average, strict=True):
                parameter.data = average
            yield
        finally:
            for parameter, data in zip(self.parameters, own, strict=True):
                parameter.data = data

    def keep_if_best(self, loss: float, step: int) -> None:
        if loss <= self.loss:
            self.best.clear()
            self.best, self.loss, self.step = [parameter.detach().clone() for parameter in self.parameters], loss, step

    def restore(self) -> None:
        copy_into(self.parameters, self.best)

    def state(self) -> dict[str, Any]:
        return {"average": self.average, "best": self.best, "loss": self.loss, "step": self.step}


@torch.no_grad()
def copy_into(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@dataclass
class Trained:
    """The best weights of a finished round."""

    weights: dict[str, Tensor]
    step: int
    score: Score  # on the validation text
    votes: int = 1  # the models that were trained from scratch to make it
    gain: float = math.inf  # the share by which its round lowered the run's validation loss


def best_of(models: list[Trained]) -> Trained:
    return min(models, key=lambda model: model.score.loss)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.named_parameters()}


@torch.no_grad()
def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name])
