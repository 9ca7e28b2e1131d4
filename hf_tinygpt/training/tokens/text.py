"""Plain text as two streams of tokens, in the time that the budget can spare."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.batches import WindowDataset, collate_windows
from ...data.cache import TokenCache
from ...data.encoding import TokenStream, encode_documents
from ...data.split.text import MANY_DOCUMENTS, Split
from ...data.store import Text
from ...evaluation.record import Excerpts
from ...evaluation.scoring import Score, score_model
from ...inference.sampling import sample_documents
from ...runtime.errors import InputError
from ...runtime.terminal import format_size, say
from ..budget import Clock
from ..options import TrainOptions
from ..plan.sizing import Plan

CHECKED_CHARACTERS = 30_000  # of the validation text, for validation during the run
SHUFFLED_DOCUMENT = 2000  # bytes on average; a window seldom holds two longer ones
SHORT_DOCUMENT, SHORT_SAMPLES = 40, 8  # one name says little
PREPARATION_SHARE = 0.25  # of the time left; tokenizing is so much faster than training that this is never short
TIMING_CHARACTERS = 100_000


@dataclass(frozen=True)
class TextTokens:
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int | None  # that BPE was asked for
    stream: TokenStream  # to train on
    training_bytes: int
    documents: int
    validation: TokenStream
    validation_bytes: int
    checked: TokenStream  # the part that is scored during the run
    excerpts: Excerpts
    max_characters: int | None  # what the training text was cut to
    scored_share: float  # of the validation text

    nouns = ("documents", "text")  # what the data holds, and what the loss is on
    has_fixed_shapes = True
    is_task = False
    end_of_reply = None

    @property
    def count(self) -> int:
        return len(self.stream)

    @property
    def validation_count(self) -> int:
        return len(self.validation)

    def describe(self) -> str:
        return f"{format_size(self.training_bytes)} to train on, {format_size(self.validation_bytes)} held out"

    def row_length(self, options: TrainOptions) -> int | None:
        """The tokens in a row of a batch, on average. None leaves that to the plan."""
        if options.context and options.context > self.count:
            raise InputError(
                f"--context {options.context} is longer than the training text, which has {self.count} tokens. "
                "Lower it, or give more text."
            )
        return options.context

    def context(self, plan: Plan, window: float) -> int:
        return plan.row_tokens

    def longest_row(self, plan: Plan) -> int:
        return plan.context

    def batches(self, model: PreTrainedModel, plan: Plan) -> Callable[[range], dict[str, Tensor]]:
        """A function from the numbers of some rows to their batch."""
        dataset = WindowDataset(self.stream, self.documents, self.tokenizer, plan.context, plan.seed)
        return lambda rows: collate_windows([dataset[row] for row in rows])

    def score(self, model: PreTrainedModel, context: int) -> Score:
        return score_model(model, self.validation, text_bytes=self.validation_bytes, context=context)

    def quick_score(self, model: PreTrainedModel, context: int, tokens: int) -> Score:
        """On about that many validation tokens."""
        part = TokenStream(self.checked.ids[: tokens + 1], self.checked.is_text[: tokens + 1])
        return score_model(model, part, text_bytes=1, context=context)

    def training_score(self, model: PreTrainedModel, context: int) -> Score:
        """On an even sample of the training text."""
        sample = encode_documents(self.tokenizer, Text.of(self.excerpts.training).sample(CHECKED_CHARACTERS))
        return score_model(model, sample, text_bytes=1, context=context)

    def sample(self, model: PreTrainedModel, seed: int, tokens: int, max_time: float | None = None) -> str:
        count = SHORT_SAMPLES if self.training_bytes < SHORT_DOCUMENT * self.documents else 1
        return "\n".join(sample_documents(model, self.tokenizer, count, tokens, seed, max_time))


def tokenize_text(
    split: Split,
    tokenizer: PreTrainedTokenizerBase,
    options: TrainOptions,
    clock: Clock,
    scorable: int | None,
    cache_folder: Path,
) -> TextTokens:
    """`scorable` is the most bytes of validation text to score."""
    max_characters, cache = options.max_characters, TokenCache(cache_folder, tokenizer)
    everything = split.training
    if everything.count >= MANY_DOCUMENTS and everything.size < SHUFFLED_DOCUMENT * everything.count:
        everything = everything.shuffled()  # in a sorted list, the model would learn to guess from the line before
    training = everything.sample(max_characters) if max_characters else everything

    def encode_sample(limit: int) -> int:
        sample = training.sample(limit)
        encode_documents(tokenizer, sample)
        return sample.length

    stream = cache.find(training)
    if stream is None and (affordable := affordable_characters(training.length, encode_sample, clock)):
        training, max_characters = everything.sample(affordable), affordable
    validation = split.validation
    if scorable:
        validation = validation.sample(scorable * validation.length // validation.size)
    return TextTokens(
        tokenizer=tokenizer,
        vocab_size=options.vocab_size,
        stream=cache.encode(training, progress=not options.quiet) if stream is None else stream,
        training_bytes=training.size,
        documents=training.count,
        validation=encode_documents(tokenizer, validation),
        validation_bytes=validation.size,
        checked=encode_documents(tokenizer, split.validation.sample(CHECKED_CHARACTERS)),
        excerpts=Excerpts.of_text(training, validation),
        max_characters=max_characters,
        scored_share=split.scored_share * validation.size / split.validation.size,
    )


def affordable_characters(total: int, encode_sample: Callable[[int], int], clock: Clock) -> int | None:
    """How many of `total` characters there is time to tokenize; None if all of them.

    `encode_sample` tokenizes about the number of characters that it is given, and returns how many it took.
    """
    if clock.budget is None or total <= 10 * TIMING_CHARACTERS:
        return None
    seconds = float("inf")
    for _ in range(2):  # one timing may have met a stall
        before = clock.elapsed()
        sampled = encode_sample(TIMING_CHARACTERS)
        seconds = min(seconds, (clock.elapsed() - before) * total / sampled)
        if seconds <= 2 * PREPARATION_SHARE * clock.left():  # a slight saving is not worth losing text for
            return None
    affordable = max(TIMING_CHARACTERS, int(total * PREPARATION_SHARE * clock.left() / seconds))
    say(
        f"Warning: preparing all of the text would use up {seconds:.1f} s of the {clock.budget:g} s budget, so this "
        f"run trains on {affordable / total:.1%} of it, spread evenly. Give more --time to use it all."
    )
    return affordable
