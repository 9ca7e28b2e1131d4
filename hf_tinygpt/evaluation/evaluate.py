"""`hf_tinygpt.evaluate`: from a model's name and some files to a score."""

import math
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..loading import ModelSource, check_causal, check_ids_fit, open_model, window_size
from ..text.chat_format import ChatFormat, as_text, fitting_examples
from ..text.conversations import read_conversations
from ..text.encoding import check_lossless, encode_documents
from ..text.reading import Paths, count_bytes, find_files, listed_texts, read_documents
from .replies import score_replies
from .scoring import Score, score_model

LONGEST_DEFAULT_CONTEXT = 2048  # one window's logits must fit in memory, even where the model allows 128k tokens


def evaluate(
    model: ModelSource,
    data: Paths | None = None,
    *,
    texts: Iterable[Any] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    context: int | None = None,
    device: str | None = None,
    quiet: bool = False,
) -> Score:
    """Bits per byte of any causal language model over all of the files in `data`, or of the strings in `texts`.

    `model` is a folder, a Hub id, or a model object given with its `tokenizer`. `context` is the length of the
    scoring windows; by default the model's own, up to 2,048. Of conversations, the replies are scored.
    """
    files = find_files(data)
    texts = listed_texts(files, texts)
    conversations = read_conversations(files, texts)
    documents = read_documents(files, texts) if conversations is None else list(map(as_text, conversations))
    model, tokenizer = open_model(model, tokenizer, device)
    context = _choose_context(model, context)
    check_lossless(tokenizer, documents)
    if context > 1:
        check_causal(model)
    if conversations is None:
        stream = encode_documents(tokenizer, documents)
        check_ids_fit(model, int(stream.ids.max()))
        score = score_model(model, stream, text_bytes=count_bytes(documents), context=context, progress=not quiet)
    else:
        examples = ChatFormat(tokenizer).examples(conversations, context)
        fitting = fitting_examples(examples, context, "records", "Shorten them, or use a longer context.")
        check_ids_fit(model, max(int(example.ids.max()) for example in fitting))
        score = score_replies(model, fitting, context, progress=not quiet)
    if not math.isfinite(score.loss):
        raise InputError(f"The model's loss is {score.loss}: its weights are damaged, or overflow their float type.")
    return score


def _choose_context(model: PreTrainedModel, asked: int | None) -> int:
    limit = window_size(model)
    if asked is None:
        return int(min(limit, LONGEST_DEFAULT_CONTEXT))
    if not 1 <= asked <= limit:
        raise InputError(f"--context is {asked}; it must be from 1 to this model's window, {limit}.")
    return asked
