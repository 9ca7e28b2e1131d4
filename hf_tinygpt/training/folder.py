"""A run's output folder: the model at the top, and everything private under `_run`."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..terminal import without_library_bars

RECORD_FORMAT_VERSION = 1
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "configuration_tinygpt.py",
    "generation_tinygpt.py",
    "modeling_tinygpt.py",
)


class RunFolder:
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
            self.metrics_file.touch()
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be written: {error.strerror}. Choose another.") from error

    def stage(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, switches: dict[str, Any]) -> None:
        """Write the new files aside, so that a full disk leaves an earlier model as it was."""
        with without_library_bars():
            model.save_pretrained(self._staging)
        tokenizer.save_pretrained(self._staging)
        if switches:
            self._stage_json(self.switches_file, switches)

    def commit(self, record: dict[str, Any]) -> None:
        """Move the staged files into place, with the run's record."""
        self._stage_json(self.record_file, {"format_version": RECORD_FORMAT_VERSION, **record})
        files = [file for file in self._staging.rglob("*") if file.is_file()]
        # The weights go first: Windows refuses to replace them while a program has them open.
        for file in sorted(files, key=lambda file: (file.suffix != ".safetensors", file.name != "run.json")):
            file.replace(self.path / file.relative_to(self._staging))
        shutil.rmtree(self._staging)

    def _stage_json(self, target: Path, content: dict[str, Any]) -> None:
        staged = self._staging / target.relative_to(self.path)
        staged.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
