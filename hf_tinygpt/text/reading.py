"""Files and strings to documents."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import webencodings

from ..errors import InputError
from ..terminal import format_size

PathName = str | os.PathLike[str]
Paths = PathName | Iterable[PathName]

MAX_BYTES = 1_000_000_000  # preparing a text takes up to ten times its size in memory


def find_files(data: Paths | None) -> list[Path]:
    """The files that the paths and glob patterns name, in the order given."""
    if data is None:
        return []
    files = []
    for name in [data] if isinstance(data, str | os.PathLike) else data:
        if not isinstance(name, str | os.PathLike):
            raise InputError(f"Data must be paths, but one is a {type(name).__name__}. Pass strings of text as texts=.")
        pattern = os.path.expanduser(name)
        if os.path.isdir(pattern):
            raise InputError(f'{pattern} is a folder. Name its text files, as in "{os.path.join(pattern, "*.txt")}".')
        matches = [pattern] if os.path.exists(pattern) else filter(os.path.isfile, glob.glob(pattern, recursive=True))
        found = sorted(map(Path, matches))
        if not found:
            hint = " From Python, pass the text itself as texts=[...]." if len(pattern.split()) > 2 else ""
            raise InputError(f"There is no file named {pattern[:200]!r}. Check the path.{hint}")
        files += found
    return files


def listed_texts(files: list[Path], texts: Iterable[Any] | None) -> list[Any] | None:
    """What was given as `texts=`, once it is clear that the data came one way only."""
    if bool(files) == (texts is not None):
        raise InputError("Give the text one way: as file paths, or from Python as texts=[...].")
    if isinstance(texts, str | dict):
        raise InputError("texts= takes a list of strings. For one document, write texts=[text].")
    return None if texts is None else list(texts)


def read_documents(files: list[Path], texts: Iterable[str] | None = None) -> list[str]:
    """One document for each file or string that is not blank."""
    texts = listed_texts(files, texts)
    check_size(files)

    if texts is None:
        documents = [read_text(file) for file in files]
    else:
        documents = [check_unicode(text, f"texts[{index}]") for index, text in enumerate(texts)]
    documents = [document for document in documents if document and not document.isspace()]
    if not documents:
        names = ", ".join(map(str, files[:3])) + (" or the other files" if len(files) > 3 else "")
        raise InputError(f"There is no text in {names or 'texts='}. Give some that is not blank.")
    return documents


def check_size(files: list[Path]) -> None:
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise InputError(f"The files hold {format_size(size)}; the limit is {format_size(MAX_BYTES)}. Give fewer.")


def read_text(file: Path) -> str:
    """UTF-8, or whatever a byte order mark says, with every line ending as a line feed."""
    try:
        text, _ = webencodings.decode(file.read_bytes(), webencodings.UTF8, errors="strict")
    except OSError as error:
        raise InputError(f"{file} could not be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{file} is not {error.encoding.upper()} text: line {line} has the byte 0x{error.object[error.start]:02x}. "
            "Save it as UTF-8."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{file} is not plain text: line {line} has a NUL byte. Save it as UTF-8.")
    return normalize_line_ends(text)


def normalize_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_unicode(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} is a {type(text).__name__}; it must be a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start}. Remove that character.") from error
    return text


def count_bytes(documents: Iterable[str]) -> int:
    return sum(len(document) if document.isascii() else len(document.encode()) for document in documents)
