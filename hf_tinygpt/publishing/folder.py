"""A command's output folder: the model and its card at the top, and everything private under `_run`."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..terminal import say, without_library_bars
from ..text.tokenizer import save_tokenizer
from .card import CardFacts, public_name, render_card

RECORD_FORMAT_VERSION = 1
CARD = "README.md"
CODE_FILES = ("configuration_tinygpt.py", "generation_tinygpt.py", "hub_tinygpt.py", "modeling_tinygpt.py")
# All that a saved model can consist of, but for its card.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    *CODE_FILES,
)


class OutputFolder:
    """Call `check_free` and `create` before the work, then `stage` and `commit`."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.private = self.path / "_run"
        self.record_file = self.private / "run.json"
        self.switches_file = self.private / "switches.json"
        self._staging = self.private / "saving"  # a copy of the folder's layout
        # An earlier run keeps its figures until its model is replaced.
        metrics_folder = self._staging / "_run" if self.record_file.is_file() else self.private
        self.metrics_file = metrics_folder / "metrics.jsonl"

    def check_free(self, overwrite: bool) -> None:
        """Refuse a folder where saving would replace anything that the user did not ask to replace."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Name a folder.")
        taken = [name for name in MODEL_FILES if (self.path / name).exists()]
        if taken and not self.record_file.is_file():
            raise InputError(f"--out {self.path} has a {taken[0]} that no run of ours wrote. Choose another folder.")
        if taken and not overwrite:
            raise InputError(f"--out {self.path} already holds a model. Choose another folder, or add --overwrite.")

    def create(self) -> None:
        try:
            shutil.rmtree(self._staging, ignore_errors=True)
            (self._staging / "_run").mkdir(parents=True)
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be written: {error.strerror}. Choose another.") from error

    def stage(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Write the new files aside, so that a full disk leaves an earlier model as it was."""
        with without_library_bars():
            model.save_pretrained(self._staging)
        if tokenizer is not None:
            save_tokenizer(tokenizer, self._staging)
        self._staged = model, tokenizer

    def stage_json(self, target: Path, content: dict[str, Any]) -> None:
        self._stage_text(target, json.dumps(content, indent=2) + "\n")

    def commit(self, record: dict[str, Any], facts: CardFacts) -> None:
        """Move the staged files into place, with the card and the job's private record."""
        card = render_card(public_name(self.path), *self._staged, facts)
        card_file = self.path / CARD
        if card_file.exists() and _digest(card_file.read_bytes()) != self._earlier_record().get("card_sha256"):
            say(f"Warning: {card_file} is yours, and was left as it is. The model's card is {self.private / CARD}.")
            card_file = self.private / CARD
        self._stage_text(card_file, card)
        record = {"format_version": RECORD_FORMAT_VERSION, **record, "card_sha256": _digest(card.encode())}
        self.stage_json(self.record_file, record)

        staged = {self.path / file.relative_to(self._staging): file for file in self._staging.rglob("*")}
        # The weights go first: Windows refuses to replace them while a program has them open.
        for target in sorted(staged, key=lambda file: (file.suffix != ".safetensors", file != self.record_file)):
            if staged[target].is_file():
                target.parent.mkdir(exist_ok=True)
                staged[target].replace(target)
        # An earlier model's chat template or tokenizer would be loaded as part of this one.
        for earlier in (*(self.path / name for name in MODEL_FILES), self.private / CARD):
            if earlier not in staged:
                earlier.unlink(missing_ok=True)
        shutil.rmtree(self._staging)

    def _stage_text(self, target: Path, text: str) -> None:
        (self._staging / target.relative_to(self.path)).write_bytes(text.encode())

    def _earlier_record(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.record_file.read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
