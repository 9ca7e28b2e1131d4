"""Compare what was written with the model that it came from."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import kl_div
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.tokenizer import load_tokenizer
from ..inference.loading import inference, vocabulary_size, window_size
from ..runtime.errors import InputError

TOLERANCE = 1e-4
ROUNDING = 32 * torch.finfo(torch.float32).eps  # of the largest logit. It exceeds TOLERANCE where that is above 26.
MOST_DIVERGENCE = 0.05  # nats per token
LONGEST_PROBE = 2048  # tokens; attention's cost grows with the square
LEAST_TOKENS = 256  # a short window gets more rows
MOST_LOGITS = 8_000_000  # with a large vocabulary, only some positions are compared
SAMPLE_SHAPE = (4, 64)
AWKWARD_TEXT = "The  king's 1,024 SHIPS'LL ,\r\n\n\tZoë e\u0301 ▁ 床前明月光 Да 🙂 "


@dataclass(frozen=True)
class Probe:
    """Token ids, and the source's logits at some of their positions."""

    ids: Tensor  # (B, T)
    positions: Tensor  # (P), ascending
    logits: Tensor  # (B, P, V)

    @classmethod
    def at_random(cls, model: PreTrainedModel, tokens: int) -> Self:
        """Random ids below `tokens`, across the window."""
        length = int(min(window_size(model), LONGEST_PROBE))
        shape = (math.ceil(LEAST_TOKENS / length), length)
        return cls._of(model, torch.randint(tokens, shape, generator=torch.Generator().manual_seed(0)))

    @classmethod
    def from_samples(cls, model: PreTrainedModel, tokens: int, first: int) -> Self:
        """Text sampled from the model. The cost of quantisation shows only where its predictions are confident."""
        rows, length = SAMPLE_SHAPE[0], min(SAMPLE_SHAPE[1], window_size(model))
        ids, cache = torch.full((rows, 1), first), None
        generator = torch.Generator().manual_seed(0)
        with inference(model):
            while ids.shape[1] < length:
                output = model(input_ids=ids[:, -1:], cache=cache, use_cache=True, return_dict=True)
                cache, probabilities = output.cache, _finite(output.logits[:, -1, :tokens]).softmax(dim=-1)
                ids = torch.cat([ids, torch.multinomial(probabilities, 1, generator=generator)], dim=1)
        return cls._of(model, ids)

    @classmethod
    def _of(cls, model: PreTrainedModel, ids: Tensor) -> Self:
        rows, length = ids.shape
        count = min(length, max(2, MOST_LOGITS // (rows * vocabulary_size(model))))
        positions = torch.linspace(0, length - 1, count).round().long()
        return cls(ids, positions, _finite(_logits(model, ids, positions)))

    def run(self, model: PreTrainedModel) -> Tensor:
        return _logits(model, self.ids, self.positions)


def _logits(model: PreTrainedModel, ids: Tensor, positions: Tensor) -> Tensor:
    with inference(model):
        return model(input_ids=ids, use_cache=False, logits_to_keep=positions, return_dict=True).logits


def _finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise InputError("This model gives logits that are not finite, so it is broken. Export an earlier checkpoint.")
    return logits


@dataclass(frozen=True)
class Check:
    max_error: float  # the largest difference between a logit and the source's
    tolerance: float | None  # None at reduced precision, where `divergence` is limited instead
    divergence: float  # the mean Kullback-Leibler divergence of the next token, in nats
    agreement: float  # the share of positions with the same likeliest token
    positions: int

    @classmethod
    def of(cls, expected: Tensor, actual: Tensor, exact: bool = True) -> Self:
        """Compare two sets of logits, and raise an error if they differ by more than the limit."""
        expected, actual = expected.flatten(0, -2), actual.flatten(0, -2)
        old, new = expected.double().log_softmax(dim=-1), actual.double().log_softmax(dim=-1)
        check = cls(
            max_error=float((expected - actual).abs_().max()),
            tolerance=max(TOLERANCE, ROUNDING * float(expected.abs().max())) if exact else None,
            divergence=max(float(kl_div(new, old, reduction="batchmean", log_target=True)), 0.0),
            agreement=float((expected.argmax(dim=-1) == actual.argmax(dim=-1)).double().mean()),
            positions=len(expected),
        )
        # Written so that NaN fails.
        if check.tolerance is None and not check.divergence <= MOST_DIVERGENCE:
            raise InputError(
                f"At this precision the predictions diverge by {check.divergence:.2g} nats per token, and the limit "
                f"is {MOST_DIVERGENCE}. Nothing was written. Use --precision f32."
            )
        if check.tolerance is not None and not check.max_error <= check.tolerance:
            raise InputError(
                f"The export's logits differ from the source's by {check.max_error:.1e}, and the limit is "
                f"{check.tolerance:.1e}. Nothing was written. Try another --format."
            )
        return check

    def __str__(self) -> str:
        if self.tolerance is not None:
            return (
                f"logits within {self.max_error:.1e} of the source's at {self.positions:,} positions "
                f"(limit {self.tolerance:.1e})"
            )
        return (
            f"the same likeliest token at {self.agreement:.1%} of {self.positions:,} positions of the model's own "
            f"text, and a divergence of {self.divergence:.1e} nats per token (limit {MOST_DIVERGENCE})"
        )


def check_saved_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Refuse a tokenizer that changes on reloading. Transformers can pick its class from the model's type."""
    if tokenizer is not None and _behaviour(load_tokenizer(str(folder))) != _behaviour(tokenizer):
        raise InputError(
            f"Beside the exported model, this {type(tokenizer).__name__} would be loaded with other rules, and give "
            "other ids. Nothing was written. Pass tokenizer=PreTrainedTokenizerFast(tokenizer_file=...)."
        )


def awkward_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """A text on which tokenizers are apt to differ, less any characters that this one cannot encode."""
    return "".join(character for character in AWKWARD_TEXT if _can_encode(tokenizer, character))


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> Any:
    ids = tokenizer(awkward_text(tokenizer), verbose=False)["input_ids"]
    return tokenizer.get_vocab(), ids, tokenizer.decode(ids, skip_special_tokens=True), tokenizer.chat_template


def _can_encode(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    try:
        return bool(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    except Exception:  # `tokenizers` reports an unknown character as a bare Exception
        return False
