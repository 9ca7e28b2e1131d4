"""Put the files in web/ and a model's data into one HTML page, for `inspect` or for the playground."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jinja2

from ..inference.loading import vocabulary_size, window_size
from ..runtime.terminal import printable

Kind = Literal["inspect", "playground"]
WEB = Path(__file__).with_name("web")
WORKER_FILES = ("model.js", "text.js", "sampling.js", "healing.js", "jobs.js")
_HEADER_BYTES = 256


def render_page(
    kind: Kind,
    name: str,
    facts: str,
    data: dict[str, Any],
    files: Mapping[str, bytes] | None = None,
    downloads: Sequence[str] = (),
) -> str:
    """The page holds `data` as JSON and `files` in base 64. Of the network, it may fetch only the `downloads`."""
    style, script = _joined("page.css"), _joined("views.js", f"{kind}.js")
    scripts = _source_hash(script)
    policy = ["default-src 'none'", "base-uri 'none'", "form-action 'none'", f"style-src {_source_hash(style)}"]
    if kind == "playground":  # its worker, and the libraries that it imports, are made from bytes in the page
        scripts += " blob: 'wasm-unsafe-eval'"
        data = data | {"worker": _joined(*(f"worker/{file}" for file in WORKER_FILES))}
    policy += [f"script-src {scripts}", *["connect-src " + " ".join(downloads)] * bool(downloads)]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(WEB), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template(f"{kind}.html").render(
        kind=kind,
        name=printable(name.encode(errors="backslashreplace").decode()),
        facts=facts,
        policy="; ".join(policy),
        style=style,
        script=script,
        data=data,
        files={key: base64.b64encode(content).decode() for key, content in (files or {}).items()},
    )


def is_page(file: Path, kind: Kind) -> bool:
    """Whether we wrote this file, as a page of that kind."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return f'<meta name="generator" content="hf_tinygpt {kind}">'.encode() in stream.read(_HEADER_BYTES)


def model_facts(model: Any) -> str:
    config, parameters = model.config.get_text_config(), model.num_parameters()
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    facts = [
        f"{parameters / 1e6:,.1f}M parameters" if parameters >= 1e6 else f"{parameters:,} parameters",
        f"{layers} layer{'s' * (layers > 1)} of {heads} head{'s' * (heads > 1)}",
        f"vocabulary {vocabulary_size(model):,}",
        f"window {window_size(model):,}",
    ]
    return " · ".join(facts)


def _joined(*names: str) -> str:
    return "\n".join((WEB / name).read_text(encoding="utf-8") for name in names)


def _source_hash(text: str) -> str:
    """By which the Content-Security-Policy allows this script or style, and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
