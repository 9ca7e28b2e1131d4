"""Did it work? A model beside compressors, its fit, and how much it copies, in plain words."""

import dataclasses
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.encoding import TokenStream, encode_documents
from ..data.read.reading import count_bytes
from ..data.read.sources import Data
from ..data.store import Text
from ..inference.loading import ModelSource, open_model
from ..runtime.errors import InputError
from ..runtime.terminal import finding_line
from .evaluate import read_scored_data, score_data
from .findings.baselines import PLAIN, STRONG, measure_baselines
from .findings.copying import draw_samples, judge_copying
from .findings.fit import judge_fit
from .options import EvalOptions
from .record import SCORED_CHARACTERS, Excerpts, RunRecord
from .scoring import Score, score_model

SHORT_DOCUMENT = 400  # bytes on average; the ends of shorter ones are over 1% of what there is to predict
FEW_BYTES = 1000
SAMPLED_ENDS = 30_000  # characters
LARGE_PARAMETERS = 20_000_000  # such a model gets a quarter of the work
SAMPLES, TRAINING_CHARACTERS = 16, 24_000


@dataclass(frozen=True)
class Verdict:
    """`fit` and the figures after it need a run's `_run` folder, and are None without it."""

    score: Score
    compared_bits_per_byte: float  # the score as a compressor is scored: each document's end counts, as a byte
    compressor: str
    compressor_bits_per_byte: float
    strong_compressor: str
    strong_compressor_bits_per_byte: float
    fit: str | None = None  # under-trained, well-fitted, overfitting, or worse than its base
    advice: str | None = None  # a command that should give a better model
    training_bits_per_byte: float | None = None
    copied_share: float | None = None  # of its samples
    held_out_copied_share: float | None = None  # of real text, which repeats itself too; None for short documents
    findings: dict[str, str] = field(default_factory=dict)  # in plain words, by heading
    samples: list[tuple[str, list[bool]]] = field(default_factory=list, repr=False)  # with what is copied in each

    def __str__(self) -> str:
        wrapped = [finding_line(*each) for each in self.findings.items()]
        return "\n".join(wrapped + [f"Improve:   {self.advice}"] * bool(self.advice))  # on one line, to be copied

    def figures(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("score", "samples")}


def verdict(
    model: ModelSource,
    data: Any = None,
    *,
    texts: Iterable[Any] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    quiet: bool = False,
    **keywords: Any,
) -> Verdict:
    """`evaluate`, and what its score means. For a run's folder the data may be left out: it is the held-out text."""
    options = EvalOptions.from_keywords(keywords)
    run = RunRecord.load(model) if isinstance(model, str | os.PathLike) else None
    if data is None and texts is None:
        if run is None:
            raise InputError("This model has no record of its run, so it has no held-out text. Give some to score.")
        return judge_run(*open_model(model, tokenizer, options.device), run)
    scored = read_scored_data(data, texts, options, quiet)
    return judge_data(*open_model(model, tokenizer, options.device), scored, options.context, run, progress=not quiet)


def judge_data(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    scored: Data,
    context: int | None,
    run: RunRecord | None,
    progress: bool,
) -> Verdict:
    score = score_data(model, tokenizer, scored, context, progress)
    if scored.conversations:
        excerpts = Excerpts.of_conversations(scored.conversations, scored.conversations)
    else:
        excerpts = Excerpts([], 1, scored.text.sample(SCORED_CHARACTERS).documents())
    return _judge(model, tokenizer, score, excerpts, run)


def judge_run(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, run: RunRecord) -> Verdict:
    return _judge(model, tokenizer, run.score, run.excerpts, run)


def _judge(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, score: Score, scored: Excerpts, run: RunRecord | None
) -> Verdict:
    """Compare the model with compressors, and then judge its run. `score` was measured on `scored.validation`."""
    divisor = 1 if model.num_parameters() < LARGE_PARAMETERS else 4
    # The model reads each request before its reply, so the compressors do too.
    requests = [text for each in scored.validation_conversations for role, text in each if role != "assistant"]
    baselines = measure_baselines(scored.validation, (run.excerpts.training if run else []) + requests)
    bits = _with_ends(model, tokenizer, score, scored, SAMPLED_ENDS // divisor)
    relation = baselines.relation(bits).capitalize()
    ends = "" if bits == score.bits_per_byte else ", counting each document's end as a byte"
    finding = f"{relation}: {bits:.2f} bits per byte{ends}, where {baselines.describe(run)}."
    if score.bytes < FEW_BYTES:
        finding += f" With only {score.bytes} bytes to score, that is rough."
    findings = {"Verdict": finding}
    if score.exact_match is not None:
        findings["Replies"] = f"{score.exact_match:.1%} exact match, decoding greedily."
    judged = Verdict(score, bits, PLAIN, baselines.plain, STRONG, baselines.strong, findings=findings)
    if run is None:
        return judged

    text = Text.of(run.excerpts.training).sample(TRAINING_CHARACTERS // divisor)
    training = Data(text, run.excerpts.training_conversations[::divisor])
    training_score = score_data(model, tokenizer, training, run.score.context, progress=False)
    fit, on_training = judge_fit(run, training_score), training_score.bits_per_byte
    samples = draw_samples(model, tokenizer, run.excerpts, SAMPLES // divisor)
    copying = judge_copying(samples, run, on_training)
    if run.is_repeated if scored is run.excerpts else copying.has_seen(scored.validation):
        finding = (
            f"Unknown: the training text repeats this text, so its {score.bits_per_byte:.2f} bits per byte is too "
            "good. Score text that it has not seen."
        )
    return dataclasses.replace(
        judged,
        fit=fit.name,
        advice=run.fields.get("next_commands", {}).get(fit.advice) if run.fields.get("finished") else None,
        training_bits_per_byte=on_training,
        copied_share=copying.sample_share,
        held_out_copied_share=copying.held_out_share,
        findings=findings | {"Verdict": finding, "Fit": fit.finding, "Copying": copying.finding},
        samples=[(sample, copying.finder.copied(sample).tolist()) for sample in samples],
    )


def _with_ends(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, score: Score, scored: Excerpts, characters: int
) -> float:
    """The model's bits per byte as a compressor is scored: each document's end is predicted, and counts as a byte."""
    size = count_bytes(scored.validation) / len(scored.validation)
    documents = scored.training or scored.validation  # held-out stretches of a long document have no ends
    if count_bytes(documents) >= SHORT_DOCUMENT * len(documents) or tokenizer.eos_token_id is None:
        return score.bits_per_byte
    bits_per_end = 0.0  # the score of replies has it already
    if not scored.validation_conversations:
        ids = encode_documents(tokenizer, Text.of(scored.validation).sample(characters)).ids
        ends = TokenStream(ids, np.r_[False, ids[1:] == tokenizer.eos_token_id])
        bits_per_end = score_model(model, ends, text_bytes=1, context=score.context).loss / math.log(2)
    return (score.bits_per_byte * size + bits_per_end) / (size + 1)
