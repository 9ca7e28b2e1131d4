"""Instruction, question and chat records, under their usual field names, as conversations."""

import contextlib
import functools
import json
from typing import Any

from ...runtime.errors import InputError
from ..conversations import Conversation, Located, Message
from .reading import check_unicode, normalize_line_ends
from .records import field_name, is_message, is_message_list, is_missing, named_fields
from .skipping import Skipped

# In each, the first name that a record has set is taken.
REQUESTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "context", "user", "human")
REPLIES = ("output", "completion", "response", "solution", "answer", "answers", "reply", "outputs", "target", "targets")
REPLIES_TO_USER = ("assistant", "bot")  # without one of these, a field `user` is more likely a person's name
SYSTEM = ("system", "system_prompt", "system_message")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
}
TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
_FORMS = "a request and a reply, such as instruction and output or question and answer, or messages"


def is_conversation(record: Any) -> bool:
    if not isinstance(record, dict):
        return is_message_list(record)
    names = frozenset(map(field_name, record))
    if {"instruction", "output"} <= names or {"prompt", "completion"} <= names:
        return True
    return _message_field(named_fields(record), names) is not None or (_is_pair(names) and "text" not in names)


@functools.lru_cache
def _is_pair(names: frozenset[str]) -> bool:
    if not names.isdisjoint(REPLIES_TO_USER):
        return not names.isdisjoint(REQUESTS)
    return not (names - {"user", "human"}).isdisjoint(REQUESTS) and not names.isdisjoint(REPLIES)


def _message_field(fields: dict[str, Any], names: frozenset[str]) -> str | None:
    """`messages`, or else the one other field that is a whole list of messages."""
    lists = [name for name, value in fields.items() if is_message_list(_parsed(value))]
    if "messages" in lists:
        return "messages"
    parts = ("history", *REQUESTS, *REPLIES) if _is_pair(names) else ("prompt", "completion")
    lists = [name for name in lists if name not in parts]
    return lists[0] if len(lists) == 1 else None


def _parsed(value: Any) -> Any:
    """The value, or the list that it spells in JSON, as a table's cell may."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


class Dialogue:
    """One record, taken apart. `unused` is left with the fields that are not in the conversation."""

    def __init__(self, place: str, record: Any, skipped: Skipped) -> None:
        if not isinstance(record, (dict, list)):
            raise InputError(f"{place} is a {type(record).__name__}; like the others, it must have {_FORMS}.")
        record = record if isinstance(record, dict) else {"messages": record}
        self.place, self.skipped = place, skipped
        self.names, self.unused = frozenset(map(field_name, record)), named_fields(record)
        if len(self.unused) < sum(not is_missing(value) for value in record.values()):
            raise InputError(f"{place} has two fields whose names differ only in case or spaces. Rename one.")

    def conversation(self) -> Conversation:
        """The messages up to the last reply; empty if there is no request or no reply."""
        messages = [message for message in self._messages() if message.content.strip()]
        end = max((index + 1 for index, message in enumerate(messages) if message.role == "assistant"), default=0)
        if all(message.role == "assistant" for message in messages[:end]):
            return ()
        if end < len(messages):
            self.skipped.add("unanswered last messages", self.place, lost=True, count=len(messages) - end)
        conversation = Located(messages[:end])
        conversation.place = self.place
        return conversation

    def _messages(self) -> list[Message]:
        fields = self.unused
        system = self._take(SYSTEM, "system")
        if name := _message_field(fields, self.names):
            return system + self._turns(name, _parsed(fields.pop(name)))
        if not _is_pair(self.names):
            if "messages" in self.names and not _parsed(fields.get("messages")):
                return []
            listed = ", ".join(sorted(self.names))[:200]
            raise InputError(f"{self.place} has the fields {listed}; it needs {_FORMS}. Rename or add them.")
        replies = ("completion",) * ("instruction" not in fields) + REPLIES + REPLIES_TO_USER
        if isinstance(answers := fields.get("answers"), (dict, list)):  # as in SQuAD; any one of them is right
            answers = answers.get("text", answers) if isinstance(answers, dict) else answers
            fields["answers"] = (answers or [""])[0] if isinstance(answers, list) else answers
        return system + self._history() + self._request() + self._take(replies, "assistant")

    def _take(self, names: tuple[str, ...], role: str) -> list[Message]:
        """The first of those fields that is not blank."""
        for name in names:
            if name in self.unused:
                if is_message_list(value := self.unused.pop(name)):
                    return self._turns(name, value)
                if (text := self._text(name, value)).strip():
                    return [Message(role, text)]
        return []

    def _request(self) -> list[Message]:
        """The request, followed by its input and its context, each as a paragraph."""
        *earlier, (role, request) = self._take(REQUESTS, "user") or [Message("user", "")]
        for name in filter(self.unused.__contains__, ("input", "context", "question")):
            if isinstance(value := self.unused[name], list) and all(isinstance(part, str) for part in value):
                value = "\n\n".join(value)
            if isinstance(value, str) or name == "input":
                del self.unused[name]
                if (text := self._text(name, value)).strip() and (name != "question" or text not in request):
                    request += f"\n\n{text}"
        return [*earlier, Message(role, request)]

    def _history(self) -> list[Message]:
        if (history := _parsed(self.unused.get("history"))) is None:
            return []
        if is_message_list(history):
            messages = self._turns("history", history)
        elif isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
            messages = [Message(role, self._text("history", text)) for role, text in turns]
        else:
            return []
        del self.unused["history"]
        return messages

    def _turns(self, name: str, value: list[Any]) -> list[Message]:
        if not all(map(is_message, value)):
            raise InputError(f"{self.place}: {name} must be a list of objects, each with a role and a content.")
        messages = []
        for fields in map(named_fields, value):
            role = field_name(str(fields.pop("role" if "role" in fields else "from", None)))
            if role in TOOL_ROLES or fields.get("tool_calls") or fields.get("function_call"):
                raise InputError(f"{self.place} has a tool call, and only plain messages can be trained on.")
            if role not in ROLES:
                raise InputError(f"{self.place} has the role {role[:50]!r}; it must be system, user or assistant.")
            content = next((fields.pop(key) for key in ("content", "value", "text") if key in fields), "")
            messages.append(Message(ROLES[role], self._text("content", content)))
            self.unused |= {f"{name}.{key}": rest for key, rest in fields.items()}
        return messages

    def _text(self, name: str, value: Any) -> str:
        if isinstance(value, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in value):
            value = "".join(part["text"] for part in value)  # as chat APIs save it
        text = check_unicode(str(value) if isinstance(value, (int, float)) else value, f"{self.place}: {name}")
        if "\0" in text:
            self.skipped.add("NUL characters", self.place, lost=True, count=text.count("\0"))
        return normalize_line_ends(text.replace("\0", ""))
