"""The longest context that is useful for a text. Attention's cost grows with it, and only some texts gain."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SHORT, LONG = 256, 1024  # tokens
WINDOWS = 200  # at most, spread evenly
# Measured on plays, stories, novels, poems and source code.
WORTH_A_LONG_WINDOW = 0.02  # of `distant_repeats`
FEWEST_LONG_WINDOWS = 300  # a text with fewer is soon learnt by heart in them
DOCUMENTS_PER_WINDOW = 20  # at most: one has nothing to copy from another, but each window cuts one in two


def useful_context(ids: NDArray[Any], documents: int) -> float:
    longest = LONG if distant_repeats(ids) >= WORTH_A_LONG_WINDOW else LONG // 2
    return min(longest, max(SHORT, len(ids) / FEWEST_LONG_WINDOWS), DOCUMENTS_PER_WINDOW * len(ids) / documents)


def distant_repeats(ids: NDArray[Any]) -> float:
    """The share of tokens that a long window lets a model copy, beyond what it could in a short one or by chance.

    That is how many fewer distinct runs of three tokens a long window has than as many short ones from far apart.
    """
    if (count := min(WINDOWS, len(ids) // LONG)) < LONG // SHORT:
        return 0.0
    starts = np.linspace(0, len(ids) - LONG, count, dtype=np.int64)
    windows = np.asarray(ids[starts[:, None] + np.arange(LONG)], dtype=np.int64)
    runs = (np.roll(windows, 2, 1) << 42) + (np.roll(windows, 1, 1) << 21) + windows
    parts = np.split(runs, LONG // SHORT, axis=1)
    apart = np.hstack([np.roll(part, index * count // len(parts), 0) for index, part in enumerate(parts)])
    together, separate = (np.count_nonzero(np.diff(np.sort(each))) for each in (runs, apart))
    return float(separate - together) / runs.size
