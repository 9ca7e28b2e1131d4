"""What `train` returns."""

import functools
import os
import textwrap
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..evaluation.record import RunRecord
from ..evaluation.verdict import Verdict, judge_run
from ..publishing.card import base_name
from ..runtime.errors import InputError
from ..runtime.terminal import as_argument, format_size, shell_command
from ..storage import layout


class TrainResult:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, out: Path | None, run: RunRecord
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.out = out
        self.metrics: dict[str, float] = run.fields["metrics"]
        self.sample: str = run.fields["sample"]
        self.command: str = run.fields["command"]  # repeats the run
        self._run = run

    def __repr__(self) -> str:
        return f"TrainResult(metrics={self.metrics}, out={self.out!r})"

    @functools.cached_property
    def _verdict(self) -> Verdict:
        return judge_run(self.model, self.tokenizer, self._run)

    def verdict(self) -> Verdict:
        """Whether the run worked: print it. It takes a few seconds the first time."""
        return self._verdict

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the report, by default as `_run/report.html`, and return its path."""
        from ..evaluation.report import write_report

        if path is None and self.out is None:
            raise InputError('This run has no folder. Name the file, as in report("report.html").')
        file = Path(path or Path(self.out or "", layout.PRIVATE, layout.REPORT)).expanduser()
        name = base_name(self.out) if self.out else "Training run"
        write_report(file, name, self.model, self.tokenizer, self._run, self.verdict())
        return file

    def summary(self) -> str:
        metrics = self.metrics
        earlier = f"; the best, from step {metrics['best_step']:,}" if metrics["best_step"] < metrics["steps"] else ""
        share = metrics.get("scored_share", 1)
        part = f" on {format_size(metrics['bytes'])} of the validation text ({share:.1%})" if share < 1 else ""
        matched = f"{metrics['exact_match']:.1%} exact match, " if "exact_match" in metrics else ""
        lines = [
            f"Validation: {matched}{metrics['bits_per_byte']:.3f} bits per byte{part}, "
            f"after {metrics['steps']:,} steps in {metrics['seconds']:.1f} s{earlier}"
        ]
        if teachers := metrics.get("teachers"):
            lines.append(f"Distilled from {teachers} models of the same size")
        if "base_loss" in metrics:
            lines.append(f"Loss: {metrics['base_loss']:.3f} before, {metrics['loss']:.3f} after")
        return "\n".join([*lines, "Sample:", textwrap.indent(self.sample.strip("\n"), "    ")])

    def next_step(self) -> list[str]:
        """A line with the command to try the model, if it was saved."""
        if self.out is None:
            return []
        folder = as_argument(self.out)
        return [f"Next: {shell_command(['tinygpt', 'chat' if self.tokenizer.chat_template else 'generate', folder])}"]
