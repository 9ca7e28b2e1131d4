"""Text and records, whatever they came from, gathered into documents and conversations."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ...runtime.errors import InputError
from ..conversations import Conversation
from ..options import SEPARATORS
from ..store import Text
from .columns import Column, NoColumn, as_plain_text, choose_column, column_advice, is_text, values_at
from .dialogues import Dialogue, is_conversation
from .reading import TooLarge, check_unicode, count_bytes, format_suffix, normalize_line_ends
from .records import Records, field_name, is_missing, text_length
from .skipping import Skipped
from .tables import TABLES

MAX_CONVERSATION_BYTES = 500 * 10**6  # they are kept in memory
RECORDS_PER_FAILURE = 10  # a file is refused if more than one record in so many is unusable
EXAMINED_RECORDS = 100  # at a time, to tell what they hold
MAX_EXAMINED_RECORDS = 100_000
HOPELESS_FAILURES = 1000  # once they are also most of the records so far, reading stops
MAX_UNUSED_FIELDS = 100  # that are named for one file
HELD_BACK = 1000  # characters at the end of a chunk, where a separator may have begun


class Collector:
    def __init__(self, column: str | None, separator: str | None, scratch: Path | None, max_bytes: int) -> None:
        self.column, self.max_bytes = column, max_bytes
        self.separator = re.compile(SEPARATORS.get(separator, re.escape(separator))) if separator else None
        self.text = Text(scratch)
        self.conversations: list[Conversation] = []
        self.conversation_bytes = self.separations = 0
        self.columns: set[str] = set()

    def add_text(self, chunks: Iterable[str]) -> bool:
        """Add one file's or record's documents, and return whether there were any."""
        text, before, held, opening = self.text, self.text.count, "", True
        for chunk in chunks:
            if self.separator is None:
                text.add(chunk)
            else:
                *ended, rest = self.separator.split(held + chunk)
                self.separations += len(ended)
                for document in ended:
                    text.add(document.strip("\n") if opening else document.rstrip("\n"))
                    text.end_document()
                    opening = True
                rest = rest.lstrip("\n") if opening else rest
                certain, held = rest[:-HELD_BACK], rest[-HELD_BACK:]
                text.add(certain)
                opening = opening and not certain
            if text.written > self.max_bytes:
                raise TooLarge("text", self.max_bytes)
        if held:
            text.add(held.rstrip("\n"))
        text.end_document()
        return text.count > before


class RecordReader:
    """Reads one file's records, and accounts for each record and each field with text that is left out."""

    def __init__(self, collector: Collector, name: str, skipped: Skipped, from_python: bool = False) -> None:
        self.collector, self.name, self.skipped = collector, name, skipped
        self.from_python, self.asked = from_python, bool(collector.column)
        self.untyped = format_suffix(name) in TABLES  # whose numbers are strings
        self.are_conversations = False
        self.column: Column = ()
        self.no_column: NoColumn | None = None  # why there is none so far
        self.is_guess = False  # the column was taken only because no other had text
        self.accounted: set[Any] = set()  # the fields that need no more looking at
        self.unused: Counter[Any] = Counter()  # characters, by field
        self.examples: list[dict[Any, Any]] = []  # for an error to list the columns of
        self.count = self.failures = 0
        self.first_failure = ""
        self.start = collector.text.size
        self.conversations: list[Conversation] = []  # the collector gets them once the whole file has proved usable
        self.conversation_bytes = collector.conversation_bytes  # with those of earlier files

    @property
    def added(self) -> int:
        """The bytes of plain text read so far."""
        return self.collector.text.size - self.start

    def read(self, records: Records) -> None:
        while batch := list(itertools.islice(records, EXAMINED_RECORDS)):
            self._examine([record for _, record in batch])
            self._add_all(batch)
            if self.column or self.are_conversations or (self.no_column and self.count >= MAX_EXAMINED_RECORDS):
                break
        if self.no_column and not self.added and not self.failures:
            raise self.no_column
        self._add_all(records)
        if RECORDS_PER_FAILURE * self.failures > self.count:
            raise self._too_many_failures()
        if self.is_guess and 2 * self.unused.total() > self.added:  # another field's text began only later
            raise InputError(f"{self.name} has the columns {column_advice(self.examples)}")
        if self.column and self.added:
            self.collector.columns.add(".".join(map(str, self.column)))
        self.collector.conversations += self.conversations
        self.collector.conversation_bytes = self.conversation_bytes

    def _examine(self, records: list[Any]) -> None:
        """Decide whether the records are conversations, or else which column holds their text."""
        if not self.asked and any(map(is_conversation, records)):
            if self.collector.separator:
                raise InputError(
                    f"--separator applies to plain text, and {self.name} holds conversations. Leave it out."
                )
            if self.added:
                raise InputError(f"{self.name} holds both conversations and plain text. Put each in its own file.")
            self.are_conversations, self.no_column = True, None
        elif rows := [record for record in records if isinstance(record, dict) and record]:
            try:
                self.column = choose_column(self.name, rows, self.collector.column, self.untyped)
            except NoColumn as error:
                self.no_column = self.no_column or error
                return
            self.no_column, self.examples = None, rows[:1]
            self.is_guess = not self.asked and field_name(self.column[0]) != "text"
            self.accounted.add(self.column[0])

    def _add_all(self, records: Iterable[tuple[str, Any]], add: Callable[[str, Any], None] | None = None) -> None:
        add = add or (self._add_conversation if self.are_conversations else self._add_text)
        for place, record in records:
            self.count += 1
            try:
                if isinstance(record, InputError):
                    raise record
                add(place, record)
            except TooLarge:
                raise
            except InputError as error:
                self.failures += 1
                self.first_failure = self.first_failure or str(error)
                self.skipped.add("unusable records", error, lost=True)
                if self.failures >= HOPELESS_FAILURES and 2 * self.failures > self.count:
                    raise self._too_many_failures() from error

    def _too_many_failures(self) -> InputError:
        share = f" {self.failures:,} of {self.count:,} records are unusable, over 1 in {RECORDS_PER_FAILURE}."
        return InputError(self.first_failure + share * (self.count > 1))

    def _add_conversation(self, place: str, record: Any) -> None:
        dialogue = Dialogue(place, record, self.skipped) if record else None
        if not (dialogue and (conversation := dialogue.conversation())):
            self.skipped.add("without a request or a reply", place, lost=True)
            return
        self.conversations.append(conversation)
        self.conversation_bytes += count_bytes(message.content for message in conversation)
        if self.conversation_bytes > MAX_CONVERSATION_BYTES:
            raise TooLarge("conversations", MAX_CONVERSATION_BYTES)
        self._note_unused(place, dialogue.unused)

    def _add_text(self, place: str, record: Any) -> None:
        if not isinstance(record, dict):
            is_empty = is_missing(record) and not (self.from_python and record is None)
            text = "" if is_empty else check_unicode(record, place)
            self._add_document(place, text, as_is=self.from_python and not self.collector.separator)
            return
        value = record.get(self.column[0]) if self.column else None
        is_absent = value is None and self.column and field_name(self.column[0]) not in map(field_name, record)
        if is_absent and not self.asked and text_length(record):
            fields = ", ".join(map(repr, record))[:200]
            raise InputError(f"{place} has no {self.column[0]!r}, only {fields}. Mend or remove it.")
        if not self.accounted.issuperset(record):
            self._note_unused(place, record)
        if not self.column:
            self._add_document(place, "")
        elif isinstance(value, str) and len(self.column) == 1:
            self._add_document(place, check_unicode(value, place))
        else:
            self.count -= 1  # each record that the column's path leads to counts, and may fail, on its own
            self._add_all(values_at(place, record, self.column), self._add_value)

    def _add_value(self, place: str, value: Any) -> None:
        self._add_document(place, as_plain_text(place, value, self.asked))

    def _add_document(self, place: str, text: str, as_is: bool = False) -> None:
        if not self.collector.add_text((text if as_is else normalize_line_ends(text),)):
            self.skipped.add("empty records", place)

    def _note_unused(self, place: str, fields: dict[Any, Any]) -> None:
        for name, value in fields.items():
            if name in self.accounted:
                continue
            if isinstance(value, str):
                size = len(value) if not (self.untyped and value.isdigit()) and is_text(value, self.untyped) else 0
            else:
                size = text_length(value) if isinstance(value, (dict, list)) else 0
            is_column = self.column and self.column[0] not in fields and field_name(name) == field_name(self.column[0])
            if not size or is_column:
                continue
            if name not in self.unused and len(self.unused) >= MAX_UNUSED_FIELDS:
                name = "..."  # stands for all the rest
            if name not in self.unused:
                self.skipped.add(f"unused field {name!r}", place, lost=not self.asked)
                self.examples.append({name: value})
            self.unused[name] += size
            if not self.is_guess:
                self.accounted.add(name)
