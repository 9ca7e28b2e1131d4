"""Find where a text repeats its held-out passages, nearly or exactly, in time that is linear in its size.

Texts are compared by shingles: runs of letters that are too long to recur by chance. Every shingle of the held-out
passages is indexed, and the rest of the text is probed at a stride.
"""

import bisect
import math
import string
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyppmd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..store import BLOCK_BYTES, END, Span, Text, merged

# Tuned on posts, edited drafts, TinyStories and Python's library, so that the last two keep their repetition.
BITS_PER_DOUBLING = 5  # of a shingle, for each doubling of the text: a larger text repeats more by chance
SHORTEST_SHINGLE, LONGEST_SHINGLE = 16, 128  # letters
BOILERPLATE_COPIES = 8  # a part of a passage with many more copies than the rest is boilerplate, like a licence header
TEMPLATE_COPIES, FILLED_IN = 100, 0.03  # as is a form with that many copies, each with this share of its own
WINDOW, REPEATED_IN_WINDOW = 600, 0.6  # so many letters, with that share repeated, are a copy
REPEATED_OVERALL = 0.3  # of all held-out letters; above this, every repeat is a copy

PROBES, LONGEST_STRIDE = 2_000_000, 32
FILTER_BITS = 22
LINE_REACH = 100  # bytes
_IGNORED = (string.whitespace + string.punctuation + "\N{NO-BREAK SPACE}").encode()
_IS_LETTER = bytes(byte not in _IGNORED for byte in range(256))
_LOWER_CASE = bytes(range(256)).lower()
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def letters_of(data: bytes) -> bytes:
    """The text without spacing, punctuation and case, which rewrapping, quoting and markup change."""
    return data.translate(_LOWER_CASE, _IGNORED)


@dataclass(frozen=True)
class Passage:
    """A candidate for holding out."""

    content: bytes
    spans: list[Span]  # where the text has it, if it is taken from the text


@dataclass(frozen=True)
class Separation:
    held_out: list[int]  # indices of the passages
    copies: list[Span]  # of those passages, in the rest of the text


def separate(text: Text, passages: list[Passage], budget: float, most_copies: float = math.inf) -> Separation | None:
    """Choose the passages that can be held out with all their copies, for about `budget` bytes. None if none can.

    What has more than `most_copies` is ordinary repetition, and stays.
    """
    letters = [letters_of(passage.content) for passage in passages]
    index = _ShingleIndex(text, letters, merged(span for passage in passages for span in passage.spans))
    repeats = [index.repeats_of(number, most_copies) for number in range(len(passages))]
    mostly_repeated = sum(np.count_nonzero(each) for each in repeats) > REPEATED_OVERALL * sum(map(len, letters))

    held_out, marked, left = [], np.zeros(len(index.hashes), dtype=bool), budget
    for number, (passage, copies) in enumerate(zip(passages, repeats, strict=True)):
        if copies.any() and not mostly_repeated:
            copies = copies * _is_dense(copies > 0)
        cost = sum(end - start for start, end in passage.spans)
        shingles = index.shingles_within(number, copies > 0)
        if len(shingles):
            cost += int(copies.sum() * len(passage.content) / len(copies))
        is_copy_of_another = marked[shingles].sum() > len(copies) / 2
        may_hide_a_copy = mostly_repeated and len(copies) < index.size
        if cost <= left and not (is_copy_of_another or may_hide_a_copy):
            held_out.append(number)
            marked[shingles] = True
            left -= cost
    own = merged(span for number in held_out for span in passages[number].spans)
    cuts = merged(_whole_lines(text, span) for span in index.locate(marked, own)) if marked.any() else []
    # Whole lines cost more than was estimated, and in a very repetitive text far more.
    return Separation(held_out, cuts) if held_out and sum(end - start for start, end in cuts) <= 2 * budget else None


