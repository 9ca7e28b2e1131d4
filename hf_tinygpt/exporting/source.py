"""The model to export, with its tokenizer, its settings and what its card says."""

import contextlib
import copy
import gc
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from safetensors import SafetensorError
from transformers import GenerationConfig, GPT2LMHeadModel, PreTrainedModel, PreTrainedTokenizerBase

from ..data.chat_format import ChatFormat
from ..data.conversations import Message
from ..data.tokenizer import embedding_rows, load_tokenizer
from ..inference.loading import ModelSource, check_ids_fit, load_model, spare_rows
from ..model.configuration_tinygpt import TOKEN_ID_FIELDS, TinyGPTConfig, fits_digest
from ..model.hub_tinygpt import TEMPLATE, weights_digest
from ..model.modeling_tinygpt import TinyGPTForCausalLM
from ..publishing.card import CardFacts, literal, public_name
from ..publishing.edits import read_card
from ..publishing.sources import model_folder, tokenizer_files
from ..runtime.errors import InputError
from ..runtime.terminal import say
from .architectures import GPT2, stock_fields
from .fields import check_fields
from .options import ExportOptions
from .weights import Weights, assemble, gathered, is_layer_matrix

STOCK_TOP_K = 50  # what a stock class takes when none is set
CARRIED_SECTIONS = ("Data", "Results", "Import")
OWN_METADATA = ("library_name", "pipeline_tag", "tags", "model-index")  # an export's card does not carry these over
MOST_NEW_TOKENS = 200  # in the commands that an export prints
COLLECT_ABOVE_PARAMETERS = 2_500_000  # garbage collection takes longer than a small export


