"""The switches of the TinyGPT decoder, and its presets."""

import dataclasses
import difflib
import hashlib
import math
from typing import Any, Self

import transformers

# Checked before any other import from Transformers, since those fail obscurely on an old release.
if [int(part) for part in transformers.__version__.split(".")[:2]] < [5, 24]:
    raise ImportError(
        f"hf_tinygpt needs Transformers 5.24 or later, but {transformers.__version__} is installed. "
        'Run: pip install --upgrade "transformers>=5.24"'
    )

from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

FORMAT_VERSION = 1
DERIVED: Any = None  # filled in at construction, from the other fields

AUTO_MAP = {
    "AutoConfig": "configuration_tinygpt.TinyGPTConfig",
    "AutoModel": "modeling_tinygpt.TinyGPTModel",
    "AutoModelForCausalLM": "modeling_tinygpt.TinyGPTForCausalLM",
    "AutoModelForSequenceClassification": "modeling_tinygpt.TinyGPTForSequenceClassification",
    "AutoModelForTokenClassification": "modeling_tinygpt.TinyGPTForTokenClassification",
}

_GIVEN_SIZES = ("vocab_size", "max_position_embeddings", "hidden_size", "num_attention_heads", "num_hidden_layers")


def _sizes(*values: int) -> dict[str, int]:
    return dict(zip(_GIVEN_SIZES, values, strict=True))


_CLASSIC: dict[str, Any] = {
    "position_embedding_type": "learned",
    "norm_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
    "embedding_scale": 1.0,
    "initializer_range": 0.02,
    "scale_residual_init": False,
}
_LECTURE = _CLASSIC | {"hidden_act": "relu", "lm_head_bias": True, "attention_dropout": 0.2, "residual_dropout": 0.2}

# Each preset lists what it changes from the class's defaults, which are `modern`.
PRESETS: dict[str, dict[str, Any]] = {
    "modern": {},
    "gpt2": {
        **_CLASSIC,
        **_sizes(50257, 1024, 768, 12, 12),
        "hidden_act": "gelu_pytorch_tanh",  # GPT-2's `gelu_new`, as one kernel
        "attention_bias": True,
        "attention_dropout": 0.1,
        "residual_dropout": 0.1,
        "embedding_dropout": 0.1,
        "scale_residual_init": True,
    },
    "lecture": _LECTURE | _sizes(65, 256, 384, 6, 6) | {"tie_word_embeddings": False},
    "lecture-tied": _LECTURE | _sizes(50257, 1024, 768, 12, 12),
    "femto": {
        **_CLASSIC,
        **_sizes(100, 10, 32, 4, 2),
        "head_dim": 8,
        "hidden_act": "gelu",
        "norm_placement": "post",
        "embedding_norm": True,
        "final_norm": False,
        "attention_bias": True,
        "lm_head_bias": True,
        "tie_word_embeddings": False,
    },
}

_CHOICES = {
    "norm_type": ("layer", "rms", "none"),
    "norm_placement": ("pre", "post"),
    "position_embedding_type": ("learned", "sinusoidal", "rotary", "none"),
    "hidden_act": tuple(ACT2FN),
}
_SCALES = ("rms_norm_eps", "final_norm_eps", "embedding_scale", "attention_scale", "initializer_range")
_DROPOUTS = ("attention_dropout", "residual_dropout", "embedding_dropout", "classifier_dropout")
TOKEN_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Keywords that the base class takes without declaring a field for them.
_BASE_KEYWORDS = ("num_labels", "attn_implementation", "output_attentions", "rope_theta")


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return _is_integer(value) or (isinstance(value, float) and math.isfinite(value))


def vocabulary_digest(vocabulary: dict[str, int], rows: int | None = None) -> str | None:
    """`COUNT:HASH` of the tokens that an embedding of so many rows holds, or None if there are none."""
    tokens = sorted((index, token) for token, index in vocabulary.items() if rows is None or index < rows)
    return f"{tokens[-1][0] + 1}:{hashlib.sha256(ascii(tokens).encode()).hexdigest()[:16]}" if tokens else None


