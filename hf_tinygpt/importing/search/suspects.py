"""Features that leave no tensor and that our model lacks. Each is tried on our model, only to name it in a refusal."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...runtime.errors import InputError
from ..structure.foreign import alibi_slopes

CAPS = (*range(1, 11), 12, 15, 20, 25, 30, 40, 50)


@dataclass(frozen=True)
class Suspect:
    finding: str  # with {} for the size
    run: Callable[[Any, Tensor, int], Tensor]  # the logits of a throwaway model, given ids and a size
    sizes: Iterable[int] = (0,)

    def refusal(self, size: int, proof: str) -> InputError:
        return InputError(f"{self.finding.format(size)} {proof}")


def _with_bias(model: Any, ids: Tensor, bias: Callable[[Tensor], Tensor]) -> Tensor:
    """Replace the causal mask with a function of how far back each key lies."""
    places = torch.arange(ids.shape[1])
    mask = bias(places[:, None] - places).float().expand(len(ids), model.config.num_attention_heads, -1, -1)
    return model(ids, attention_mask=mask, use_cache=False).logits


def _unmasked(model: Any, ids: Tensor, size: int) -> Tensor:
    return _with_bias(model, ids, torch.zeros_like)


def _windowed(model: Any, ids: Tensor, size: int) -> Tensor:
    return _with_bias(model, ids, lambda back: torch.where((back >= 0) & (back < size), 0.0, -torch.inf))


def _with_alibi(model: Any, ids: Tensor, rule: int) -> Tensor:
    slopes = alibi_slopes(model.config.num_attention_heads)[rule][:, None, None]
    return _with_bias(model, ids, lambda back: torch.where(back >= 0, -slopes * back, -torch.inf))


def _capped(model: Any, ids: Tensor, cap: int) -> Tensor:
    return cap * (model(ids, use_cache=False).logits / cap).tanh()


def _in_parallel(model: Any, ids: Tensor, size: int) -> Tensor:
    """Give each MLP its block's input, and not the stream after attention."""
    inputs = []
    for block in model.model.layers:
        block.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments))
        if hasattr(block, "mlp") and block.norm_first:
            block.mlp_norm.register_forward_pre_hook(lambda module, arguments: inputs[-1])
    return model(ids, use_cache=False).logits


NO_MASK = Suspect(
    "This model sees later tokens: its attention has no causal mask, so it is not a causal decoder. It can read the "
    "token that it should predict, so add the mask and train it again.",
    _unmasked,
)
PARALLEL = Suspect(
    "This model has parallel blocks, where attention and the MLP read the same input. Ours runs them in turn.",
    _in_parallel,
)
CAP = Suspect("This model has a logit cap, {0} x tanh(logits / {0}), which ours lacks.", _capped, CAPS)
ALIBI = Suspect("This model has ALiBi, a bias on attention by distance, which ours lacks.", _with_alibi, (0, -1))
WINDOW = Suspect("This model's attention has a sliding window of {} tokens, which ours lacks.", _windowed)
