"""What `train` returns."""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..terminal import shell_command


@dataclass(frozen=True)
class TrainResult:
    model: PreTrainedModel = field(repr=False)
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    # The validation `Score`'s fields; steps, trained_tokens, parameters and seconds; for a base model, its base_loss
    # and base_bits_per_byte.
    metrics: dict[str, float]
    out: Path | None
    sample: str = field(repr=False)
    command: str = field(repr=False)  # repeats the run

    def summary(self) -> str:
        metrics = self.metrics
        lines = [
            f"Validation: {metrics['bits_per_byte']:.3f} bits per byte, "
            f"after {metrics['steps']:,} steps in {metrics['seconds']:.1f} s",
        ]
        if "base_loss" in metrics:
            lines.append(f"Loss: {metrics['base_loss']:.3f} before, {metrics['loss']:.3f} after")
        lines += ["Sample:", textwrap.indent(self.sample.strip("\n"), "    ")]
        if self.out is not None:
            folder = f"./{self.out}" if str(self.out).startswith("-") else str(self.out)
            verb = "chat" if self.tokenizer.chat_template else "generate"
            lines.append(f"Next: {shell_command(['tinygpt', verb, folder])}")
        return "\n".join(lines)
