"""What a file compressor needs for the same text: the figure that a language model should beat."""

import bz2
import lzma
from concurrent.futures import ThreadPoolExecutor

BZIP2_BLOCK = 880_000  # it remembers nothing beyond one block
XZ_MEMORY = 1_500_000  # more takes seconds, and gains a percent or two


def _xz(data: bytes) -> bytes:
    return lzma.compress(data, lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "preset": 6, "pb": 0}])


def compressed_bits_per_byte(documents: list[str], seen: list[str]) -> tuple[str, float]:
    """The better of xz and bzip2, and what `documents` add to its output once it has been through `seen`."""
    text, earlier = ("".join(document + "\n" for document in each).encode() for each in (documents, seen))
    memories = {"xz": earlier[-XZ_MEMORY:], "bzip2": earlier[-max(BZIP2_BLOCK - len(text), BZIP2_BLOCK // 2) :]}
    compressors = {"xz": _xz, "bzip2": bz2.compress}
    with ThreadPoolExecutor() as pool:  # both release the GIL
        runs = {name: pool.map(compressors[name], (memory, memory + text)) for name, memory in memories.items()}
        added = {name: len(after) - len(before) for name, (before, after) in runs.items()}
    best = min(added, key=added.__getitem__)
    return best, 8 * max(1, added[best]) / len(text)
