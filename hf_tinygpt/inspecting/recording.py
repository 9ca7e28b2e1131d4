"""Record each layer's attention and output during the model's own forward pass, and read those through the logit lens.

Transformers' `output_attentions` would do the first, but it leaves its hooks on the model for good.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..runtime.errors import InputError

FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm")  # ours, and its names in stock classes


@dataclass
class Recording:
    attention: list[Tensor] = field(default_factory=list)  # for each layer, (B, H, T, S)
    streams: list[Tensor] = field(default_factory=list)  # the residual stream after each layer, (B, T, C)


@contextlib.contextmanager
def recording(model: Any) -> Iterator[Recording]:
    """Record the forward pass made inside the block. Only eager attention gives its weights."""
    recorded, count = Recording(), model.config.get_text_config().num_hidden_layers
    lists = (child for child in model.get_decoder().children() if isinstance(child, nn.ModuleList))
    blocks = list(next(lists, ()))[:count]
    attentions = [child for block in blocks for child in block.children() if type(child).__name__.endswith("Attention")]
    if len(attentions) != count:
        raise unknown_layout(model)

    def keep_attention(module: nn.Module, inputs: Any, output: Any) -> None:
        recorded.attention.append(output[1])

    def keep_stream(module: nn.Module, inputs: Any, output: Any) -> None:
        recorded.streams.append(output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as hooks:
        for block, attention in zip(blocks, attentions, strict=True):
            hooks.enter_context(attention.register_forward_hook(keep_attention))
            hooks.enter_context(block.register_forward_hook(keep_stream))
        yield recorded


@contextlib.contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    before = model.config._attn_implementation
    model.config._attn_implementation = "eager"
    try:
        yield
    finally:
        model.config._attn_implementation = before


def lens_logits(model: Any, stream: Tensor) -> Tensor:
    """The logits that the model would give if it ended here: its final norm, if it has one, and then its head."""
    decoder = model.get_decoder()
    norm = next(filter(None, (getattr(decoder, name, None) for name in FINAL_NORMS)), nn.Identity())
    return getattr(model, "compute_logits", model.get_output_embeddings())(norm(stream))


def unknown_layout(model: Any) -> InputError:
    return InputError(
        f"inspect cannot follow this {type(model).__name__}. It reads our models, and stock models that are built like "
        "GPT-2 or Llama: a list of blocks with one causal attention each, a final norm and a linear head."
    )
