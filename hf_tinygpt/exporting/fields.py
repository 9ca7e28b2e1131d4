"""Which config fields each export format, and the importer, can hold. See docs/adding-a-switch.md."""

import dataclasses
import math

from transformers import PreTrainedConfig

from ..model.configuration_tinygpt import TOKEN_ID_FIELDS, TinyGPTConfig
from ..runtime.errors import InputError

# These do not change the logits of a model in evaluation mode.
NO_EFFECT = {
    *("format_version", "window_step", "use_cache", "initializer_range", "scale_residual_init", *TOKEN_ID_FIELDS),
    *("attention_dropout", "residual_dropout", "embedding_dropout", "classifier_dropout"),
}
_HELD_BY_ALL = {
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
    *("head_dim", "num_key_value_heads", "intermediate_size", "hidden_act", "gated_mlp", "tie_word_embeddings"),
    *("norm_type", "norm_placement", "embedding_norm", "final_norm", "rms_norm_eps", "final_norm_eps"),
    *("position_embedding_type", "rope_parameters", "partial_rotary_factor"),
    *("qk_norm", "embedding_scale", "attention_scale"),
    *("attention_bias", "attention_out_bias", "mlp_bias", "norm_bias", "lm_head_bias"),
}
# Any other field must have its default. For stock classes and GGUF, architectures.py also limits the combinations.
HELD = {
    "transformer_lens": _HELD_BY_ALL,
    "transformers": _HELD_BY_ALL,
    "gguf": _HELD_BY_ALL,
    "onnx": _HELD_BY_ALL,
    "import": _HELD_BY_ALL,
}


def unheld_fields(config: TinyGPTConfig, target: str) -> list[str]:
    """The fields that `target` does not list, and that differ from their defaults."""
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    names = [field.name for field in dataclasses.fields(config) if field.name not in inherited | NO_EFFECT]
    # A whole config, because a default can be derived from other fields.
    plain = type(config)(**{name: getattr(config, name) for name in names if name in HELD[target]})
    return [name for name in names if name not in HELD[target] and getattr(config, name) != getattr(plain, name)]


def check_fields(config: TinyGPTConfig, target: str) -> None:
    """Refuse, by name, the switches that `target` would drop."""
    if names := unheld_fields(config, target):
        formats = [name for name in HELD if name not in ("import", "transformer_lens")]
        others = [f"--format {other}" for other in formats if not unheld_fields(config, other)]
        advice = f"Try {' or '.join(others)}." if others and target != "import" else "Use the model as it is."
        command = "An import" if target == "import" else f"--format {target}"
        raise InputError(f"{command} cannot hold {spelled_out(config, names)}. {advice}")


def share_of(rotated: int, head_size: int) -> float:
    """The `partial_rotary_factor` that rotates so many features. Their quotient can round to one feature fewer."""
    share = rotated / head_size
    return share if int(head_size * share) == rotated else math.nextafter(share, 1)


def spelled_out(config: TinyGPTConfig, names: list[str]) -> str:
    return ", ".join(f"{name}={getattr(config, name)!r}" for name in names)
