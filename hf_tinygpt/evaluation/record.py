"""What a run saves in `_run` for its verdict and report."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..data.conversations import Conversation, Message, replies, spread_conversations
from ..data.store import Text
from ..runtime.errors import InputError
from ..storage import layout
from ..storage.reading import read_record
from .scoring import Score

TRAINING_CHARACTERS = 3_000_000  # a model that has read more than this has had little chance to memorise it
SCORED_CHARACTERS = 500_000
TRAINING_CONVERSATION_CHARACTERS = 10_000
_SCORE_METRICS = ("bits_per_byte", "loss", "tokens", "bytes", "context")
_RUN_METRICS = ("steps", "best_step", "passes", "parameters", "seconds")  # "passes" holds the number of epochs


@dataclass(frozen=True)
class Excerpts:
    """Samples of a run's data. For conversations, `training` and `validation` hold the replies."""

    training: list[str]
    training_share: float  # of all the training text
    validation: list[str]
    training_conversations: list[Conversation] = field(default_factory=list)
    validation_conversations: list[Conversation] = field(default_factory=list)

    @classmethod
    def of_text(cls, training: Text, validation: Text) -> Self:
        sample = training.sample(TRAINING_CHARACTERS)
        return cls(sample.documents(), sample.size / training.size, validation.sample(SCORED_CHARACTERS).documents())

    @classmethod
    def of_conversations(cls, training: list[Conversation], validation: list[Conversation]) -> Self:
        sample, held_out = (
            spread_conversations(training, TRAINING_CHARACTERS),
            spread_conversations(validation, SCORED_CHARACTERS),
        )
        scored = spread_conversations(training, TRAINING_CONVERSATION_CHARACTERS)
        return cls(replies(sample), len(sample) / len(training), replies(held_out), scored, held_out)


@dataclass(frozen=True)
class RunRecord:
    fields: dict[str, Any]  # run.json
    excerpts: Excerpts
    steps: bytes  # metrics.jsonl

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self | None:
        """None for a model that has none, such as one from the Hub, or one trained further since."""
        private = Path(folder, layout.PRIVATE).expanduser()
        if not all((private / name).is_file() for name in (layout.RECORD, layout.EXCERPTS, layout.METRICS)):
            return None
        if not layout.has_own_weights(private.parent, record := read_record(private.parent)):
            return None
        with _reading(private / layout.RECORD):
            metrics = {name: float(record["metrics"][name]) for name in _SCORE_METRICS + _RUN_METRICS}
        with _reading(private / layout.EXCERPTS) as content:
            fields = json.loads(content)
            for name in ("training_conversations", "validation_conversations"):
                fields[name] = [tuple(Message(*message) for message in each) for each in fields[name]]
            excerpts = Excerpts(**fields)
        with _reading(private / layout.METRICS) as content:
            run = cls(record, excerpts, content)
            steps = [json.loads(line)["step"] for line in content.splitlines()]
            if max(steps, default=0) < metrics["steps" if record.get("finished") else "best_step"]:
                raise ValueError("it is cut short")
        return run

    @property
    def score(self) -> Score:
        metrics = self.fields["metrics"]
        return Score(**{name: metrics[name] for name in _SCORE_METRICS}, exact_match=metrics.get("exact_match"))

    @property
    def is_repeated(self) -> bool:
        """Whether the training text repeats the validation text, so that no held-out figure means anything."""
        return bool(self.fields.get("split", {}).get("repeated"))

    def rows(self, with_key: str = "step") -> list[dict[str, Any]]:
        """The rows of metrics.jsonl that have that key."""
        return [json.loads(line) for line in self.steps.splitlines() if f'"{with_key}": '.encode() in line]


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[bytes]:
    """Gives the file's content, and reports any failure to make sense of it as damage to that file."""
    try:
        yield file.read_bytes()
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{file} is damaged ({type(error).__name__}: {error}). Delete it to use the model without its run's "
            "figures, or train again with --overwrite."
        ) from error
