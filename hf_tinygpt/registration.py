"""Importing this registers the model with the Auto classes, and gives it what its saved code lacks."""

import sys

# First, because it checks the Transformers version.
from .model.configuration_tinygpt import TinyGPTConfig

# isort: split
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from .inference.fast.loop import choose_loop
from .model.hub_tinygpt import TinyGPTHubMixin
from .model.modeling_tinygpt import (
    TinyGPTForCausalLM,
    TinyGPTForSequenceClassification,
    TinyGPTForTokenClassification,
    TinyGPTModel,
)
from .publishing.uploader import PackageUploader


def architecture_for_lens(config: TinyGPTConfig) -> str:
    """The model's class name. TransformerLens asks for it before reading its entry points, so register the adapter."""
    if "transformer_lens.model_bridge" in sys.modules:
        from .lens_adapter import register

        register()
    return (config.architectures or [TinyGPTForCausalLM.__name__])[0]


AutoConfig.register(TinyGPTConfig.model_type, TinyGPTConfig, exist_ok=True)
AutoModel.register(TinyGPTConfig, TinyGPTModel, exist_ok=True)
AutoModelForCausalLM.register(TinyGPTConfig, TinyGPTForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(TinyGPTConfig, TinyGPTForSequenceClassification, exist_ok=True)
AutoModelForTokenClassification.register(TinyGPTConfig, TinyGPTForTokenClassification, exist_ok=True)
TinyGPTHubMixin.uploader_class = PackageUploader
TinyGPTForCausalLM.choose_loop = choose_loop  # gives `model.generate` the fast loop, which saved code lacks
TinyGPTConfig.original_architecture = property(architecture_for_lens)  # type: ignore[attr-defined]
