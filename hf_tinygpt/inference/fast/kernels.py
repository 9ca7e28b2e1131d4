"""Linear layers and attention for inference, by the fastest of PyTorch's routes.

On an AMD processor, MKL multiplies a few rows on one core only, and many rows at half of oneDNN's speed. Everywhere
else the plain route is taken.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Call = Callable[[], Any]

# Measured on an EPYC. Below these, the plain route is as fast.
SPLIT_WEIGHTS = 140_000
FEW_ROWS, ONEDNN_MULTIPLICATIONS = 8, 2**22


@functools.cache
def processor_facts() -> dict[str, Any]:
    """The processor's name and instruction sets. Empty on older releases of PyTorch, which do not tell."""
    return dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}


def _has_mkl_on_amd() -> bool:
    return "AMD" in processor_facts().get("cpu_name", "") and torch.backends.mkl.is_available()


def _is_slow_in_mkl(weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    return plain and weight.is_contiguous() and _has_mkl_on_amd()


def _suits_onednn(rows: int, weight: Tensor) -> bool:
    large = rows > FEW_ROWS and rows * weight.numel() >= ONEDNN_MULTIPLICATIONS
    return large and _is_slow_in_mkl(weight) and torch.backends.mkldnn.is_available()


def _by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()


def linear_into(result: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Call]:
    """Calls that write the layer's output into `result`, from whatever `inputs` then holds. Both are contiguous."""
    outputs, width = weight.shape
    inputs, result = inputs.view(-1, width), result.view(-1, outputs)
    rows, threads = len(inputs), torch.get_num_threads()
    if _suits_onednn(rows, weight):
        return [lambda: result.copy_(_by_onednn(inputs, weight, bias))]
    if _is_slow_in_mkl(weight) and weight.numel() >= SPLIT_WEIGHTS and (rows == 1 or threads > 1):
        return _by_blocks_of_weight(result, inputs, weight, bias, count=max(2, threads))
    columns, multiply, multiply_add = weight.t(), torch.mm, torch.addmm
    if _is_slow_in_mkl(weight) and rows > FEW_ROWS and rows % threads == 0:  # each thread takes some of the rows
        inputs, result = inputs.unflatten(0, (threads, -1)), result.unflatten(0, (threads, -1))
        columns, multiply, multiply_add = columns.expand(threads, -1, -1), torch.bmm, torch.baddbmm  # type: ignore[assignment]
    if bias is None:
        return [functools.partial(multiply, inputs, columns, out=result)]
    return [functools.partial(multiply_add, bias, inputs, columns, out=result)]


def _by_blocks_of_weight(result: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None, count: int) -> list[Call]:
    """A batch of matmuls, which the threads share."""
    (rows, outputs), columns = result.shape, inputs.t()
    whole = outputs - outputs % count
    product = result.t() if rows == 1 else result.new_empty(outputs, rows)
    blocks, block_results = (each[:whole].unflatten(0, (count, whole // count)) for each in (weight, product))
    calls: list[Call] = [functools.partial(torch.bmm, blocks, columns.expand(count, -1, -1), out=block_results)]
    if whole < outputs:
        calls.append(functools.partial(torch.mm, weight[whole:], columns, out=product[whole:]))
    if bias is not None:
        calls.append(functools.partial(torch.add, product.t(), bias, out=result))
    elif rows > 1:
        calls.append(functools.partial(result.copy_, product.t()))
    return calls


def attention_into(
    result: Tensor, length: list[int], query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, scale: float
) -> Call:
    """A call that attends from one new token in each row to the first `length[0]` slots, whatever that then is."""
    attention, enable_gqa = functional.scaled_dot_product_attention, key.shape[1] < query.shape[1]

    def fused() -> None:
        [used] = length
        keys, values = key.narrow(2, 0, used), value.narrow(2, 0, used)
        mask = None if attn_mask is None else attn_mask.narrow(3, 0, used)
        result.copy_(attention(query, keys, values, mask, scale=scale, enable_gqa=enable_gqa))

    if len(query) <= FEW_ROWS or not (_is_slow_in_mkl(key) and value.is_contiguous()):
        return fused

    queries, factor = torch.empty_like(result), query.new_tensor(scale)
    keys, (slots, size) = key.flatten(0, 1).mT, key.shape[2:]
    grouped_queries, values, mixed = queries.view(len(keys), -1, size), value.view(-1, size), result.view(-1, size)
    # For each query head, the rows of `values` that are its slots.
    bags = torch.arange(len(values), dtype=torch.int32).view(-1, slots).repeat_interleave(len(mixed) // len(keys), 0)

    def by_matmuls() -> None:
        [used] = length
        torch.mul(query, factor, out=queries)
        scores = torch.bmm(grouped_queries, keys.narrow(2, 0, used))
        if attn_mask is not None:
            scores.unflatten(0, key.shape[:2]).add_(attn_mask.narrow(3, 0, used))
        # `embedding_bag` is a weighted sum of rows. It beats thin matmuls: tenfold at 3 slots, by a quarter at 250.
        weights = scores.softmax(2).view(-1, used)
        mixed.copy_(functional.embedding_bag(bags[:, :used], values, mode="sum", per_sample_weights=weights))

    return by_matmuls


class _OneDNNLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Trainer leaves a model's `forward` wrapped in autocast, which cannot convert oneDNN's tensors.
        is_plain = func is functional.linear and not kwargs and not torch.is_autocast_enabled("cpu")
        if is_plain and _suits_onednn(args[0].shape[:-1].numel(), args[1]):
            return _by_onednn(*args)
        return func(*args, **kwargs or {})


def fast_linear_layers(rows: int, largest_weight: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Run linear layers on oneDNN if that is faster, for a forward pass over that many tokens without gradients."""
    suits = _suits_onednn(rows, largest_weight) and not torch.is_autocast_enabled("cpu")
    return _OneDNNLinear() if suits else contextlib.nullcontext()
