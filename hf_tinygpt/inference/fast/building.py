"""Trace one decoding step from the model's own modules, rewrite the graph for a single token, and compile it.

Shapes are as in modeling_tinygpt.py.
"""

import contextlib
import functools
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package, inductor_prims
from torch._inductor.codegen import common
from torch._inductor.codegen.cpp_wrapper_cpu_array_ref import CppWrapperCpuArrayRef
from torch._inductor.cpp_builder import get_cpp_compiler

from ...runtime.terminal import say
from .kv_cache import next_logits

aten = torch.ops.aten


class _Decoding(nn.ModuleDict):
    def forward(self, *arguments: Any) -> Tensor:
        return next_logits(self["model"], *arguments)


class _WithWeightsAsInputs(nn.Module):
    def __init__(self, model: nn.Module, weight_names: list[str]) -> None:
        super().__init__()
        self.names = [f"model.{name}" for name in weight_names]
        self.call = functools.partial(torch.func.functional_call, _Decoding({"model": model}))  # not a submodule

    def forward(self, ruler: Tensor, tokens: Tensor, positions: Tensor, rest: list[Tensor]) -> Tensor:
        kv_cache, weights = rest[: -len(self.names)], rest[-len(self.names) :]
        return self.call(
            dict(zip(self.names, weights, strict=True)), (kv_cache, tokens, positions, ruler.shape[0], False)
        )


def _stored(tensor: Tensor) -> Tensor:
    """Make the compiler store the tensor. It would otherwise compute it again for each row that it multiplies."""
    return inductor_prims.force_stride_order(tensor, torch.empty(tensor.shape, device="meta").stride())


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer as a multiply and a sum. For one token, a BLAS call costs more and cannot be fused."""
    outputs = (_stored(inputs).unsqueeze(-2) * weight).sum(-1)
    return outputs if bias is None else outputs + bias


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: float, enable_gqa: bool = False) -> Tensor:
    if query.shape[2] != 1 or any(isinstance(each, Tensor) or each for each in rest):
        raise NotImplementedError("compiled attention takes one query, with no mask, dropout or is_causal.")
    groups = _stored(query * scale).unflatten(1, (key.shape[1], -1))  # (1, G, H / G, 1, D)
    scores = (groups * key.unsqueeze(2)).sum(-1, keepdim=True)  # (1, G, H / G, S, 1)
    weights = (scores - scores.amax(-2, keepdim=True)).exp()
    return ((weights * value.unsqueeze(2)).sum(-2, keepdim=True) / weights.sum(-2, keepdim=True)).flatten(1, 2)


def _write_slot(cache: Tensor, dimension: int, slots: Tensor, new: Tensor) -> Tensor:
    """A scatter into the KV cache as `index_put`, which the compiler does in place and not on a copy."""
    if (cache.ndim, dimension) != (4, 2) or slots.shape[2] != 1:
        raise NotImplementedError("compiled code scatters only into the KV cache.")
    return aten.index_put(cache, [None] * dimension + [slots[0, 0, :, 0]], new)


REWRITES: dict[Any, Any] = {
    aten.linear.default: _linear,
    aten.scaled_dot_product_attention.default: _attention,
    aten.scatter.src: _write_slot,
}


def build(model: Any, weight_names: list[str], inputs: list[Tensor], threads: int, file: Path) -> None:
    """The program takes a tensor whose size is the length, then `inputs`: tokens, positions, cache and weights."""
    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise RuntimeError("no C++ compiler was found. Install g++ or clang++, or name one in CXX.") from error
    say("Compiling. That takes from half a minute to a few minutes, once for each shape of model.")
    window = model.config.max_position_embeddings
    settings = {
        "cpp.threads": threads,
        "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add, as BLAS uses
        "aot_inductor.allow_stack_allocation": True,  # allocating the temporaries took a fifth of a small step
    }
    # Inductor picks its C++ wrapper by that last setting only once in a process. So register it, for this build alone.
    common.init_backend_registration()
    cpu = common.device_codegens["cpu"]
    register = functools.partial(common.register_backend_for_device, "cpu", cpu.scheduling, cpu.wrapper_codegen)
    register(CppWrapperCpuArrayRef, cpu.fx_wrapper_codegen)
    with (
        contextlib.ExitStack() as afterwards,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),  # PyTorch's, about its own code
    ):
        afterwards.callback(register, cpu.cpp_wrapper_codegen, cpu.fx_wrapper_codegen)
        tokens, positions, *rest = (torch.empty_like(each) for each in inputs)
        traced = torch.export.export(
            _WithWeightsAsInputs(model, weight_names),
            (torch.zeros(window), tokens, positions, rest),
            dynamic_shapes=({0: torch.export.Dim("length", min=2, max=window)}, None, None, [None] * len(rest)),
            strict=False,
        )
        aoti_compile_and_package(traced.run_decompositions(REWRITES), package_path=str(file), inductor_configs=settings)
