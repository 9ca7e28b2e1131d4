"""From documents to a tokenizer and two token streams, in the time that the budget can spare."""

from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from ..terminal import say
from ..text.encoding import TokenStream, check_lossless, encode_documents
from ..text.reading import count_bytes
from ..text.splitting import Split, spread_sample
from ..text.tokenizer import borrow_tokenizer, train_bpe, train_characters
from .budget import Clock
from .options import TrainOptions
from .sizing import Compute, choose_vocab_size, expected_bytes

SAMPLE_CHARACTERS_PER_TOKEN = 300  # BPE learns from this much text for each token of its vocabulary
CHARACTER_SAMPLE = 20_000_000  # a character too rare to be in this much text is left to its bytes
PREPARATION_SHARE = 0.25  # of the time left; tokenizing is so much faster than training that this is never short
TIMING_CHARACTERS = 100_000
SCORING_SHARE = 0.5  # of the text that training reads; scoring is three times as fast
MIN_SCORED_CHARACTERS = 1000
REPEATS_WORTH_A_WARNING = 0.25


@dataclass(frozen=True)
class Corpus:
    tokenizer: PreTrainedTokenizerBase
    training: TokenStream
    training_bytes: int
    validation: TokenStream
    validation_bytes: int
    vocab_size: int | None  # what BPE was asked for
    max_characters: int | None  # what the training text was cut to


def prepare_corpus(split: Split, options: TrainOptions, clock: Clock, flops: float | None) -> Corpus:
    """`flops` is the machine's speed, in a timed run."""
    text_bytes = count_bytes(split.training)
    vocab_size = None
    if options.tokenizer == "bpe":
        bytes_to_read = expected_bytes(options, text_bytes, None, Compute.left_on(clock, flops))
        vocab_size = options.vocab_size or choose_vocab_size(split.training, text_bytes, bytes_to_read)
        tokenizer = train_bpe(spread_sample(split.training, SAMPLE_CHARACTERS_PER_TOKEN * vocab_size), vocab_size)
    elif options.tokenizer == "char":
        tokenizer = train_characters(spread_sample(split.training, CHARACTER_SAMPLE))
    else:
        tokenizer = borrow_tokenizer(options.tokenizer)

    max_characters = options.max_characters
    training = spread_sample(split.training, max_characters) if max_characters else split.training
    if affordable := _affordable_characters(tokenizer, training, clock):
        training, max_characters = spread_sample(split.training, affordable), affordable
    validation = split.validation
    if compute := Compute.left_on(clock, flops):
        bytes_to_read = expected_bytes(options, text_bytes, len(tokenizer), compute)
        validation = _scorable(validation, bytes_to_read, bool(options.val))

    if options.tokenizer not in ("bpe", "char"):
        check_lossless(tokenizer, training + validation)
    if (repeated := Split(training, validation).repeated_share()) >= REPEATS_WORTH_A_WARNING:
        say(
            f"Warning: about {repeated:.0%} of the validation text is repeated in the training text, so the "
            "validation score will be too good. Give unseen text with --val."
        )
    return Corpus(
        tokenizer=tokenizer,
        training=encode_documents(tokenizer, training),
        training_bytes=count_bytes(training),
        validation=encode_documents(tokenizer, validation),
        validation_bytes=count_bytes(validation),
        vocab_size=vocab_size,
        max_characters=max_characters,
    )


def _affordable_characters(tokenizer: PreTrainedTokenizerBase, documents: list[str], clock: Clock) -> int | None:
    """How much of the training text there is time to tokenize; None if all of it."""
    total = sum(map(len, documents))
    if clock.budget is None or total <= 10 * TIMING_CHARACTERS:
        return None
    sample = spread_sample(documents, TIMING_CHARACTERS)
    before = clock.elapsed()
    encode_documents(tokenizer, sample)
    seconds = (clock.elapsed() - before) * total / sum(map(len, sample))
    if seconds <= 2 * PREPARATION_SHARE * clock.left():  # a slight saving is not worth losing text for
        return None
    affordable = max(TIMING_CHARACTERS, int(total * PREPARATION_SHARE * clock.left() / seconds))
    say(
        f"Warning: preparing all of the text would use up {seconds:.1f} s of the {clock.budget:g} s budget, so this "
        f"run trains on {affordable / total:.1%} of it, spread evenly. Give more --time to use it all."
    )
    return affordable


def _scorable(validation: list[str], bytes_to_read: int, given_by_user: bool) -> list[str]:
    """As much of the validation text as a timed run can score without starving its training."""
    share = SCORING_SHARE * bytes_to_read / count_bytes(validation)
    sample = spread_sample(validation, max(MIN_SCORED_CHARACTERS, int(share * sum(map(len, validation)))))
    if given_by_user and sample is not validation:
        say(
            f"Warning: there is time to score only {count_bytes(sample) / count_bytes(validation):.1%} of --val. "
            "`tinygpt eval` scores all of it."
        )
    return sample
