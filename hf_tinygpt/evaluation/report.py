"""A run's report: one HTML file that loads nothing else."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..runtime.errors import InputError
from ..runtime.options import flag
from ..runtime.terminal import format_size
from .pages import new_plot, picture_address, write_page
from .record import RunRecord
from .surprise import surprising_passage
from .verdict import Verdict

SIGNATURE = '<meta name="generator" content="hf_tinygpt">'
CURVE_POINTS = 60
SURPRISE_LEVELS = (1, 2, 4, 7, 10)  # bits
SAMPLES_SHOWN, SHORT_SAMPLES_SHOWN = 3, 40
TRAINING_COLOUR, VALIDATION_COLOUR = "#2563a8", "#c2410c"


def write_report(
    file: Path,
    name: str,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    run: RunRecord,
    verdict: Verdict,
) -> None:
    if file.exists() and (file.is_dir() or SIGNATURE.encode() not in file.read_bytes()):
        raise InputError(f"{file} exists, and is not one of our reports. Choose another name.")
    record, metrics = run.fields, run.fields["metrics"]
    short = all(len(text) < 60 for text, _ in verdict.samples)
    write_page(
        file,
        "evaluation/report.html",
        name=name,
        record=record,
        metrics=metrics,
        verdict=verdict,
        data_size=format_size(record["data"]["bytes"]),
        curves=_draw_curves(run.rows(), metrics["best_step"]),
        samples=[(row["step"], row["sample"]) for row in run.rows("sample") if "sample" in row],
        short=short,
        marked_samples=[
            _runs(*sample) for sample in verdict.samples[: SHORT_SAMPLES_SHOWN if short else SAMPLES_SHOWN]
        ],
        passage=[
            (text, bits, None if bits is None else int(np.searchsorted(SURPRISE_LEVELS, bits)))
            for text, bits in surprising_passage(model, tokenizer, run.excerpts, metrics["context"])
        ],
        levels=SURPRISE_LEVELS,
        settings={flag(option): value for option, value in record["options"].items()},
    )


def _runs(text: str, copied: list[bool]) -> list[tuple[str, bool]]:
    groups = itertools.groupby(zip(text, copied, strict=True), key=lambda pair: pair[1])
    return [("".join(character for character, _ in group), is_copy) for is_copy, group in groups]


def _draw_curves(rows: list[dict[str, Any]], best_step: int) -> str:
    figure, axes = new_plot(5.4, 3.1)
    groups = np.array_split([(row["step"], row["loss"]) for row in rows], min(CURVE_POINTS, len(rows)))
    steps, losses = np.array([group.mean(axis=0) for group in groups]).T
    axes.plot(steps, losses, color=TRAINING_COLOUR, linewidth=1.2, label="Training")
    checks = {row["step"]: row["validation_loss"] for row in rows if "validation_loss" in row}
    axes.plot(list(checks), list(checks.values()), ".-", color=VALIDATION_COLOUR, label="Held out")
    if best_step in checks:
        axes.plot(best_step, checks[best_step], "o", color="black", fillstyle="none", markersize=10, label="Model kept")
    # The first steps' losses would flatten all the rest.
    shown = [*losses[len(losses) // 25 :], *checks.values()]
    margin = 0.08 * (max(shown) - min(shown)) or 0.1
    axes.set(xlabel="Step", ylabel="Loss, nats per token", ylim=(min(shown) - margin, max(shown) + margin))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.legend(frameon=False)
    return picture_address(figure)
