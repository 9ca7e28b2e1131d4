"""What a run was, and how to repeat it."""

import dataclasses
import hashlib
import os
import platform
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from .. import __version__
from ..terminal import shell_command
from ..text.reading import count_bytes
from .options import TrainOptions, flag


def repeat_command(files: list[Path], pinned: TrainOptions) -> str:
    """The command that makes the same weights again, from any directory. For `texts=` it is a Python call."""
    tokenizer_is_path = pinned.tokenizer not in ("bpe", "char") and os.path.exists(pinned.tokenizer)
    options = dataclasses.replace(
        pinned,
        out=os.path.abspath(pinned.out or "run") + "-again",
        val=pinned.val and os.path.abspath(pinned.val),
        config=pinned.config and os.path.abspath(pinned.config),
        tokenizer=os.path.abspath(pinned.tokenizer) if tokenizer_is_path else pinned.tokenizer,
        overwrite=False,
        quiet=False,
    ).given()
    if not files and not pinned.demo:
        return f"hf_tinygpt.train(texts=texts, {', '.join(f'{name}={value!r}' for name, value in options.items())})"
    words = ["tinygpt", "train", *(os.path.abspath(file) for file in files)]
    for name, value in options.items():
        words += [flag(name)] if value is True else [flag(name), str(value)]
    return shell_command(words)


def describe_data(files: list[Path], documents: list[str]) -> dict[str, Any]:
    digest = hashlib.sha256()
    for document in documents:
        digest.update(document.encode())
        digest.update(b"\xff")  # never part of UTF-8, so the boundaries count too
    return {
        "files": [os.path.abspath(file) for file in files],
        "documents": len(documents),
        "bytes": count_bytes(documents),
        "sha256": digest.hexdigest(),
    }


def describe_environment() -> dict[str, Any]:
    """What else must match for a repeat to be the same bit for bit."""
    return {
        "hf_tinygpt": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "tokenizers": tokenizers.__version__,
        "cpu": torch.backends.cpu.get_cpu_capability(),
    }
