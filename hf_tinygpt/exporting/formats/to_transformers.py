"""A folder of a stock Transformers class."""

import json
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from ...inference.loading import load_model
from ...model.configuration_tinygpt import TinyGPTConfig
from ...model.hub_tinygpt import loading_example
from ...publishing.card import generating_example
from ...runtime.terminal import as_argument, shell_command
from ...storage.saving import save_model
from ..architectures import STOCK, Architecture, choose, stock_fields
from ..check import Check, Probe, check_saved_tokenizer
from ..folding import Decoder
from ..result import ExportResult, bytes_at
from ..source import STOCK_TOP_K, Source
from ..weights import Weights, assemble, is_layer_matrix, module_of, renamed

OPT_POSITION_OFFSET = 2


def write(source: Source, path: Path) -> ExportResult:
    architecture = choose(STOCK, source.config, "Transformers")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[architecture.name]]
    title, out = f"a stock {model_class.__name__}", Path(source.options.out)
    with source.writing(title):
        probe = Probe.at_random(source.model, source.config.vocab_size)
        fitted = _save(source, architecture, model_class, path)
    check_saved_tokenizer(path, source.tokenizer)
    check = Check.of(probe.logits, probe.run(load_model(str(path), torch.device("cpu"))))
    notes, program = _notes(source, fitted), usage(source, str(out))
    serving = None if source.tokenizer is None else shell_command(["transformers", "serve", as_argument(out)])
    checked_by = "loaded by Transformers"
    return ExportResult(out, "transformers", title, bytes_at(path), checked_by, check, notes, program, serving)


def _save(source: Source, architecture: Architecture, model_class: Any, path: Path) -> TinyGPTConfig:
    """Fold the weights into the architecture, and save them. Returns their switches."""
    decoder = Decoder(source.config, source.weights())
    decoder.fit(architecture)
    fitted = decoder.config
    if architecture.name != "stablelm" and (fitted.attention_bias or fitted.attention_out_bias):
        decoder.add_biases("attention_bias", "attention_out_bias")  # the others have one switch for both
    model = assemble(model_class, _stock_config(architecture.name, fitted), _stock_weights(decoder, architecture))
    model.generation_config = source.settings
    save_model(model, source.tokenizer, path)
    _add_older_names(path, model.config)
    return fitted


def _stock_weights(decoder: Decoder, architecture: Architecture) -> Weights:
    name, weights = architecture.name, decoder.weights
    for key, tensor in weights.items():
        if name == "gpt2" and is_layer_matrix(key):
            weights[key] = tensor.T.contiguous()
        elif name == "nemotron" and key.endswith("norm.weight"):
            weights[key] = tensor - 1
        elif name == "persimmon" and module_of(key) == "qkv_proj":  # head by head
            weights[key] = tensor.unflatten(0, (3, -1, decoder.config.head_dim)).transpose(0, 1).flatten(0, 2)
        elif name == "opt" and module_of(key) == "embed_positions":
            weights[key] = pad(tensor, (0, 0, OPT_POSITION_OFFSET, 0))
    stock = dict(renamed(weights, decoder.config, architecture.names))
    if name == "bert-generation":  # it stores the bias twice
        stock["lm_head.bias"] = stock["lm_head.decoder.bias"].clone()
    return stock


def _notes(source: Source, fitted: TinyGPTConfig) -> list[str]:
    ours = source.config
    beyond = "writes ever worse text" if fitted.position_embedding_type == "rotary" else "raises an error"
    notes = source.notes(
        f"The window does not slide. Keep the prompt and the new tokens within {source.window:,} tokens: past that, "
        f"this class {beyond}."
    )
    if ours.tie_word_embeddings and not fitted.tie_word_embeddings:
        notes.append("The head is no longer tied to the embedding, which matters only to further training.")
    if fitted.hidden_size != ours.hidden_size:
        notes.append(f"For this class to hold it, its width is {fitted.hidden_size}, up from {ours.hidden_size}.")
    if fitted.num_hidden_layers != ours.num_hidden_layers:
        notes.append("This class has no final norm, so one more layer, otherwise empty, does that work.")
    if not ours.intermediate_size:
        notes.append("This class has an MLP in each layer. Those are all zeros, and add nothing.")
    if ours.position_embedding_type == "none":
        notes.append("This class has positions. They act only through weights of zero, which training would change.")
    if not source.settings.do_sample and source.settings.top_k is None:
        notes.append(f"With do_sample=True, pass top_k=0 to draw from every token and not {STOCK_TOP_K}.")
    return notes


def usage(source: Source, name: str) -> str:
    """A Python program that runs the export inside its window."""
    message = source.example_message()
    text, ids = message or source.example_prompt()
    has_text, count = source.tokenizer is not None, source.new_tokens(ids)
    loading = loading_example(name, architecture="", with_tokenizer=has_text)
    if has_text:
        return f"{loading}\n{generating_example(bool(message), text, count)}"
    call = f"model.generate(torch.tensor([{ids}]), max_new_tokens={count})"
    return f"import torch\n{loading}\ntokens = {call}\nprint(tokens)"


def _add_older_names(folder: Path, config: PreTrainedConfig) -> None:
    """Add the names that Transformers 4 reads: it ignores `rope_parameters`, and lacks `TokenizersBackend`."""
    rope = getattr(config, "rope_parameters", None) or {}
    additions = {"config.json": {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}}
    for file in folder.glob("*config.json"):
        fields = json.loads(file.read_bytes()) | additions.get(file.name, {})
        if fields.get("tokenizer_class") == "TokenizersBackend":
            fields["tokenizer_class"] = "PreTrainedTokenizerFast"
        file.write_text(json.dumps(fields, indent=4, sort_keys=True) + "\n", encoding="utf-8")  # as `save_tokenizer`


def _stock_config(model_type: str, ours: TinyGPTConfig) -> PreTrainedConfig:
    names = stock_fields(AutoConfig.for_model(model_type))
    rotation = {
        "partial_rotary_factor": float(ours.partial_rotary_factor),
        "rope_parameters": dict(ours.rope_parameters or {}),
    }
    extras: dict[str, dict[str, Any]] = {
        "ernie4_5_moe": {"head_dim": ours.head_dim, "moe_layer_start_index": ours.num_hidden_layers},
        "apertus": {"head_dim": ours.head_dim},
        **dict.fromkeys(("nemotron", "stablelm", "persimmon"), rotation),
        "bert-generation": {"is_decoder": True},
        "opt": {"do_layer_norm_before": False},
    }
    fields = {theirs: getattr(ours, name) for theirs, name in names.items()} | extras.get(model_type, {})
    # Stock configs refuse an integer where they declare a float.
    fields |= {name: float(value) for name, value in fields.items() if "eps" in name}
    return AutoConfig.for_model(model_type, **fields)