class _ShingleIndex:
    """The shingles of the passages, and how often the text has each one elsewhere."""

    def __init__(self, text: Text, passages: list[bytes], own: list[Span]) -> None:
        self.text, self.passages = text, passages
        self.size = _shingle_size(text, passages)
        self.stride = max(1, min(text.size // PROBES, LONGEST_STRIDE, self.size // 2))
        hashes = [_hashes(passage, self.size, 1) for passage in passages]
        self.hashes, numbers = np.unique(np.concatenate(hashes), return_inverse=True)
        self.shingles = np.split(numbers, np.cumsum([len(each) for each in hashes])[:-1])  # of each passage, in order
        self.filter = np.zeros(2**FILTER_BITS, dtype=bool)
        self.filter[_filter_slots(self.hashes)] = True

        # A probe stands for `stride` places. Passages count too, since one that is not held out is trained on.
        self.counts = np.zeros(len(self.hashes))
        if len(self.hashes):
            holders = np.bincount(np.concatenate([np.unique(each) for each in self.shingles if len(each)]))
            self.counts += (holders - 1) / self.stride * bool(own)
            for _, block in self._blocks(own):
                np.add.at(self.counts, self._probe(letters_of(block))[1], 1)

    def repeats_of(self, number: int, most: float) -> NDArray[np.float64]:
        """For each letter of a passage, how many copies of it the text has; 0 for boilerplate."""
        counts, length = self.counts[self.shingles[number]], len(self.passages[number])
        if not counts.any():
            return np.zeros(length)
        copies = np.convolve(counts, np.ones(self.stride))[: len(counts)] * (counts > 0)
        everywhere = _spread(copies, self.size)
        # Edits leave short gaps between repeats, where boilerplate leaves long ones.
        most = min(most, BOILERPLATE_COPIES + 4 * np.sort(_spread(everywhere, 2 * self.size))[length // 5])
        if np.count_nonzero(everywhere) < (1 - FILLED_IN) * length:
            most = min(most, TEMPLATE_COPIES)
        return _spread(copies * (copies <= most), self.size)

    def shingles_within(self, number: int, chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Those of a passage's shingles that consist of `chosen` letters."""
        shingles = self.shingles[number]
        return shingles[_moving_sum(chosen, self.size) == self.size] if chosen.any() else shingles[:0]

    def locate(self, marked: NDArray[np.bool_], own: list[Span]) -> Iterator[Span]:
        """Where the text has the `marked` shingles. Those that lie close together in a document make one span."""
        for offset, block in self._blocks(own):
            letters = letters_of(block)
            starts, shingles = self._probe(letters)
            if len(starts := starts[marked[shingles]]):
                document = np.searchsorted(np.flatnonzero(np.frombuffer(letters, np.uint8) == END[0]), starts)
                apart = (np.diff(starts) > 3 * self.size) | (np.diff(document) > 0)
                firsts, lasts = starts[np.r_[True, apart]], starts[np.r_[apart, True]] + self.size - 1
                places = offset + np.flatnonzero(np.frombuffer(block.translate(_IS_LETTER), np.bool_))
                yield from zip(places[firsts].tolist(), (places[lasts] + 1).tolist(), strict=True)

    def _blocks(self, blanked: list[Span]) -> Iterator[tuple[int, bytes]]:
        """The text in overlapping blocks, each after its offset, with those spans overwritten so that none matches."""
        for offset in range(0, self.text.stored, BLOCK_BYTES):
            block = bytearray(self.text.read(offset, BLOCK_BYTES + 2 * LONGEST_SHINGLE))
            first = bisect.bisect(blanked, offset, key=lambda span: span[1])
            last = bisect.bisect_left(blanked, offset + len(block), key=lambda span: span[0])
            for start, end in blanked[first:last]:
                start, end = max(0, start - offset), min(len(block), end - offset)
                block[start:end] = END * (end - start)
            yield offset, bytes(block)

    def _probe(self, letters: bytes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where `letters` has an indexed shingle, and which."""
        hashes = _hashes(letters, self.size, self.stride)
        likely = np.flatnonzero(self.filter[_filter_slots(hashes)])
        shingles = np.searchsorted(self.hashes, hashes[likely]).clip(max=len(self.hashes) - 1)
        found = self.hashes[shingles] == hashes[likely]
        return likely[found] * self.stride, shingles[found]


def _shingle_size(text: Text, passages: list[bytes]) -> int:
    """The letters in a shingle: more for a text with few bits in each.

    PPMd measures those bits, with a context of three bytes so that copies in the sample do not lower them.
    """
    sample = letters_of(text.read(0, 10_000) + text.read(text.stored // 2, 10_000) + b"".join(passages)[:10_000])
    bits_per_letter = 8 * max(1, len(pyppmd.Ppmd7Encoder(3, 2**22).encode(sample))) / max(1, len(sample))
    size = BITS_PER_DOUBLING * math.log2(text.stored) / bits_per_letter
    lengths = np.sort([len(each) for each in passages])
    typical = lengths[np.searchsorted(np.cumsum(lengths), lengths.sum() / 4)]  # a shorter passage has no shingle
    return int(max(SHORTEST_SHINGLE, min(size, LONGEST_SHINGLE, typical)))


def _hashes(letters: bytes, size: int, stride: int) -> NDArray[np.uint64]:
    """Of the shingle at every `stride`-th letter, read eight bytes at a time."""
    hashes = np.zeros(max(0, (len(letters) - size) // stride + 1), np.uint64)
    for offset in [*range(0, size - 8, 8), size - 8] if len(hashes) else ():
        hashes ^= hashes >> np.uint64(32)
        hashes += np.ndarray(hashes.shape, "<u8", letters, offset, (stride,))
        hashes *= _MULTIPLIER
    return hashes


def _filter_slots(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    return (hashes >> np.uint64(64 - FILTER_BITS)).view(np.int64)


def _moving_sum(values: NDArray[np.bool_], width: int) -> NDArray[np.int64]:
    totals = np.r_[0, np.cumsum(values)]
    return totals[width:] - totals[:-width]


def _spread(values: NDArray[np.float64], width: int) -> NDArray[np.float64]:
    """From a value for each run of `width` letters to, for each letter, the largest among the runs that hold it."""
    return sliding_window_view(np.pad(values, width - 1), width).max(axis=1)


def _is_dense(repeated: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each letter, whether it lies in a window that is mostly repeated."""
    width = min(WINDOW, len(repeated))
    dense = _moving_sum(repeated, width) >= REPEATED_IN_WINDOW * width
    return _moving_sum(np.pad(dense, width - 1), width) > 0


def _whole_lines(text: Text, span: Span) -> Span:
    """The span, widened to the ends of its lines if they are near, or else of its words, to leave no fragment."""
    start, end = span
    earliest = max(0, start - LINE_REACH)
    before, after = END * (earliest == 0) + text.read(earliest, start - earliest), text.read(end, LINE_REACH)
    for breaks in (b"\n" + END, b" "):
        if (found := max(before.rfind(byte) for byte in breaks)) >= 0:
            start -= len(before) - found - 1
            break
    for breaks in (b"\n" + END, b" "):
        if nearest := [after.find(byte) for byte in breaks if byte in after]:
            end += min(nearest) + 1
            break
    return text.boundary(start), text.boundary(end)
