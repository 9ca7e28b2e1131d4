"""What `train` returns."""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..model.modeling_tinygpt import TinyGPTForCausalLM
from ..terminal import shell_command


@dataclass(frozen=True)
class TrainResult:
    model: TinyGPTForCausalLM = field(repr=False)
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    metrics: dict[str, float]  # the validation `Score`'s fields, and steps, trained_tokens, parameters and seconds
    out: Path | None
    sample: str = field(repr=False)
    command: str = field(repr=False)  # repeats the run

    def summary(self) -> str:
        metrics = self.metrics
        lines = [
            f"Validation: {metrics['bits_per_byte']:.3f} bits per byte, "
            f"after {metrics['steps']:,} steps in {metrics['seconds']:.1f} s",
            "Sample:",
            textwrap.indent(self.sample.strip("\n"), "    "),
        ]
        if self.out is not None:
            folder = f"./{self.out}" if str(self.out).startswith("-") else str(self.out)
            lines.append(f"Next: {shell_command(['tinygpt', 'generate', folder])}")
        return "\n".join(lines)
