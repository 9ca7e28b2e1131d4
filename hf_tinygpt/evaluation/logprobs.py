"""`hf_tinygpt.logprobs`: each token's log-probability, in many texts that are each scored alone."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from more_itertools import constrained_batches
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.chat_format import Example
from ..data.encoding import BATCH_CHARACTERS, PIECE_CHARACTERS, TokenStream, encode_documents
from ..data.read.reading import check_unicode
from ..data.store import Text
from ..data.tokenizer import start_token_id
from ..inference.loading import ModelSource, check_ids_fit, open_model, vocabulary_size
from ..inference.streaming import TextEmitter, decode
from ..runtime.bars import progress_bar
from ..runtime.errors import InputError
from .evaluate import check_finite, checked_context
from .options import EvalOptions
from .scoring import token_nats, windows

Nats = NDArray[np.floating]


@dataclass(frozen=True)
class Logprobs:
    tokens: list[str]  # they join to the text; a character of several tokens goes with the last of them
    ids: list[int]
    logprobs: list[float]  # in nats
    bits_per_byte: float  # NaN for an empty text


def logprobs(
    model: ModelSource,
    texts: Iterable[str],
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    context: int | None = None,
    device: str | None = None,
    quiet: bool = False,
) -> list[Logprobs]:
    """Score each text as `evaluate` would score it alone, in batches.

    `model` is a folder, a Hub id, or a model object given with its `tokenizer`.
    """
    options = EvalOptions.from_keywords({"context": context, "device": device})
    if isinstance(texts, str):
        raise InputError("logprobs takes a list of texts. For one, write logprobs(model, [text])[0].")
    given = list(texts)
    for index, text in enumerate(given):
        if not isinstance(text, str):
            raise InputError(f"texts[{index}] is a {type(text).__name__}; it must be a string.")
        check_unicode(text, f"texts[{index}]")
    model, tokenizer = open_model(model, tokenizer, options.device)
    context = checked_context(model, tokenizer, Text.of(given), options.context)
    spell, results = functools.cache(lambda token: decode(tokenizer, [[token]])[0]), []
    for text, ids, nats in score_texts(model, tokenizer, given, context, 0 if quiet else len(given)):
        bits_per_byte = total_bits(nats) / len(text.encode()) if text else math.nan
        results.append(Logprobs(token_texts(tokenizer, spell, ids, text), ids, (-nats).tolist(), bits_per_byte))
    return results


def total_bits(nats: Nats) -> float:
    return float(nats.sum(dtype=np.float64)) / math.log(2)


def score_texts(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], context: int, bar_texts: int
) -> Iterator[tuple[str, list[int], Nats]]:
    """Each text with its tokens and their losses. Given the number of texts, it shows a progress bar."""
    start = start_token_id(tokenizer)
    # With no start token, nothing predicts a text's first token: it costs a uniform guess.
    opening, guess = ([], [math.log(vocabulary_size(model))]) if start is None else ([start], [])
    with progress_bar(total=bar_texts, desc="Scoring", unit="text", delay=2, leave=False, disable=not bar_texts) as bar:
        for batch in constrained_batches(texts, BATCH_CHARACTERS // 10, strict=False):
            encoded = _encode(tokenizer, batch)
            streams = [np.array(opening + ids, dtype=np.int32) for ids in encoded]
            groups = [list(windows(TokenStream(ids, np.ones(len(ids), dtype=bool)), context)) for ids in streams]
            for text, ids, nats in zip(batch, encoded, group_nats(model, groups), strict=True):
                yield text, ids, np.concatenate((guess[: len(ids)], nats))
            bar.update(len(batch))


def group_nats(model: PreTrainedModel, groups: list[list[Example]], **settings: Any) -> list[Nats]:
    """`token_nats` for each group of rows. All of the rows are sorted by length, so that a batch has little padding."""
    rows = list(itertools.chain.from_iterable(groups))
    check_ids_fit(model, max((int(row.ids.max()) for row in rows), default=0))
    order = np.argsort([len(row) for row in rows], kind="stable")
    nats = token_nats(model, (rows[index] for index in order), **settings)
    check_finite(float(nats.sum()))
    parts = np.split(nats, np.cumsum([np.count_nonzero(rows[index].is_reply[1:]) for index in order], dtype=int))
    in_order = (parts[place] for place in np.argsort(order))
    return [np.concatenate([nats[:0], *itertools.islice(in_order, len(group))]) for group in groups]


def _encode(tokenizer: PreTrainedTokenizerBase, texts: tuple[str, ...]) -> list[list[int]]:
    """Short texts in one call, and a long one in pieces, which bounds the tokenizer's memory."""
    short = [text if len(text) <= PIECE_CHARACTERS else "" for text in texts]
    rows = tokenizer(short, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    for index, text in enumerate(texts):
        if len(text) > PIECE_CHARACTERS:
            stream = encode_documents(tokenizer, [text])
            rows[index] = stream.ids[stream.is_text].tolist()
    return rows


def token_texts(
    tokenizer: PreTrainedTokenizerBase, spell: Callable[[int], str], ids: list[int], text: str
) -> list[str]:
    """The text of each token. Decoding each alone is quick, and right unless one depends on its neighbours."""
    if "".join(pieces := list(map(spell, ids))) == text:
        return pieces
    emitter, pieces = TextEmitter(tokenizer), []
    for index, token in enumerate(ids, 1):
        emitter.add([token])
        if index == len(ids):
            emitter.end()
        pieces.append("" if emitter.pending else emitter.pieces[-1])
    return pieces
