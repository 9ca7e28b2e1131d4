"""Recognise computed tensors by their values: causal masks, rotary caches and sinusoids."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..read.contents import Contents

ROUNDING = 0.01  # bfloat16 holds a sine to about this


@dataclass
class Constants:
    names: set[str] = field(default_factory=set)  # of the tensors that our model computes for itself
    sinusoids: dict[str, Tensor] = field(default_factory=dict)
    mask_length: int | None = None
    rotary: bool = False
    rotary_length: int | None = None
    rotary_size: int | None = None
    theta: float | None = None


def find_constants(contents: Contents, width: int) -> Constants:
    found = Constants()
    for name, stored in (contents.tensors | contents.unsaved).items():
        tensor = stored.squeeze()
        if _is_sinusoid_table(tensor, width):
            found.sinusoids[name] = tensor
        elif _is_causal_mask(tensor):
            found.mask_length = tensor.shape[-1]
        elif (frequencies := _rotary_frequencies(tensor)) is not None:
            found.rotary = True
            found.rotary_length = len(tensor) if tensor.ndim > 1 else found.rotary_length
            found.rotary_size = found.rotary_size or 2 * len(frequencies.unique()) or None
            found.theta = found.theta or _theta(frequencies)
        elif not _is_bookkeeping(stored):
            continue
        found.names.add(name)
    return found


def _near(tensor: Tensor, value: Tensor | float) -> Tensor:
    return (tensor - value).abs() < ROUNDING


def _is_causal_mask(tensor: Tensor) -> bool:
    """Whether it has one value above the diagonal and another elsewhere."""
    if tensor.ndim < 2 or tensor.shape[-1] != tensor.shape[-2] or tensor.numel() == 0:
        return False
    first = tensor[(0,) * (tensor.ndim - 2)]
    seen, hidden = first[0, 0], first[0, 1]
    if seen == hidden or first[1, 1] != seen:
        return False
    return bool((tensor == torch.where(torch.ones_like(first, dtype=torch.bool).tril(), seen, hidden)).all())


def _is_sinusoid_table(tensor: Tensor, width: int) -> bool:
    """Whether position 0 is half sines and half cosines of zero, as in every layout, or was set to zero."""
    if tensor.ndim != 2 or tensor.shape[1] != width or len(tensor) == 0 or not tensor.is_floating_point():
        return False
    zeros, ones = int((tensor[0] == 0).sum()), int((tensor[0] == 1).sum())
    starts_blank = zeros == width and _near(tensor[1, :2], torch.tensor([math.sin(1), math.cos(1)])).all()
    return bool(starts_blank or (zeros + ones == width and abs(zeros - ones) <= 1)) and float(tensor.abs().max()) <= 1


def _rotary_frequencies(tensor: Tensor) -> Tensor | None:
    """The frequencies of a rotary cache, which may be empty if they cannot be read from it. None if it is not one."""
    if tensor.is_complex():
        return tensor[1].angle() if tensor.ndim == 2 and tensor.numel() else None
    if not tensor.is_floating_point() or tensor.ndim == 0 or tensor.numel() == 0:
        return None
    if tensor.ndim == 1 and len(tensor) > 2 and _turns_one_radian(tensor):  # a cache for a single pair of features
        return torch.ones(1)
    if tensor.ndim == 1:
        falls_evenly = torch.allclose(tensor, tensor[1] ** torch.arange(len(tensor)), rtol=0.2, atol=1e-6)
        return tensor if tensor[0] == 1 and 0 < tensor[-1] < 0.2 and falls_evenly else None
    rows = tensor[:8].flatten(1)
    if not ((rows[0] == 0) | (rows[0] == 1)).all():
        return None
    steps = torch.arange(len(rows), dtype=torch.float32)  # the first feature turns one radian for each position
    if _near(rows[:, 0], steps).all():
        return rows[1]
    if _near(rows[:, 0], steps.sin()).all():
        return rows[1].asin()
    return torch.empty(0) if _near(rows[:, 0], steps.cos()).all() else None


def _turns_one_radian(column: Tensor) -> bool:
    steps = torch.arange(len(column), dtype=torch.float32)
    return any(_near(column, wave).all() for wave in (steps.sin(), steps.cos()))


def _theta(frequencies: Tensor) -> float | None:
    distinct = frequencies.unique()
    if len(distinct) < 2 or not distinct[0] > 0:
        return None
    return float(f"{float(distinct[0]) ** (len(distinct) / (1 - len(distinct))):.2g}")


def _is_bookkeeping(tensor: Tensor) -> bool:
    """Whether it is a counter, position ids, an empty cache, a mask's fill value or the square root of a size."""
    if tensor.numel() == 0 or (tensor.squeeze().ndim > 2 and not tensor.any()):
        return True
    if tensor.numel() == 1 and tensor.is_floating_point():
        value = float(tensor)
        square = max(value, 1 / value) ** 2 if 0 < value < math.inf else 0.0
        return value <= -1e4 or (square > 1.5 and math.isclose(square, round(square), rel_tol=1e-6))
    start = tensor.flatten()[:64].tolist()
    return not tensor.is_floating_point() and (len(start) == 1 or start == list(range(len(start))))
