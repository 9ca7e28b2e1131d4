"""Instruction and chat records, in one form."""

import contextlib
import json
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import InputError
from ..terminal import say
from .reading import check_unicode, normalize_line_ends
from .records import field_name, is_message, named_fields
from .splitting import MANY_DOCUMENTS, VALIDATION_SHARE

ROLES = {"system": "system", "user": "user", "assistant": "assistant", "human": "user", "gpt": "assistant"}
MAX_VALIDATION_RECORDS = 500
_FORMS = "instruction and output (with or without input), prompt and completion, or messages"
TELLING_FIELDS = {"instruction", "prompt", "completion", "messages"}


class Message(NamedTuple):
    role: str
    content: str


Conversation = tuple[Message, ...]


def is_conversation(record: Any) -> bool:
    if not isinstance(record, dict):
        return isinstance(record, list) and any(map(is_message, record[:1]))
    names = set(map(field_name, record))
    is_pair = {"instruction", "output"} <= names or {"prompt", "completion"} <= names
    return is_pair or _message_list(named_fields(record)) is not None


def _message_list(fields: dict[str, Any]) -> Any:
    """The field `messages`, or else the one other that is a list of messages."""
    if isinstance(messages := fields.get("messages"), str) and messages.lstrip().startswith("[{"):
        with contextlib.suppress(ValueError, RecursionError):
            messages = json.loads(messages)  # as a table's cell holds them
    if isinstance(messages, list):
        return messages
    lists = [value for name, value in fields.items() if name not in TELLING_FIELDS and isinstance(value, list)]
    lists = [value for value in lists if value and is_message(value[0])]
    return lists[0] if len(lists) == 1 else None


def to_conversation(place: str, record: Any) -> Conversation:
    """Up to its last reply; empty if it lacks a request or a reply."""
    messages = [message for message in _messages(place, record) if message.content.strip()]
    while messages and messages[-1].role != "assistant":
        messages.pop()
    return tuple(messages) if any(message.role != "assistant" for message in messages) else ()


def as_text(conversation: Conversation) -> str:
    """Much as our chat template lays it out, for choosing a vocabulary."""
    return "".join(f"{role.capitalize()}:\n{content}\n" for role, content in conversation)


def first_exchange(conversation: Conversation) -> tuple[Conversation, str]:
    """The messages before the first reply, and that reply."""
    at = next(index for index, message in enumerate(conversation) if index and message.role == "assistant")
    return conversation[:at], conversation[at].content


def replies(conversations: Iterable[Conversation]) -> list[str]:
    return [content for conversation in conversations for role, content in conversation if role == "assistant"]


def _messages(place: str, record: Any) -> list[Message]:
    if isinstance(record, list):
        return _turns(place, "messages", record)
    if not isinstance(record, dict):
        raise InputError(f"{place} is a {type(record).__name__}; like the others, it must be an object with {_FORMS}.")
    fields, named = named_fields(record), dict.fromkeys(map(field_name, record)).keys()
    system = _text(place, "system", fields.get("system", ""))
    opening = [Message("system", system)] if system.strip() else []
    if (messages := _message_list(fields)) is not None:
        return opening + _turns(place, "messages", messages)
    if {"prompt", "completion"} <= named and "instruction" not in fields:
        prompt, completion = (fields.get(name, "") for name in ("prompt", "completion"))
        return opening + _turns(place, "prompt", prompt, "user") + _turns(place, "completion", completion, "assistant")
    if {"instruction", "output"} <= named:
        instruction, extra, output = (_text(place, n, fields.get(n, "")) for n in ("instruction", "input", "output"))
        request = "\n\n".join(part for part in (instruction, extra) if part.strip())
        return [*opening, Message("user", request), Message("assistant", output)]
    raise InputError(f"{place} has the fields {', '.join(named)[:200]}; it needs {_FORMS}. Rename or add them.")


def _turns(place: str, name: str, value: Any, role_of_text: str | None = None) -> list[Message]:
    if role_of_text and not isinstance(value, list):
        return [Message(role_of_text, _text(place, name, value))]
    if not isinstance(value, list) or not all(map(is_message, value)):
        raise InputError(f"{place}: {name} must be a list of objects, each with a role and a content.")
    messages = []
    for fields in map(named_fields, value):
        if (role := str(fields.get("role", fields.get("from"))).strip().lower()) not in ROLES:
            raise InputError(f"{place} has the role {role[:50]!r}; it must be one of system, user and assistant.")
        messages.append(Message(ROLES[role], _text(place, "content", fields.get("content", fields.get("value", "")))))
    return messages


def _text(place: str, name: str, value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)  # as chat APIs save it
    text = check_unicode(str(value) if isinstance(value, int | float) else value, f"{place}: {name}")
    if "\0" in text:
        raise InputError(f"{place}: {name} has a NUL character. Remove it.")
    return normalize_line_ends(text)


def split_conversations(
    conversations: list[Conversation], validation: list[Conversation] | None
) -> tuple[list[Conversation], list[Conversation]]:
    """Training and validation records, with no request on both sides. No seed affects this."""
    key = _requests
    if validation is None:
        if len(conversations) < 2:
            raise InputError("There is 1 conversation, and training needs at least 2. Give more: hundreds work well.")
        if _are_few(Counter(map(key, conversations))):
            key = as_text  # a few requests with many replies, such as "Write a poem": each request must be learnt
        if _are_few(copies := Counter(map(key, conversations))):
            say("Warning: the validation records repeat the training ones, so their score will be too good.")
            last = {key(conversation): index for index, conversation in enumerate(conversations)}
            spare = {index for text, index in last.items() if copies[text] > 1}
            kept = [conversation for index, conversation in enumerate(conversations) if index not in spare]
            return kept, [conversations[index] for index in sorted(spare)]
        chosen = _held_out_requests(copies)
        validation = [conversation for conversation in conversations if key(conversation) in chosen]
    held_out = set(map(key, validation))
    training = [conversation for conversation in conversations if key(conversation) not in held_out]
    if not training:
        raise InputError("--val holds all of the training requests. Give other records, or leave --val out.")
    return training, validation


def _are_few(copies: Counter[str]) -> bool:
    """Whether a few distinct ones are repeated."""
    return len(copies) < MANY_DOCUMENTS and copies.total() >= 2 * len(copies)


def _requests(conversation: Conversation) -> str:
    return "\0".join(message.content for message in conversation if message.role != "assistant")


def _held_out_requests(copies: Counter[str]) -> set[str]:
    target = min(VALIDATION_SHARE * copies.total(), MAX_VALIDATION_RECORDS)
    chosen: set[str] = set()
    count = 0
    # A request with very many copies comes last, since it would be most of the validation set.
    for requests in sorted(copies, key=lambda text: (copies[text] > max(1, target), zlib.crc32(text.encode()))):
        if count >= target or (chosen and copies[requests] > target):
            break
        chosen.add(requests)
        count += copies[requests]
    return chosen


def count_characters(conversations: Iterable[Conversation]) -> int:
    return sum(len(message.content) for conversation in conversations for message in conversation)


def spread_conversations(conversations: list[Conversation], limit: int) -> list[Conversation]:
    """Whole records of about `limit` characters in all, taken evenly."""
    count = max(1, min(len(conversations), len(conversations) * limit // count_characters(conversations)))
    return [conversations[index * len(conversations) // count] for index in range(count)]
