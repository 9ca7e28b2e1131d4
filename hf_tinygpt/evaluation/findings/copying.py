"""How much of a model's samples repeats its training text word for word."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.conversations import first_exchange
from ...data.read.reading import count_bytes
from ...data.read.sources import Data
from ...inference.novelty import COINCIDENCE_BITS, run_hashes
from ...inference.sampling import sample_documents, sample_reply
from ..record import SCORED_CHARACTERS, Excerpts, RunRecord

SHORTEST_RUN, LONGEST_RUN = 8, 64
MUCH_COPYING = 0.25  # above what the held-out text shares with the training text
MOSTLY_SEEN = 0.75  # of a scored text; a list of new names has half as many that the training list has
MEMORISED_BITS = 3  # a memorised passage is so many bits cheaper than a held-out one: eight times as likely
SAMPLE_TOKENS = 128


class CopyFinder:
    def __init__(self, training: list[str], run: int) -> None:
        self.run = run
        self.short_documents = {document for document in training if len(document) < run}
        self.hashes = np.sort(_run_hashes("\0".join(training), run))

    def copied(self, text: str) -> NDArray[np.bool_]:
        """For each character, whether it is in a run that the training text has, or in a whole document of it."""
        if len(text) < self.run or not len(self.hashes):
            return np.full(len(text), text in self.short_documents)
        hashes = _run_hashes(text, self.run)
        starts = self.hashes[np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)] == hashes
        return np.convolve(starts, np.ones(self.run, dtype=int)) > 0

    def share(self, texts: list[str]) -> float:
        return sum(int(self.copied(text).sum()) for text in texts) / max(1, sum(map(len, texts)))


class Copying(NamedTuple):
    finder: CopyFinder
    sample_share: float  # that is copied from the training text
    held_out_share: float | None
    normal_share: float  # what new text has in common with the training text anyway
    finding: str

    def has_seen(self, texts: list[str]) -> bool:
        """Whether the training text repeats most of these texts."""
        return self.finder.share(texts) > max(MOSTLY_SEEN, self.normal_share + MUCH_COPYING)


def draw_samples(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, data: Excerpts, count: int) -> list[str]:
    if data.validation_conversations:
        requests = [first_exchange(each)[0] for each in data.validation_conversations[:count]]
        return [sample_reply(model, tokenizer, request, SAMPLE_TOKENS // 2, seed=1) for request in requests]
    if sum(map(len, data.training)) < 40 * len(data.training):  # short documents, such as names
        return sample_documents(model, tokenizer, 8 * count, SAMPLE_TOKENS // 4, seed=1)
    return sample_documents(model, tokenizer, count, SAMPLE_TOKENS, seed=1)


def judge_copying(samples: list[str], run: RunRecord, on_training: float) -> Copying:
    """Search the training text for the samples. `on_training` is the model's bits per byte on that text."""
    data, on_held_out = run.excerpts, run.fields["metrics"]["bits_per_byte"]
    finder, bytes_per_character = _finder_of(run), _bytes_per_character(data.validation)
    passage = min(finder.run, sum(map(len, data.training)) / len(data.training))  # the characters in one match
    # No held-out document is a training one, so where samples match as whole documents there is nothing to compare.
    held_out = finder.share(data.validation) if passage == finder.run or data.validation_conversations else None
    copied, normal = finder.share(samples), 0 if run.is_repeated else held_out or 0

    where = "" if data.training_share == 1 else f"an even {data.training_share:.1%} of "
    finding = (
        f"{copied:.0%} of its samples is copied from {where}the training text, counting whole documents and runs of "
        f"{finder.run} characters" + ("." if held_out is None else f"; so is {held_out:.0%} of the held-out text.")
    )
    if copied - normal > MUCH_COPYING:
        bits_saved = (on_held_out - on_training) * passage * bytes_per_character
        if bits_saved >= MEMORISED_BITS or run.is_repeated:
            finding = f"It has memorised passages: {finding} Share it only if you may share that text."
        else:
            finding += " Any good model would repeat text this short or regular: it finds new text about as likely."
    return Copying(finder, copied, held_out, normal, finding)


def seen_share(run: RunRecord, scored: Data) -> float:
    """How much more of a text the run's training text repeats than it does of its own held-out text.

    For conversations it is an estimate, from the few training ones that the run has kept whole.
    """
    data = run.excerpts
    if scored.conversations:
        found = len({*data.training_conversations} & {*scored.conversations})  # each stands for many that are not known
        trained = len(data.training) / data.training_share
        return min(1.0, found * trained / max(1, len(data.training_conversations)) / len(scored.conversations))
    finder = _finder_of(run)
    normal = 0 if run.is_repeated else finder.share(data.validation)
    return finder.share(scored.text.passages(SCORED_CHARACTERS)) - normal


def _finder_of(run: RunRecord) -> CopyFinder:
    """A finder for runs of characters that are too long to recur by chance, judged by the model's score."""
    bits = run.score.bits_per_byte * _bytes_per_character(run.excerpts.validation)
    return CopyFinder(
        run.excerpts.training, min(LONGEST_RUN, max(SHORTEST_RUN, round(COINCIDENCE_BITS / max(1, bits))))
    )


def _bytes_per_character(texts: list[str]) -> float:
    return count_bytes(texts) / sum(map(len, texts))


def _run_hashes(text: str, run: int) -> NDArray[np.uint64]:
    return run_hashes(np.frombuffer(text.encode("utf-32-le"), np.uint32), run)
