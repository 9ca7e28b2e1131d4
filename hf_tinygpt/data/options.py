"""The options for reading data, and the constants that options are checked against."""

import codecs
from dataclasses import dataclass
from typing import Any

from ..runtime.options import Options, option

MIN_BPE_VOCABULARY = 258  # every byte, the end-of-text token and the padding token
OWN_TOKENIZERS = ("bpe", "char", "word")
SEPARATORS = {"line": r"\n", "paragraph": r"\n[^\S\n]{0,200}\n"}


def _separator(value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 200:
        raise ValueError("line, paragraph, or a marker of up to 200 characters")
    word = value.lower().removesuffix("s")
    return word if word in SEPARATORS else value.replace("\\n", "\n")


def _encoding(value: Any) -> str:
    try:
        b"a".decode(value, errors="ignore")
    except (LookupError, TypeError, ValueError):
        raise ValueError("an encoding's name, such as cp1251, latin-1 or gbk") from None
    return codecs.lookup(value).name


@dataclass(frozen=True)
class ReadOptions(Options):
    job = "evaluate"

    column: str | None = option(
        "Data", str, str, "The column of records that holds the text, or a path such as messages.text.", metavar="NAME"
    )
    separator: str | None = option(
        "Data",
        str,
        _separator,
        "Make a document of each line, paragraph, or section between markers.",
        metavar="line|paragraph|TEXT",
    )
    encoding: str | None = option("Data", str, _encoding, "The encoding of files that are not UTF-8.", metavar="NAME")
