"""How well a causal language model predicts each token, and a whole text."""

import functools
import inspect
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from ..data.batches import IGNORED, collate_examples
from ..data.chat_format import Example
from ..data.encoding import TokenStream
from ..inference.fast.kernels import fast_linear_layers
from ..inference.loading import inference, vocabulary_size, window_size
from ..runtime.bars import progress_bar
from ..runtime.mps import is_on_mps

Collator = Callable[[list[Example]], dict[str, Tensor]]
_collate_whole_rows = functools.partial(collate_examples, replies_only=False)
BATCH_TOKENS = 2048
BATCH_LOGITS = 2**25  # 128 MB in float32
MPS_LENGTH_MULTIPLE = 32


@dataclass(frozen=True)
class Score:
    bits_per_byte: float
    loss: float  # nats per token, so comparable only between models that share a tokenizer
    tokens: int
    bytes: int  # of the text in UTF-8
    context: int
    exact_match: float | None = None  # the share of replies that greedy decoding gives whole; only for short ones

    @classmethod
    def of(cls, nats: NDArray[np.floating], text_bytes: int, context: int, exact_match: float | None = None) -> Self:
        total = float(nats.sum(dtype=np.float64))
        return cls(total / math.log(2) / text_bytes, total / len(nats), len(nats), text_bytes, context, exact_match)


def score_model(
    model: PreTrainedModel, stream: TokenStream, *, text_bytes: int, context: int, progress: bool = False
) -> Score:
    """Score every token of the text once, in windows that do not overlap."""
    nats = token_nats(model, windows(stream, context), len(stream) if progress else 0)
    if stream.is_text[0]:  # with no start token, nothing predicts the first one: it costs a uniform guess
        nats = np.append(nats, math.log(vocabulary_size(model)))
    return Score.of(nats, text_bytes, context)


def windows(stream: TokenStream, context: int, overlap: int = 0) -> Iterator[Example]:
    """Rows that predict each token of the text once. A row begins with `overlap` tokens that it only reads."""
    for done in range(0, len(stream) - 1, context - overlap):
        start, end = max(0, done - overlap), done + context - overlap + 1
        is_scored = stream.is_text[start:end].copy()
        is_scored[: done - start + 1] = False
        yield Example(stream.ids[start:end], is_scored, reply_bytes=0, whole=True)


def token_nats(
    model: PreTrainedModel, rows: Iterable[Example], bar_tokens: int = 0, collate: Collator = _collate_whole_rows
) -> NDArray[np.float32]:
    """The loss of each token that the rows mark, in order. Given their total length, it shows a progress bar."""
    return token_scores(model, rows, bar_tokens, collate, with_likeliest=False)[0]


def token_scores(
    model: PreTrainedModel, rows: Iterable[Example], bar_tokens: int, collate: Collator, with_likeliest: bool
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """`token_nats`, and if asked for, the token that the model finds likeliest in each of those places."""
    nats, likeliest, largest_weight = array("f"), array("q"), max(model.parameters(), key=Tensor.numel)
    bar = progress_bar(total=bar_tokens, desc="Scoring", unit="token", delay=2, leave=False, disable=not bar_tokens)
    with bar, inference(model), fast_linear_layers(BATCH_TOKENS, largest_weight):
        for batch in _batches(rows, min(BATCH_TOKENS, BATCH_LOGITS // vocabulary_size(model))):
            inputs = {name: value.to(model.device) for name, value in collate(batch).items() if name != "labels"}
            targets = inputs.pop("shift_labels")
            # Kept until the next batch. Freed sooner, the heap shrinks and regrows, at the cost of page faults.
            logits, is_scored = model(**inputs, use_cache=False)[0], targets != IGNORED
            nats.extend(token_losses(logits, targets)[is_scored].tolist())
            if with_likeliest:
                likeliest.extend(logits.argmax(-1).view(targets.shape)[is_scored].tolist())
            bar.update(sum(len(row) - 1 for row in batch))
    return np.asarray(nats), np.asarray(likeliest)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each target's loss in nats, in the shape of `targets`; 0 where it is `IGNORED`."""
    losses = cross_entropy(logits.flatten(0, -2).float(), targets.flatten().to(logits.device), reduction="none")
    return losses.view(targets.shape)


def collator_for(model: PreTrainedModel) -> Collator:
    if is_on_mps(model):  # MPS compiles a graph for each shape, so pad to few lengths
        return functools.partial(_collate_whole_rows, multiple=MPS_LENGTH_MULTIPLE, window=window_size(model))
    can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
    return functools.partial(collate_examples, replies_only=can_skip_logits)


def _batches(rows: Iterable[Example], tokens: int) -> Iterator[list[Example]]:
    """Consecutive rows, in batches of at most so many input tokens with their padding."""
    batch: list[Example] = []
    for row in rows:
        if batch and (len(batch) + 1) * (max(len(row), len(batch[-1])) - 1) > tokens:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch
