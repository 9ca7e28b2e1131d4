"""Tiny GPTs as first-class Transformers models. Importing this registers them with the Auto classes."""

import importlib
from typing import TYPE_CHECKING, Any

from .runtime.command import IS_COMMAND
from .runtime.errors import InputError

if TYPE_CHECKING:
    from .evaluation.evaluate import evaluate
    from .evaluation.logprobs import Logprobs, logprobs
    from .evaluation.scoring import Score
    from .evaluation.verdict import Verdict, verdict
    from .experiments.compare import compare
    from .experiments.results import Comparison
    from .experiments.sweep import sweep
    from .exporting.api import export
    from .exporting.result import ExportResult
    from .importing.api import import_model
    from .importing.result import ImportResult
    from .inference.chatting import Chat
    from .inference.fast.compile import compile_model
    from .inference.sampling import generate
    from .inspecting.api import inspect
    from .inspecting.result import Inspection
    from .model.configuration_tinygpt import TinyGPTConfig
    from .model.modeling_tinygpt import (
        TinyGPTForCausalLM,
        TinyGPTForSequenceClassification,
        TinyGPTForTokenClassification,
        TinyGPTModel,
    )
    from .publishing.hub import push
    from .training.api import train
    from .training.optimizer import MuonAdamW, optimizer_and_schedule
    from .training.result import TrainResult

__version__ = "0.2.0"
__all__ = [
    "Chat",
    "Comparison",
    "ExportResult",
    "ImportResult",
    "InputError",
    "Inspection",
    "Logprobs",
    "MuonAdamW",
    "Score",
    "TinyGPTConfig",
    "TinyGPTForCausalLM",
    "TinyGPTForSequenceClassification",
    "TinyGPTForTokenClassification",
    "TinyGPTModel",
    "TrainResult",
    "Verdict",
    "compare",
    "compile_model",
    "evaluate",
    "export",
    "generate",
    "import_model",
    "inspect",
    "logprobs",
    "optimizer_and_schedule",
    "push",
    "sweep",
    "train",
    "verdict",
]

if not IS_COMMAND:  # the command waits until it has work to do, since this imports PyTorch and Transformers
    from . import registration  # noqa: F401

# Imported on first use, so that a program which only loads a model does not pay for them.
_LAZY_MODULES = {
    "TinyGPTConfig": ".registration",
    "TinyGPTForCausalLM": ".registration",
    "TinyGPTForSequenceClassification": ".registration",
    "TinyGPTForTokenClassification": ".registration",
    "TinyGPTModel": ".registration",
    "Chat": ".inference.chatting",
    "compile_model": ".inference.fast.compile",
    "push": ".publishing.hub",
    "evaluate": ".evaluation.evaluate",
    "Logprobs": ".evaluation.logprobs",
    "logprobs": ".evaluation.logprobs",
    "Score": ".evaluation.scoring",
    "Verdict": ".evaluation.verdict",
    "verdict": ".evaluation.verdict",
    "ImportResult": ".importing.result",
    "import_model": ".importing.api",
    "ExportResult": ".exporting.result",
    "export": ".exporting.api",
    "generate": ".inference.sampling",
    "compare": ".experiments.compare",
    "Comparison": ".experiments.results",
    "sweep": ".experiments.sweep",
    "inspect": ".inspecting.api",
    "Inspection": ".inspecting.result",
    "MuonAdamW": ".training.optimizer",
    "optimizer_and_schedule": ".training.optimizer",
    "TrainResult": ".training.result",
    "train": ".training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
