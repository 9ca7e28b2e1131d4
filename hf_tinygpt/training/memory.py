"""Refuse a model or a batch that cannot fit in memory, before it is tried."""

import contextlib
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedConfig

from ..errors import InputError
from ..terminal import format_size

COPIES_OF_A_TRAINED_WEIGHT = 5  # its gradient, two for the optimizer, its average and its best


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [psutil.virtual_memory().available + psutil.swap_memory().free]
    # A container's limit and `ulimit -v` can be far below the machine's memory.
    process = psutil.Process()
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()) - process.memory_info().rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(limit - process.memory_info().vms)
    return max(0, min(limits))


def check_memory(
    config: PreTrainedConfig, new_weights: int, trained_weights: int, rows: int, context: int, device: torch.device
) -> None:
    """`rows` of `context` tokens are on `device` at once. `new_weights` are not on it yet."""
    sizes = config.get_text_config()
    width = sizes.hidden_size
    per_layer = 10 * width + 2 * (getattr(sizes, "intermediate_size", None) or 4 * width)
    if device.type == "cpu" and any(getattr(sizes, name, None) for name in ("attention_dropout", "attn_pdrop")):
        per_layer += 3 * getattr(sizes, "num_attention_heads", 1) * context  # with dropout, whole maps are kept
    for_model = 4 * (new_weights + COPIES_OF_A_TRAINED_WEIGHT * trained_weights)
    for_batch = 4 * rows * context * (sizes.num_hidden_layers * per_layer + 3 * sizes.vocab_size)
    if for_model + for_batch > (free := free_memory(device)):
        fix = "Lower --batch-size or --context" if for_model < free else "Use a smaller model, or --lora for a base"
        raise InputError(
            f"Training needs about {format_size(for_model + for_batch)} of memory ({format_size(for_model)} for the "
            f"model, {format_size(for_batch)} for a batch of {rows:,} x {context:,} tokens), and {format_size(free)} "
            f"is free on {device.type}. {fix}."
        )
