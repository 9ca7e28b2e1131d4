"""Every option of an export, declared once for the Python API and the command's help."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..runtime.options import Options, any_case_of, option, path_or_name

# The packages that each format alone needs.
_ONNX = ("onnx", "onnxscript", "onnxruntime")
FORMATS = {"transformers": (), "gguf": ("gguf",), "onnx": _ONNX, "html": _ONNX}
PRECISIONS = ("f32", "f16", "q8_0")
_SECTION = "Options"


def _choice(names: Collection[str], help: str, default: str | None = None) -> Any:
    return option(_SECTION, str, any_case_of(names), f"{help}: {', '.join(names)}.", default, "NAME")


@dataclass(frozen=True)
class ExportOptions(Options):
    job = "export"

    out: str = option(_SECTION, str, path_or_name, "A folder; for gguf, html or *.onnx, a file.", None, "PATH")
    format: str = _choice(FORMATS, "What to write")
    precision: str = _choice(PRECISIONS, "Of a GGUF file's weights", "f32")
    runtime: str | None = option(
        _SECTION, str, path_or_name, "For html: where npm installed the runtime, to put it in the page.", None, "DIR"
    )
    overwrite: bool = option(_SECTION, bool, bool, "Replace what this package wrote at --out.", False)

    def _conflicts(self) -> list[str]:
        if self.precision != "f32" and self.format not in ("gguf", None):
            return [f"--precision {self.precision} is for --format gguf. Leave it out: {self.format} is always f32."]
        if self.runtime and self.format not in ("html", None):
            return ["--runtime is for --format html. Leave it out."]
        if self.format == "html" and self.out and not self.out.lower().endswith((".html", ".htm")):
            return [f"--out is {self.out!r}; it must end in .html, so that a browser opens it."]
        return []
