"""`hf_tinygpt.export`: write a model for another program, and check what was written."""

import dataclasses
import gc
import importlib
import importlib.util
import os
from pathlib import Path
from types import ModuleType

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedTokenizerBase

from ..inference.loading import ModelSource
from ..publishing.card import library_versions, public_name
from ..runtime.errors import InputError
from ..runtime.telemetry import keep_onnx_runtime_quiet
from ..storage.folder import OutputFolder, check_name
from .destination import is_single_file, staged_file
from .options import FORMATS, ExportOptions
from .result import ExportResult
from .source import Source, open_source
from .weights import skeleton


def export(
    model: ModelSource,
    out: str | os.PathLike[str],
    *,
    format: str,
    precision: str = "f32",
    runtime: str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Write `model` to `out` so that it runs without this package. Nothing is left there unless its check passes.

    `model` is a folder, a Hub id, or a model object with its `tokenizer` if it has one. `format` is "transformers"
    (a folder), "gguf" (a file), "onnx" (a folder, or a file if `out` ends in .onnx) or "html" (a web page). GGUF alone
    has a choice of `precision`: "f32", "f16" or "q8_0". A page needs no network if `runtime` is a folder in which npm
    has installed its libraries. `overwrite` replaces only what this package wrote.
    """
    # An empty value is refused by name, where `None` would be taken for a default.
    keywords = {"out": out or "", "format": format or "", "precision": precision, "overwrite": overwrite}
    options = ExportOptions.from_keywords(keywords | {"runtime": runtime})
    path = Path(options.out)
    check_name(path)
    exporter = _exporter(options.format)
    if is_single_file(options.format, path):
        with staged_file(path, options.overwrite) as staged:
            return _write(exporter, open_source(model, tokenizer, options), staged)

    folder = OutputFolder(path, undone_by=BaseException)
    folder.check_spares([], models=[model, getattr(model, "origin", [""])[0] or getattr(model, "name_or_path", None)])
    with folder:
        folder.check_free(options.overwrite)
        source = open_source(model, tokenizer, options)
        result = _write(exporter, source, folder.staging())
        is_onnx = options.format == "onnx"
        card = dataclasses.replace(
            source.card,
            sections=source.card.sections | {"Export": [result.verdict, *result.notes]},
            example=exporter.usage(source, public_name(path)),
            library="transformers.js" if is_onnx else "transformers",
        )
        config = source.config if is_onnx else AutoConfig.from_pretrained(folder.staging())
        described = skeleton(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
        card.stage(folder, described, source.tokenizer)
        record = {"job": "export", "format": result.format, "check": dataclasses.asdict(result.check)}
        folder.commit(record | {"versions": library_versions()}, described)
    return result


def _exporter(format: str) -> ModuleType:
    if missing := [package for package in FORMATS[format] if importlib.util.find_spec(package) is None]:
        raise InputError(f"--format {format} needs more than is installed. Run: pip install {' '.join(missing)}")
    keep_onnx_runtime_quiet()
    return importlib.import_module(f".formats.to_{format}", __package__)


def _write(exporter: ModuleType, source: Source, path: Path) -> ExportResult:
    result = exporter.write(source, path)
    if os.name == "nt":  # there a file cannot be moved while the check's model has it mapped
        gc.collect()
    return result
