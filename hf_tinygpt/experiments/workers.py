"""Train a sweep's runs side by side: in processes of our own, or on the user's executor."""

import contextlib
import gc
import os
import pickle
import queue
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import loky
import psutil
import torch
from tqdm import tqdm

from .. import registration  # noqa: F401  # a worker of the command has not imported it
from ..runtime.errors import InputError
from ..training.api import run_training
from ..training.options import TrainOptions
from ..training.output.saving import Diverged
from ..training.plan.model_config import matrix_parameters
from ..training.plan.prepare import Tokenized
from ..training.plan.sizing import Plan
from ..training.step.memory import free_memory, training_bytes

SMALL_PARAMETERS = 10_000_000  # a larger model makes good use of all the cores by itself
PROCESS_BYTES = 500_000_000  # for the libraries
# A run takes over its process's random state and thread count, so an executor's threads must take turns.
_ONE_AT_A_TIME = threading.Lock()

Ending = tuple[str, str]  # finished, diverged, refused or failed; and why


@dataclass(frozen=True, eq=False)
class Job:
    options: TrainOptions
    tokens: Path  # a pickle that this same command wrote, so that a thousand jobs do not each carry a copy


class Need(NamedTuple):
    parameters: int
    memory: int  # bytes

    @classmethod
    def of(cls, plan: Plan, tokenized: Tokenized, device: torch.device) -> "Need":
        base, row = tokenized.base, tokenized.tokens.longest_row(plan)
        config: Any = base.model.config if base else plan.config
        weights = base.model.num_parameters() if base else matrix_parameters(config)
        return cls(weights, PROCESS_BYTES + training_bytes(config, weights, plan.batch_size, row, device))


def choose_threads(needs: list[Need], jobs: int | None, is_local: bool) -> int:
    """The same for all runs, since they change the rounding and the speed."""
    is_small = max(need.parameters for need in needs) < SMALL_PARAMETERS
    return 1 if is_small or not is_local else max(1, loky.cpu_count() // (jobs or 1))


def choose_slots(needs: list[Need], jobs: int | None, threads: int, device: torch.device) -> list[dict[str, str]]:
    """The environment variables of each process: one for each GPU, or for each core as far as memory allows."""
    environment = {"OMP_NUM_THREADS": str(threads)}
    if device.type == "cuda":
        visible, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
        gpus = visible.split(",") if visible else list(map(str, range(count)))
        return [environment | {"CUDA_VISIBLE_DEVICES": gpus[slot % count]} for slot in range(jobs or count)]
    fitting = min(loky.cpu_count() // threads, free_memory(device) // max(need.memory for need in needs))
    return [environment] * (jobs or (max(1, fitting) if device.type == "cpu" else 1))


def train_job(job: Job) -> Ending:
    try:
        with _ONE_AT_A_TIME, job.tokens.open("rb") as file:
            run_training(None, None, job.options, tokenized=pickle.load(file))
    except Diverged as error:
        return "diverged", f"the loss was NaN at step {error.step:,}."
    except InputError as error:
        return "refused", str(error)
    except Exception as error:  # one run's trouble must not end the others
        return _failure(error)
    return "finished", ""


def _failure(error: BaseException) -> Ending:
    return "failed", f"{type(error).__name__}: {' '.join(str(error).split())}"


def train_all(jobs: list[Job], executor: Executor | None, slots: list[dict[str, str]]) -> Iterator[tuple[Job, Ending]]:
    """Each job as it ends. Without an executor there is a process for each slot, with those environment variables."""
    if executor is None and min(len(slots), len(jobs)) <= 1:
        yield from ((job, train_job(job)) for job in jobs)
        return
    with contextlib.nullcontext(executor) if executor else _Processes(slots[: len(jobs)]) as pool:
        futures = {pool.submit(train_job, job): job for job in jobs}
        try:
            for future in as_completed(futures):
                error = CancelledError("The executor cancelled it.") if future.cancelled() else future.exception()
                yield futures[future], _failure(error) if error else future.result()
        finally:
            for future in futures:
                future.cancel()


class _Processes(ThreadPoolExecutor):
    """A pool of one process for each slot, so that a process that dies takes only its own run with it.

    They are loky's, which unlike Python's own do not run the user's script again, and so need no `__main__` guard.
    """

    def __init__(self, slots: list[dict[str, str]]) -> None:
        super().__init__(len(slots))
        self.slots, self.pools, self.is_closing = slots, [_start(each) for each in slots], False
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(len(slots)):
            self.free.put(slot)

    def submit(self, function: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return super().submit(self._in_a_process, function, *arguments)

    def _in_a_process(self, function: Any, job: Job) -> Any:
        slot = self.free.get()
        try:
            return self.pools[slot].submit(function, job).result()
        except loky.BrokenProcessPool:
            if not self.is_closing:
                self.pools[slot] = _start(self.slots[slot])
            raise RuntimeError("Its process died, perhaps for lack of memory. Lower --jobs.") from None
        finally:
            self.free.put(slot)

    def __exit__(self, *details: Any) -> None:
        self.is_closing = True
        for pool in self.pools:  # an unfinished run has its checkpoints
            pool.shutdown(kill_workers=True)
        self.shutdown(cancel_futures=True)


def _start(environment: dict[str, str]) -> Any:
    # Garbage collection would add a quarter to the imports, so it waits for `_follow_parent`, which is the first task.
    pool = loky.ProcessPoolExecutor(1, initializer=gc.disable, env=environment)
    pool.submit(_follow_parent, os.getpid())
    return pool


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the sweep, and end if it is killed: an orphan would keep its run's folder locked."""

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    gc.freeze()  # collections would keep walking the libraries' objects
    gc.enable()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leave behind
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