def fits_digest(vocabulary: dict[str, int], digest: str | None) -> bool:
    """Whether the vocabulary starts with the tokens of that digest, if there is one. It may have gained more."""
    return not digest or vocabulary_digest(vocabulary, int(digest.partition(":")[0])) == digest


class TinyGPTConfig(PreTrainedConfig):
    """One decoder's sizes and switches. The defaults are the `modern` preset; `from_preset` gives the others.

    Fields left as `None` are derived at construction, so a saved config spells out everything.
    """

    model_type = "hf_tinygpt"
    keys_to_ignore_at_inference = ["cache"]

    format_version: int = FORMAT_VERSION

    vocab_size: int = 1024
    hidden_size: int = 128
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    max_position_embeddings: int = 128
    window_step: int = 1  # tokens that `generate` drops at once from a full window; 1 is the tutorials' rule
    head_dim: int = DERIVED  # hidden_size / num_attention_heads
    num_key_value_heads: int = DERIVED  # num_attention_heads
    intermediate_size: int = DERIVED  # 4 x hidden_size; 0 leaves out the MLP

    norm_type: str = "layer"
    norm_placement: str = "pre"
    embedding_norm: bool = False
    final_norm: bool = True
    qk_norm: bool = False  # on each head's queries and keys, before they are rotated
    rms_norm_eps: float = 1e-5  # Llama's name, used for both kinds of norm
    final_norm_eps: float = DERIVED  # rms_norm_eps

    position_embedding_type: str = "rotary"
    rope_parameters: dict[str, Any] = DERIVED  # {"rope_type": "default", "rope_theta": 10000.0}
    partial_rotary_factor: float = 1.0  # the share of each head's features that is rotated
    embedding_scale: float = 4.0  # a tied table learns faster when its inputs are large; tuned on Shakespeare
    attention_scale: float = DERIVED  # head_dim ** -0.5

    hidden_act: str = "relu2"
    gated_mlp: bool = False

    attention_bias: bool = False  # on queries, keys and values
    attention_out_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    lm_head_bias: bool = False
    tie_word_embeddings: bool = True

    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    embedding_dropout: float = 0.0
    classifier_dropout: float = 0.1  # before the token classification head, as in stock decoders

    initializer_range: float = DERIVED  # 0.6 / hidden_size ** 0.5, tuned on Shakespeare
    scale_residual_init: bool = True  # start layers that write to the residual stream (2 x layers) ** 0.5 smaller

    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        """Build a preset with any of its fields overridden. Derived sizes follow the overrides unless given."""
        if name not in PRESETS:
            raise ValueError(f"preset={name!r} is unknown. Choose one of: {', '.join(PRESETS)}.")
        known = [field.name for field in dataclasses.fields(cls)] + list(_BASE_KEYWORDS)
        for key in overrides:
            if key not in known:
                nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
                raise ValueError(f"{key!r} is not a field of TinyGPTConfig. The nearest one is {nearest!r}.")

        fields = PRESETS[name] | overrides
        width, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
        # Sizes that are not positive integers are left for the constructor to report.
        if name.startswith("lecture") and isinstance(width, int) and isinstance(heads, int) and min(width, heads) > 0:
            if fields.get("attention_scale") is None:
                fields["attention_scale"] = width**-0.5
            if name == "lecture" and heads <= width and fields.get("head_dim") is None:
                fields["head_dim"] = width // heads
        if name == "gpt2" and fields["vocab_size"] == PRESETS["gpt2"]["vocab_size"]:
            fields = {"bos_token_id": 50256, "eos_token_id": 50256} | fields
        return cls(**fields)

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_sizes(("format_version",))
        readable = f"at most {FORMAT_VERSION} for this release. Upgrade hf-tinygpt"
        self._require("format_version", self.format_version <= FORMAT_VERSION, readable)
        self._derive_fields()
        kwargs["auto_map"] = (kwargs.get("auto_map") or {}) | AUTO_MAP
        super().__post_init__(**kwargs)
        if self.rope_parameters.get("partial_rotary_factor") == self.partial_rotary_factor:
            del self.rope_parameters["partial_rotary_factor"]  # Transformers' copy of the field, which could go stale
        self.check_switches()
        if self.head_dim % 2:  # so positions are not rotary; Transformers would refuse to save unused parameters too
            self.rope_parameters = DERIVED
        # A saved config must open even if Trainer copied in an id from a tokenizer that outgrew the model.
        if self.transformers_version is None:
            for name in TOKEN_ID_FIELDS:
                self._require(name, self.holds_token(getattr(self, name)), f"an id below vocab_size={self.vocab_size}")

    def check_switches(self) -> None:
        """Raise a `ValueError` that names the field if these values cannot make a model."""
        self._check_sizes((*_GIVEN_SIZES, "head_dim", "num_key_value_heads"))
        self._require("intermediate_size", _is_integer(size := self.intermediate_size) and size >= 0, "0 or more")
        self.check_window_step()
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        for name in _SCALES:
            value = getattr(self, name)
            self._require(name, _is_number(value) and value > 0, "a positive number")
        for name in _DROPOUTS:
            value = getattr(self, name)
            self._require(name, _is_number(value) and 0 <= value < 1, "at least 0 and below 1")
        for field in dataclasses.fields(TinyGPTConfig):
            if field.type is bool:
                self._require(field.name, isinstance(getattr(self, field.name), bool), "True or False")

        heads, groups = self.num_attention_heads, self.num_key_value_heads
        self._require("num_key_value_heads", heads % groups == 0, f"a divisor of num_attention_heads={heads}")
        self._require("norm_bias", not (self.norm_bias and self.norm_type == "rms"), "False when norm_type='rms'")
        if self.position_embedding_type == "rotary":
            self._require("head_dim", self.head_dim % 2 == 0, "even for rotary positions")
            share, rope = self.partial_rotary_factor, self.rope_parameters
            pairs = _is_number(share) and 2 <= self.head_dim * share <= self.head_dim and self.rotary_dim % 2 == 0
            self._require("partial_rotary_factor", pairs, f"a share of head_dim={self.head_dim} that is an even number")
            theta = rope.get("rope_theta", 0)
            is_plain = _is_number(theta) and theta > 0 and rope == {"rope_type": "default", "rope_theta": theta}
            self._require("rope_parameters", is_plain, "{'rope_type': 'default', 'rope_theta': a positive number}")

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    def check_window_step(self) -> None:
        step, window = self.window_step, self.max_position_embeddings
        self._require("window_step", _is_integer(step) and 1 <= step <= window, f"from 1 to the window, {window}")

    def _derive_fields(self) -> None:
        self._check_sizes(_GIVEN_SIZES)
        self._require("rope_parameters", isinstance(self.rope_parameters, dict | None), "a dict")
        if self.head_dim is None:
            multiple = f"a multiple of num_attention_heads={self.num_attention_heads}, unless head_dim is given"
            self._require("hidden_size", self.hidden_size % self.num_attention_heads == 0, multiple)
            self.head_dim = self.hidden_size // self.num_attention_heads
        self._check_sizes(("head_dim",))
        derived = {
            "num_key_value_heads": self.num_attention_heads,
            "intermediate_size": 4 * self.hidden_size,
            "attention_scale": self.head_dim**-0.5,
            "final_norm_eps": self.rms_norm_eps,
            "initializer_range": 0.6 * self.hidden_size**-0.5,
        }
        for name, value in derived.items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def _check_sizes(self, names: tuple[str, ...]) -> None:
        for name in names:
            value = getattr(self, name)
            self._require(name, _is_integer(value) and value > 0, "a positive integer")

    def holds_token(self, token_id: int | list[int] | None) -> bool:
        """Whether a token id field's value is unset or inside the vocabulary."""
        ids = token_id if isinstance(token_id, list) else [token_id]
        return all(i is None or (_is_integer(i) and 0 <= i < self.vocab_size) for i in ids)

    def _require(self, name: str, holds: bool, expectation: str) -> None:
        if not holds:
            raise ValueError(f"{name}={getattr(self, name)!r} is not possible: it must be {expectation}.")


# Makes `save_pretrained` copy this file, however the class was imported.
TinyGPTConfig.register_for_auto_class()
