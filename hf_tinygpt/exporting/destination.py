"""Where an export goes. It is written aside and checked there, so a failure leaves `--out` as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError

SIGNATURE = "hf_tinygpt"  # in the first bytes of each single file that we write
_HEADER_BYTES = 128


def is_single_file(format: str, out: Path) -> bool:
    return format == "gguf" or (format == "onnx" and out.suffix.lower() == ".onnx")


def check_file_free(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    if not os.path.lexists(out):
        return
    if not _is_ours(out):
        raise InputError(f"--out {out} is a file that no export of ours wrote. Choose another name.")
    if not overwrite:
        raise InputError(f"--out {out} exists. Choose another name, or add --overwrite.")


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    name = SIGNATURE.encode()
    is_onnx = header[2:].startswith(bytes([0x12, len(name)]) + name)  # the producer, which follows the version
    return is_onnx or (header.startswith(b"GGUF") and name + b".version" in header)


@contextlib.contextmanager
def staged_file(out: Path, overwrite: bool) -> Iterator[Path]:
    """A path to write to, which becomes `out` if the block succeeds."""
    with removed_on_failure(*missing_folders(out.parent)):
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            aside = Path(tempfile.mkdtemp(prefix=".exporting-", dir=out.parent))
        except OSError as error:
            raise InputError(f"--out {out} cannot be written: {error.strerror}. Choose another.") from error
        try:
            yield aside / "model"
            check_file_free(out, overwrite)  # again, since an export can take minutes
            (aside / "model").replace(out)
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def missing_folders(path: Path) -> list[Path]:
    """Those that making `path` would make, the innermost first."""
    return [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]


@contextlib.contextmanager
def removed_on_failure(*folders: Path) -> Iterator[None]:
    """Only if they are empty by then: another program may have put something there."""
    try:
        yield
    except BaseException:
        for folder in folders:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
