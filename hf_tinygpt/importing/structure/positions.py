"""Position encodings that leave no tensor in a checkpoint: rotary layouts and sinusoids."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command's help lists these names, and must not wait for PyTorch
    from torch import Tensor

TABLE = "table"
NONE = "none"
# Which features are paired: i with i + D/2, as in our model; neighbours; or the first kind, rotated backwards.
ROTARY = ("rotary-halves", "rotary-pairs", "rotary-reversed")
# How sines and cosines are arranged, then the exponent of the i-th sine and cosine as (a x i + b) / width.
SINUSOIDS = {
    "sinusoid": ("alternating", (2, 0), (2, 0)),
    "sinusoid-halves": ("sines first", (2, 0), (2, 0)),
    "sinusoid-cosines-first": ("cosines first", (2, 0), (2, 0)),
    "sinusoid-fairseq": ("sines first", (2, 0), (2, 0)),  # over width - 2, so that it ends on 1 / theta
    # Three common misreadings of the paper's formula.
    "sinusoid-each": ("alternating", (2, 0), (2, 1)),
    "sinusoid-doubled": ("alternating", (4, 0), (4, 0)),
    "sinusoid-doubled-each": ("alternating", (4, 0), (4, 2)),
}
UNSAVED = (*ROTARY[:2], *list(SINUSOIDS)[:2], NONE, ROTARY[2], *list(SINUSOIDS)[2:])


def sinusoid_table(kind: str, context: int, width: int, theta: float) -> "Tensor":
    import torch

    arrangement, *exponents = SINUSOIDS[kind]
    span = max(width - 2, 1) if kind == "sinusoid-fairseq" else width
    positions, index = (torch.arange(size, dtype=torch.float64) for size in (context, (width + 1) // 2))
    for_sines, for_cosines = (positions.outer(theta ** -((a * index + b) / span)) for a, b in exponents)
    waves = (
        (for_cosines.cos(), for_sines.sin()) if arrangement == "cosines first" else (for_sines.sin(), for_cosines.cos())
    )
    table = torch.stack(waves, dim=2).flatten(1) if arrangement == "alternating" else torch.cat(waves, dim=1)
    return table[:, :width].float()


def to_our_rotary_layout(rows: "Tensor", kind: str, head_size: int, rotary_size: int) -> "Tensor":
    """Reorder the rotated features of each head, in a projection or a QK norm. Dot products do not change."""
    if kind not in ("rotary-pairs", "rotary-reversed"):
        return rows
    order, half = list(range(head_size)), rotary_size // 2
    turned = order[:rotary_size]
    order[:rotary_size] = turned[::2] + turned[1::2] if kind == "rotary-pairs" else turned[half:] + turned[:half]
    return rows.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)
