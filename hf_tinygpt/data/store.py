"""Documents of any total size. Past a few dozen megabytes they lie in a temporary file, not in memory."""

import codecs
import functools
import hashlib
import itertools
import math
import random
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

END = b"\xff"  # follows each document; never part of UTF-8
BLOCK_BYTES = 2**20
IN_MEMORY_BYTES = 2**25
SHUFFLED_BYTES = 2**24
SAMPLE_PIECE = 20_000
LONGEST_WORD = 256  # bytes; a sample cuts no shorter word in two, unless it is tiny
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

Span = tuple[int, int]  # offsets in the stored bytes


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those joined that overlap or touch."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return joined


class Text:
    """Fill it with `add` and `end_document`, then read it. Blank documents are dropped."""

    def __init__(self, scratch: Path | None = None) -> None:
        """The file goes in `scratch`, since the system's temporary folder may itself be memory. It has no name."""
        self.scratch = scratch
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=str(scratch) if scratch else None)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.count = 0  # of documents
        self.stored = 0  # bytes, with each END
        self.written = 0  # the same, with the document that has not ended yet
        self._open_is_blank = True

    @classmethod
    def of(cls, documents: "Iterable[str] | Text") -> "Text":
        """A text of every document that is not empty. A `Text` is returned as it is."""
        if isinstance(documents, Text):
            return documents
        text = cls()
        for document in documents:
            text.add(document)
            text._open_is_blank = not document
            text.end_document()
        return text

    def add(self, piece: str) -> None:
        self._open_is_blank = self._open_is_blank and (not piece or piece.isspace())
        self.written += self._file.write(piece.encode())

    def end_document(self) -> None:
        if not self._open_is_blank:
            self.stored = self.written = self.written + self._file.write(END)
            self.count += 1
        elif self.written > self.stored:
            self.truncate(self.stored, self.count)
        self._open_is_blank = True

    def truncate(self, stored: int, count: int) -> None:
        """Forget all that was added since it had this size."""
        self._file.seek(stored)
        self._file.truncate()
        self.stored, self.written, self.count, self._open_is_blank = stored, stored, count, True

    @property
    def size(self) -> int:
        """In bytes of UTF-8."""
        return self.stored - self.count

    @functools.cached_property
    def length(self) -> int:
        """In characters."""
        blocks = (np.frombuffer(block, np.int8) for block in self._blocks())
        return self.size - int(sum(np.count_nonzero(block < -64) for block in blocks))  # less the continuation bytes

    @functools.cached_property
    def sha256(self) -> str:
        """The boundaries between documents count, and one plain file has its usual hash."""
        digest = hashlib.sha256()
        for block in self._blocks((0, self.stored - 1)):
            digest.update(block)
        return digest.hexdigest()

    @functools.cached_property
    def characters(self) -> set[str]:
        found: set[str] = set()
        decoder, known_ascii = codecs.getincrementaldecoder("utf-8")(), END
        for block in self._blocks():
            found.update(decoder.decode(block.translate(None, known_ascii)))
            known_ascii = END + "".join(filter(str.isascii, found)).encode()
        return found

    def read(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)

    def _blocks(self, span: Span | None = None) -> Iterator[bytes]:
        start, end = span or (0, self.stored)
        for offset in range(start, end, BLOCK_BYTES):
            yield self.read(offset, min(BLOCK_BYTES, end - offset))

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """Every document in pieces of bounded size, each with whether it is the document's last."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        for block in self._blocks():
            *ended, rest = block.split(END)
            yield from ((decoder.decode(part), True) for part in ended)
            yield decoder.decode(rest), False

    def documents(self) -> list[str]:
        return [document.decode() for document in self.read(0, self.stored).split(END)[:-1]]

    def fingerprints(self) -> Iterator[tuple[int, int, int]]:
        """Each document's 64-bit hash, offset and size."""
        digest, start, size = xxhash.xxh3_64(), 0, 0
        for block in self._blocks():
            *ended, rest = block.split(END)
            for part in ended:
                digest.update(part)
                size += len(part)
                yield digest.intdigest(), start, size
                digest.reset()
                start, size = start + size + 1, 0
            digest.update(rest)
            size += len(rest)

    def only(self, spans: Iterable[Span]) -> "Text":
        """A text of those spans, joined. Each must begin and end between characters."""
        text, last = Text(self.scratch), END
        for block in itertools.chain.from_iterable(self._blocks(span) for span in spans):
            text.stored += text._file.write(block)
            text.count += block.count(END)
            last = block[-1:]
        if last != END:
            text.stored += text._file.write(END)
            text.count += 1
        return text

    def without(self, spans: Iterable[Span]) -> "Text":
        """The text less those spans, which may overlap. Documents stay apart, and an emptied one is dropped."""
        return self.only(self._outside(spans))

    def _outside(self, spans: Iterable[Span]) -> Iterator[Span]:
        kept_from = 0
        for start, end in merged(spans):
            yield kept_from, start
            kept_from = end
            in_document = start > 0 and self.read(start - 1, 1) != END
            if in_document and (last_end := self.read(start, end - start).rfind(END)) >= 0:
                yield start + last_end, start + last_end + 1
                in_document = False
            if not in_document and self.read(end, 1) == END:
                kept_from += 1
        yield kept_from, self.stored

    def shuffled(self) -> "Text":
        """The same documents, in a fixed random order within each stretch of some megabytes."""
        text, shuffler = Text(self.scratch), random.Random(0)
        for offset in range(0, self.stored, SHUFFLED_BYTES):
            parts = self.read(offset, SHUFFLED_BYTES).split(END)
            whole = slice(offset > 0, -1)  # the others run on into the next stretch, or from the last
            parts[whole] = shuffler.sample(parts[whole], k=len(parts[whole]))
            text._file.write(END.join(parts))
        text.stored, text.count = self.stored, self.count
        return text

    def boundary(self, offset: int) -> int:
        """The first place between characters, from `offset` on."""
        ahead = self.read(offset, 4)
        return min(self.stored, offset + len(ahead) - len(ahead.lstrip(_CONTINUATION_BYTES)))

    def word_boundary(self, offset: int, reach: int) -> int:
        """The first start of a word or a document within `reach` bytes of `offset`, or else of a character."""
        found = re.search(b"[ \t\n\xff]", self.read(offset - 1, reach + 2)) if offset else None
        return offset + found.start() if found else self.boundary(offset)

    def next_break(self, offset: int, reach: int) -> int:
        """The start of a paragraph, or else of a line or a word, within `reach` bytes; or else of a character."""
        ahead = self.read(offset, reach)
        for separator in (b"\n\n", b"\n", b" "):
            if (found := ahead.find(separator)) >= 0:
                return offset + found + len(separator)
        return self.boundary(offset)

    def sample(self, limit: int) -> "Text":
        """About `limit` characters, taken evenly. Short documents stay whole, and a long one stays one document."""
        return self if self.length <= limit else self.only(self._spread(limit))

    def passages(self, limit: int) -> list[str]:
        """The same, with the stretches that are taken from one document kept apart."""
        spans = self._spread(limit) if self.length > limit else [(0, self.stored)]
        return [part.decode() for start, end in spans for part in self.read(start, end - start).split(END) if part]

    def _spread(self, limit: int) -> Iterator[Span]:
        pieces = max(8, math.ceil(limit / SAMPLE_PIECE))
        size = math.ceil(self.stored * (limit / self.length) / pieces)
        end, taken, reach = 0, 0, min(LONGEST_WORD, size // 8)
        for index in range(pieces):
            start = max(end, self.word_boundary(index * self.stored // pieces, reach))
            if start > end and (cut := self.read(start, size).find(END)) >= 0:
                start += cut + 1
            end = self.word_boundary(start + max(0, (index + 1) * size - taken), reach)
            earliest = max(start, end - size // 2)
            around, target = self.read(earliest, end - earliest + size // 2), end - earliest
            if end < self.stored and (cuts := {around.rfind(END, 0, target), around.find(END, target)} - {-1}):
                end = earliest + min(cuts, key=lambda cut: abs(cut - target)) + 1
            if start < end:
                taken += end - start
                yield start, end