@dataclass
class Source:
    options: ExportOptions
    model: PreTrainedModel  # until the export is written
    config: TinyGPTConfig
    tokenizer: PreTrainedTokenizerBase | None
    settings: GenerationConfig
    card: CardFacts
    name: str  # with no path

    @property
    def window(self) -> int:
        return self.config.max_position_embeddings

    def notes(self, *others: str) -> list[str]:
        """What the target does differently: the notes that any format needs, then its own."""
        return ["It has no tokenizer, so it takes and gives token ids."] * (self.tokenizer is None) + list(others)

    def weights(self) -> Weights:
        """The model's own tensors under our names, with no copy made."""
        model = self.model
        weights = assemble(type(model), model.config, model.state_dict()).state_dict()  # refuses altered modules
        if isinstance(model, TinyGPTForCausalLM):
            return dict(weights)
        weights = gathered(self.config, GPT2.names, weights.__getitem__)
        return {key: tensor.T if is_layer_matrix(key) else tensor for key, tensor in weights.items()}

    @contextlib.contextmanager
    def writing(self, title: str) -> Iterator[None]:
        """Announce the export, explain a failed write, and then free the model: the check loads a copy of its own."""
        say(f"Writing {title}, and checking it.")
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"--out {self.options.out} could not be written: {error}. Free some disk space, or choose another."
            ) from error
        is_large = self.model.num_parameters() > COLLECT_ABOVE_PARAMETERS
        del self.model
        if is_large:
            gc.collect()  # a model has cycles, so nothing else would free it

    def example_prompt(self) -> tuple[str, list[int]]:
        """A word that the tokenizer can encode, and its ids. Without a tokenizer, one id."""
        if (tokenizer := self.tokenizer) is None:
            return "", [self.settings.bos_token_id or 0]
        vocabulary = tokenizer.get_vocab()
        ids = sorted(index for token, index in vocabulary.items() if not token.startswith("<0x"))
        texts = [text.strip() for text in tokenizer.batch_decode([[index] for index in ids[:: 1 + len(ids) // 1000]])]
        words = [text for text in texts if text.isalpha()] or [text for text in texts if text] or [" "]
        word = words[len(words) // 2]
        if word.isascii() and set("The") <= vocabulary.keys() and self.window > len("The") + 1:
            word = "The"
        return word, list(tokenizer.encode(word, verbose=False))

    def example_message(self) -> tuple[str, list[int]] | None:
        """For a chat model: a user's message and the ids of its whole prompt, if they leave room for a reply."""
        if self.tokenizer is None or not self.tokenizer.chat_template:
            return None
        message = "Hello"
        try:
            ids = ChatFormat(self.tokenizer).prompt_ids([Message("user", message)])
        except Exception:  # the template wants another kind of conversation, or the tokenizer lacks a character
            return None
        return (message, ids) if len(ids) < self.window else None

    def new_tokens(self, prompt: list[int]) -> int:
        """How many tokens an example asks for, so that it ends inside the window."""
        return max(1, min(MOST_NEW_TOKENS, self.window - len(prompt)))


def open_source(given: ModelSource, tokenizer: PreTrainedTokenizerBase | None, options: ExportOptions) -> Source:
    """Load the model in float32 on the CPU. A model given as an object is not changed."""
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"tokenizer= is a {type(tokenizer).__name__}; it must be a Transformers tokenizer.")
    if isinstance(given, str | os.PathLike):
        name = os.path.expanduser(given)
        folder = model_folder(name, HfApi())
        has_weights = os.path.exists(name) or any(folder.glob("*.safetensors"))  # a repo may have older kinds only
        model, card = load_model(str(folder) if has_weights else name, torch.device("cpu")), _carried_card(folder, name)
        _check_class(model, *model.config.architectures or ())
        if tokenizer is None and (files := tokenizer_files(folder, name)):
            tokenizer = load_tokenizer(str(folder))
            if TEMPLATE not in files and (folder / TEMPLATE).exists():
                tokenizer.chat_template = None
    else:
        model, card = given, CardFacts(origin="It was exported from a model in memory by hf_tinygpt.")
        _check_class(model)
        name = model.name_or_path or ""
    if tokenizer is not None:
        check_ids_fit(model, embedding_rows(tokenizer) - 1)
        if not fits_digest(tokenizer.get_vocab(), getattr(model, "tokenizer_digest", None)):
            say("Warning: the tokenizer given is not the one that this model was saved with.")
    config = copy.deepcopy(model.config) if isinstance(model, TinyGPTForCausalLM) else _gpt2_switches(model.config)
    check_fields(config, "onnx" if options.format == "html" else options.format)  # a page runs that graph
    settings = _settings(model, tokenizer)
    if any(weight.dtype != torch.float32 or not weight.is_cpu for weight in model.parameters()):
        model = assemble(type(model), model.config, model.state_dict())
    return Source(options, model, config, tokenizer, settings, card, public_name(name) if name else "model")


def _check_class(model: Any, *saved_as: str) -> None:
    if hasattr(model, "merge_and_unload"):
        raise InputError("This model has adapters beside its weights. Export model.merge_and_unload().")
    if classifiers := [name for name in (type(model).__name__, *saved_as) if name.endswith("Classification")]:
        raise InputError(f"This model is a {classifiers[0]}. Only a model that predicts the next token is exported.")
    if isinstance(model, TinyGPTForCausalLM | GPT2LMHeadModel):
        return
    advice = "Give a folder, a Hub id or a TinyGPTForCausalLM."
    if isinstance(model, PreTrainedModel) and type(model).__module__.startswith("transformers."):
        advice = (
            "It is a stock class already, so it runs without this package. llama.cpp's convert_hf_to_gguf.py and "
            "Optimum convert such models."
        )
    raise InputError(f"Only our own models and GPT-2 are exported, and this is a {type(model).__name__}. {advice}")


def _gpt2_switches(stock: Any) -> TinyGPTConfig:
    for name in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if getattr(stock, name):
            raise InputError(f"This GPT-2 has {name}=True, which no exporter here holds. Use it as the class it is.")
    fields = {ours: getattr(stock, theirs) for theirs, ours in stock_fields(type(stock)()).items()}
    ids = {name: fields.pop(name) for name in TOKEN_ID_FIELDS}
    config = TinyGPTConfig.from_preset("gpt2", **fields, attention_scale=None if stock.scale_attn_weights else 1.0)
    # GPT-2's config names token 50256 by default, however small its vocabulary.
    config.update({name: value if config.holds_token(value) else None for name, value in ids.items()})
    return config


def _settings(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> GenerationConfig:
    """The model's generation settings, with this package's defaults written out."""
    settings = copy.deepcopy(model.generation_config)
    if settings.do_sample and settings.top_k is None:
        settings.top_k = 0 if isinstance(model, TinyGPTForCausalLM) else STOCK_TOP_K
    if tokenizer is not None and (spare := spare_rows(model, tokenizer)):
        settings.suppress_tokens = sorted({*(settings.suppress_tokens or ()), *spare})
    # No export slides its window. A total length fits it whatever the prompt, which a number of new tokens cannot.
    window = model.config.max_position_embeddings
    if (settings.max_new_tokens or window) > window // 2:
        settings.max_length, settings.max_new_tokens = min(settings.max_length or window, window), None
    vars(settings)["_from_model_config"] = False  # or loading would derive the settings from the config again
    try:
        settings.validate(strict=True)
    except ValueError as error:
        raise InputError(f"The model's generation settings cannot be saved. Correct them first. {error}") from error
    return settings


def _carried_card(folder: Path, name: str) -> CardFacts:
    """The source card's metadata, and its origin and results too if the card describes these weights."""
    origin = f"It was exported from {literal(public_name(name))} by hf_tinygpt."
    card, sections = read_card(folder), dict[str, list[str]]()
    if card.weights == weights_digest(folder):
        if earlier := re.search(r"^A causal language model .*? tokens\. (.*)", card.text, re.MULTILINE):
            origin = f"{earlier[1]} {origin}"
        for heading, body in re.findall(r"^## ([^\n]*)\n(.*?)(?=^#|\Z)", card.text, re.MULTILINE | re.DOTALL):
            if heading in CARRIED_SECTIONS and (points := re.findall(r"^- (.*)", body, re.MULTILINE)):
                sections.setdefault(heading, points)
    metadata = {key: value for key, value in card.metadata.items() if key not in OWN_METADATA}
    return CardFacts(origin, sections, license=metadata.pop("license", None), metadata=metadata)
