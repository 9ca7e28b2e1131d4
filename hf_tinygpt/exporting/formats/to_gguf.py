"""One GGUF file, for llama.cpp."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from gguf import Keys
from torch import Tensor

from ... import __version__
from ...model.configuration_tinygpt import TinyGPTConfig
from ...model.modeling_tinygpt import TinyGPTForCausalLM
from ...runtime.errors import InputError
from ...runtime.terminal import shell_command
from ..architectures import LLAMA_CPP, Architecture, choose, other_formats
from ..check import Check, Probe
from ..destination import SIGNATURE
from ..fields import share_of
from ..folding import Decoder
from ..result import ExportResult, bytes_at
from ..source import Source
from ..weights import assemble, gathered, renamed
from .gguf_vocabulary import Vocabulary

FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
SIZE_KEYS = {
    "max_position_embeddings": Keys.LLM.CONTEXT_LENGTH,
    "hidden_size": Keys.LLM.EMBEDDING_LENGTH,
    "intermediate_size": Keys.LLM.FEED_FORWARD_LENGTH,
    "num_hidden_layers": Keys.LLM.BLOCK_COUNT,
    "num_attention_heads": Keys.Attention.HEAD_COUNT,
    "num_key_value_heads": Keys.Attention.HEAD_COUNT_KV,
    "head_dim": Keys.Attention.KEY_LENGTH,
}
# The tensors that show each bias switch. A file has no key for them.
BIAS_TENSORS = {
    "attention_bias": {"blk.0.attn_qkv.bias", "blk.0.attn_q.bias"},
    "attention_out_bias": {"blk.0.attn_output.bias"},
    "mlp_bias": {"blk.0.ffn_up.bias"},
    "norm_bias": {"output_norm.bias"},
}


def write(source: Source, path: Path) -> ExportResult:
    config, out, precision = source.config, Path(source.options.out), source.options.precision
    architecture, is_exact = choose(LLAMA_CPP, config, "llama.cpp"), precision == "f32"
    if _has_relu(config) and not is_exact:
        raise InputError(
            f"llama.cpp holds hidden_act='relu' only through weights too large for --precision {precision}. "
            f"Use --precision f32, or {other_formats(config)}."
        )
    vocabulary, title = Vocabulary(source), f"a GGUF file ({architecture.name}, {precision.upper()})"
    kept = vocabulary.kept  # the file leaves out any other rows of the embedding
    with source.writing(title):
        if is_exact:
            probe = Probe.at_random(source.model, kept)
        else:
            probe = Probe.from_samples(source.model, kept, source.example_prompt()[1][0])
        _save(source, architecture, vocabulary, path)
    check = Check.of(probe.logits[..., :kept], probe.run(_read_model(path))[..., :kept], is_exact)

    beyond = "writes ever worse text" if "rotary" in architecture.allows["position_embedding_type"] else "aborts"
    notes = source.notes(
        f"llama.cpp does not stop at the window. Keep the prompt and -n within {source.window:,} tokens: past that, "
        f"it {beyond}."
    )
    if _has_relu(config):
        notes.append("Its ReLU needs float32 throughout. Run it on the CPU, and do not quantise the file.")
    notes, command = notes + vocabulary.notes, _command(source, vocabulary.unwanted)
    serving = shell_command(["llama-server", "-m", str(out), *["-dev", "none"] * _has_relu(config)])
    return ExportResult(out, "gguf", title, bytes_at(path), "read back from the file", check, notes, command, serving)


def _has_relu(config: TinyGPTConfig) -> bool:
    return config.hidden_act == "relu" and config.intermediate_size > 0


def _save(source: Source, architecture: Architecture, vocabulary: Vocabulary, path: Path) -> None:
    decoder = Decoder(source.config, source.weights())
    decoder.fit(architecture)
    decoder.resize_vocabulary(vocabulary.kept, len(vocabulary.tokens) - vocabulary.kept)
    if _has_relu(source.config):
        decoder.relu_through_gelu()
    if architecture.name in ("nemotron", "stablelm"):  # their graphs have no tied head
        decoder.untie()

    gguf_name = _name_translator(architecture.name, decoder.config)
    with contextlib.closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        _describe(writer, source, decoder.config)
        vocabulary.add_to(writer)
        for stock_name, tensor in renamed(decoder.weights, decoder.config, architecture.names):
            kind = _type_of(name := gguf_name(stock_name), tensor, source.options.precision)
            with np.errstate(over="ignore", invalid="ignore"):  # the check refuses what overflowed
                writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _type_of(name: str, tensor: Tensor, precision: str) -> TensorType:
    if precision == "f32" or tensor.ndim == 1 or name.startswith("position_embd"):  # llama.cpp needs these in F32
        return TensorType.F32
    fills_blocks = tensor.shape[1] % gguf.GGML_QUANT_SIZES[TensorType.Q8_0][0] == 0
    return TensorType.Q8_0 if precision == "q8_0" and fills_blocks else TensorType.F16


def _describe(writer: gguf.GGUFWriter, source: Source, config: TinyGPTConfig) -> None:
    settings, card = source.settings, source.card
    writer.add_string(f"{SIGNATURE}.version", __version__)  # first, where `destination` looks for it
    writer.add_name(Path(source.options.out).stem.encode(errors="replace").decode())
    writer.add_description("\n".join([card.origin, *(line for lines in card.sections.values() for line in lines)]))
    if card.license:
        writer.add_license(card.license if isinstance(card.license, str) else ", ".join(map(str, card.license)))
    writer.add_file_type(FILE_TYPES[source.options.precision])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    for name, key in SIZE_KEYS.items():
        writer.add_uint32(key.format(arch=writer.arch), getattr(config, name))
    writer.add_value_length(config.head_dim)
    (writer.add_layer_norm_rms_eps if config.norm_type == "rms" else writer.add_layer_norm_eps)(config.rms_norm_eps)
    if config.position_embedding_type == "rotary":
        writer.add_rope_dimension_count(config.rotary_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    # All four, since llama.cpp's own defaults cut off the unlikely tokens.
    writer.add_sampling_temp((settings.temperature or 1.0) if settings.do_sample else 0.0)
    writer.add_sampling_top_k(settings.top_k or 0)
    writer.add_sampling_top_p(settings.top_p or 1.0)
    writer.add_sampling_min_p(settings.min_p or 0.0)
    if settings.repetition_penalty:
        writer.add_sampling_penalty_repeat(settings.repetition_penalty)
        writer.add_sampling_penalty_last_n(config.max_position_embeddings)


def _command(source: Source, unwanted_tokens: list[int]) -> str:
    """A shell command that runs the file inside its window."""
    message = source.example_message()
    text, ids = message or source.example_prompt()
    words = ["llama-completion", "-m", str(Path(source.options.out))]
    words += ["--jinja", "-cnv", "-st"] if message else ["-no-cnv"]
    words += ["-p", text, "-n", str(source.new_tokens(ids))]
    for token in unwanted_tokens:
        words += ["-l", f"{token}-inf"]
    if source.options.precision == "f32":  # by default, attention is rounded to 16 bits
        words += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    return shell_command(words + ["-dev", "none"] * _has_relu(source.config))


def _name_translator(architecture: str, config: TinyGPTConfig) -> Callable[[str], str]:
    """A function from a tensor's name in Transformers to its name in GGUF."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    return lambda name: names[name.rpartition(".")[0]] + "." + name.rpartition(".")[2]


