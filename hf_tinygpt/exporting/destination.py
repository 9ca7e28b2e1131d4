"""Write a single-file export beside `--out` and check it there, so that a failure leaves `--out` as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..inspecting.page import is_page
from ..runtime.errors import InputError
from ..storage.atomic import replacing

SIGNATURE = "hf_tinygpt"  # in the first bytes of each single file that we write
_HEADER_BYTES = 128


def is_single_file(format: str, out: Path) -> bool:
    return format in ("gguf", "html") or (format == "onnx" and out.suffix.lower() == ".onnx")


def _check_free(out: Path, overwrite: bool) -> None:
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
    return is_onnx or (header.startswith(b"GGUF") and name + b".version" in header) or is_page(path, "playground")


@contextlib.contextmanager
def staged_file(out: Path, overwrite: bool) -> Iterator[Path]:
    """A path to write to, which becomes `out` if the block succeeds."""
    _check_free(out, overwrite)
    made = [folder for folder in out.parents if not os.path.lexists(folder)]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}. Choose another.") from error
    try:
        with replacing(out) as staged:
            yield staged
            _check_free(out, overwrite)  # again, since an export can take minutes
    except BaseException:
        for folder in made:
            with contextlib.suppress(OSError):  # another program may have put something there
                folder.rmdir()
        raise
