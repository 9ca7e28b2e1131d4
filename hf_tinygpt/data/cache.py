"""Token streams on disk, mapped into memory. Each is made once for its text and its tokenizer."""

import contextlib
import hashlib
import sys
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..runtime.bars import progress_bar
from ..storage.atomic import is_intact, writing_whole
from .encoding import BATCH_CHARACTERS, BATCH_PIECES, TokenStream, encoded_batches
from .store import Text
from .tokenizer import embedding_rows, rules_digest

MAPPED_ON_WINDOWS_FROM_BYTES = 100_000_000


def _open(file: Path, kind: type) -> np.ndarray:
    # Windows cannot delete a file that is mapped, so a refused run could not remove its folder.
    if sys.platform == "win32" and file.stat().st_size < MAPPED_ON_WINDOWS_FROM_BYTES:
        return np.fromfile(file, kind)
    return np.memmap(file, kind, mode="r")


class CachedStream(TokenStream):
    def __init__(self, ids_file: Path, marks_file: Path, id_type: type) -> None:
        super().__init__(_open(ids_file, id_type), _open(marks_file, np.bool_))
        self.source = ids_file, marks_file, id_type

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.source  # another process maps the same files


class TokenCache:
    """Holds the latest stream only."""

    def __init__(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self.rules_digest = rules_digest(tokenizer)
        self.id_type = np.uint16 if embedding_rows(tokenizer) <= 2**16 else np.int32

    def find(self, text: Text) -> TokenStream | None:
        if not any(self.folder.glob("*")):  # spares hashing the text
            return None
        files = [next(filter(is_intact, self.folder.glob(f"{file.name}.*")), None) for file in self._files(text)]
        return CachedStream(files[0], files[1], self.id_type) if files[0] and files[1] else None

    def encode(self, text: Text, progress: bool) -> TokenStream:
        self.folder.mkdir(parents=True, exist_ok=True)
        for earlier in [*self.folder.glob("*.ids.*"), *self.folder.glob("*.marks.*")]:
            with contextlib.suppress(PermissionError):  # on Windows, while an earlier result still maps it
                earlier.unlink()
        ids_file, marks_file = self._files(text)
        with writing_whole(ids_file, with_digest=True) as ids, writing_whole(marks_file, with_digest=True) as marks:
            expected = 2 + max(text.length // BATCH_CHARACTERS, text.count // BATCH_PIECES)
            bar = {"bar_format": "Tokenizing {percentage:3.0f}%, {remaining} left", "delay": 3, "mininterval": 2}
            for batch in progress_bar(
                encoded_batches(self.tokenizer, text), total=expected, disable=not progress, leave=False, **bar
            ):
                ids.write(batch.ids.astype(self.id_type).tobytes())
                marks.write(batch.is_text.tobytes())
        ids_file, marks_file = (next(self.folder.glob(f"{file.name}.*")) for file in (ids_file, marks_file))
        return CachedStream(ids_file, marks_file, self.id_type)

    def _files(self, text: Text) -> tuple[Path, Path]:
        key = hashlib.sha256(f"{text.sha256} {self.rules_digest}".encode()).hexdigest()[:32]
        return self.folder / f"{key}.ids", self.folder / f"{key}.marks"
