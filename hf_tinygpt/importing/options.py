"""Every option of an import, declared once for the Python API and the command's help."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from ..runtime.options import Check, Options, any_case_of, count, number, option, path_or_name
from .structure.positions import UNSAVED

MAX_CONTEXT = 2**16
# Commonest first. Transformers' other activations repeat these, or have parameters.
ACTIVATIONS = (
    *("gelu", "relu", "silu", "relu2", "gelu_pytorch_tanh", "quick_gelu", "leaky_relu"),
    *("mish", "tanh", "sigmoid", "hardswish", "relu6", "linear"),
)
QKV_ORDERS = tuple(map("".join, itertools.permutations("qkv")))
QKV_LAYOUTS = ("blocks", "interleaved")
KV_SHARING = ("neighbours", "cyclic")
GATE_ORDERS = ("gate-first", "gate-second")
PLACEMENTS = ("pre", "post")
ATTENTION_SCALES = {  # from the head size and the width
    "head": lambda head_size, width: head_size**-0.5,
    "width": lambda head_size, width: width**-0.5,
    "none": lambda head_size, width: 1.0,
    "inverse-head": lambda head_size, width: 1 / head_size,
    "times-head": lambda head_size, width: head_size**0.5,
}
NORM_TYPES = ("layer", "rms", "layer-unbiased", "rms-plus-one", "none")
QK_NORMS = ("none", "parameter-free", "learned", "learned-swapped")
QK_NORM_TYPES = ("layer", "rms")
ROTARY_SHARES = {"all": 1, "half": 1 / 2, "quarter": 1 / 4}

_FILES, _SWITCHES = "Files", "Switches (detected unless given)"


def _one_of(choices: tuple[str, ...], help: str) -> Any:
    return option(_SWITCHES, str, any_case_of(choices), f"{help}: {', '.join(choices)}.", metavar="NAME")


def _epsilon(help: str) -> Any:
    return option(_SWITCHES, float, number(1e-30, 1), help, metavar="X")


def _name_or_number(names: tuple[str, ...]) -> Check:
    def check(value: Any) -> str | float:
        try:
            return value if value in names else number(1e-6, 1e6)(float(value))
        except (TypeError, ValueError):
            raise ValueError(f"{', '.join(names)} or a positive number") from None

    return check


def _share_or_even_size(value: Any) -> str | int:
    if str(value) in ROTARY_SHARES:
        return str(value)
    if not re.fullmatch(r"[1-9]\d{0,4}", str(value)) or int(value) % 2:
        raise ValueError(f"{', '.join(ROTARY_SHARES)} or an even number of features")
    return int(value)


@dataclass(frozen=True)
class ImportOptions(Options):
    """A switch left as `None` is detected."""

    job = "import_model"

    out: str | None = option(_FILES, str, path_or_name, "Folder to write the model to.", metavar="DIR")
    overwrite: bool = option(_FILES, bool, bool, "Replace an earlier model in --out.", False)
    encoding: str | None = option(_FILES, str, str, "The text's, such as cp1251. Default: UTF-8.", metavar="NAME")
    quiet: bool = option(_FILES, bool, bool, "Show no progress.", False)

    heads: int | None = count(_SWITCHES, 1, 2**13, "Attention heads in each block.")
    context: int | None = count(_SWITCHES, 2, MAX_CONTEXT, "Tokens that the model sees at once.")
    attention_scale: str | float | None = option(
        _SWITCHES,
        str,
        _name_or_number(tuple(ATTENTION_SCALES)),
        "head (head size^-0.5), width (width^-0.5), none, or a number.",
        metavar="X",
    )
    activation: str | None = _one_of(ACTIVATIONS, "The MLP's activation")
    norm_placement: str | None = _one_of(PLACEMENTS, "Norms before each sub-layer, or after its residual sum")
    norm_type: str | None = _one_of(NORM_TYPES, "The kind of norm")
    norm_eps: float | None = _epsilon("The norms' epsilon.")
    final_norm_eps: float | None = _epsilon("The final norm's, if it differs.")
    qk_norm: str | None = _one_of(QK_NORMS, "A norm on each head's queries and keys")
    qk_norm_type: str | None = _one_of(QK_NORM_TYPES, "Its kind, where the other norms are layer norms")
    qk_norm_eps: float | None = _epsilon("The QK norm's epsilon, if it differs.")
    embedding_scale: str | float | None = option(
        _SWITCHES,
        str,
        _name_or_number(("sqrt",)),
        "Multiplies embeddings: sqrt (of the width), or a number.",
        None,
        "X",
    )
    positions: str | None = _one_of(UNSAVED, "Positions, where the file has no table")
    theta: float | None = option(_SWITCHES, float, number(1, 1e12), "Base of rotary or sinusoid angles.", None, "X")
    rotary_size: str | int | None = option(
        _SWITCHES,
        str,
        _share_or_even_size,
        "How many of a head's first features rotate: all, half, quarter, or a number.",
        metavar="X",
    )
    qkv_order: str | None = _one_of(QKV_ORDERS, "The order in which queries, keys and values are stored")
    qkv_layout: str | None = _one_of(QKV_LAYOUTS, "Whether a fused matrix holds them whole, or head by head")
    kv_sharing: str | None = _one_of(KV_SHARING, "Which query heads share a key/value head")
    gate_order: str | None = _one_of(GATE_ORDERS, "Which of a gated MLP's inputs is activated")
