"""Name the part that keeps a checkpoint's tensors from being read as one of our decoders."""

import re

import torch
from torch import Tensor

from .parts import words_in_order

# Searched for in the words of each tensor's name, in this order.
_NAMED = {
    "a mixture of experts": r"\b(experts?|moe|smoe|router)\b",
    "cross-attention": r"\b(cross|crossattention|xattn|multihead attn|(encoder|enc dec|src|source) att\w*)\b",
    "ALiBi": r"\b(alibi|slopes?)\b",
    "a relative position bias": r"\b(relative|rel|relpos|er|(pos|position) bias)\b",
    "latent attention": r"\b(kv a|dkv|kv down|latent)\b",
    "attention sinks": r"\bsinks?\b",
    "adapters that are not merged": r"\b(lora|adapters?)\b",
    "a state-space or recurrent layer": r"\b(mamba|ssm|a log|lstm|gru|rnn)\b",
    "a convolution": r"\bconv\b",
    "value embeddings": r"\bvalue emb\w*\b",
    "learned scales on the residual stream": r"\b(layer ?scale|ls [12]|lambdas?|rezero)\b",
}


def name_foreign_part(tensors: dict[str, Tensor]) -> str | None:
    """The part that the tensors' values or names suggest, and a tensor that shows it. Used only in a refusal."""
    for name, tensor in tensors.items():
        if (part := _by_values(tensor.squeeze())) is not None:
            return f"{part} ({name})"
    spelled = {name: " ".join(words_in_order(name)) for name in tensors}
    for part, pattern in _NAMED.items():
        shown = [name for name, text in spelled.items() if re.search(pattern, text)]
        if 0 < len(shown) < len(tensors):  # a word in every name is the wrapper's
            return f"{part} ({shown[0]})"
    return None


def _by_values(tensor: Tensor) -> str | None:
    if tensor.ndim == 1 and len(tensor) > 1 and tensor.is_floating_point():
        slopes = alibi_slopes(len(tensor))
        return "ALiBi" if any(torch.allclose(tensor.abs(), each, rtol=0.01) for each in slopes) else None
    if tensor.ndim != 2 or not 2 < len(tensor) == tensor.shape[1] or tensor.is_complex():
        return None
    seen = tensor == tensor[0, 0]
    size = int(seen[-1].sum())
    is_band = size > 1 and seen.equal(torch.ones_like(seen).tril().triu(1 - size))
    return f"a sliding window of {size} tokens" if is_band else None


def alibi_slopes(heads: int) -> list[Tensor]:
    """The slopes by the simple formula, and by the paper's rule where the heads are not a power of two."""
    simple = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    if (whole := 2 ** (heads.bit_length() - 1)) == heads:
        return [simple]
    return [simple, torch.cat([alibi_slopes(whole)[0], alibi_slopes(2 * whole)[0][::2]])[:heads]]
