"""Text for a terminal, a shell or a spreadsheet."""

import contextlib
import json
import logging
import os
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
CELL_CHARACTERS = 16_000  # Excel's cells hold 32,767 UTF-16 units
_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]|\t")  # with the full-width forms


def printable(text: str) -> str:
    """Spell out control characters, so that a corpus or a model cannot send escape codes to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def spreadsheet_text(text: str) -> str:
    """Text that a spreadsheet shows, and does not run as a formula."""
    text = printable(text[:CELL_CHARACTERS])[:CELL_CHARACTERS]
    return f"'{text}" if _FORMULA.match(text) else text


def finding_line(heading: str, text: str) -> str:
    return textwrap.fill(f"{heading + ':':11}{text}", 100, subsequent_indent=" " * 11, break_on_hyphens=False)


def json_line(record: object) -> str:
    """JSON that is readable in any script. What a terminal obeys, or a reader takes for a line break, is escaped."""
    text = json.dumps(record, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that reads this, and the run must still be saved
        print(printable(message), file=sys.stderr, flush=True)


def shell_command(words: Sequence[str]) -> str:
    return " ".join(map(_quoted_for_windows, words)) if os.name == "nt" else shlex.join(words)


def _quoted_for_windows(word: str) -> str:
    """For both cmd and PowerShell. A few characters have no spelling that suits both, and follow the shell in use."""
    if re.fullmatch(r"[\w.:/\\-]+", word):
        return word
    if re.search(r'[$`%"“”„]', word) and _started_from_powershell():
        return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", word) + "'"
    # Backslashes before a quote must be doubled, and only outside quotes can cmd be told to leave a % alone.
    parts = (re.sub(r'(\\+)("|$)', r"\1\1\2", part).replace('"', '""') for part in word.split("%"))
    return "^%".join(f'"{part}"' if part else "" for part in parts) or '""'


def _started_from_powershell() -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents():
            if (name := parent.name().lower()) in ("cmd.exe", "powershell.exe", "pwsh.exe"):
                return name != "cmd.exe"
    return False


def as_argument(path: os.PathLike[str]) -> str:
    """The path, in a form that a command cannot take for an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text


def first_few(items: Sequence[Any], most: int = 20, show: Callable[[Any], str] = repr, between: str = " ") -> str:
    """The first items, by default each in quotes, and a count of the rest."""
    return between.join(map(show, items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def format_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


@contextlib.contextmanager
def without_library_bars() -> Iterator[None]:
    """Hide Transformers' bars for reading and writing weights, which take a blink at these sizes."""
    from transformers.utils import logging as transformers_logging  # here, since `--help` imports this module

    previous = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


@contextlib.contextmanager
def logging_errors_only(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
