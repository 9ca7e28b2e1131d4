"""Where a run works: its clock, processes and files. Each of the three stages takes a `Run`."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from ..runtime.devices import choose_device, free_threads, own_randomness, using_threads
from ..runtime.errors import InputError
from ..runtime.terminal import say
from ..storage import layout
from ..storage.folder import OutputFolder
from .budget import Clock, Speed, measure_speed
from .options import TrainOptions
from .output.interruption import Interruption
from .plan.sizing import Compute
from .step.precision import choose_precision
from .step.processes import Processes, own_accelerate_state


class Run:
    def __init__(self, options: TrainOptions, clock: Clock, folder: OutputFolder) -> None:
        self.options, self.clock, self.folder = options, clock, folder
        self.processes = Processes(choose_device(options.device))
        # Whether it saves under `unfinished` until it ends: half a run must not replace a finished model or its base.
        self.saves_aside = False
        self.interruption = Interruption(wanted=bool(options.out))
        if options.batch_size and options.batch_size % (count := self.processes.count):
            raise InputError(
                f"--batch-size {options.batch_size} is shared by {count} processes. Give a multiple of that."
            )

    def tell(self, message: str) -> None:
        """Print a message that `--quiet` hides."""
        if not self.options.quiet:
            say(message)

    @property
    def metrics_file(self) -> Path:
        return (self.folder.unfinished if self.saves_aside else self.folder.private) / layout.METRICS

    @property
    def snapshots(self) -> Path:
        return self.metrics_file.with_name(layout.SNAPSHOTS)

    @functools.cached_property
    def precision(self) -> str:
        return choose_precision(self.options.precision, self.processes.device, timed=bool(self.clock.budget))

    @functools.cached_property
    def _speed(self) -> Speed:
        return measure_speed(self.processes.device, self.precision, self.processes.count)

    def compute_left(self) -> Compute | None:
        """None for a run by steps, which must not depend on the machine."""
        return Compute(speed=self._speed, seconds=self.clock.left()) if self.clock.budget else None


@contextlib.contextmanager
def open_run(options: TrainOptions, clock: Clock | None = None) -> Iterator[Run]:
    """Set this process up for training, and put it back as it was afterwards. Without `out`, files are temporary."""
    clock = clock or Clock(time.perf_counter(), options.seconds)
    with own_accelerate_state(), using_threads(torch.get_num_threads()), contextlib.ExitStack() as stack:
        out = options.out or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        run = Run(options, clock, OutputFolder(out))
        if options.threads or (clock.budget and run.processes.count == 1):
            torch.set_num_threads(options.threads or free_threads())
        # `inference_mode(False)` also turns gradients on, whatever the caller has set.
        with own_randomness(run.processes.device), torch.inference_mode(False):
            yield run
