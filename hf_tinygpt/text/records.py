"""The records of a JSON or JSON Lines file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from .reading import read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NOT_BLANK = re.compile(r"\S")


def read_records(file: Path) -> list[tuple[str, Any]]:
    """Each record, after its place for messages. Either suffix may hold a list, or one record after another."""
    values = list(_json_values(file))
    if len(values) != 1:
        return [(f"{file}, line {line}", value) for line, value in values]
    [(_, whole)] = values
    if isinstance(whole, dict):  # such as {"version": 2, "data": [...]}
        lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        whole = lists[0] if len(lists) == 1 and not is_message(lists[0][0]) else whole
    records = whole if isinstance(whole, list) and not (whole and is_message(whole[0])) else [whole]
    return [(f"{file}, record {number}", record) for number, record in enumerate(records, 1)]


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in named_fields(value)


def named_fields(record: dict[Any, Any]) -> dict[str, Any]:
    """The fields that are set, by lower-case name."""
    return {str(name).strip().lower(): value for name, value in record.items() if value is not None}


def _json_values(file: Path) -> Iterator[tuple[int, Any]]:
    text, decoder = read_text(file), json.JSONDecoder(strict=False)
    line, counted, end = 1, 0, 0
    while start := _NOT_BLANK.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. Mend it, or "
                "rename it to .txt to read it as plain text."
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{file}, line {line}, is nested too deeply or has too long a number: {error}") from error
        yield line, value
