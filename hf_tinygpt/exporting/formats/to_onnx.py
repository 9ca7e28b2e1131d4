"""An ONNX graph of our own forward, with the inputs and outputs that Optimum and Transformers.js expect.

Shapes are as in modeling_tinygpt.py.
"""

import itertools
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from transformers import DynamicCache

from ... import __version__
from ...data.tokenizer import embedding_rows
from ...inference.loading import end_token_ids
from ...inspecting.recording import lens_logits, recording
from ...model.configuration_tinygpt import TOKEN_ID_FIELDS, TinyGPTConfig
from ...model.modeling_tinygpt import TinyGPTForCausalLM
from ...runtime.errors import InputError
from ...runtime.terminal import format_size, logging_errors_only
from ...storage.layout import ONNX_FILE
from ...storage.saving import save_tokenizer
from ..check import Check, Probe, check_saved_tokenizer
from ..destination import SIGNATURE, is_single_file
from ..result import ExportResult, bytes_at
from ..source import Source
from ..weights import assemble

OPSET = 18
LARGEST_WEIGHTS = 2_000_000_000  # bytes; a protobuf message ends at 2 GiB
IMPOSSIBLE = -1e9  # as a logit
TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
CHECKED_AT_ONCE = 128  # tokens; the graph gives every position's logits, which is much memory for a whole window


class CachedStep(nn.Module):
    """The model, with its cache as plain tensors: each layer's keys, then its values, as (B, G, S, D).

    With `end_token`, every position past the window predicts that token. Transformers.js's pipeline asks for 256 new
    tokens whatever the generation settings say, and nothing else would stop it at the window.
    """

    def __init__(self, model: TinyGPTForCausalLM, end_token: int | None = None) -> None:
        super().__init__()
        self.model, self.end_token = model, end_token

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor], kept: Any = 0
    ) -> tuple[Tensor, ...]:
        cache: Any = DynamicCache(config=self.model.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        last = self.model.config.max_position_embeddings - 1
        positions = position_ids if self.end_token is None else position_ids.clamp(max=last)
        inputs = (input_ids, attention_mask, positions, cache)
        logits = self.model(*inputs, use_cache=True, logits_to_keep=kept, return_dict=True).logits
        if self.end_token is not None:
            only_the_end = torch.where(torch.arange(logits.shape[-1]) == self.end_token, 0.0, IMPOSSIBLE)  # (V,)
            logits = torch.where(position_ids.unsqueeze(-1) > last, only_the_end, logits)
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


class WatchedStep(nn.Module):
    """The playground's step. It gives logits at the `kept` new tokens, and attention and the lens at the `watched`.

    Both are lists of indices. The page watches none while it writes, and so pays for neither.
    """

    def __init__(self, model: TinyGPTForCausalLM) -> None:
        super().__init__()
        self.step = CachedStep(model)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        past: list[Tensor],
        kept: Tensor,
        watched: Tensor,
    ) -> tuple[Tensor, ...]:
        with recording(self.step.model) as recorded:
            outputs = self.step(input_ids, attention_mask, position_ids, past, kept)
        attention = torch.cat([weights.index_select(2, watched) for weights in recorded.attention])  # (L, H, P, S)
        streams = torch.cat([stream.index_select(1, watched) for stream in recorded.streams])  # (L, P, C), of one row
        return *outputs, attention, lens_logits(self.step.model, streams)


def write(source: Source, path: Path) -> ExportResult:
    if (size := 4 * source.model.num_parameters()) > LARGEST_WEIGHTS:
        raise InputError(
            f"This model's weights take {format_size(size)}, and one ONNX file holds "
            f"{format_size(LARGEST_WEIGHTS)}. Use --format transformers or --format gguf."
        )
    is_folder = not is_single_file("onnx", out := Path(source.options.out))
    title = "an ONNX graph" + " in a folder for Transformers.js" * is_folder
    file = path / ONNX_FILE if is_folder else path
    end_token = next(iter(end_token_ids(source.settings)), None) if is_folder else None
    with source.writing(title):
        probe = Probe.at_random(source.model, source.config.vocab_size)
        save_graph(source, file, end_token)
        if is_folder:
            (path / "config.json").write_text(json.dumps(_runtime_config(source.config), indent=2) + "\n")
            source.settings.save_pretrained(path)
            if source.tokenizer is not None:
                save_tokenizer(source.tokenizer, path)
                check_saved_tokenizer(path, source.tokenizer)
    check = Check.of(probe.logits, run_graph(file, source.config, probe))

    if end_token is not None:
        beyond = "predicts the end of the text"
    elif source.config.position_embedding_type == "none":  # there is no table to run out of
        beyond = "raises no error, but is untrained,"
    else:
        beyond = "raises an error"
    notes = source.notes(
        f"The graph {beyond} past {source.window:,} positions. To go on, give it the last {source.window:,} tokens "
        "and an empty cache."
    )
    if not is_folder and source.tokenizer is not None:
        notes.append("The file holds no tokenizer. An --out that does not end in .onnx is a folder with one.")
    checked_by = "run by ONNX Runtime, with the cache"
    return ExportResult(out, "onnx", title, bytes_at(path), checked_by, check, notes, usage(source, str(out)))


def save_graph(source: Source, file: Path, end_token: int | None = None, watched: bool = False) -> None:
    # Eager attention is plain operators, with no branch on the mask or the length.
    model = assemble(TinyGPTForCausalLM, source.config, source.weights(), attn_implementation="eager")
    program = _trace(model, end_token, watched)
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, which names the user's folders
    program.model.producer_name, program.model.producer_version = SIGNATURE, __version__
    file.parent.mkdir(exist_ok=True)
    program.save(file, external_data=False)


