"""`hf_tinygpt.evaluate`: from a model's name and some files to a score."""

import math
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.chat_format import ChatFormat, fitting_examples
from ..data.encoding import check_lossless, encode_documents
from ..data.options import ReadOptions
from ..data.read.sources import Data, check_column_used, read_data
from ..data.store import Text
from ..inference.loading import ModelSource, check_causal, check_ids_fit, open_model, window_size
from ..runtime.errors import InputError
from ..runtime.terminal import say
from .options import EvalOptions
from .replies import score_replies
from .scoring import Score, score_model

LONGEST_DEFAULT_CONTEXT = 2048  # one window's logits must fit in memory, even where the model allows 128k tokens


def evaluate(
    model: ModelSource,
    data: Any = None,
    *,
    texts: Iterable[Any] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    quiet: bool = False,
    **keywords: Any,
) -> Score:
    """Bits per byte of any causal language model over all of `data` or `texts`, which are read as `train` reads them.

    `model` is a folder, a Hub id, or a model object given with its `tokenizer`. The other keywords are the command's
    options: `context`, `device`, `column`, `separator` and `encoding`. Of conversations, the replies are scored,
    and short ones also by `exact_match`.
    """
    options = EvalOptions.from_keywords(keywords)
    scored = read_scored_data(data, texts, options, quiet)
    return score_data(*open_model(model, tokenizer, options.device), scored, options.context, progress=not quiet)


def read_scored_data(data: Any, texts: Iterable[Any] | None, options: ReadOptions, quiet: bool) -> Data:
    scored = read_data(data, texts, options)
    check_column_used(options, scored)
    if quiet:
        scored.warn_of_losses()
    elif scored.columns or scored.skipped.describe():
        say(scored.describe())
    return scored


def score_data(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, data: Data, context: int | None, progress: bool
) -> Score:
    context = checked_context(model, tokenizer, data.text, context)
    if data.conversations:
        examples = ChatFormat(tokenizer).examples(data.conversations, context)
        fitting = fitting_examples(
            data.conversations, examples, context, "records", "Shorten them, or use a longer context."
        )
        check_ids_fit(model, max(int(example.ids.max()) for example in fitting))
        score = score_replies(model, tokenizer, fitting, context, progress)
    else:
        stream = encode_documents(tokenizer, data.text)
        check_ids_fit(model, int(stream.ids.max()))
        score = score_model(model, stream, text_bytes=data.text.size, context=context, progress=progress)
    check_finite(score.loss)
    return score


def check_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise InputError(f"The model's loss is {loss}: its weights are damaged, or overflow their float type.")


def checked_context(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: Text, asked: int | None) -> int:
    """The tokens in each window. It refuses a model or a tokenizer whose score on the text would be wrong."""
    limit = window_size(model)
    if asked is not None and asked > limit:
        raise InputError(f"--context is {asked}; it must be from 1 to this model's window, {limit}.")
    context = asked or int(min(limit, LONGEST_DEFAULT_CONTEXT))
    check_lossless(tokenizer, text)
    if context > 1:
        check_causal(model)
    return context
