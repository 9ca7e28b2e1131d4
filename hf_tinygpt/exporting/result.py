"""What an export returns."""

from dataclasses import dataclass
from pathlib import Path

from ..runtime.terminal import format_size
from .check import Check


@dataclass(frozen=True)
class ExportResult:
    out: Path
    format: str
    title: str  # what was written
    bytes: int
    checked_by: str
    check: Check
    notes: list[str]  # what the target does differently
    usage: str  # runs it there: a shell command for GGUF, an address for a page, and otherwise Python
    serving: str | None = None  # a shell command that serves it

    @property
    def max_error(self) -> float:
        return self.check.max_error

    @property
    def verdict(self) -> str:
        return f"Checked ({self.checked_by}): {self.check}."

    def summary(self) -> str:
        how = {"gguf": "Run it:\n  ", "html": "Open it in a browser:\n  "}.get(self.format, "Run it in Python:\n\n")
        return "\n".join(
            [
                f"Wrote {self.out}: {self.title}, {format_size(self.bytes)}.",
                self.verdict,
                *(f"Note: {note}" for note in self.notes),
                *[f"Serve it: {self.serving}"] * bool(self.serving),
                "",
                how + self.usage,
            ]
        )


def bytes_at(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
