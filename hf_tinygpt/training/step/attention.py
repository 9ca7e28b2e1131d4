"""Causal attention for training on a CPU, in about half the time of PyTorch's fused kernel."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "hf_tinygpt_cpu_sdpa"
BLOCKS, SMALLEST_BLOCK = 4, 128  # of queries; measured on two cores
LONGEST_BLOCKED = 1024  # tokens; the attention weights are kept, and grow with its square


@contextlib.contextmanager
def suitable_attention(model: PreTrainedModel) -> Iterator[None]:
    fused = model.config._attn_implementation == "sdpa" and model.is_backend_compatible()
    if model.device.type != "cpu" or not fused:
        yield
        return
    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, sdpa_mask)
    model.config._attn_implementation = ATTENTION
    try:
        yield
    finally:
        model.config._attn_implementation = "sdpa"
        for interface in (AttentionInterface, AttentionMaskInterface):  # they have no public way to unregister
            interface._global_mapping.pop(ATTENTION, None)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    length, size = query.shape[2:]
    causal = attention_mask is None and query.shape == key.shape and not kwargs.get("dropout")
    if causal and length <= LONGEST_BLOCKED:
        scaled = query * (kwargs.get("scaling") or size**-0.5)
        # Autocast does not reach the backward pass, and after a QK norm the inputs are in float32.
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else value.dtype
        mixed = _BlockedAttention.apply(*(each.to(dtype).flatten(0, 1) for each in (scaled, key, value)))
        return mixed.unflatten(0, query.shape[:2]).transpose(1, 2), None  # (B, T, H, D)
    with torch.autocast("cpu", enabled=False):  # the fused backward pass is slower in bfloat16
        return sdpa_attention_forward(module, query.float(), key.float(), value.float(), attention_mask, **kwargs)


class _BlockedAttention(torch.autograd.Function):
    """Takes a block of queries at a time, so that the keys after it cost nothing. Each input is (B x H, T, D)."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.block = block = max(SMALLEST_BLOCK, query.shape[1] // BLOCKS)
        future, mixed = query.new_full((block, block), -math.inf).triu_(1), []
        saved: list[Tensor] = []
        for index, queries in enumerate(query.split(block, 1)):
            start, count = index * block, queries.shape[1]
            queries, keys, values = (
                each.contiguous() for each in (queries, key[:, : start + count], value[:, : start + count])
            )
            scores = queries @ keys.mT
            scores[:, :, start:] += future[:count, :count]
            weights = scores.softmax(-1)
            mixed.append(weights @ values)
            saved += queries, keys, values, weights
        context.save_for_backward(*saved)
        return torch.cat(mixed, 1)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        saved, to_queries = context.saved_tensors, []
        to_key, to_value = torch.zeros_like(saved[-3]), torch.zeros_like(saved[-2])
        for index, to_mixed in enumerate(each.contiguous() for each in upstream.split(context.block, 1)):
            queries, keys, values, weights = saved[4 * index : 4 * index + 4]
            to_scores = torch.ops.aten._softmax_backward_data(to_mixed @ values.mT, weights, -1, weights.dtype)
            to_queries.append(to_scores @ keys)
            to_key[:, : keys.shape[1]] += to_scores.mT @ queries
            to_value[:, : keys.shape[1]] += weights.mT @ to_mixed
        return torch.cat(to_queries, 1), to_key, to_value
