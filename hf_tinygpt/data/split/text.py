"""Choose validation text that stands for the whole, and that the training text does not repeat."""

import dataclasses
import math
import random
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...runtime.errors import InputError
from ..conversations import Conversation
from ..store import END, Span, Text
from .repeats import Passage, separate

MIN_CHARACTERS = 100
VALIDATION_SHARE = 0.05
MAX_VALIDATION_CHARACTERS = 200_000
MOST_HELD_OUT = 0.12  # of the text, with the copies of the validation text
MOST_CUT = 0.4  # of the text, for repeating `--val`
MANY_DOCUMENTS = 20  # with fewer, whole documents would be a large or a lopsided share
LONG_DOCUMENT = 1000  # bytes
SMALL_DOCUMENT, SMALL_BULK = 4000, 0.9  # documents stay whole if that share of the text is in ones that small
SHORTEST_STRETCH = 200  # bytes
SHORT_WORD = 16  # bytes; even the stretches of a tiny text cut none in two

Document = tuple[int, int]  # its hash and its size
Copies = dict[Document, "array[int]"]  # the offset of each


@dataclass(frozen=True)
class Split:
    training: Text  # conversations too, as text
    validation: Text
    conversations: tuple[list[Conversation], list[Conversation]] | None = None
    copied_bytes: int = 0  # on neither side, since they repeat the validation text
    repeated: bool = False  # nothing could be held out that the training text does not repeat
    scored_share: float = 1.0  # of `--val`


def split_text(text: Text, validation: Text | None = None) -> Split:
    """Hold out validation text, or keep the given text out of training. Neither a seed nor the clock affects this."""
    if validation is not None:
        return _keep_out(text, validation)
    target = validation_size(text)
    documents = _small_documents(text, target)
    # A text that is many copies of itself can spare only shorter stretches.
    sizes = [size for size in (target, target / 8, target / 64) if size == target or size >= SHORTEST_STRETCH]
    attempts = [documents] if documents else [_stretches(text, size) for size in sizes]
    for passages in attempts:
        # One of a few short documents is a large share of the text.
        budget = max(MOST_HELD_OUT * text.stored, sum(len(passage.content) + 1 for passage in passages))
        if separation := separate(text, passages, budget):
            return hold_out(text, [passages[number] for number in separation.held_out], separation.copies)
    spare = every_nth_document(text, target) if documents and text.count >= MANY_DOCUMENTS else None
    return dataclasses.replace(spare or hold_out(text, attempts[0]), repeated=True)


def validation_size(text: Text) -> float:
    """The bytes to hold out. A text that is too short to train on is refused."""
    if text.length < MIN_CHARACTERS:
        raise InputError(
            f"The text has {text.length} characters, and training needs at least {MIN_CHARACTERS}. "
            "Give more: readable samples take about 100,000."
        )
    return text.size * min(VALIDATION_SHARE, MAX_VALIDATION_CHARACTERS / text.length)


def hold_out(text: Text, passages: list[Passage], copies: Iterable[Span] = ()) -> Split:
    training = text.without([*copies, *(span for passage in passages for span in passage.spans)])
    validation = Text.of(passage.content.decode() for passage in passages)
    return Split(training, validation, copied_bytes=text.size - training.size - validation.size)


def _keep_out(text: Text, given: Text) -> Split:
    training, documents = without_documents(text, given), given.sample(MAX_VALIDATION_CHARACTERS).documents()
    separation = separate(training, [Passage(each.encode(), []) for each in documents], MOST_CUT * training.stored)
    if separation:
        documents = [documents[number] for number in separation.held_out]
        training = training.without(separation.copies) if separation.copies else training
    validation = Text.of(documents)
    return Split(training, validation, None, text.size - training.size, not separation, validation.size / given.size)


def without_documents(text: Text, given: Text) -> Text:
    held_out = {digest for digest, _, _ in given.fingerprints()}
    repeats = [(start, start + size + 1) for digest, start, size in text.fingerprints() if digest in held_out]
    if len(repeats) == text.count:
        raise InputError("--val holds all of the training text. Give other text, or leave --val out.")
    return text.without(repeats) if repeats else text


def _small_documents(text: Text, target: float) -> list[Passage]:
    """Whole documents with their exact copies, if enough can be taken to stand for the text or all are short."""
    largest = max(SMALL_DOCUMENT, target / 8)
    if text.count * largest < SMALL_BULK * text.size:
        return []
    for _, copies, small in surveys(text, target, largest):
        if small < SMALL_BULK * text.size:  # short notes beside a long book would not stand for it
            return []
        if chosen := documents_of_size(copies, target):
            return whole_documents(text, copies, chosen)
    by_size = sorted(copies, key=lambda document: document[1])
    is_cuttable = by_size[-1][1] >= LONG_DOCUMENT or (len(copies) == 1 and text.count < MANY_DOCUMENTS)
    return [] if is_cuttable else whole_documents(text, copies, [by_size[(len(copies) - 1) // 2]])


def whole_documents(text: Text, copies: Copies, chosen: list[Document]) -> list[Passage]:
    return [
        Passage(text.read(copies[digest, size][0], size), [(start, start + size + 1) for start in copies[digest, size]])
        for digest, size in chosen
    ]


def surveys(text: Text, target: float, largest: float = 0) -> Iterator[tuple[float, Copies, int]]:
    """A share, that share of the distinct documents, and the bytes in all documents of up to `largest` bytes.

    Documents are taken in the order of their hashes, so the first survey remembers only the lowest. The last has all.
    """
    for share in dict.fromkeys([min(1, max(8 * target / text.size, 10_000 / text.count)), 1]):
        copies: Copies = {}
        small, highest = 0, share * 2**64
        for digest, start, size in text.fingerprints():
            if size <= largest:
                small += size
            if digest <= highest:
                copies.setdefault((digest, size), array("q")).append(start)
        yield share, copies, small


def documents_of_size(copies: Copies, target: float) -> list[Document]:
    """Documents that add up to about `target` bytes with their copies; none if they cannot, or there are few."""
    chosen, total = [], 0
    for document in sorted(copies) if len(copies) >= MANY_DOCUMENTS else ():
        if total >= target:
            break
        if total + (size := document[1] * len(copies[document])) <= 2 * target:
            chosen.append(document)
            total += size
    return chosen if total >= target / 2 else []


def every_nth_document(text: Text, target: float) -> Split:
    """For a few short documents, repeated: cutting them would teach broken text, so spare copies are held out."""
    stride = round(text.size / target)
    spans = [(start, start + size + 1) for i, (_, start, size) in enumerate(text.fingerprints()) if i % stride == 0]
    return Split(text.without(spans), text.only(spans))


def _stretches(text: Text, target: float) -> list[Passage]:
    """A passage from each of many equal parts of the text, since any one place has its own topic and style."""
    count = max(1, round(min(math.sqrt(target / 50), target / SHORTEST_STRETCH)))  # 20 of 1 kB, or 63 of 3 kB
    length, draw, passages = max(1, round(target / count)), random.Random(0), []
    for part in range(count):
        # Not at even steps, which could match the text's own period; nor at its ends, with contents and licences.
        middle = (part + 0.25 + draw.random() / 2) * text.stored / count
        start = text.word_boundary(text.next_break(int(middle - length / 2), reach=length // 4), SHORT_WORD)
        end = text.word_boundary(text.next_break(start + length, reach=length // 4), SHORT_WORD)
        for piece in text.read(start, end - start).split(END):
            if piece:
                passages.append(Passage(piece, [(start, start + len(piece))]))
            start += len(piece) + 1
    return passages