def _read_config(file: gguf.GGUFReader, architecture: Architecture) -> TinyGPTConfig:
    """The switches that llama.cpp would run the file with. Nothing comes from the source, so a lost switch shows."""

    def value(key: str, default: Any = None) -> Any:
        field = file.get_field(key.format(arch=architecture.name))
        return default if field is None else field.contents()

    shapes = {tensor.name: tensor.shape for tensor in file.tensors}
    fields = {name: values[0] for name, values in architecture.allows.items()}  # those built into its graph
    fields |= {name: value(key) for name, key in SIZE_KEYS.items()}
    fields |= {name: bool(tensors & shapes.keys()) for name, tensors in BIAS_TENSORS.items()}
    return TinyGPTConfig(
        **fields,
        vocab_size=int(shapes["token_embd.weight"][1]),
        tie_word_embeddings="output.weight" not in shapes,
        rms_norm_eps=value(Keys.Attention.LAYERNORM_RMS_EPS, value(Keys.Attention.LAYERNORM_EPS)),
        rope_parameters={"rope_type": "default", "rope_theta": value(Keys.Rope.FREQ_BASE, 10000.0)},
        partial_rotary_factor=share_of(value(Keys.Rope.DIMENSION_COUNT, fields["head_dim"]), fields["head_dim"]),
        embedding_scale=1.0,
    )


def _read_model(path: Path) -> TinyGPTForCausalLM:
    """Our decoder, built from the file alone."""
    file = gguf.GGUFReader(path, "c")  # copy-on-write, because torch shares no memory that is read-only
    architecture = next(each for each in LLAMA_CPP if each.name == file.fields[Keys.General.ARCHITECTURE].contents())
    config, stored = _read_config(file, architecture), {tensor.name: tensor for tensor in file.tensors}
    gguf_name = _name_translator(architecture.name, config)

    def read(name: str) -> Tensor:
        with np.errstate(invalid="ignore"):
            values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        # Windows can neither move nor delete a file while a tensor maps it.
        return torch.from_numpy(values.copy() if sys.platform == "win32" else values)

    decoder = Decoder(config, gathered(config, architecture.names, lambda name: read(gguf_name(name))))
    if architecture.pairs_neighbours:
        decoder.reorder_rotary_pairs(to_neighbours=False)
    return assemble(TinyGPTForCausalLM, config, decoder.weights)
