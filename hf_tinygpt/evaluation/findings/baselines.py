"""What file compressors need for the same text: the figures that a language model should beat.

Each reads the training text, and is charged for what the scored text then adds to its output. That is sound only for
one that codes its input in order. bzip2 sorts it first, so more input can even make its output smaller.
"""

import lzma
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyppmd

from ...runtime.terminal import format_size
from ..record import RunRecord

EVEN = 0.02  # figures that differ by less than this share are about the same
PLAIN, STRONG = "xz", "PPMd"
SEEN_BYTES = 1_500_000  # more takes seconds, and gains a few percent
PPMD_ORDER, PPMD_MEMORY = 16, 192 * 2**20  # within 2% of the best order on prose, code, names and sums


class Baselines(NamedTuple):
    plain: float  # bits per byte
    strong: float
    seen_bytes: int

    def relation(self, bits: float) -> str:
        """How a model with so many bits per byte compares with them, in words."""
        plain, strong = _compare(bits, self.plain), _compare(bits, self.strong)
        if plain == strong:
            return f"{plain} both a plain file compressor and a strong one"
        joint = "and" if "about as good as" in (plain, strong) else "but"
        return f"{plain} a plain file compressor, {joint} {strong} a strong one"

    def describe(self, run: RunRecord | None) -> str:
        seen = "with no training text to go on"
        if run and run.excerpts.training_share == 1 and self.seen_bytes < SEEN_BYTES:
            seen = "having seen the training text"
        elif run:
            seen = f"having seen {format_size(self.seen_bytes)} of the training text"
        return f"{PLAIN} needs {self.plain:.2f} and {STRONG} {self.strong:.2f}, {seen}"


def _compare(bits: float, baseline: float) -> str:
    if bits < (1 - EVEN) * baseline:
        return "better than"
    return "worse than" if bits > (1 + EVEN) * baseline else "about as good as"


def measure_baselines(documents: list[str], seen: list[str]) -> Baselines:
    """Compress `documents` after `seen`. Each document ends in a line feed, which counts as a byte."""
    text, earlier = ("".join(document + "\n" for document in each).encode() for each in (documents, seen))
    earlier = earlier[-SEEN_BYTES:]
    with ThreadPoolExecutor() as pool:  # xz releases the GIL
        sizes = pool.map(_xz_size, (earlier, earlier + text))
        ppmd = pyppmd.Ppmd7Encoder(PPMD_ORDER, PPMD_MEMORY)
        ppmd.encode(earlier)
        strong = len(ppmd.encode(text))
        before, after = sizes
    return Baselines(8 * max(1, after - before) / len(text), 8 * max(1, strong) / len(text), len(earlier))


def _xz_size(data: bytes) -> int:
    return len(lzma.compress(data, lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "preset": 6, "pb": 0}]))
