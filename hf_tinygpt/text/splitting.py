"""Choose parts of a corpus: the validation text, and samples of a given size."""

import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import InputError

MIN_CHARACTERS = 100
VALIDATION_SHARE = 0.05
MAX_VALIDATION_CHARACTERS = 200_000
MANY_DOCUMENTS = 20  # with fewer, whole documents would be a large or a lopsided share
LONG_DOCUMENT = 1000
SHORT_PASSAGE = 40
SAMPLE_PIECE = 20_000


@dataclass(frozen=True)
class Split:
    training: list[str]
    validation: list[str]

    def repeated_share(self) -> float:
        """The share of the validation text that the training text repeats, judged from a few dozen passages."""
        passages = spread_pieces(self.validation, limit=32 * 200, piece=200)
        haystack = "\0".join(["", *spread_sample(self.training, limit=5_000_000), ""])
        # A short passage turns up inside other text by chance, so it counts only as a whole document.
        repeated = [text for text in passages if (text if len(text) >= SHORT_PASSAGE else f"\0{text}\0") in haystack]
        return sum(map(len, repeated)) / sum(map(len, passages))


def split_documents(documents: list[str], validation: list[str] | None = None) -> Split:
    """Hold out validation text, or keep the given validation documents out of training. No seed affects this."""
    split = _hold_out(documents) if validation is None else _without(documents, validation)
    if not split.training:
        raise InputError("--val holds all of the training text. Give other text, or leave --val out.")
    return split


def _hold_out(documents: list[str]) -> Split:
    total = sum(map(len, documents))
    if total < MIN_CHARACTERS:
        raise InputError(
            f"The text has {total} characters, and training needs at least {MIN_CHARACTERS}. "
            "Give more: readable samples take about 100,000."
        )
    target = min(VALIDATION_SHARE * total, MAX_VALIDATION_CHARACTERS)
    copies = Counter(documents)
    if len(copies) >= MANY_DOCUMENTS and (chosen := _whole_documents(copies, target)):
        return _without(documents, chosen)

    longest = max(map(len, copies))
    if longest < LONG_DOCUMENT and len(documents) >= MANY_DOCUMENTS:
        # A few short documents, repeated: cutting them would teach broken text, so spare copies are held out.
        stride = round(1 / VALIDATION_SHARE)
        return Split([text for index, text in enumerate(documents) if index % stride], documents[::stride])
    if longest < LONG_DOCUMENT and len(copies) > 1:
        return _without(documents, [sorted(copies, key=len)[(len(copies) - 1) // 2]])

    long_documents = [text for text in copies if len(text) >= min(longest, LONG_DOCUMENT)]
    share = min(target / sum(map(len, long_documents)), 2 * VALIDATION_SHARE)
    cuts = {text: _cut_middle(text, share) for text in long_documents}
    training = [cuts[text][0] if text in cuts else text for text in documents]
    return Split(list(filter(None, training)), [middle for _, middle in cuts.values()])


def _without(documents: list[str], validation: list[str]) -> Split:
    held_out = set(validation)
    return Split([text for text in documents if text not in held_out], validation)


def _whole_documents(copies: Counter[str], target: float) -> list[str]:
    """Documents that add up to about `target` characters with their copies, or none if they cannot."""
    chosen, size = [], 0
    for text in sorted(copies, key=lambda text: zlib.crc32(text.encode())):
        if size >= target:
            break
        if size + len(text) * copies[text] <= 2 * target:
            chosen.append(text)
            size += len(text) * copies[text]
    return chosen if size >= target / 2 else []


def _cut_middle(text: str, share: float) -> tuple[str, str]:
    """The text without its middle, and the middle. The ends of a file tend to be contents, notes or a licence."""
    length = max(1, round(len(text) * share))
    start = _next_break(text, (len(text) - length) // 2, reach=length // 4)
    end = _next_break(text, start + length, reach=length // 4)
    return text[:start] + text[end:], text[start:end]


def _next_break(text: str, position: int, reach: int) -> int:
    for separator in ("\n\n", "\n", " "):
        if (found := text.find(separator, position, position + reach)) >= 0:
            return found + len(separator)
    return position


def spread_sample(documents: list[str], limit: int) -> list[str]:
    """About `limit` characters, taken evenly from the whole corpus. Pieces of one document stay one document."""
    if sum(map(len, documents)) <= limit:
        return documents
    return ["".join(pieces) for pieces in _pieces_of_each(documents, limit, SAMPLE_PIECE) if pieces]


def spread_pieces(documents: list[str], limit: int, piece: int = SAMPLE_PIECE) -> list[str]:
    """The same, as separate passages of at most `piece` characters."""
    return [text for pieces in _pieces_of_each(documents, limit, piece) for text in pieces]


def _pieces_of_each(documents: list[str], limit: int, piece: int) -> Iterator[list[str]]:
    total, passed, taken = sum(map(len, documents)), 0, 0
    piece = max(1, min(piece, limit // 8))
    for text in documents:
        pieces = []
        for start in range(0, len(text), piece):
            length = min(piece, len(text) - start)
            if taken * total <= passed * limit:
                pieces.append(text[start : start + length])
                taken += length
            passed += length
        yield pieces
