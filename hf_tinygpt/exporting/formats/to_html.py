"""The playground: one web page that holds our ONNX graph and the tokenizer, and runs them in the browser."""

import gzip
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ...data.tokenizer import start_token_id
from ...inference.loading import end_token_ids
from ...inspecting.page import model_facts, render_page
from ...runtime.errors import InputError
from ...runtime.terminal import format_size
from ..check import Check, Probe
from ..result import ExportResult, bytes_at
from ..source import Source
from .to_onnx import run_graph, save_graph
from .web_runtime import CDN, LIBRARIES, VERSIONS
from .web_tokenizer import describe_tokenizer

LARGEST_WEIGHTS = 200_000_000  # bytes. A browser holds several copies while it loads, and its strings end at 512 MB.
# The generation settings that the page follows, each with the value that has no effect; then some that it does not.
SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
UNFOLLOWED = (
    *("num_beams", "typical_p", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "bad_words_ids"),
    *("sequence_bias", "begin_suppress_tokens", "min_length", "min_new_tokens", "stop_strings"),
)


def write(source: Source, path: Path) -> ExportResult:
    tokenizer, config, runtime = source.tokenizer, source.config, source.options.runtime
    if (size := 4 * source.model.num_parameters()) > LARGEST_WEIGHTS:
        raise InputError(
            f"This model's weights take {format_size(size)}, and a page holds {format_size(LARGEST_WEIGHTS)} "
            f"({LARGEST_WEIGHTS // 4_000_000}M parameters). For a page about one text, use tinygpt inspect --out; "
            "for your own web app, --format onnx."
        )
    if tokenizer is None:
        raise InputError("A page needs a tokenizer, and this model has none. Save one beside it, or pass tokenizer=.")
    libraries = {key: each for key, each in LIBRARIES.items() if key != "jinja" or tokenizer.chat_template}
    files = {key: gzip.compress(each.read(Path(runtime)), 6, mtime=0) for key, each in libraries.items() if runtime}
    downloads = {key: {"url": each.url, "integrity": each.integrity} for key, each in libraries.items() if not runtime}
    start = source.settings.bos_token_id
    data = {
        "tokenizer": describe_tokenizer(tokenizer, config.vocab_size),
        "model": {
            "layers": config.num_hidden_layers,
            "heads": config.num_attention_heads,
            "keyValueHeads": config.num_key_value_heads,
            "headSize": config.head_dim,
            "window": source.window,
            "windowStep": config.window_step,
            "start": start_token_id(tokenizer) if start is None else start,
            "ends": end_token_ids(source.settings),
            "suppressed": source.settings.suppress_tokens or [],
        },
        "sampling": {name: _or(getattr(source.settings, name), default) for name, default in SAMPLING.items()},
        "prompt": source.example_prompt()[0],
        "libraries": list(libraries),
        "downloads": downloads,
        "credits": [f"{package} {VERSIONS[package]}" for package in {each.package: 0 for each in libraries.values()}],
    }
    facts = model_facts(source.model) + f" · licence {source.card.license}" * bool(source.card.license)

    with source.writing(title := "a web page that runs the model"):
        probe = Probe.at_random(source.model, config.vocab_size)
        save_graph(source, path, watched=True)  # the page then takes its place
        check = Check.of(probe.logits, run_graph(path, config, probe))
        files["graph"] = path.read_bytes()
        page = render_page("playground", source.name, facts, data, files, [each["url"] for each in downloads.values()])
        path.write_bytes(page.encode())

    out, notes = Path(source.options.out), _notes(source.settings, bool(runtime))
    checked_by = "its graph run by ONNX Runtime, with the cache"
    return ExportResult(out, "html", title, bytes_at(path), checked_by, check, notes, out.absolute().as_uri())


def _or(value: Any, default: float) -> Any:
    return default if value is None else value


def _notes(settings: GenerationConfig, has_runtime: bool) -> list[str]:
    notes = ["Anyone who has the page has the model's weights."]
    if not has_runtime:
        host = CDN.split("/")[2]
        notes.append(f"It downloads its runtime from {host}. For a page that needs no network, add --runtime DIR.")
    defaults = {"num_beams": 1, "typical_p": 1}
    if unfollowed := [name for name in UNFOLLOWED if getattr(settings, name) not in (None, [], defaults.get(name, 0))]:
        notes.append(f"The page does not follow these generation settings: {', '.join(unfollowed)}.")
    return notes
