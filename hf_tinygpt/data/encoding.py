"""Documents to one stream of token ids, with any tokenizer."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from more_itertools import constrained_batches
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..runtime.errors import InputError
from ..runtime.terminal import first_few
from .store import Text
from .tokenizer import start_token_id
from .words import is_word_tokenizer, unknown_symbols

# A long document is encoded in pieces: they run in parallel, and the tokenizer needs some 100 bytes for each token.
PIECE_CHARACTERS = 16_000
BATCH_CHARACTERS = 500_000
BATCH_PIECES = 4096
LONGEST_PIECE = 1_000_000  # is cut even if that changes a token
CUT_CONTEXT = 100  # characters on each side that a cut is tested with
CUT_ATTEMPTS = 16
CHECKED_CHARACTERS = 100_000  # for losses that depend on the context; each distinct character is checked too
_WORD_END, _SPACE = re.compile(r"(?<=\w)\W"), re.compile("[ \t\n]")


@dataclass
class TokenStream:
    """Documents one after another, each between the tokenizer's start and end tokens where it has them."""

    ids: NDArray[Any]
    is_text: NDArray[np.bool_]  # False at those markers

    def __len__(self) -> int:
        return len(self.ids)


def encode_documents(tokenizer: PreTrainedTokenizerBase, documents: list[str] | Text) -> TokenStream:
    """The whole stream, in memory."""
    batches = list(encoded_batches(tokenizer, Text.of(documents)))
    return TokenStream(
        np.concatenate([each.ids for each in batches]), np.concatenate([each.is_text for each in batches])
    )


def encoded_batches(tokenizer: PreTrainedTokenizerBase, text: Text) -> Iterator[TokenStream]:
    """The stream in consecutive parts, each of bounded size."""
    start, end = start_token_id(tokenizer), tokenizer.eos_token_id
    opening = [] if start is None else [start]
    closing = [] if end is None or end == start else [end]
    yield TokenStream(np.array(opening, dtype=np.int32), np.zeros(len(opening), dtype=bool))
    remaining, pieces = text.count, _pieces(tokenizer, text)
    for batch in constrained_batches(pieces, BATCH_CHARACTERS, BATCH_PIECES, lambda each: len(each[0]), strict=False):
        ids: list[int] = []
        markers: list[int] = []
        for (_, ends_document), piece_ids in zip(batch, _encode(tokenizer, [piece for piece, _ in batch]), strict=True):
            ids += piece_ids
            if ends_document:
                remaining -= 1
                marker = closing + opening if remaining else [] if end is None else [end]
                markers += range(len(ids), len(ids) + len(marker))
                ids += marker
        is_text = np.ones(len(ids), dtype=bool)
        is_text[markers] = False
        yield TokenStream(np.array(ids, dtype=np.int32), is_text)


def _encode(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    # Splitting special tokens keeps a literal end-of-text marker in the corpus as text.
    if type(tokenizer) is PreTrainedTokenizerFast:  # Transformers' call would add offsets, and a dict for each text
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # Transformers sets these three at each of its own calls
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
    return tokenizer(
        texts, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False, verbose=False
    )["input_ids"]


def _pieces(tokenizer: PreTrainedTokenizerBase, text: Text) -> Iterator[tuple[str, bool]]:
    """Each piece of each document, and whether it is the document's last."""
    held = ""
    for part, ends_document in text.pieces():
        start, target, held = 0, max(len(held), PIECE_CHARACTERS), held + part
        while target < len(held) - PIECE_CHARACTERS // 2:
            cut = _harmless_cut(tokenizer, held, target) or (target if target - start >= LONGEST_PIECE else None)
            if cut:
                yield held[start:cut], False
                start = cut
            target += PIECE_CHARACTERS
        held = held[start:]
        if ends_document:
            yield held, True
            held = ""


def _harmless_cut(tokenizer: PreTrainedTokenizerBase, text: str, target: int) -> int | None:
    """A place soon after `target` where cutting leaves the tokens around it unchanged."""
    if is_word_tokenizer(tokenizer):  # part of a long symbol is unknown on either side, which the test below would pass
        return space.start() if (space := _SPACE.search(text, target)) else None
    word_ends = (match.start() for match in _WORD_END.finditer(text, target, target + PIECE_CHARACTERS // 4))
    for cut in itertools.islice(itertools.chain(word_ends, itertools.count(target)), CUT_ATTEMPTS):
        before, after = text[cut - CUT_CONTEXT : cut], text[cut : cut + CUT_CONTEXT]
        left, right, joined = _encode(tokenizer, [before, after, before + after])
        if left + right == joined:
            return cut
    return None


def check_lossless(tokenizer: PreTrainedTokenizerBase, documents: list[str] | Text) -> None:
    """Refuse text that the tokenizer would drop or alter: a model would then be scored on less than the text."""
    if is_word_tokenizer(tokenizer):
        if unknown := unknown_symbols(tokenizer, Text.of(documents)):
            raise InputError(
                f"The tokenizer has no token for {first_few(unknown)}: it knows only the symbols of its own training "
                "text, with spaces between them. Change the text, or train on text that has these."
            )
        return
    altered, lost = _losses(tokenizer, Text.of(documents))
    if altered:
        what = f"these characters: {first_few(lost)}" if lost else f"the text that starts {altered[0][:60]!r}"
        raise InputError(f"The tokenizer drops or alters {what}. Change the text, or use another tokenizer.")


def lost_characters(tokenizer: PreTrainedTokenizerBase, text: Text) -> list[str]:
    return _losses(tokenizer, text)[1]


def _losses(tokenizer: PreTrainedTokenizerBase, text: Text) -> tuple[list[str], list[str]]:
    """Passages that the tokenizer alters, and the characters to blame."""
    passages = text.passages(CHECKED_CHARACTERS)
    characters, sampled = sorted(text.characters), set().union(*passages)
    # A lone character is tested between two letters, since some tokenizers strip white space at the ends.
    letters = [character for character in characters if character.isalnum()]
    letter = min(set(letters) - set(_altered(tokenizer, letters)), default="")
    probes = {letter + character + letter: character for character in characters}
    unsampled = [probe for probe, character in probes.items() if character not in sampled]
    altered = _altered(tokenizer, passages + unsampled)
    return altered, [probes[probe] for probe in _altered(tokenizer, list(probes))] if altered else []


def _altered(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[str]:
    """The texts that do not decode to themselves, but for a space at either end or an equivalent Unicode form."""

    def essence(text: str) -> str:
        return unicodedata.normalize("NFC", text).strip(" ")

    try:
        encoded = _encode(tokenizer, texts) if texts else []
    except Exception:  # a bare one, from a tokenizer that has no unknown token to stand for a character
        return texts if len(texts) == 1 else [text for text in texts if _altered(tokenizer, [text])]
    decoded = (str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)) for ids in encoded)
    return [text for text, back in zip(texts, decoded, strict=True) if essence(text) != essence(back)]
