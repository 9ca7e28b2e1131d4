"""The folder of a sweep or a comparison, and what a sweep remembers there in order to go on."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..runtime.errors import InputError
from ..runtime.options import write_value
from ..storage import layout
from ..storage.atomic import writing_whole
from ..storage.folder import OutputFolder
from ..training.output.rerun import describe_changes

FORMAT_VERSION = 1
LONGEST_NAME = 80  # of a run's folder; Windows allows a whole path 260 characters


@dataclass
class Journal:
    job: str  # sweep or compare
    fixed: dict[str, Any] = field(default_factory=dict)  # the text's hash, and what was given for all runs
    varied: list[str] = field(default_factory=list)  # by any command so far
    held: dict[str, Any] = field(default_factory=dict)
    overwriting: str = ""  # the grid of a command with --overwrite that has yet to end
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)  # by folder: its identity, and why it diverged

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            fields = json.loads(file.read_bytes())
            if fields.pop("format_version") > FORMAT_VERSION:
                raise InputError(f"{file} was written by a later release of hf_tinygpt. Upgrade hf-tinygpt.")
            journal = cls(**fields)
            if any(
                not re.fullmatch(r"\w[\w.=+-]*", name) or "identity" not in run for name, run in journal.runs.items()
            ):
                raise ValueError("a run's entry is wrong")
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"{file} is damaged ({error}). Restore it, or choose another --out.") from error
        return journal


class ExperimentFolder:
    def __init__(self, output: OutputFolder, job: str) -> None:
        """Refuses a folder in which anything but this job's own files would be replaced."""
        self.path, self._file = output.path, output.private / layout.JOURNAL
        self.runs, self.scratch = self.path / layout.RUNS, output.private / "tokens"
        self.journal = Journal.load(self._file) if self._file.exists() else Journal(job)
        self._replaced: list[Path] = []  # the runs of an earlier sweep, under --overwrite
        names = () if self._file.exists() else (layout.RESULTS, layout.REPORT, *[layout.RUNS] * (job == "sweep"))
        if taken := next((name for name in names if os.path.lexists(self.path / name)), None):
            raise InputError(f"--out {self.path} has a {taken} that no {job} wrote. Choose another folder.")
        if self.journal.job != job or output.has_model() or output.has_checkpoints():
            holds = "a run" if self.journal.job == job else f"the results of tinygpt {self.journal.job}"
            raise InputError(f"--out {self.path} already holds {holds}. Choose another folder.")

    def save(self) -> None:
        with writing_whole(self._file) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **vars(self.journal)}, indent=2).encode())

    def go_on(self, fixed: dict[str, Any], varied: set[str], overwriting: str) -> None:
        """Take up an earlier sweep, if only the grid has changed.

        `overwriting` describes the grid under --overwrite. That starts anew, unless this same command was interrupted.
        """
        earlier = self.journal
        if not earlier.runs or (overwriting and (earlier.overwriting, earlier.fixed) != (overwriting, fixed)):
            self._replaced = [self.runs / name for name in earlier.runs]
            self.journal = Journal(earlier.job, fixed, overwriting=overwriting)
        self.journal.varied = sorted({*self.journal.varied, *varied})

        def not_varied(values: dict[str, Any]) -> dict[str, Any]:
            kept = {name: value for name, value in values.items() if name not in self.journal.varied}
            return kept | ({"switches": not_varied(kept["switches"])} if "switches" in kept else {})

        if changes := describe_changes(not_varied(self.journal.fixed), not_varied(fixed)):
            raise InputError(
                f"--out {self.path} holds a sweep from another command: {changes}. Change only --vary or --seeds, "
                "choose another folder, or add --overwrite to replace it."
            )

    def check_spares(self, inputs: list[str]) -> None:
        doomed = {folder.resolve() for folder in self._replaced}
        for name in inputs if doomed else ():
            if doomed & {path := Path(name).resolve(), *path.parents}:
                raise InputError(f"{name} is an input, and --overwrite would delete it. Choose another --out.")

    def remove_replaced(self) -> None:
        for folder in self._replaced:
            shutil.rmtree(folder, ignore_errors=True)
        for name in (layout.RESULTS, layout.REPORT) if self._replaced else ():  # they describe those runs
            (self.path / name).unlink(missing_ok=True)

    def name_of(self, identity: dict[str, Any], label: dict[str, Any]) -> str:
        """The folder of the run with that identity. A new one is named after `label`."""
        runs = self.journal.runs
        if found := next((name for name, run in runs.items() if run["identity"] == identity), None):
            return found
        *values, seed = (f"{name}={os.path.basename(write_value(value))}" for name, value in label.items())
        stem = re.sub(r"[^\w.=+-]", "_", "_".join(values), flags=re.ASCII)[:LONGEST_NAME]
        name, copies = (plain := f"{stem}_{seed}".lstrip("_").lower()), 1
        while name in runs or (self.runs / name).exists():
            name = f"{plain}-{(copies := copies + 1)}"
        runs[name] = {"identity": identity}
        return name


@contextlib.contextmanager
def open_folder(path: str, job: str) -> Iterator[ExperimentFolder]:
    """Lock the folder against other commands."""
    with OutputFolder(path) as output:
        folder = ExperimentFolder(output, job)
        try:
            yield folder
        finally:
            shutil.rmtree(folder.scratch, ignore_errors=True)
