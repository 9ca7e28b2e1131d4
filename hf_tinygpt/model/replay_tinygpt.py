"""Note the tensor operations of one decoding step, and repeat them for each later token.

For a small model, the Python between the operations takes longer than they do. A repeat writes each result into the
tensor that held it the first time, so views of those tensors stay right and cost nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.utils.output_capturing import capture_outputs

from .kernels_tinygpt import Call, attention_into, linear_into

KNOWN_CODE = (f"{__name__.rpartition('.')[0]}.", "torch.nn.modules.", type(ACT2FN).__module__)
KNOWN_WRAPPERS = (*KNOWN_CODE, "transformers.")
REPLACEABLE_METHODS = ("forward", "prepare_inputs_for_generation")  # Accelerate and PEFT set them on the object

# Where one of these returns its input's memory, it has changed nothing.
VIEWS = {"view", "reshape", "flatten", "unflatten", "transpose", "squeeze", "unsqueeze", "expand", "narrow"}
VIEWS |= {"split_with_sizes", "unbind", "__getitem__", "contiguous", "to", "dropout"}
TAKE_OUT = {"add", "mul", "addcmul", "square"}


def can_replay(model: PreTrainedModel) -> bool:
    """Whether a step is the same operations each time, and nothing else: no hook, adapter or dropout.

    In half precision, the order of the sums would show in the tokens.
    """
    device, modules = model.device, [module for _, module in model.named_modules(remove_duplicate=False)]
    caching = [module.layer_idx for module in modules if "layer_idx" in vars(module)]
    return (
        model.config._attn_implementation == "sdpa"
        and getattr(model.config, "is_causal", True)
        and device.type in ("cpu", "cuda", "mps")
        and not torch.is_autocast_enabled(device.type)
        and not torch.compiler.is_compiling()
        and not _has_hooks(register_module_forward_hook, register_module_forward_pre_hook)
        and all(map(_is_plain, modules))
        and len(set(caching)) == len(caching)  # a block that is used twice would overwrite its own keys
        and all(type(each) is nn.Parameter and each.itemsize >= 4 for each in model.parameters())
    )


def _is_plain(module: nn.Module) -> bool:
    own, kind = vars(module), type(module)
    return (
        kind.__module__.startswith(KNOWN_CODE)
        and all(_is_original(module, name) for name in REPLACEABLE_METHODS if hasattr(kind, name))
        and own.get("_compiled_call_impl") is None  # `module.compile()` leaves no other trace
        and not (module.training and (own.get("p") or own.get("attention_dropout")))
        and not _has_hooks(module.register_forward_hook, module.register_forward_pre_hook)
    )


def _is_original(module: nn.Module, name: str) -> bool:
    """By where its code was written: `functools.wraps` makes a patch claim the original's `__module__`."""
    method = getattr(module, name)
    function = getattr(method, "__func__", None)
    written_in = getattr(function, "__globals__", {}).get("__name__", "")
    return (
        function is getattr(type(module), name) and method.__self__ is module and written_in.startswith(KNOWN_WRAPPERS)
    )


def _probe(*arguments: Any) -> None:
    pass


def _has_hooks(*registrars: Callable[[Any], Any]) -> bool:
    """PyTorch shows its tables of hooks only to whoever adds one."""
    for register in registrars:
        handle = register(_probe)
        table = handle.hooks_dict_ref()
        del table[handle.id]
        # The library leaves its recorders in place after `output_hidden_states`, and they do nothing otherwise.
        harmless = (__name__, capture_outputs.__module__)
        if table and any(getattr(hook, "__module__", None) not in harmless for hook in list(table.values())):
            return True
    return False


class Recording(TorchFunctionMode):
    """Notes what is computed inside it. Attention must be given all of a cache's slots."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.length = [length]  # of the slots that are in use; the calls share it, and do not hold this object

    def replay(self, length: int) -> None:
        self.length[0] = length
        for call in self.calls:
            call()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "scaled_dot_product_attention":
            result = args[0].new_empty(args[0].shape)
            self.calls.append(attention_into(result, self.length, *args, **kwargs))
            self.calls[-1]()
            return result
        result = func(*args, **kwargs)
        if isinstance(first := result[0] if type(result) is tuple else result, Tensor):
            if not args or not isinstance(args[0], Tensor) or not _share_memory(first, args[0]):
                self.calls += _writing_into(result, name, func, args, kwargs)
            elif name not in VIEWS:
                self.calls.append(functools.partial(func, *args, **kwargs))
        return result


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _writing_into(result: Tensor, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Call]:
    """The last line is right for any operation. The others save it a copy, or a wrapper."""
    if name in TAKE_OUT:
        return [functools.partial(getattr(torch, name), *args, **kwargs, out=result)]
    if name == "linear" and args[0].is_contiguous() and result.is_contiguous():
        return linear_into(result, *args, **kwargs)
    if name == "relu":
        return [functools.partial(torch.maximum, args[0], result.new_zeros(()), out=result)]
    if name == "roll" and len(args) == 3:
        rolled, shift, dimension = args
        return [functools.partial(torch.cat, rolled.tensor_split([-shift], dimension)[::-1], dimension, out=result)]
    if func is nn.functional.layer_norm:
        func, args, kwargs = torch.layer_norm, (*args, kwargs["weight"], kwargs["bias"], kwargs["eps"]), {}
    compute, write = functools.partial(func, *args, **kwargs), result.copy_
    return [lambda: write(compute())]
