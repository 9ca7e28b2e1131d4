"""Conversations as tokens. The loss is on the replies only."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.batches import ExampleDataset
from ...data.chat_format import ChatFormat, Example, fitting_examples, has_short_replies, teach_chat
from ...data.conversations import count_characters, first_exchange, is_task, spread_conversations
from ...data.split.text import Split
from ...evaluation.record import Excerpts
from ...evaluation.replies import score_replies
from ...evaluation.scoring import Score, collator_for
from ...inference.sampling import sample_reply
from ..budget import Clock
from ..options import TrainOptions
from ..plan.sizing import Plan
from .text import CHECKED_CHARACTERS, affordable_characters

CANDIDATES = 20
LONGEST_CONVERSATION = 1024  # tokens, unless --context is given


@dataclass(frozen=True)
class ConversationTokens:
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int | None  # that BPE was asked for
    training: list[Example]
    validation: list[Example]
    checked: list[Example]  # those that are scored during the run
    excerpts: Excerpts
    max_characters: int | None  # what the training records were cut to
    scored_share: float  # of the validation records
    is_task: bool

    nouns = ("conversations", "replies")
    has_fixed_shapes = False
    stream = None

    @property
    def end_of_reply(self) -> int | None:
        """A model's own template may end a reply with another marker than its end-of-text token."""
        markers, example = ChatFormat(self.tokenizer).markers, self.training[0]
        return next((int(token) for token in example.ids[example.is_reply][::-1] if token in markers), None)

    @functools.cached_property
    def has_short_replies(self) -> bool:
        return has_short_replies(self.validation)

    @functools.cached_property
    def count(self) -> int:
        return sum(map(len, self.training))

    @property
    def validation_count(self) -> int:
        return sum(map(len, self.validation))

    def describe(self) -> str:
        return f"{len(self.training):,} conversations to train on, {len(self.validation):,} held out; loss on replies"

    def row_length(self, options: TrainOptions) -> int:
        """A conversation fills a row only as far as it goes, so a step's cost follows their mean length."""
        return math.ceil(self.count / len(self.training))

    def context(self, plan: Plan, window: float) -> int:
        """A base model's window, or for a new model room for the longest conversation."""
        longest = max(map(len, self.training + self.validation))
        return int(min(window if plan.layers is None else 2 ** math.ceil(math.log2(longest)), LONGEST_CONVERSATION))

    def longest_row(self, plan: Plan) -> int:
        return max(map(len, self.training))

    def batches(self, model: PreTrainedModel, plan: Plan) -> Callable[[range], dict[str, torch.Tensor]]:
        dataset, collate = ExampleDataset(self.training, plan.batch_size, plan.seed), collator_for(model)
        return lambda rows: collate([dataset[row] for row in rows])

    def score(self, model: PreTrainedModel, context: int) -> Score:
        return self._score(model, self.validation, context)

    def quick_score(self, model: PreTrainedModel, context: int, tokens: int) -> Score:
        """On about that many validation tokens."""
        fitting = [example for example in self.checked if len(example) <= context + 1] or self.validation
        count = np.searchsorted(np.cumsum([len(example) for example in fitting]), tokens) + 1
        return self._score(model, fitting[:count], context)

    def training_score(self, model: PreTrainedModel, context: int, tokens: float = math.inf) -> Score:
        """On as many training records as are held out, or about that many tokens if that is less, spread evenly."""
        stride = max(1, len(self.training) // len(self.validation), int(self.count / tokens))
        return self._score(model, self.training[::stride], context)

    def _score(self, model: PreTrainedModel, examples: list[Example], context: int) -> Score:
        return score_replies(model, self.tokenizer, examples, context, with_match=self.has_short_replies)

    def sample(self, model: PreTrainedModel, seed: int, tokens: int, max_time: float | None = None) -> str:
        request, _ = first_exchange(self.excerpts.validation_conversations[0])
        return f"> {request[-1].content}\n{sample_reply(model, self.tokenizer, request, tokens, seed, max_time)}"


def tokenize_conversations(
    split: Split,
    tokenizer: PreTrainedTokenizerBase,
    options: TrainOptions,
    clock: Clock,
    scorable: int | None,
    window: float,
) -> ConversationTokens:
    """`scorable` is the most bytes of validation text to score, and `window` the longest context possible."""
    context, max_characters = options.context or int(min(window, LONGEST_CONVERSATION)), options.max_characters
    fix = "Raise --context." if context < window else "Shorten them, or use a base with a longer window."
    assert split.conversations is not None
    training, validation = split.conversations
    teach_chat(tokenizer, training)
    chat = ChatFormat(tokenizer)
    if not options.val and not any(chat.examples(validation[:CANDIDATES], context)):
        # Of a few records, those held out may all be too long.
        usable = list(itertools.compress(range(len(training)), chat.examples(training[:CANDIDATES], context)))
        if len(usable) > 1:
            training = [*training, *validation]
            validation = [training.pop(usable[-1])]
    everything = training
    if max_characters:
        training = spread_conversations(everything, max_characters)

    def encode_sample(limit: int) -> int:
        sample = spread_conversations(training, limit)
        chat.examples(sample, context)
        return count_characters(sample)

    if affordable := affordable_characters(count_characters(training), encode_sample, clock):
        training, max_characters = spread_conversations(everything, affordable), affordable
    encoded = chat.examples(training, context)
    examples = fitting_examples(training, encoded, context, "training records", fix)

    scored = spread_conversations(validation, scorable) if scorable else validation
    held_out = chat.examples(scored, context)
    fitting = fitting_examples(scored, held_out, context, "validation records", fix)
    checked = list(filter(None, chat.examples(spread_conversations(validation, CHECKED_CHARACTERS), context)))
    excerpts = Excerpts.of_conversations(
        list(itertools.compress(training, encoded)), list(itertools.compress(scored, held_out))
    )
    scored_share = split.scored_share * len(scored) / len(validation)
    return ConversationTokens(
        tokenizer,
        options.vocab_size,
        examples,
        fitting,
        checked,
        excerpts,
        max_characters,
        scored_share,
        is_task(split.conversations[0]),
    )
