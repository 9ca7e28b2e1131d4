"""Start a new model's attention as a circuit that copies from its context (induction heads).

Having read "Mr. Darcy" once, such a model expects "Darcy" after the next "Mr.". From random weights, a tiny model needs
thousands of steps to find that. These are only starting values: training changes them like any others.

The residual stream gets three orthogonal subspaces: for a token itself, the token before it, and the one before that.
The first layer fills the last two. The second looks for a place whose earlier tokens match the latest ones, and raises
the logit of the token there.
"""

from typing import Any

import torch
from torch import Tensor

from ...model.configuration_tinygpt import TinyGPTConfig
from ...model.modeling_tinygpt import TinyGPTBlock, TinyGPTForCausalLM

# With this base, half of each head turns so slowly that it can match tokens at any distance.
SLOW_ROTATION = 1e10
COPYING_SWITCHES: dict[str, Any] = {"attention_bias": True, "rope_theta": SLOW_ROTATION}
# Without a layer norm, QKV biases would leave some models with no GGUF architecture. The others break the circuit.
_AS_MODERN = (
    "norm_type",
    "norm_placement",
    "position_embedding_type",
    "partial_rotary_factor",
    "qk_norm",
    "tie_word_embeddings",
)
# All that decides whether the circuit fits, besides the numbers of layers and heads, and the width.
DECIDING_FIELDS = (*_AS_MODERN, *COPYING_SWITCHES, "rope_parameters", "head_dim", "num_key_value_heads")
HEADS = 2  # of each of the two layers
SMALLEST_HEAD = 16

# Tuned on Shakespeare and on Python's library, at width 128 and 300 steps.
POSITION_PAIRS, POSITION_SCORE = 5, 2.2  # the fastest rotary pairs find an earlier token; each adds this to its score
MATCH_SCORE = 8.5  # of a perfect match
WRITE_GAIN, COPY_GAIN = 0.7, 0.5
RANDOM_SHARE = 0.1  # of the random queries and keys, which these heads keep


def can_copy(config: TinyGPTConfig) -> bool:
    """Whether the circuit fits a model with these switches and sizes."""
    has_graph = all(getattr(config, name) == getattr(TinyGPTConfig, name) for name in _AS_MODERN)
    has_switches = has_graph and config.attention_bias and config.rope_parameters["rope_theta"] >= SLOW_ROTATION
    has_heads = HEADS <= config.num_attention_heads == config.num_key_value_heads
    has_room = SMALLEST_HEAD <= config.head_dim <= config.hidden_size and config.num_hidden_layers > 1
    return has_switches and has_heads and has_room


@torch.no_grad()
def start_copying(model: TinyGPTForCausalLM) -> None:
    config, (first, second, *_) = model.config, model.model.layers
    assert isinstance(first, TinyGPTBlock) and isinstance(second, TinyGPTBlock)  # noqa: PT018
    width, size = config.hidden_size, config.head_dim
    rank = min(size, width // 3)
    token, *earlier = _orthonormal(3 * rank, width).split(rank)  # each (rank, C)
    frequencies = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)  # radians a position

    weights, biases, outputs = _by_head(first, size)
    pairs = torch.arange(min(POSITION_PAIRS, size // 4))
    for head in range(HEADS):  # each attends head + 1 tokens back: its query is its key, turned back by that much
        strength, turn = (POSITION_SCORE / config.attention_scale) ** 0.5, -(head + 1) * frequencies[pairs]
        biases[0, head, pairs], biases[0, head, pairs + size // 2] = strength * turn.cos(), strength * turn.sin()
        biases[1, head, pairs] = strength
        weights[:2, head] *= RANDOM_SHARE
        weights[2, head, :rank], outputs[head, :rank] = token, WRITE_GAIN * earlier[head]

    weights, _, outputs = _by_head(second, size)
    slowest = frequencies.repeat(2).argsort(stable=True)[: min(rank, 2 * size // 3)]  # features that hardly turn
    gain, half = (MATCH_SCORE / config.attention_scale / len(slowest)) ** 0.5, len(slowest) // 2
    basis = _orthonormal(width, width)
    for head in range(HEADS):
        view = gain * _orthonormal(len(slowest), rank)
        queries, keys = view @ token, view @ earlier[0]
        if head:  # this one matches the last two tokens
            queries[half:], keys[half:] = view[half:] @ earlier[0], view[half:] @ earlier[1]
        weights[:2, head] *= RANDOM_SHARE
        weights[0, head, slowest], weights[1, head, slowest] = queries, keys
        weights[2, head] = copied = basis.roll(-head * size, 0)[:size]  # each copies another part of the token
        outputs[head] = COPY_GAIN * copied * getattr(model.model.norm, "weight", torch.ones(())).sign()


def _by_head(block: TinyGPTBlock, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the QKV weights (3, H, D, C), their biases (3, H, D), and the output weights (H, D, C)."""
    qkv, output = block.self_attn.qkv_proj, block.self_attn.o_proj
    return (
        qkv.weight.unflatten(0, (3, -1, size)),
        qkv.bias.unflatten(0, (3, -1, size)),
        output.weight.T.unflatten(0, (-1, size)),
    )


def _orthonormal(rows: int, columns: int) -> Tensor:
    return torch.linalg.qr(torch.randn(columns, rows)).Q.T
