"""A run's `TinyGPTConfig`: the preset, under the `--config` file, under `--set` and the size options."""

import copy
import math
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...data.read.reading import read_json
from ...data.tokenizer import embedding_rows, start_token_id
from ...model.configuration_tinygpt import TOKEN_ID_FIELDS, TinyGPTConfig
from ...runtime.errors import InputError
from ...runtime.options import flag
from ..options import TrainOptions

MAX_PARAMETERS = 1_000_000_000  # far above GPT-2's 124M; it catches a slip before memory runs out
# `generate` then sees three quarters of the window at least. The tutorials' presets keep the tutorials' rule.
STEPS_IN_WINDOW, SHORTEST_STEPPED_WINDOW = 4, 32
FIELD_OF_OPTION = {
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "vocab_size": "vocab_size",
}
_FOLLOW_WIDTH_AND_HEADS = ("head_dim", "num_key_value_heads", "intermediate_size", "attention_scale")
# What a saved config.json says about that model's files and tokenizer, which a new run has its own of.
_NOT_SWITCHES = {"model_type", "architectures", "auto_map", "transformers_version", "dtype", "tokenizer_digest"}
_NOT_SWITCHES |= {*TOKEN_ID_FIELDS}
# Sizes that suit any other field's value.
_ROOMY = {"num_attention_heads": math.factorial(16), "head_dim": 2**10 * 3 * 5**3, "max_position_embeddings": 2**16}


def read_switches(options: TrainOptions) -> tuple[TrainOptions, dict[str, Any]]:
    """The options with the sizes from `--config` and `--set` filled in, and the other fields of those two."""
    in_file, given = read_config_file(options), options.set or {}
    # A dict may be a whole saved config too. Fields that were named one by one are never passed over.
    saved, asked = (in_file | given, {}) if "model_type" in given else (in_file, given)
    _check_agreement(options, saved, asked)
    window = options.context or asked.get("max_position_embeddings")
    if (
        "model_type" in saved
        and window not in (None, saved.get("max_position_embeddings"))
        and saved.get("window_step", 1) != 1
    ):
        del saved["window_step"]  # it was made for the saved model's window
    if options.tokenizer != "bpe":
        saved.pop("vocab_size", None)
    switches = {name: value for name, value in (saved | asked).items() if name not in _NOT_SWITCHES}
    sizes = {option: switches.pop(field) for option, field in FIELD_OF_OPTION.items() if field in switches}
    try:
        _check_each_switch(switches)
        return (TrainOptions.from_keywords(sizes | options.given()) if sizes else options), switches
    except InputError as error:
        raise InputError(f"In {_source(options)}: {error}") from error


def read_config_file(options: TrainOptions) -> dict[str, Any]:
    fields = read_json(Path(options.config), f"--config {options.config}") if options.config else {}
    if not isinstance(fields, dict):
        raise InputError(f'--config {options.config} must hold one JSON object, such as {{"hidden_act": "gelu"}}.')
    return fields


def _source(options: TrainOptions) -> str:
    return " and ".join([f"--config {options.config}"] * bool(options.config) + ["--set"] * bool(options.set))


def _check_each_switch(switches: dict[str, Any]) -> None:
    """Refuse a name or a value that no model could have. Whether they fit together is known only with the sizes."""
    for name, value in switches.items():
        positions = "learned" if name == "head_dim" else "rotary"
        try:
            TinyGPTConfig.from_preset(
                "modern", **_ROOMY | {"position_embedding_type": positions, name: copy.deepcopy(value)}
            )
        except Exception as error:  # Transformers' own checks of a config do not raise ValueError
            raise InputError(str(error)) from error


def _check_agreement(options: TrainOptions, saved: dict[str, Any], asked: dict[str, Any]) -> None:
    """Refuse what would silently give another model than the options ask for, or work only for some chosen sizes."""
    source, fields = _source(options), saved | asked
    if ignored := sorted(_NOT_SWITCHES & asked.keys()):
        raise InputError(f"--set {ignored[0]} would do nothing: a run takes that from its tokenizer or its files.")
    for option, field in FIELD_OF_OPTION.items():
        if field in asked and getattr(options, option) not in (None, asked[field]):
            raise InputError(f"{flag(option)} and --set {field} are the same size, and differ. Give one of them.")
    if "model_type" in fields and options.preset != TrainOptions.preset:
        raise InputError(f"{source} is a whole saved config, so --preset {options.preset} would do nothing. Drop one.")
    dependent = [name for name in _FOLLOW_WIDTH_AND_HEADS if name in saved and name not in asked]
    for option in ("width", "heads"):
        field = FIELD_OF_OPTION[option]
        size, in_file = getattr(options, option) or asked.get(field), saved.get(field)
        if dependent and size and in_file and size != in_file:
            raise InputError(
                f"--{option} {size} differs from the {in_file} in {source}, and the file's {', '.join(dependent)} "
                f"would not follow. Remove those from the file, or leave --{option} out."
            )
    if "num_key_value_heads" in fields and not options.heads and "num_attention_heads" not in fields:
        raise InputError(f"{source} sets num_key_value_heads. Give --heads too, as a multiple of it.")


def is_modern(preset: str, fields: dict[str, Any]) -> bool:
    """A saved config of a tutorial's model comes with the default preset, and is told by its table of positions."""
    return preset == "modern" and fields.get("position_embedding_type", "rotary") == "rotary"


def build_config(sized: TrainOptions, switches: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> TinyGPTConfig:
    sizes = {field: getattr(sized, option) for option, field in FIELD_OF_OPTION.items()}
    tokenizer_fields = {
        "vocab_size": embedding_rows(tokenizer),
        "bos_token_id": start_token_id(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    stepped = is_modern(sized.preset, switches) and (sized.context or 0) >= SHORTEST_STEPPED_WINDOW
    window = {"window_step": (sized.context or 0) // STEPS_IN_WINDOW if stepped else 1}
    try:
        config = TinyGPTConfig.from_preset(sized.preset, **window | copy.deepcopy(switches) | sizes | tokenizer_fields)
    except Exception as error:  # Transformers' own checks of a config do not raise ValueError
        source = f" and {_source(sized)}" if switches else ""
        raise InputError(f"--width {sized.width}, --heads {sized.heads}{source} make no model: {error}") from error
    if (parameters := matrix_parameters(config)) > MAX_PARAMETERS:
        raise InputError(
            f"The model would have about {parameters / 1e6:,.0f}M parameters; the limit is "
            f"{MAX_PARAMETERS / 1e6:,.0f}M. Lower --width or --layers."
        )
    return config


def matrix_parameters(config: TinyGPTConfig) -> int:
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    mlp = (3 if config.gated_mlp else 2) * config.intermediate_size
    return config.hidden_size * (config.num_hidden_layers * (attention + mlp) + config.vocab_size)
