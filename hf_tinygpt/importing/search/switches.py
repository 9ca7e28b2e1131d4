"""List each switch's possible values, likeliest first, from the tensors, saved settings and flags."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...runtime.errors import InputError
from ...runtime.options import flag
from .. import options
from ..options import ImportOptions
from ..structure.anatomy import Anatomy
from ..structure.layouts import Layout
from ..structure.positions import TABLE, UNSAVED
from ..structure.roles import NAMES, SHAPES, Switch, named_order, suggests
from .choice import Choice

EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12, 2**-23, 1e-4, 1e-3)  # 2**-23 is nn.RMSNorm's default
THETAS = (1e4, 1e3, 1e5, 1e6, 100.0, 5e5, 5e4)
ROLES = ("tables", "norms", "wiring")  # these have no flag
ROTARY_SIZES = (*options.ROTARY_SHARES, 8, 16, 4, 32, 6, 12, 24, 48, 64, 2, 10, 14, 20, 96)
SLIGHT = ("norm_eps", "final_norm_eps", "qk_norm_eps")  # these never change a prediction materially
SETTINGS, USUAL = "saved settings", "the usual value"


Switches = dict[str, Switch]


def find_switches(anatomy: Anatomy, settings: dict[str, Any], layout: Layout | None, given: ImportOptions) -> Switches:
    switches = _from_tensors(anatomy)
    cache = {"theta": anatomy.constants.theta, "rotary_size": anatomy.constants.rotary_size}
    hints = [(settings, SETTINGS), (cache, "the saved rotary cache")]
    if layout is not None:
        # nanoGPT moved from the tanh GELU to the exact one; the difference is slight.
        is_nanogpt = layout.name == "GPT-2" and "from_nanogpt" in settings
        known = layout.switches | ({"activation": "gelu"} if is_nanogpt else {})
        hints.insert(0, (known, f"the known {layout.name} layout"))
    for values, reason in hints:
        for name, switch in switches.items():
            value = values.get(name)
            if value is not None and len(switch.options) > 1 and (name != "heads" or value in switch.options):
                switches[name] = switch.preferring(value, reason)

    for name, switch in switches.items():
        if (value := getattr(given, name, None)) is not None:
            if name in ("heads", "positions", "norm_type", "qk_norm", "qk_norm_type") and value not in switch.options:
                allowed = ", ".join(map(str, sorted(switch.options)))
                raise InputError(f"{flag(name)} is {value}, but the checkpoint's tensors allow only: {allowed}.")
            switches[name] = Switch([math.sqrt(anatomy.width) if value == "sqrt" else value], flag(name))
    return switches


def _from_tensors(anatomy: Anatomy) -> Switches:
    wiring, norms, tables = anatomy.wirings.options[0], anatomy.norms.options[0], anatomy.tables.options
    all_norms = [*anatomy.outer_norms.values(), *(part for part in anatomy.blocks[0].values() if not part.is_matrix)]
    norm_types = [kind for kind in options.NORM_TYPES if kind != "none"]
    if len(all_norms) == len(anatomy.qk_norms):  # the stream's norms have no tensors, so there may be none
        norm_types.insert(0, "none")
    has_table = [option.positions is not None for option in tables]
    unsaved = (
        [] if all(has_table) else sorted(UNSAVED, key=lambda kind: anatomy.constants.rotary and "rotary" not in kind)
    )
    switches = {
        "tables": anatomy.tables,
        "norms": anatomy.norms,
        "wiring": anatomy.wirings,
        "heads": _heads(anatomy),
        "qkv_order": Switch(list(options.QKV_ORDERS)),
        "qkv_layout": Switch(list(options.QKV_LAYOUTS[:: -1 if anatomy.listed_heads else 1])),
        "kv_sharing": Switch(list(options.KV_SHARING)),
        "gate_order": Switch(list(options.GATE_ORDERS)),
        "activation": Switch(list(options.ACTIVATIONS)).preferring("silu" if wiring.gated else "gelu", None),
        "norm_placement": Switch(list(options.PLACEMENTS[:: 1 if norms.final else -1])),
        "norm_type": Switch(norm_types).preferring("rms" if wiring.gated or anatomy.qk_norms else "layer", None),
        "norm_eps": Switch(list(EPSILONS), USUAL),
        "final_norm_eps": Switch([None, *EPSILONS], USUAL),
        "qk_norm": _qk_norm(anatomy.qk_norms),
        "qk_norm_type": Switch(list(options.QK_NORM_TYPES[::-1])),
        "qk_norm_eps": Switch([None, *EPSILONS], USUAL),
        "embedding_scale": Switch([1.0, math.sqrt(anatomy.width)]),
        "positions": Switch([TABLE] * any(has_table) + unsaved, SHAPES if has_table[0] else None),
        "theta": Switch(list(THETAS)),
        "rotary_size": Switch(list(ROTARY_SIZES), USUAL),
        "attention_scale": Switch(list(options.ATTENTION_SCALES)),
    }
    if any(norm.bias is not None for norm in all_norms):
        switches["norm_type"] = Switch(["layer", "layer-unbiased"], "the norms have biases")
    if any(anatomy.blocks[0][slot].bias is not None for slot in anatomy.qk_norms):
        switches["qk_norm_type"] = Switch(["layer"], "it has biases")
    if order := named_order(wiring):
        switches["qkv_order"] = switches["qkv_order"].preferring(order, NAMES)
    if wiring.qkv[0].endswith("in_proj_weight"):
        for name, value in {"qkv_order": "qkv", "qkv_layout": "blocks", "attention_scale": "head"}.items():
            switches[name] = switches[name].preferring(value, "nn.MultiheadAttention's layout")
    if len(wiring.up) == 2 and sum(gates := [suggests(slot.rpartition("mlp")[2], "gate") for slot in wiring.up]) == 1:
        switches["gate_order"] = switches["gate_order"].preferring(options.GATE_ORDERS[gates.index(True)], NAMES)
    return switches


def _qk_norm(slots: list[str]) -> Switch:
    if len(slots) < 2:
        return Switch(["learned"], SHAPES) if slots else Switch(["none", "parameter-free"], USUAL)
    return Switch(["learned", "learned-swapped"], NAMES if suggests(slots[0], "q") else None)


def _heads(anatomy: Anatomy) -> Switch:
    if anatomy.qk_norms:
        fitting = (wiring.query_size // wiring.head_size for wiring in anatomy.wirings.options)
        return Switch(list(dict.fromkeys(fitting)), "the size of the QK norm")
    if anatomy.listed_heads:
        return Switch([anatomy.listed_heads], "the list of heads")
    sizes = {(wiring.query_size, wiring.key_size) for wiring in anatomy.wirings.options}
    counts = {
        queries // size for queries, keys in sizes for size in range(1, keys + 1) if queries % size == keys % size == 0
    }
    usual = max(4, anatomy.width / 64)
    return Switch(sorted(counts, key=lambda count: (anatomy.width < 4 * count, abs(math.log(count / usual)), count)))


def variations(switches: Switches, names: Sequence[str]) -> list[dict[str, Any]]:
    """Every combination of these switches' options, likeliest first."""
    ranked = itertools.product(*(enumerate(switches[name].options, start=1) for name in names))
    ordered = sorted(ranked, key=lambda picks: math.prod(rank for rank, _ in picks))
    return [{name: value for name, (_, value) in zip(names, picks, strict=True)} for picks in ordered]


def first_choice(switches: Switches) -> Choice:
    choice = Choice(**{name: switch.options[0] for name, switch in switches.items()})
    for changes in variations(switches, ("heads", "qkv_order", "positions", "tables")):
        if choice.but(**changes).is_possible():
            return choice.but(**changes)
    raise InputError(
        f"The flags {', '.join(pinned(switches))} do not fit the checkpoint's shapes: {choice.wiring.query_size} query "
        f"and {choice.wiring.key_size} key features in {choice.heads} heads. Rotary heads must have an even size."
    )


def pinned(switches: Switches) -> list[str]:
    return [flag(name) for name, switch in switches.items() if switch.reason == flag(name)]


def describe(name: str, value: Any) -> str:
    return f"{name.replace('_', ' ')} {show(value)}"


def show(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
