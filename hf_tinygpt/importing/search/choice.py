"""One value for each switch: all that is needed to build a model from a checkpoint."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ..options import ATTENTION_SCALES, ROTARY_SHARES
from ..structure.positions import ROTARY, SINUSOIDS, TABLE
from ..structure.roles import Norms, Tables, Wiring


@dataclass(frozen=True)
class Choice:
    tables: Tables
    norms: Norms
    wiring: Wiring
    heads: int
    qkv_order: str
    qkv_layout: str
    kv_sharing: str
    gate_order: str
    activation: str
    norm_placement: str
    norm_type: str
    norm_eps: float
    final_norm_eps: float | None  # None follows norm_eps
    qk_norm: str
    qk_norm_type: str
    qk_norm_eps: float | None  # None follows norm_eps
    embedding_scale: float
    positions: str
    theta: float
    rotary_size: str | int
    attention_scale: str | float

    def but(self, **changes: Any) -> "Choice":
        return dataclasses.replace(self, **changes)

    @property
    def head_size(self) -> int:
        return self.wiring.query_size // self.heads

    @property
    def kv_heads(self) -> int:
        return self.wiring.key_size // self.head_size

    @property
    def width(self) -> int:
        return self.tables.embedding.weight.shape[1]

    @property
    def scale(self) -> float:
        given = self.attention_scale
        return ATTENTION_SCALES[given](self.head_size, self.width) if isinstance(given, str) else given

    @property
    def rotated(self) -> int:
        """How many of a head's features are rotated, if positions are rotary."""
        given, size = self.rotary_size, self.head_size
        return max(2, int(size * ROTARY_SHARES[given]) // 2 * 2) if isinstance(given, str) else min(given, size)

    @property
    def mixes_norms(self) -> bool:
        """Whether queries and keys have RMS norms, and the stream has layer norms."""
        return self.qk_norm != "none" and self.qk_norm_type == "rms" and self.norm_type.startswith("layer")

    def is_possible(self) -> bool:
        return (
            self.wiring.query_size % self.heads == 0
            and self.wiring.key_size % self.head_size == 0
            and self.wiring.head_size in (None, self.head_size)
            and (self.positions == TABLE) == (self.tables.positions is not None)
            and not (self.positions in ROTARY and self.head_size % 2)
            and bool(self.wiring.letters(self.qkv_order))
        )

    def in_effect(self) -> dict[str, Any]:
        """The switches that change this model, as plain values. Two choices are the same model if these are equal."""
        no_norm, no_qk_norm = self.norm_type == "none", self.qk_norm == "none"
        idle = {
            "activation": self.wiring.down is None,
            "norms": no_norm,
            "norm_placement": no_norm,
            "norm_eps": no_norm and no_qk_norm,
            "qk_norm": no_qk_norm,
            "qk_norm_type": no_qk_norm or not self.norm_type.startswith("layer"),
            "qk_norm_eps": no_qk_norm or self.qk_norm_eps in (None, self.norm_eps),
            "rotary_size": self.positions not in ROTARY or self.rotated == self.head_size,
            "qkv_layout": len(self.wiring.qkv) == 3 or self.kv_heads == 1,
            "kv_sharing": self.kv_heads in (1, self.heads),
            "gate_order": not self.wiring.gated,
            "final_norm_eps": no_norm or self.norms.final is None or self.final_norm_eps in (None, self.norm_eps),
            "theta": self.positions not in (*ROTARY, *SINUSOIDS),
        }
        values = vars(self) | {"attention_scale": self.scale, "rotary_size": self.rotated}
        return {name: value for name, value in values.items() if not idle.get(name)}

    def identity(self) -> Hashable:
        return tuple(self.in_effect().items())

    def first_token_identity(self) -> Hashable:
        """Like `identity`, without what the first token ignores: queries, keys, their norm, scale and rotation."""
        values = self.in_effect()
        for name in ("attention_scale", "theta", "rotary_size", "qk_norm", "qk_norm_type", "qk_norm_eps"):
            values.pop(name, None)
        values["qkv_order"] = sum(map(self.wiring.size_of, self.qkv_order.partition("v")[0]))  # where the values start
        if values.get("qkv_layout", "blocks") == "blocks":
            values.pop("qkv_layout", None)
            if self.wiring.query_size == self.wiring.key_size:
                del values["heads"]
        values["positions"] = SINUSOIDS[self.positions][0] if self.positions in SINUSOIDS else None
        return tuple(values.items())