def run_graph(file: Path, config: TinyGPTConfig, probe: Probe) -> Tensor:
    """The graph's logits for the probe, in several steps through the KV cache."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # The arena, prepacking and constant folding trade memory for speed, which one short run does not need.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantFolding"]
    )

    rows, length = probe.ids.shape
    names, outputs = [each.name for each in session.get_inputs()], ["logits", *_cache_names("present", config)]
    past = [tensor.numpy() for tensor in _blank_cache(config, rows, 0)]
    # A prompt, one token, then the rest: none of them the size that was traced.
    cuts = sorted({0, min(5, length), min(6, length), *range(0, length, CHECKED_AT_ONCE), length})
    compared = []
    for start, stop in itertools.pairwise(cuts):
        positions = np.tile(np.arange(start, stop, dtype=np.int64), (rows, 1))
        inputs = [probe.ids[:, start:stop].numpy(), np.ones((rows, stop), np.int64), positions, *past]
        if "watched" in names:
            inputs += [np.arange(stop - start, dtype=np.int64), np.zeros(0, np.int64)]
        logits, *past = session.run(outputs, dict(zip(names, inputs, strict=True)))
        wanted = probe.positions[(probe.positions >= start) & (probe.positions < stop)]
        compared.append(torch.from_numpy(logits)[:, wanted - start])
    return torch.cat(compared, dim=1)


def usage(source: Source, path: str) -> str:
    """A Python program that decodes greedily with the export, inside its window."""
    config, is_folder = source.config, not is_single_file("onnx", Path(source.options.out))
    word, ids = source.example_prompt()
    has_text = is_folder and source.tokenizer is not None
    graph_file = f"{path}/{ONNX_FILE}" if is_folder else path
    lines = ["import numpy as np, onnxruntime" + ", tokenizers" * has_text]
    lines.append(f"session = onnxruntime.InferenceSession({graph_file!r})")
    if has_text:
        lines.append(f"tokenizer = tokenizers.Tokenizer.from_file({path + '/tokenizer.json'!r})")
    shape = (1, config.num_key_value_heads, 0, config.head_dim)
    lines += [
        f"ids = {f'tokenizer.encode({word!r}).ids' if has_text else ids}",
        f"cache = [np.zeros({shape}, np.float32)] * {2 * config.num_hidden_layers}",
        f"for _ in range({source.new_tokens(ids)}):",
        "    new = range(cache[0].shape[2], len(ids))",
        "    inputs = [np.int64([row]) for row in (ids[new.start :], [1] * len(ids), new)] + cache",
        "    logits, *cache = session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs)})",
    ]
    rows = config.vocab_size if source.tokenizer is None else embedding_rows(source.tokenizer)
    if unwanted := [token for token in source.settings.suppress_tokens or () if token < rows]:
        lines.append(f"    logits[0, -1, {unwanted}] = -np.inf")
    lines.append(f"    ids.append(int(logits[0, -1{f', :{rows}' * (rows < config.vocab_size)}].argmax()))")
    if ends := end_token_ids(source.settings):
        lines.append(f"    if ids[-1] in {ends}:\n        break")
    return "\n".join([*lines, "print(tokenizer.decode(ids))" if has_text else "print(ids)"])


def _cache_names(prefix: str, config: TinyGPTConfig) -> list[str]:
    return [f"{prefix}.{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]


def _blank_cache(config: TinyGPTConfig, rows: int, length: int) -> list[Tensor]:
    shape = (rows, config.num_key_value_heads, length, config.head_dim)
    return [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]


def _trace(model: TinyGPTForCausalLM, end_token: int | None, watched: bool) -> Any:
    # Tracing treats sizes of 0 or 1, and equal sizes, as constants. It reads no tensor's values.
    rows, new, cached = 2, 8, 3
    ids = torch.zeros(rows, new, dtype=torch.long)
    past = _blank_cache(model.config, rows, cached)
    per_token = {0: "batch_size", 1: "sequence_length"}
    mask_axes = {0: "batch_size", 1: "total_sequence_length"}
    indices = {"kept": torch.arange(4), "watched": torch.arange(5)} if watched else {}
    # PyTorch warns about torchvision's absence, axes that share a name, and its own deprecated call.
    with logging_errors_only("torch.onnx._internal.exporter._registration"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "# The axis name", UserWarning)
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`", FutureWarning)
        return torch.onnx.export(
            (WatchedStep(model) if watched else CachedStep(model, end_token)).eval(),
            (ids, torch.ones(rows, cached + new, dtype=torch.long), ids.clone(), past, *indices.values()),
            input_names=[*TOKEN_INPUTS, *_cache_names("past_key_values", model.config), *indices],
            output_names=["logits", *_cache_names("present", model.config), *["attention", "lens"] * watched],
            dynamic_shapes=(
                per_token,
                mask_axes,
                per_token,
                [{0: "batch_size", 2: "past_sequence_length"}] * len(past),
                *({0: f"{name}_length"} for name in indices),
            ),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )


def _runtime_config(config: TinyGPTConfig) -> dict[str, Any]:
    """The folder's config.json. It says Llama, because runtimes lay out the inputs by a type that they know."""
    sizes = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings")
    return {
        "model_type": "llama",
        "hidden_size": config.num_attention_heads * config.head_dim,  # some derive the head size from this
        **{name: getattr(config, name) for name in ("vocab_size", *sizes, *TOKEN_ID_FIELDS)},
        "use_cache": True,
        "transformers.js_config": {"dtype": "fp32"},  # in a browser it would look for a quantised file
    }
