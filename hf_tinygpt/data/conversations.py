"""Instruction and chat records, in one form."""

from collections.abc import Iterable
from typing import NamedTuple


class Message(NamedTuple):
    role: str
    content: str


Conversation = tuple[Message, ...]
SHORT_REPLY = 64  # bytes in a conversation, on average; longer replies seldom have one right wording
SHORT_RECORD = 80  # characters, with the request


class Located(Conversation):
    """A conversation that knows where it was read, so that it can be named if it is skipped later."""

    place: str


def as_text(conversation: Conversation) -> str:
    """The conversation much as our chat template lays it out, for training a tokenizer."""
    return "".join(f"{role.capitalize()}:\n{content}\n" for role, content in conversation)


def first_exchange(conversation: Conversation) -> tuple[Conversation, str]:
    """The messages before the first reply, and that reply."""
    at = next(index for index, message in enumerate(conversation) if index and message.role == "assistant")
    return conversation[:at], conversation[at].content


def replies(conversations: Iterable[Conversation]) -> list[str]:
    return [content for conversation in conversations for role, content in conversation if role == "assistant"]


def count_characters(conversations: Iterable[Conversation]) -> int:
    return sum(len(message.content) for conversation in conversations for message in conversation)


def is_task(conversations: list[Conversation]) -> bool:
    """Whether they are short requests with short replies, such as sums."""
    reply_bytes, count = sum(len(reply.encode()) for reply in replies(conversations)), len(conversations)
    return count_characters(conversations) <= SHORT_RECORD * count and reply_bytes <= SHORT_REPLY * count


def spread_conversations(conversations: list[Conversation], limit: int) -> list[Conversation]:
    """Whole records of about `limit` characters in all, taken evenly."""
    count = max(1, min(len(conversations), len(conversations) * limit // count_characters(conversations)))
    return [conversations[index * len(conversations) // count] for index in range(count)]
