"""Open a model and its tokenizer from a folder or the Hub, running none of the code stored there."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from ..data.tokenizer import embedding_rows, load_tokenizer
from ..model.configuration_tinygpt import fits_digest
from ..runtime.devices import choose_device
from ..runtime.errors import InputError
from ..runtime.mps import is_large, mps_guards
from ..runtime.terminal import without_library_bars
from ..storage.reading import is_tokenizer_left_over, read_config

ModelSource = str | os.PathLike[str] | PreTrainedModel


def open_model(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase | None, device: str | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load whichever of the model and the tokenizer was not given as an object."""
    if isinstance(source, str | os.PathLike):
        name = os.path.expanduser(source)
        model = load_model(name, choose_device(device, lambda: is_large(name)))
        return model, _own_tokenizer(name, model) if tokenizer is None else tokenizer
    if tokenizer is None:
        raise InputError("A model given as an object needs its tokenizer too: pass tokenizer=.")
    if device is not None:
        raise InputError(f"device={device!r} applies to a model loaded by name. Move this one with model.to(...).")
    return source, tokenizer


def _own_tokenizer(name: str, model: PreTrainedModel) -> PreTrainedTokenizerBase:
    tokenizer = load_tokenizer(name)
    if digest := getattr(model.config, "tokenizer_digest", None):
        is_own = fits_digest(tokenizer.get_vocab(), digest)
    else:
        is_own = not (os.path.isdir(name) and is_tokenizer_left_over(Path(name)))
    if not is_own:
        raise InputError(foreign_tokenizer(name))
    return tokenizer


def foreign_tokenizer(name: str | Path) -> str:
    return (
        f"The tokenizer in {name} is another model's: these weights were saved over that one. Save their own tokenizer "
        "there. If you have retrained them with this one, also remove any tokenizer_digest from config.json."
    )


def check_has_config(folder: Path, name: str) -> None:
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} holds no model: it has no config.json. Give the --out folder of a finished run.")


def check_settings_files(folder: Path) -> None:
    """Name a damaged config.json or generation_config.json. Transformers passes over the second without a word."""
    kind, file = read_config(folder)["model_type"], folder / "config.json"
    try:
        if kind in CONFIG_MAPPING:
            CONFIG_MAPPING[kind].from_json_file(file)
        if (file := folder / "generation_config.json").exists():
            GenerationConfig.from_pretrained(folder)
    except Exception as error:  # their checks raise errors of many kinds
        raise InputError(f"{file} could not be loaded: {' '.join(str(error).split())}") from error


def _settings_folder(name: str) -> Path | None:
    """The folder itself, or where a Hub model's settings are cached. What fails here is reported by loading."""
    if os.path.isdir(name):
        return Path(name)
    folder = None
    with contextlib.suppress(OSError, ValueError):
        folder = Path(cached_file(name, "config.json") or "").parent
        cached_file(name, "generation_config.json")
    return folder


def load_model(name: str, device: torch.device) -> Any:
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file. Give the folder that holds the model's config.json.")
    if path.is_dir():
        check_has_config(path, name)
    if folder := _settings_folder(name):
        check_settings_files(folder)
    try:
        with without_library_bars():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name,
                trust_remote_code=False,
                output_loading_info=True,
                dtype=torch.float32 if device.type == "cpu" else "auto",  # half precision is slow on most CPUs
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        problem = "could not be loaded" if path.is_dir() else "is not a folder, and could not be loaded from the Hub"
        raise InputError(f"The model {name} {problem}: {str(error).splitlines()[0]}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model {name} lacks {len(missing)} of its weights, such as {missing[0]}. Save it again.")
    if os.name == "nt":  # there a file cannot be replaced while tensors are mapped from it
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return model.to(device)


def check_ids_fit(model: PreTrainedModel, largest_id: int) -> None:
    rows = vocabulary_size(model)
    if largest_id >= rows:
        raise InputError(
            f"The tokenizer gives id {largest_id}, but the model has only {rows} tokens. "
            "Use the tokenizer that the model was trained with."
        )


def vocabulary_size(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def spare_rows(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> range:
    """The embedding's rows that no token has."""
    return range(embedding_rows(tokenizer), vocabulary_size(model))


def end_token_ids(settings: Any) -> list[int]:
    """The end tokens of a config or a generation config, which holds none, one or several."""
    ends = getattr(settings, "eos_token_id", None)
    if ends is None:
        return []
    return ends if isinstance(ends, list) else [ends]


def window_size(model: PreTrainedModel) -> float:
    """The most tokens that the model sees at once; infinite where its config sets no limit."""
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return window if window and window > 0 else math.inf


@contextlib.contextmanager
def inference(model: PreTrainedModel) -> Iterator[None]:
    """Turn off dropout and gradients, guard attention on MPS, and hand the model back in the mode it came in."""
    modes = {module: module.training for module in model.modules()}  # a user may have set some apart
    try:
        with torch.no_grad(), mps_guards(model):
            model.eval()
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def check_causal(model: PreTrainedModel) -> None:
    """Refuse a model that sees later tokens. The Auto class also opens encoders such as BERT, which do."""
    last = vocabulary_size(model) - 1
    probe = torch.tensor([[last // 2, last // 3], [last // 2, last]], device=model.device)
    with inference(model):
        first, second = model(input_ids=probe, use_cache=False)[0][:, 0]
    if (first - second).abs().max() > max(1e-4, 8 * torch.finfo(model.dtype).eps) * first.abs().max():
        raise InputError(
            f"This {model.config.model_type} model looks at later tokens, so it cannot predict the next one. "
            "Give a causal language model."
        )
