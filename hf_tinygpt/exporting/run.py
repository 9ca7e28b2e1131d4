"""`hf_tinygpt.export`: write a model for another program, and check what was written."""

import dataclasses
import gc
import importlib
import importlib.util
import os
import shutil
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..loading import ModelSource
from ..publishing.card import CardFacts, library_versions, public_name
from ..publishing.folder import OutputFolder
from ..terminal import say
from .checking import Check
from .destination import check_file_free, is_single_file, missing_folders, removed_on_failure, staged_file
from .exporter import Exporter
from .result import ExportResult
from .source import open_source, our_weights

# Each format's exporter in `to_<format>.py`, and the packages that it alone needs.
FORMATS = {
    "transformers": ("TransformersExporter", ()),
    "gguf": ("GGUFExporter", ("gguf",)),
    "onnx": ("ONNXExporter", ("onnx", "onnxscript", "onnxruntime")),
}
PRECISIONS = ("f32", "f16", "q8_0")
COLLECT_ABOVE_BYTES = 10_000_000  # a collection takes longer than a small export


def export(
    model: ModelSource,
    out: str | os.PathLike[str],
    *,
    format: str,
    precision: str = "f32",
    tokenizer: PreTrainedTokenizerBase | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Write `model` to `out` so that it runs without this package. Nothing is left there unless its check passes.

    `model` is a folder, a Hub id, or a model object with its `tokenizer` if it has one. `format` is "transformers"
    (a folder), "gguf" (a file) or "onnx" (a folder, or a file if `out` ends in .onnx). GGUF alone has a choice of
    `precision`: "f32", "f16" or "q8_0". `overwrite` replaces only what this package wrote.
    """
    format, precision = str(format).lower(), str(precision).lower()
    _check_options(out, format, precision)
    path = Path(os.path.expanduser(out))
    folder = None if is_single_file(format, path) else OutputFolder(str(path))
    _check_not_source(model, path)
    if folder is None:
        check_file_free(path, overwrite)
    else:
        folder.check_free(overwrite)

    exporter_class = _exporter_class(format)
    source, loaded = open_source(model, tokenizer)
    exporter: Exporter = exporter_class(source, path, precision)
    usage = exporter.usage(str(path))
    held = [loaded]  # handed over, so that the weights can be freed before the check loads their copy
    del loaded
    if folder is None:
        with staged_file(path, overwrite) as staged:
            check, size = _write_and_check(exporter, held, staged)
    else:
        check, size = _fill_folder(folder, exporter, held, format)
    return ExportResult(path, format, exporter.title, size, exporter.checked_by, check, exporter.notes, usage)


def _check_options(out: object, format: str, precision: str) -> None:
    problems = []
    if format not in FORMATS:
        problems.append(f"--format is {format!r}; it must be one of {', '.join(FORMATS)}.")
    if precision not in PRECISIONS:
        problems.append(f"--precision is {precision!r}; it must be one of {', '.join(PRECISIONS)}.")
    elif precision != "f32" and format in FORMATS and format != "gguf":
        problems.append(f"--precision {precision} is for --format gguf. Leave it out: {format} is written in f32.")
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        problems.append(f"--out is {out!r}; it must be a path.")
    if problems:
        raise InputError("\n".join(problems))


def _check_not_source(model: ModelSource, out: Path) -> None:
    name = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
    origin = os.path.expanduser(name or "")
    if os.path.exists(origin) and out.exists() and out.samefile(origin):
        raise InputError(f"--out {out} is the model that is being exported. Choose another.")


def _exporter_class(format: str) -> type[Exporter]:
    class_name, packages = FORMATS[format]
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise InputError(f"--format {format} needs more than is installed. Run: pip install {' '.join(missing)}")
    return getattr(importlib.import_module(f".to_{format}", __package__), class_name)


def _write_and_check(exporter: Exporter, held: list[PreTrainedModel], path: Path) -> tuple[Check, int]:
    """Returns the size in bytes too."""
    say(f"Writing {exporter.title}, and checking it.")
    weights = our_weights(held[0], exporter.source.config)
    probe = exporter.probe(held.pop())
    exporter.write(weights, path)
    del weights
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    if size > COLLECT_ABOVE_BYTES:
        gc.collect()  # a model has cycles, so nothing else would free it
    return exporter.check(path, probe), size


def _fill_folder(
    folder: OutputFolder, exporter: Exporter, held: list[PreTrainedModel], format: str
) -> tuple[Check, int]:
    with removed_on_failure(*missing_folders(folder.private)):
        folder.create()
        staged = folder.stage_by_hand(exporter.described_model(), exporter.source.tokenizer)
        try:
            check, size = _write_and_check(exporter, held, staged)
            record = {"job": "export", "format": format, "check": dataclasses.asdict(check)}
            folder.commit(record | {"versions": library_versions()}, _card_facts(exporter, check, format))
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    return check, size


def _card_facts(exporter: Exporter, check: Check, format: str) -> CardFacts:
    carried = exporter.source.card
    return dataclasses.replace(
        carried,
        sections=carried.sections | {"Export": [f"Checked ({exporter.checked_by}): {check}.", *exporter.notes]},
        example=exporter.usage(public_name(exporter.out)),
        library="transformers.js" if format == "onnx" else "transformers",
    )
