"""Rewrite a decoder's weights so that it has an architecture's switches and still gives the same logits.

Apart from the order of rotary pairs, the result is still one of our decoders.
No tensor is changed in place. Shapes are as in modeling_tinygpt.py.
"""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..model.configuration_tinygpt import TinyGPTConfig
from ..model.modeling_tinygpt import TinyGPTForCausalLM
from .architectures import Architecture
from .fields import share_of
from .weights import EMBEDDING, HEAD, Weights, module_of, skeleton, split_qkv

# GELU(s x) / s is within 0.17 / s of ReLU(x). A power of two rounds no weight.
RELU_SHARPNESS = 2.0**20
EMPTY_MLP_SIZE = 32  # one block of Q8_0
_NORMS = ("embedding_norm", "attention_norm", "mlp_norm", "norm")
_TABLES = ("embed_tokens", "embed_positions")
_WRITERS = ("o_proj", "down_proj")  # of the residual stream
_READERS = ("qkv_proj", "gate_proj", "up_proj", "lm_head")


class Decoder:
    def __init__(self, config: TinyGPTConfig, weights: Weights) -> None:
        self.config = copy.deepcopy(config)
        self.weights = {key: tensor for key, tensor in weights.items() if key != HEAD or not config.tie_word_embeddings}

    def fit(self, architecture: Architecture) -> None:
        config = self.config
        if not config.intermediate_size:
            self._add_empty_mlps(architecture)
        if config.position_embedding_type == "none":
            self._add_idle_positions(architecture)
        self._fold_embedding_scale()
        if config.norm_placement == "post" and config.final_norm:
            self._final_norm_as_layer()
        if architecture.mirrors_stream:
            self._mirror()
        if not architecture.groups_heads:
            self._repeat_key_values()
        width = self._width_for(architecture)
        if architecture.fills_width:
            self._pad_heads(width // config.num_attention_heads)
        self._widen(width)
        self._fold_attention_scale()
        if architecture.pairs_neighbours:
            self.reorder_rotary_pairs(to_neighbours=True)
        self.add_biases(*architecture.biases)
        if architecture.has_head_bias:
            self.add_biases("lm_head_bias")
        elif config.lm_head_bias:
            self._fold_head_bias()

    def add_biases(self, *switches: str) -> None:
        for switch in switches:
            setattr(self.config, switch, True)
        for key, tensor in skeleton(TinyGPTForCausalLM, self.config).state_dict().items():
            if key.endswith(".bias") and key not in self.weights:
                self.weights[key] = torch.zeros(tensor.shape)

    def untie(self) -> None:
        self.weights.setdefault(HEAD, self.weights[EMBEDDING])
        self.config.tie_word_embeddings = False

    def resize_vocabulary(self, kept: int, added: int) -> None:
        """Keep the first tokens and add new ones, whose logit is the mean of the others and so never the largest."""
        if (kept, added) != (self.config.vocab_size, 0):
            self._change(("embed_tokens", "lm_head"), lambda rows: _with_means(rows[:kept], kept + added))
            self.config.vocab_size = kept + added

    def relu_through_gelu(self) -> None:
        self._change(("up_proj",), lambda tensor: tensor * RELU_SHARPNESS)
        self._change(("down_proj",), lambda matrix: matrix / RELU_SHARPNESS, biases=False)
        self.config.hidden_act = "gelu_pytorch_tanh"

    def reorder_rotary_pairs(self, to_neighbours: bool) -> None:
        """Convert between our rotary layout, which pairs feature i with i + D/2, and pairs of neighbours."""
        halves = (2, -1) if to_neighbours else (-1, 2)
        self._change_heads("qk", lambda heads: heads.unflatten(1, halves).transpose(1, 2).flatten(1, 2))

    def _change(self, modules: tuple[str, ...], change: Callable[[Tensor], Tensor], biases: bool = True) -> None:
        for key, tensor in self.weights.items():
            if module_of(key) in modules and (biases or key.endswith(".weight")):
                self.weights[key] = change(tensor)

    def _change_heads(self, which: str, change: Callable[[Tensor], Tensor]) -> None:
        """Apply `change` to the parts of "qkv" in `which`: (heads, D, C) of a matrix, and (heads, D) of a bias."""

        def change_fused(fused: Tensor) -> Tensor:
            parts = zip("qkv", split_qkv(fused, self.config), strict=True)
            heads = ((letter, part.unflatten(0, (-1, self.config.head_dim))) for letter, part in parts)
            return torch.cat([(change(part) if letter in which else part).flatten(0, 1) for letter, part in heads])

        self._change(("qkv_proj",), change_fused)

    @property
    def _last_norm(self) -> str:
        """The name of the norm just before the head."""
        return "model.norm" if self.config.final_norm else f"model.layers.{self.config.num_hidden_layers - 1}.mlp_norm"

    def _add_empty_mlps(self, architecture: Architecture) -> None:
        config, allows = self.config, architecture.allows
        config.intermediate_size, config.gated_mlp, config.mlp_bias = EMPTY_MLP_SIZE, allows["gated_mlp"][0], False
        config.hidden_act = allows.get("hidden_act", ["relu"])[0]
        for key, tensor in skeleton(TinyGPTForCausalLM, config).state_dict().items():
            if ".mlp" in key:
                self.weights[key] = torch.full(tensor.shape, float(key.endswith("norm.weight")))

    def _add_idle_positions(self, architecture: Architecture) -> None:
        """Add a table of zeros, or else start each head with a pair of zeros and rotate only those."""
        config = self.config
        if "learned" in architecture.allows["position_embedding_type"]:
            self.weights["model.embed_positions.weight"] = torch.zeros(
                config.max_position_embeddings, config.hidden_size
            )
            config.position_embedding_type = "learned"
            return
        self._pad_heads(config.head_dim + 2 + config.head_dim % 2, in_front=True)
        config.position_embedding_type, config.partial_rotary_factor = "rotary", share_of(2, config.head_dim)
        config.rope_parameters = {"rope_type": "default", "rope_theta": 10000.0}

    def _fold_embedding_scale(self) -> None:
        scale, self.config.embedding_scale = self.config.embedding_scale, 1.0
        if scale == 1:
            return
        self.weights[EMBEDDING] = self.weights[EMBEDDING] * scale
        if self.config.tie_word_embeddings:  # the head has grown with the table
            self._scale_norm(self._last_norm, 1 / scale)

    def _fold_attention_scale(self) -> None:
        usual = self.config.head_dim**-0.5
        ratio, self.config.attention_scale = self.config.attention_scale / usual, usual
        if ratio != 1 and self.config.qk_norm:
            self._change(("q_norm",), lambda vector: vector * ratio)
        elif ratio != 1:
            self._change_heads("q", lambda heads: heads * ratio)

    def _final_norm_as_layer(self) -> None:
        """Replace the final norm with a post-norm layer of zeros, which is two norms in a row.

        The two act as one, whose eps is set by scaling the input by s.
        On s x, with a first gain of 1, they divide x by the root of (1 + eps) variance + (eps / s)².
        """
        config, weights, eps = self.config, self.weights, self.config.rms_norm_eps
        last, new = (f"model.layers.{config.num_hidden_layers + offset}." for offset in (-1, 0))
        for key in [key for key in weights if key.startswith(last)]:
            weights[key.replace(last, new)] = torch.zeros_like(weights[key])
        weights[f"{new}attention_norm.weight"] = torch.ones(config.hidden_size)
        weights[f"{new}mlp_norm.weight"] = weights.pop("model.norm.weight") * (1 + eps) ** 0.5
        if config.norm_bias:
            weights[f"{new}mlp_norm.bias"] = weights.pop("model.norm.bias")
        self._scale_norm(f"{last}mlp_norm", eps / ((1 + eps) * config.final_norm_eps) ** 0.5)
        config.num_hidden_layers, config.final_norm = config.num_hidden_layers + 1, False

    def _scale_norm(self, name: str, factor: float) -> None:
        for key in {f"{name}.weight", f"{name}.bias"} & self.weights.keys():
            self.weights[key] = self.weights[key] * factor

    def _repeat_key_values(self) -> None:
        config = self.config
        if (group := config.num_attention_heads // config.num_key_value_heads) > 1:
            self._change_heads("kv", lambda heads: heads.repeat_interleave(group, dim=0))
            config.num_key_value_heads = config.num_attention_heads

    def _width_for(self, architecture: Architecture) -> int:
        config = self.config
        heads, width = config.num_attention_heads, config.hidden_size
        least = max(width, heads * config.head_dim) if architecture.fills_width else width
        step = heads if config.norm_placement == "pre" else math.lcm(heads, width)
        if architecture.fills_width and config.position_embedding_type == "rotary":
            step *= 2  # a rotary head has an even size
        return math.ceil(least / step) * step

    def _pad_heads(self, size: int, in_front: bool = False) -> None:
        config, old = self.config, self.config.head_dim
        if size > old:
            zeros = (size - old, 0) if in_front else (0, size - old)
            self._change_heads("qkv", lambda heads: pad(heads.movedim(1, -1), zeros).movedim(-1, 1))
            self._change(("o_proj",), lambda matrix: pad(matrix.unflatten(1, (-1, old)), zeros).flatten(1), False)
            if config.position_embedding_type == "rotary":
                config.partial_rotary_factor = share_of(config.rotary_dim, size)
            config.head_dim = size

    def _widen(self, width: int) -> None:
        """Add features to the residual stream that nothing reads, and that leave every norm's result as it was."""
        config, old = self.config, self.config.hidden_size
        if width == old:
            return
        if config.norm_placement == "post":
            # The stream passes through the norms, so only whole copies of it keep their mean and variance.
            self._copy_stream([1] * (width // old))
            return
        # A feature at the mean adds nothing to the sum of squares, which is then divided by a larger count.
        extend = _with_means if config.norm_type == "layer" else _with_zeros
        self._extend_stream(width, lambda rows: extend(rows, width))
        self._change(_NORMS, lambda gain: gain * (old / width) ** 0.5, biases=False)
        self._change(_NORMS, lambda vector: _with_zeros(vector, width))
        config.rms_norm_eps = config.final_norm_eps = config.rms_norm_eps * old / width
        if config.qk_norm:  # it shares that smaller eps
            self._change_heads("qk", lambda heads: heads * (old / width) ** 0.5)

    def _mirror(self) -> None:
        """Append the residual stream's negative to it. Its mean is then zero, so layer norms act as RMS norms."""
        self._copy_stream([1, -1])
        self.config.norm_type = "layer"

    def _copy_stream(self, signs: list[int]) -> None:
        self.untie()  # a tied head would read every copy
        self._change(_NORMS, lambda vector: vector.repeat(len(signs)))
        self._extend_stream(len(signs) * self.config.hidden_size, lambda rows: torch.cat([s * rows for s in signs]))

    def _extend_stream(self, width: int, extend: Callable[[Tensor], Tensor]) -> None:
        """Widen the residual stream. `extend` takes a row for each feature, and returns `width` rows."""
        self._change(_WRITERS, extend)
        self._change(_TABLES, lambda table: extend(table.T).T.contiguous())
        self._change(_READERS, lambda matrix: pad(matrix, (0, width - matrix.shape[1])), biases=False)
        self.config.hidden_size = width

    def _fold_head_bias(self) -> None:
        """Move the head's bias into its matrix. Normed features sum to zero; plus 1, a row's sum acts as a bias."""
        self.untie()
        head, gain_key, bias_key = self.weights[HEAD], f"{self._last_norm}.weight", f"{self._last_norm}.bias"
        bias = head @ self.weights[bias_key] + self.weights.pop("lm_head.bias")
        head = head * self.weights[gain_key]
        self.weights[HEAD] = head.add_((bias / head.shape[1] - head.mean(dim=1)).unsqueeze(1))
        self.weights[gain_key], self.weights[bias_key] = torch.ones(head.shape[1]), torch.ones(head.shape[1])
        self.config.lm_head_bias = False


def _with_means(rows: Tensor, count: int) -> Tensor:
    return torch.cat([rows, rows.mean(dim=0).expand(count - len(rows), *rows.shape[1:])]) if count > len(rows) else rows


def _with_zeros(rows: Tensor, count: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])
