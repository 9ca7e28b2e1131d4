"""Take reference logits from a live module, trying the usual ways to call it. The module is left unchanged."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...runtime.devices import own_randomness
from ...runtime.errors import InputError
from .reference import Reference, make_reference, tolerance_for

Forward = Callable[[Tensor], Any]
ROWS = 4
LONGEST_ROW = 256
PARAMETER_TOKENS = 8e9  # parameters x tokens in a row: a 124M model gets rows of 64
GUESSED_LENGTHS = (64, 32, 16, 8)
LONGEST_BY_PREFIXES = 32


class _SeesLaterTokensError(Exception):
    """A call gave logits, and they are not causal."""


class _WithoutDropout(TorchFunctionMode):
    """Turns off functional dropout, which some authors call in a way that `eval()` does not reach."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (nn.functional.dropout, torch.dropout):
            return args[0]
        if func is nn.functional.scaled_dot_product_attention:
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs) if len(args) > 4 else (args, kwargs | {"dropout_p": 0.0})
            )
        return func(*args, **kwargs)


@contextlib.contextmanager
def _borrowed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Put the module in eval mode and float32, with copies of its buffers. Afterwards, restore every attribute."""
    attributes = [(vars(part), dict(vars(part))) for part in module.modules()]
    precision = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("highest")  # tutorials turn on TF32, which is far coarser
        with torch.no_grad(), own_randomness(device), warnings.catch_warnings(action="ignore"), _WithoutDropout():
            for part in module.modules():
                part._parameters = {name: _widened(t) for name, t in part._parameters.items()}
                part._buffers = {name: t if t is None else _widened(t.clone()) for name, t in part._buffers.items()}
            module.eval()
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        for current, earlier in attributes:
            current.clear()
            current.update(earlier)


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor is not None and tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def take_reference(module: nn.Module, forward: Forward | None, sizes: list[tuple[int, int | None]]) -> Reference:
    """Run the module on random rows. `sizes` are its possible vocabulary sizes, each with its context if known."""
    device = next(module.parameters()).device
    module = getattr(module, "_orig_mod", module)  # compiling for a few calls would take longer than the import
    calls = _usual_calls(module) if forward is None else [forward]
    longest = max(16, min(LONGEST_ROW, int(PARAMETER_TOKENS / sum(p.numel() for p in module.parameters()))))

    problems = []
    with _borrowed(module, device):
        for vocabulary, context in sizes:
            # Some models take only their full context.
            lengths = [min(context, longest), context] if context else []
            for length, call in itertools.product(dict.fromkeys([*lengths, *GUESSED_LENGTHS]), calls):
                try:
                    return _probe(call, _rows(vocabulary, length).to(device), vocabulary)
                except Exception as error:  # the user's code, called in a way that it may not expect
                    problems.append(error)
    if any(isinstance(problem, _SeesLaterTokensError) for problem in problems):
        raise InputError(
            "This model sees later tokens: its logits change with them, or with other rows, so it is not a causal "
            "decoder. If it takes its causal mask as an argument, pass forward=lambda ids: ... with that mask. If it "
            "has none, add one and train it again."
        )
    raise InputError(
        f"No logits could be taken from the module. Called with (rows, length) ids: {type(problems[0]).__name__}: "
        f"{str(problems[0]).strip()[:300]}\nPass forward=lambda ids: ..., returning causal logits as (rows, length, "
        "vocabulary), or pass reference=(input_ids, logits)."
    ) from problems[0]


def _usual_calls(module: nn.Module) -> list[Forward]:
    def future(ids: Tensor) -> Tensor:
        return torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).triu(1)

    return [
        module,
        lambda ids: module(ids, ids),  # with targets, since some return only the last position without
        lambda ids: module(ids, future(ids)),
        lambda ids: module(ids, ~future(ids)),
        lambda ids: module(ids, future(ids).float().masked_fill(future(ids), -torch.inf)),
        lambda ids: module(ids.T.contiguous()),
        lambda ids: module(ids.T.contiguous(), future(ids)),
    ]


def _rows(vocabulary: int, length: int) -> Tensor:
    """Random rows, and a last one that differs from the first only in its last token."""
    count = ROWS + 1 + (length == ROWS + 1)  # so that the two axes can be told apart
    ids = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    ids[-1] = ids[0]
    ids[-1, -1] = (ids[0, -1] + 1) % vocabulary
    return ids


def _probe(call: Forward, ids: Tensor, vocabulary: int) -> Reference:
    rows, length = ids.shape
    logits = _logits(call(ids))
    if logits.numel() == rows * vocabulary and length <= LONGEST_BY_PREFIXES:  # only the last position
        steps = [_logits(call(ids[:, :end])).reshape(rows, vocabulary) for end in range(1, length + 1)]
        logits = torch.stack(steps, dim=1)
    if logits.numel() != rows * length * vocabulary:
        raise ValueError(f"it returned {list(logits.shape)} for ids {[rows, length]}, and has {vocabulary} tokens.")

    if logits.shape[-1] != vocabulary:
        logits = logits.transpose(1, 2)
    for arranged in (logits.reshape(rows, length, -1), logits.reshape(length, rows, -1).transpose(0, 1)):
        if (arranged[0, :-1] - arranged[-1, :-1]).abs().max() <= tolerance_for(arranged[0]):
            return make_reference(ids[:-1], arranged[:-1])
    raise _SeesLaterTokensError


def _logits(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    output = getattr(output, "logits", output)
    for value in output if isinstance(output, tuple | list) else [output]:
        if isinstance(value, Tensor) and value.ndim >= 2:
            return value
    raise ValueError(f"it returned a {type(output).__name__} with no logits.")
