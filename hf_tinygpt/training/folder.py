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
        self.metrics_file = self.private / "metrics.jsonl"
        self.record_file = self.private / "run.json"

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
            self.private.mkdir(parents=True, exist_ok=True)
            self.metrics_file.touch()
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be written: {error.strerror}. Choose another.") from error

    def save_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """An earlier model stays as it is until every file of the new one has been written."""
        staging = self.private / "saving"
        shutil.rmtree(staging, ignore_errors=True)
        with without_library_bars():
            model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        for file in staging.iterdir():
            file.replace(self.path / file.name)
        staging.rmdir()

    def save_record(self, record: dict[str, Any]) -> None:
        text = json.dumps({"format_version": RECORD_FORMAT_VERSION, **record}, indent=2)
        self.record_file.write_text(text + "\n", encoding="utf-8")
