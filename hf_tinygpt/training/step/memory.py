"""A run's memory: refuse what cannot fit before it is tried, and reuse what each step frees."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ...runtime.errors import InputError
from ...runtime.terminal import format_size
from ..plan.sizing import Plan
from .attention import LONGEST_BLOCKED
from .processes import Processes

COPIES_OF_A_TRAINED_WEIGHT = 5  # its gradient, two for the optimizer, its average and its best
HEAP_BLOCK = 2**24  # bytes; glibc takes up to twice that from its heap


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()  # an earlier run's optimizer may be garbage that still holds memory
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    limits = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError, RuntimeError):  # on Windows it needs performance counters, which can be off
        limits[0] += psutil.swap_memory().free
    # A container's limit and `ulimit -v` can be far below the machine's memory.
    process = psutil.Process()
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()) - process.memory_info().rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(limit - process.memory_info().vms)
    return max(0, min(limits))


def _model_bytes(weights: int, copies: int, trained_copies: int) -> int:
    return 4 * weights * (copies + COPIES_OF_A_TRAINED_WEIGHT * trained_copies)


def _batch_bytes(config: PreTrainedConfig, rows: int, context: int, device: torch.device) -> int:
    sizes = config.get_text_config()
    width = sizes.hidden_size
    mlp = getattr(sizes, "intermediate_size", None)
    per_layer = 10 * width + 2 * (4 * width if mlp is None else mlp)
    if device.type == "cpu":  # attention weights: three whole maps with dropout, or else half of one
        has_dropout = any(getattr(sizes, name, None) for name in ("attention_dropout", "attn_pdrop"))
        kept = 3 * context if has_dropout else min(context, LONGEST_BLOCKED) // 2
        per_layer += getattr(sizes, "num_attention_heads", 1) * kept
    return 4 * rows * context * (sizes.num_hidden_layers * per_layer + 3 * sizes.vocab_size)


def training_bytes(config: PreTrainedConfig, weights: int, rows: int, context: int, device: torch.device) -> int:
    """Roughly what one process needs to train all the weights."""
    return _model_bytes(weights, copies=1, trained_copies=1) + _batch_bytes(config, rows, context, device)


def check_memory(
    config: PreTrainedConfig, weights: int, plan: Plan, context: int, processes: Processes, loaded: bool = False
) -> None:
    """Refuse a run that cannot fit. `loaded` says that the model is in the CPU's memory already."""
    device = processes.device
    copies = processes.count if device.type == "cpu" else 1  # of the model, in one memory
    rows = plan.batch_size * copies // processes.count
    new_copies = copies - (loaded and device.type == "cpu")
    for_model = _model_bytes(weights, new_copies, trained_copies=0 if plan.lora_rank else copies)
    for_batch = _batch_bytes(config, rows, context, device)
    if for_model + for_batch > (free := free_memory(device)):
        fix = "Lower --batch-size or --context" if for_model < free else "Use a smaller model, or --lora for a base"
        raise InputError(
            f"Training needs about {format_size(for_model + for_batch)} of memory ({format_size(for_model)} for the "
            f"model, {format_size(for_batch)} for a batch of {rows:,} x {context:,} tokens), and {format_size(free)} "
            f"is free on {device.type}. {fix}."
        )


@contextlib.contextmanager
def reusing_freed_memory(model: PreTrainedModel, rows: int, context: int) -> Iterator[None]:
    """Stop glibc from returning each step's activations to the system: page faults would take a third of the time.

    It returns only the top of its heap. So grow the heap, hold the top block, and free the rest for the steps to use.
    Pages cost no memory until they are used. `mallopt` would do too, but it cannot be undone.
    """
    glibc = ctypes.CDLL(None) if sys.platform == "linux" and model.device.type == "cpu" else None
    if glibc is None or not hasattr(glibc, "gnu_get_libc_version"):
        yield
        return
    glibc.malloc.restype, glibc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    needed = _batch_bytes(model.config, rows, context, model.device) + 4 * model.get_memory_footprint()
    count = 4 + min(3 * needed, free_memory(model.device) // 2) // HEAP_BLOCK
    glibc.free(glibc.malloc(HEAP_BLOCK))  # after that, blocks of this size come from the heap
    *below, top = sorted(glibc.malloc(HEAP_BLOCK) or 0 for _ in range(count))
    for block in below:
        glibc.free(block)
    try:
        yield
    finally:
        glibc.free(top)
        glibc.malloc_trim(0)
