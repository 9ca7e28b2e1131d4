"""Pair each weight with its bias, and split tensor names into words."""

import collections
import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...runtime.errors import InputError
from ...runtime.terminal import first_few

MAX_LOOSE_TENSORS = 256  # held directly by one module; pairing them takes quadratic time
_BIAS_WORDS = {"bias", "beta", "shift", "offset", "b"}
_GAIN_WORDS = {"weight", "gamma", "scale", "gain", "alpha", "g", "w", "a"}
QUERY_OR_KEY = {"q", "k", "qk", "query", "key", "queries", "keys", "qnorm", "knorm", "qknorm"}


@dataclass(frozen=True, eq=False)
class Part:
    """A linear layer, a table or a norm."""

    name: str  # its weight's
    weight: Tensor
    bias: Tensor | None = None
    bias_name: str | None = None

    @property
    def is_matrix(self) -> bool:
        return self.weight.ndim == 2

    def __str__(self) -> str:
        return f"{self.name} {list(self.weight.shape)}"


def unsupported(problem: str) -> InputError:
    return InputError(
        f"{problem} The importer holds decoders whose blocks each have one causal self-attention and at most one "
        "MLP, with at most one norm for each."
    )


def listed(things: Iterable[object], most: int = 8) -> str:
    return first_few(list(things), most, show=str, between=", ")


def words_in_order(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def words(name: str) -> set[str]:
    return set(words_in_order(name))


def natural_order(name: str) -> list[str]:
    return [piece.zfill(12) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def find_width(tensors: dict[str, Tensor]) -> int:
    """The model's width: the size in most non-square shapes, since every learned matrix has it as one side."""
    shapes = [tensor.squeeze().shape for tensor in tensors.values()]
    oblongs = collections.Counter(size for shape in set(shapes) if len(set(shape)) == len(shape) == 2 for size in shape)
    everywhere = collections.Counter(size for shape in shapes for size in shape)
    return max(everywhere, key=lambda size: (oblongs[size], everywhere[size]), default=1)


def find_parts(tensors: dict[str, Tensor], width: int) -> list[Part]:
    modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise unsupported(f"{name} holds {tensor.dtype}, so it is quantised, or a mask that is not plainly causal.")
        if not torch.isfinite(tensor.sum()):
            raise InputError(f"{name} holds NaN or infinity, so training had diverged. Give an earlier checkpoint.")
        modules[parent(name)][name] = tensor.squeeze()
    parts = [part for module in modules.values() for part in _pair(_unstack_heads(module, width), width)]
    position = {name: index for index, name in enumerate(tensors)}
    return sorted(parts, key=lambda part: position[part.name])


def _unstack_heads(module: dict[str, Tensor], width: int) -> dict[str, Tensor]:
    """Flatten a first dimension of heads, which einsum code uses, into a linear layer's layout."""
    flat, bias_shapes = dict(module), set()
    for name, tensor in module.items():
        if tensor.ndim == 3 and width in tensor.shape[1:]:
            flat[name] = tensor.flatten(0, 1) if tensor.shape[2] == width else tensor.transpose(0, 1).flatten(1)
            bias_shapes.add((len(tensor), tensor[0].numel() // width))
    return flat | {name: tensor.flatten() for name, tensor in module.items() if tuple(tensor.shape) in bias_shapes}


def _pair(module: dict[str, Tensor], width: int) -> list[Part]:
    if len(module) > MAX_LOOSE_TENSORS:
        raise InputError(
            f"{len(module)} tensors sit beside {min(module)} in one module; the limit is {MAX_LOOSE_TENSORS}."
        )
    if [tensor.ndim for tensor in module.values()] == [0, 0]:  # a norm with one gain and one bias for all features
        module = {name: tensor.expand(width) for name, tensor in module.items()}
    for name, tensor in module.items():
        if tensor.ndim not in (1, 2):
            raise unsupported(f"{name} {list(tensor.shape)} is not a matrix, a bias, a norm's gain or a causal mask.")

    vectors = [name for name, tensor in module.items() if tensor.ndim == 1]
    weights = [name for name in module if name not in vectors]
    biases = [name for name in vectors if _leaf_words(name) & _BIAS_WORDS]
    are_two_gains = not weights and not biases and all(_leaf_words(name) & QUERY_OR_KEY for name in vectors)
    if len(module) == 2 and len(vectors) > 0 and len(biases) != 1 and not are_two_gains:
        # A gain starts at one, and a bias at zero.
        biases = [min(vectors, key=lambda name: (bool(_leaf_words(name) & _GAIN_WORDS), float(module[name].mean())))]
    weights += [name for name in vectors if name not in biases]

    pairs = [(weight, bias) for weight in weights for bias in biases if len(module[bias]) in module[weight].shape]
    bias_of: dict[str, str] = {}
    for weight, bias in sorted(pairs, key=lambda pair: -difflib.SequenceMatcher(None, *pair).ratio()):
        if weight not in bias_of and bias not in bias_of.values():
            bias_of[weight] = bias
    alone = [name for name in biases if name not in bias_of.values()]
    return [
        Part(name, module[name], module[bias_of[name]], bias_of[name]) if name in bias_of else Part(name, module[name])
        for name in weights + alone
    ]


def is_named_bias(part: Part) -> bool:
    return not part.is_matrix and bool(_leaf_words(part.name) & _BIAS_WORDS)


def _leaf_words(name: str) -> set[str]:
    return words(name.rpartition(".")[2])
