"""Declare a job's options once, for the Python API, the command's help and the record."""

import contextlib
import dataclasses
import difflib
import json
import math
import numbers
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from .errors import InputError

LARGEST_SEED = 2**32 - 1  # NumPy's
DEVICE_HELP = "cpu, cuda or mps. Default: cuda if it works, mps for a large model, or else cpu."

# Each check returns the value in its one normal form, or raises a ValueError that says what it must be.
Check = Callable[[Any], Any]


def satisfying(kind: type, convert: Check, holds: Callable[[Any], bool], expectation: str) -> Check:
    """The check for a number of that kind, for which `holds` is true."""

    def check(value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
            raise ValueError(expectation)
        return convert(value)

    return check


def number(lowest: float, highest: float) -> Check:
    expectation = f"a number from {lowest:g} to {highest:g}"
    return satisfying(numbers.Real, float, lambda value: lowest <= value <= highest, expectation)


def any_case_of(names: Collection[str]) -> Check:
    def check(value: Any) -> str:
        if (name := str(value).lower()) not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return name

    return check


def path_or_name(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a name or a path")
    return os.path.expanduser(value)


def read_value(text: str) -> Any:
    """A value as typed in a shell: a number, true, false, any other JSON, or else the text itself."""
    text = text.strip()
    for read in (int, float, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return read(text.lower() if text.lower() in ("true", "false") else text)
    return text


def write_value(value: Any) -> str:
    """The inverse of `read_value`."""
    return value if isinstance(value, str) and read_value(value) == value else json.dumps(value, separators=(",", ":"))


def write_setting(name: str, value: Any) -> str:
    return f"{name}={write_value(value)}"


def plain_data(value: Any) -> Any:
    """The value as JSON would give it back, so that it equals its own record. NumPy's numbers become Python's."""
    return json.loads(json.dumps(value, default=lambda each: each.item() if hasattr(each, "item") else os.fspath(each)))


def option(
    section: str, kind: type, check: Check, help: str, default: Any = None, metavar: str | None = None, *short: str
) -> Any:
    metadata = {"section": section, "kind": kind, "check": check, "help": help, "metavar": metavar, "short": short}
    return dataclasses.field(default=default, metadata=metadata)


def count(section: str, lowest: int, highest: float, help: str, default: int | None = None, *short: str) -> Any:
    expectation = f"a whole number from {lowest} " + ("up" if highest == math.inf else f"to {highest}")
    check = satisfying(numbers.Integral, int, lambda value: lowest <= value <= highest, expectation)
    return option(section, int, check, help, default, "N", *short)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    job: ClassVar[str]  # the function that takes them

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Check and normalise what the user gave, reporting every problem at once."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        values, problems = {}, []
        for name, value in keywords.items():
            if name not in fields:
                nearest = difflib.get_close_matches(name, fields, n=1, cutoff=0)[0]
                problems.append(f"{name!r} is not an option of {cls.job}. The nearest one is {nearest!r}.")
            elif value is not None:
                try:
                    values[name] = fields[name].metadata["check"](value)
                except ValueError as expectation:
                    problems.append(f"{flag(name)} is {value!r}; it must be {expectation}.")
        options = cls(**values)
        if problems := problems + options._conflicts():
            raise InputError("\n".join(problems))
        return options

    def _conflicts(self) -> list[str]:
        return []
