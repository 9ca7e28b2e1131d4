"""`hf_tinygpt.evaluate`: from a model's name and some files to a score."""

import math
from collections.abc import Iterable

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..loading import ModelSource, check_ids_fit, inference, open_model, vocabulary_size, window_size
from ..text.encoding import check_lossless, encode_documents
from ..text.reading import Paths, count_bytes, find_files, read_documents
from .scoring import Score, score_model

LONGEST_DEFAULT_CONTEXT = 2048  # one window's logits must fit in memory, even where the model allows 128k tokens


def evaluate(
    model: ModelSource,
    data: Paths | None = None,
    *,
    texts: Iterable[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    context: int | None = None,
    device: str | None = None,
    quiet: bool = False,
) -> Score:
    """Bits per byte of any causal language model over all of the files in `data`, or of the strings in `texts`.

    `model` is a folder, a Hub id, or a model object given with its `tokenizer`. `context` is the length of the
    scoring windows; by default the model's own, up to 2,048.
    """
    documents = read_documents(find_files(data), texts)
    model, tokenizer = open_model(model, tokenizer, device)
    context = _choose_context(model, context)
    check_lossless(tokenizer, documents)
    stream = encode_documents(tokenizer, documents)
    check_ids_fit(model, int(stream.ids.max()))
    if context > 1:
        _check_causal(model)
    score = score_model(model, stream, text_bytes=count_bytes(documents), context=context, progress=not quiet)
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


def _check_causal(model: PreTrainedModel) -> None:
    """The Auto class also opens encoders such as BERT, which see the token that they are asked to predict."""
    last = vocabulary_size(model) - 1
    probe = torch.tensor([[last // 2, last // 3], [last // 2, last]], device=model.device)
    with inference(model):
        first, second = model(input_ids=probe, use_cache=False)[0][:, 0]
    if (first - second).abs().max() > max(1e-4, 8 * torch.finfo(model.dtype).eps) * first.abs().max():
        raise InputError(
            f"This {model.config.model_type} model looks at later tokens, so it has no bits per byte. "
            "Give a causal language model."
        )
