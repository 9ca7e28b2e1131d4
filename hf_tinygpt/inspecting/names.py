"""Readable names for tokens that stand alone, as in a list of predictions."""

import functools
import re
from collections.abc import Callable

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..inference.streaming import INCOMPLETE, decode

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # the alphabet of byte-level BPE


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}


def token_namer(tokenizer: PreTrainedTokenizerBase) -> Callable[[int], str]:
    r"""A function from an id to the text that it adds. Part of a character is written as bytes, such as \xe5\xba."""
    special = special_tokens(tokenizer)

    @functools.cache
    def name(token: int) -> str:
        if token in special:
            return special[token]
        if (spelling := tokenizer.convert_ids_to_tokens(token)) is None:
            return f"<unused {token}>"  # a row of the embedding beyond the tokenizer
        # Decoded twice over, because some decoders drop the space that begins a text.
        once, twice = decode(tokenizer, [[token], [token, token]])
        return _with_bytes(str(spelling)) if INCOMPLETE in once else twice.removeprefix(once)

    return name


def _with_bytes(spelling: str) -> str:
    if fallback := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
        return rf"\x{fallback[1].lower()}"
    if set(spelling) <= _BYTE_OF.keys():
        return bytes(map(_BYTE_OF.__getitem__, spelling)).decode(errors="backslashreplace")
    return spelling
