"""The processes of one run under torchrun or `accelerate launch`. The first decides and writes; all of them train."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import TypeVar, cast

import torch
from accelerate import Accelerator, state, utils

from ...runtime.errors import InputError

Value = TypeVar("Value")
PATIENCE = datetime.timedelta(hours=2)  # the others wait while the first one tokenizes


class Processes:
    """Without a launcher there is one process, and it is the first."""

    def __init__(self, device: torch.device) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", "1"))
        self.rank, self.device = 0, device
        if self.count == 1:
            return
        if device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count():
            raise InputError(
                f"There are {os.environ['LOCAL_WORLD_SIZE']} processes for {torch.cuda.device_count()} GPUs. "
                "Start one for each GPU, or add --device cpu."
            )
        if not torch.distributed.is_initialized():
            atexit.register(_leave)
        # Apple's GPU cannot be shared.
        own = state.PartialState(cpu=device.type != "cuda", timeout=PATIENCE)
        self.rank, self.device = own.process_index, torch.device(own.device if device.type == "cuda" else "cpu")

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def own_rows(self, step: int, batch_size: int) -> range:
        """The rows of the dataset that this process trains on, out of that step's batch."""
        rows = batch_size // self.count
        return range(first := step * batch_size + self.rank * rows, first + rows)

    def broadcast(self, value: Value) -> Value:
        """The first process's value. The others get a copy."""
        shared = [value if self.is_first else None]
        if self.count > 1:
            torch.distributed.broadcast_object_list(shared)
        if self.is_first:
            return value
        if isinstance(shared[0], Exception):
            raise shared[0]
        return cast(Value, shared[0])

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """For a block that ends in `broadcast`: an error in the first process is raised in the others too."""
        try:
            yield
        except (InputError, OSError) as error:
            if self.is_first:
                self.broadcast(error)
            raise

    def share(self, tensors: list[torch.Tensor]) -> None:
        """Give each process the first one's values."""
        for tensor in tensors if self.count > 1 else ():
            torch.distributed.broadcast(tensor.detach(), src=0)


def plain_accelerator(device: torch.device) -> Accelerator:
    """An Accelerator that ignores `accelerate config`: the plan decides precision, compiling and the batch."""
    return Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="no",
        dynamo_backend="no",
        gradient_accumulation_plugin=utils.GradientAccumulationPlugin(num_steps=1),
    )


@contextlib.contextmanager
def own_accelerate_state() -> Iterator[None]:
    """Set Accelerate's global state aside, and put it and the environment back afterwards.

    The first `Accelerator` fixes the device and precision for all later ones, such as those of the caller's Trainer.
    """
    kinds = state.PartialState, state.AcceleratorState, state.GradientState
    states = [kind._shared_state for kind in kinds]
    saved, environment = [dict(each) for each in states], dict(os.environ)
    for each in states:
        each.clear()
    try:
        yield
    finally:
        for each, content in zip(states, saved, strict=True):
            each.clear()
            each.update(content)
        for name in os.environ.keys() - environment:
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())


def is_first_process() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) == 1 or int(os.environ.get("RANK", "0")) == 0


def _leave() -> None:
    with contextlib.suppress(AssertionError, ValueError):  # the user's script has left already
        torch.distributed.destroy_process_group()
