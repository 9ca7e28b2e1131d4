"""Choose validation conversations that the training ones do not repeat."""

import bisect
import dataclasses
import zlib
from collections import Counter
from collections.abc import Callable

from ...runtime.errors import InputError
from ..conversations import Conversation, as_text, count_characters, replies, spread_conversations
from ..read.reading import count_bytes
from ..store import Text
from .repeats import Passage, separate
from .text import MANY_DOCUMENTS, MAX_VALIDATION_CHARACTERS, MOST_CUT, MOST_HELD_OUT, VALIDATION_SHARE, Split

MAX_VALIDATION_RECORDS = 500
STOCK_REPLY_COPIES = 3  # a reply that more requests share is a class or a canned answer, which must be learnt

Key = Callable[[Conversation], str]  # conversations with the same key are on the same side
Sides = tuple[list[Conversation], list[Conversation]]


def split_conversations(conversations: list[Conversation], given: list[Conversation] | None = None) -> Split:
    """No request is on both sides, and neither is a near copy of a conversation. No seed affects this."""
    (training, validation), repeated = divide(conversations, given, _plain_requests)
    if given:
        validation = spread_conversations(given, MAX_VALIDATION_CHARACTERS)
    if not repeated:
        training, validation = _without_near_copies(training, validation, is_given=bool(given))
    split = as_split((training, validation), repeated)
    left_out = count_bytes(map(as_text, conversations)) - split.training.size - (0 if given else split.validation.size)
    scored_share = count_characters(validation) / count_characters(given or validation)
    return dataclasses.replace(split, copied_bytes=left_out, scored_share=scored_share)


def as_split(sides: Sides, repeated: bool) -> Split:
    return Split(Text.of(map(as_text, sides[0])), Text.of(map(as_text, sides[1])), sides, repeated=repeated)


def divide(conversations: list[Conversation], given: list[Conversation] | None, key: Key) -> tuple[Sides, bool]:
    """Training and validation conversations, and whether there are so few distinct ones that both have the same."""
    keys, validation = list(map(key, conversations)), given
    if validation is None:
        if len(conversations) < 2:
            raise InputError("There is 1 conversation, and training needs at least 2. Give more: hundreds work well.")
        if _are_few(Counter(keys)):  # a few requests with many replies, such as "Write a poem": each must be learnt
            keys = list(map(as_text, conversations))
        if _are_few(copies := Counter(keys)):
            last = {text: index for index, text in enumerate(keys)}
            spare = {index for text, index in last.items() if copies[text] > 1}
            kept = [conversation for index, conversation in enumerate(conversations) if index not in spare]
            return (kept, [conversations[index] for index in sorted(spare)]), True
        held_out = _held_out_keys(copies)
        validation = [each for each, text in zip(conversations, keys, strict=True) if text in held_out]
    else:
        held_out = set(map(key, validation))
    training = [each for each, text in zip(conversations, keys, strict=True) if text not in held_out]
    if not training:
        raise InputError("--val holds all of the training requests. Give other records, or leave --val out.")
    return (training, validation), False


def requests(conversation: Conversation) -> str:
    return "\0".join(message.content for message in conversation if message.role != "assistant")


def _plain_requests(conversation: Conversation) -> str:
    """The requests without case, spacing and end punctuation, which differ when two people type one question."""
    return " ".join(requests(conversation).casefold().split()).rstrip(" ?!.")


def _are_few(copies: Counter[str]) -> bool:
    """Whether a few distinct ones are repeated."""
    return len(copies) < MANY_DOCUMENTS and copies.total() >= 2 * len(copies)


def _held_out_keys(copies: Counter[str]) -> set[str]:
    target = min(VALIDATION_SHARE * copies.total(), MAX_VALIDATION_RECORDS)
    chosen: set[str] = set()
    count = 0
    # A request with very many copies comes last, since it would be most of the validation set.
    for key in sorted(copies, key=lambda text: (copies[text] > max(1, target), zlib.crc32(text.encode()))):
        if count >= target or (chosen and copies[key] > target):
            break
        chosen.add(key)
        count += copies[key]
    return chosen


def _without_near_copies(training: list[Conversation], validation: list[Conversation], is_given: bool) -> Sides:
    """Leave out the training conversations with a near copy of a validation reply. Only replies are scored."""
    text = Text.of("\n".join(replies([conversation])) for conversation in training)
    passages = [Passage("\n".join(replies([conversation])).encode(), []) for conversation in validation]
    budget = (MOST_CUT if is_given else MOST_HELD_OUT) * text.stored
    if not (separation := separate(text, passages, budget, most_copies=STOCK_REPLY_COPIES)):
        return training, validation
    ends = [start + size for _, start, size in text.fingerprints()] if separation.copies else []
    copies = {
        number
        for start, end in separation.copies
        for number in range(bisect.bisect_left(ends, start), bisect.bisect_left(ends, end - 1) + 1)
    }
    kept = [conversation for number, conversation in enumerate(training) if number not in copies]
    # What cannot be scored is still worth training on, unless it was given for validation alone.
    spare = [] if is_given else sorted({*range(len(validation))} - {*separation.held_out})
    return kept + [validation[n] for n in spare] or training, [validation[n] for n in separation.held_out]
