"""Record the tensor operations of one decoding step, and replay them for each later token.

For a small model, the Python between the operations takes longer than they do. A replay writes each result into the
tensor that held it the first time, so views of those tensors stay right and cost nothing.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...model import modeling_tinygpt, window_tinygpt
from .kernels import Call, attention_into, linear_into

KNOWN_CLASSES = (modeling_tinygpt.__name__, "torch.nn.modules.", "transformers.activations")
KNOWN_CODE = (*KNOWN_CLASSES, window_tinygpt.__name__, "transformers.")
METHODS = ("__call__", "forward", "decode", "compute_logits", "prepare_inputs_for_generation")

# The operations that can be replayed. Any other sends the call to the plain step, which is slower and always right.
METADATA = {"__get__", "__len__", "size", "dim"}  # `__get__` reads an attribute, such as `shape`
VIEWS = {"view", "reshape", "flatten", "unflatten", "transpose", "squeeze", "unsqueeze", "expand", "narrow"}
VIEWS |= {"split_with_sizes", "unbind", "__getitem__", "contiguous", "to", "dropout"}  # or copies, for some inputs
TAKE_OUT = {"add", "mul", "addcmul", "square", "cat"}  # these can write straight into their result
OTHERS = {"embedding", "linear", "layer_norm", "rms_norm", "roll", "arange", "gt", "where", "scatter_"}
OTHERS |= {"sub", "div", "pow", "clip", "clamp", "erf", "tanh", "sigmoid", "relu", "leaky_relu", "gelu", "silu", "mish"}


class UnknownOperationError(Exception):
    """A step cannot be replayed."""


def is_plain_model(model: Any) -> bool:
    """Whether the fast loop, which skips `forward`, would miss nothing: no hook, patch, adapter or dropout.

    It also needs float32 or wider, since in half precision the order of the sums would show in the tokens.
    """
    device, modules = model.device, [module for _, module in model.named_modules(remove_duplicate=False)]
    caching = [module.layer_idx for module in modules if "layer_idx" in vars(module)]
    return (
        model.config._attn_implementation == "sdpa"
        and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
        and ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is sdpa_mask
        and getattr(model.config, "is_causal", True)
        and device.type in ("cpu", "cuda", "mps")
        and not torch.is_autocast_enabled(device.type)
        and not torch.compiler.is_compiling()
        and not (nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
        and all(map(_is_plain, modules))
        and len(set(caching)) == len(caching)  # a block that is used twice would overwrite its own keys
        and all(type(each) is nn.Parameter and each.itemsize >= 4 for each in model.parameters())
    )


def _is_plain(module: nn.Module) -> bool:
    own, kind = vars(module), type(module)
    methods = [getattr(module, name) for name in METHODS if hasattr(kind, name)]
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]  # there is no public list
    return (
        kind.__module__.startswith(KNOWN_CLASSES)
        and all(getattr(method, "__self__", None) is module and _is_known_code(method) for method in methods)
        and own.get("_compiled_call_impl") is None  # `module.compile()` leaves no other trace
        and not (module.training and (own.get("p") or own.get("attention_dropout")))
        # Transformers leaves its hooks in place after `output_hidden_states`, and they do nothing otherwise.
        and all(getattr(hook, "__module__", None) == "transformers.utils.output_capturing" for hook in hooks)
    )


def _is_known_code(function: Any) -> bool:
    """Judged by the module that defined it, since `functools.wraps` gives a patch the original's `__module__`."""
    known = getattr(function, "__globals__", {}).get("__name__", "").startswith(KNOWN_CODE)
    return known and (not hasattr(function, "__wrapped__") or _is_known_code(function.__wrapped__))


class Recording(TorchFunctionMode):
    """Records what is computed inside it. Attention must be given all `slots` of the KV cache."""

    def __init__(self, slots: int, length: int, aligned: Sequence[Tensor] = ()) -> None:
        """In the `aligned` tensors of the KV cache, every row's new token goes in the last slot in use."""
        super().__init__()
        self.aligned = aligned
        self.calls: list[Call] = []
        self.slots = slots
        self.length = [length]  # of the slots that are in use; the calls share it, and do not hold this object

    def replay(self, length: int) -> None:
        self.length[0] = length
        for call in self.calls:
            call()

    def _run(self, result: Tensor, calls: list[Call]) -> Tensor:
        self.calls += calls
        for call in calls:
            call()
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "scaled_dot_product_attention" and _is_plain_attention(self.slots, *args, **kwargs):
            result, (query, key, value), mask = args[0].new_empty(args[0].shape), args, kwargs.get("attn_mask")
            return self._run(result, [attention_into(result, self.length, query, key, value, mask, kwargs["scale"])])
        if not _is_known(name, args, kwargs):
            raise UnknownOperationError(name)
        if name == "linear" and len(args) > 1 and args[0].is_contiguous():
            result = args[0].new_empty(*args[0].shape[:-1], len(args[1]))
            return self._run(result, linear_into(result, *args, **kwargs))
        if name == "scatter_" and any(args[0] is each for each in self.aligned):  # for many rows, a copy is faster
            (cache, _, _, new), length = args, self.length
            return self._run(cache, [lambda: cache.narrow(2, length[0] - 1, 1).copy_(new)])
        result = func(*args, **kwargs)
        if name == "scatter_":  # writes to the KV cache
            self.calls.append(functools.partial(func, *args, **kwargs))
        elif isinstance(result, Tensor) and not (name in VIEWS and _share_memory(result, args[0])):
            self.calls += _writing_into(result, name, func, args, kwargs)
        return result


def _is_known(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operation is listed, changes no input, and takes no shape or offset from a tensor's values."""
    given = [item for each in (*args, *kwargs.values()) for item in (each if type(each) in (tuple, list) else [each])]
    integers = [each for each in given if isinstance(each, Tensor) and not each.is_floating_point()]
    return (
        any(name in names for names in (METADATA, VIEWS, TAKE_OUT, OTHERS))
        and (name != "where" or len(given) == 3)  # with one argument, it is `nonzero`
        and not (kwargs.get("inplace") or "out" in kwargs)
        and all(each.ndim > 0 and (name != "__getitem__" or each.dtype == torch.long) for each in integers)
        and not any(isinstance(end, Tensor) for each in given if type(each) is slice for end in (each.start, each.stop))
    )


def _is_plain_attention(slots: int, query: Tensor, key: Tensor, *rest: Any, attn_mask: Any = None, **more: Any) -> bool:
    """Whether this is attention over the whole KV cache, with no argument that `attention_into` would drop."""
    plain_mask = attn_mask is None or (attn_mask.is_floating_point() and attn_mask.shape[1:] == (1, 1, slots))
    asked = {name for name, value in more.items() if value} - {"enable_gqa"}
    return (key.shape[2], len(rest), asked) == (slots, 1, {"scale"}) and plain_mask


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _writing_into(result: Tensor, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Call]:
    """Calls that compute `result` again. The last line serves any known operation, and the others save it a copy."""
    if name in TAKE_OUT:
        return [functools.partial(getattr(torch, name), *args, **kwargs, out=result)]
    if name == "roll" and len(args) == 3 and type(args[1]) is int:
        rolled, shift, dimension = args
        return [functools.partial(torch.cat, rolled.tensor_split([-shift], dimension)[::-1], dimension, out=result)]
    if func is nn.functional.layer_norm:
        func, args, kwargs = torch.layer_norm, (*args, kwargs["weight"], kwargs["bias"], kwargs["eps"]), {}
    compute, write = functools.partial(func, *args, **kwargs), result.copy_
    return [lambda: write(compute())]
