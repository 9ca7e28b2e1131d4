"""The order in which training reads the tokens."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..text.encoding import TokenStream
from ..text.splitting import MANY_DOCUMENTS
from ..text.tokenizer import embedding_rows

RARE_COUNT = 2
RARE_START_EVERY = 8
LINE_START_EVERY = 16
COUNTED_TOKENS = 10_000_000


class WindowDataset(torch.utils.data.Dataset[NDArray[np.int32]]):
    """Windows of `context` + 1 tokens, to be read in order. Item i depends only on the seed and i.

    Each pass cuts the stream at a new offset and shuffles the windows, so the text is covered evenly. Some windows
    then get another beginning, one that prompts have and the text does not.
    """

    def __init__(
        self, stream: TokenStream, tokenizer: PreTrainedTokenizerBase, context: int, length: int, seed: int
    ) -> None:
        self.ids = stream.ids
        self.context = context
        self.length = length
        self.seed = seed
        self.windows_per_pass = -(-len(stream) // context)
        self.markers = np.flatnonzero(~stream.is_text)

        rows = embedding_rows(tokenizer)
        counts = np.bincount(stream.ids[:: -(-len(stream) // COUNTED_TOKENS)], minlength=rows)
        self.rare_tokens = np.random.default_rng(seed).permutation(np.flatnonzero(counts <= RARE_COUNT))
        self.ends_line = np.zeros(rows, dtype=bool)
        if len(self.markers) < MANY_DOCUMENTS:
            present = np.flatnonzero(counts)
            self.ends_line[present] = [text.endswith("\n") for text in tokenizer.decode(present[:, None].tolist())]
        self._pass = -1
        self._starts = np.empty(0, dtype=np.int64)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        if not 0 <= index < self.length:
            raise IndexError(index)
        number, place = divmod(index, self.windows_per_pass)
        if number != self._pass:
            self._pass, self._starts = number, self._starts_of(number)
        window = self._window(self._starts[place])
        if index % RARE_START_EVERY == 0 and len(self.rare_tokens):
            # Otherwise the model answers a character that its text lacked with more such characters.
            window[0] = self.rare_tokens[index // RARE_START_EVERY % len(self.rare_tokens)]
        elif index % LINE_START_EVERY == 1 and len(line_ends := np.flatnonzero(self.ends_line[window])):
            # A few documents teach the start token too little, and an empty prompt would begin in the middle of a word.
            window = self._window(self._starts[place] + line_ends[0])
            window[0] = self.ids[0]
        return window

    def _window(self, start: int) -> NDArray[np.int32]:
        # Wrapping round treats the ends of the stream like the rest.
        return self.ids.take(start + np.arange(self.context + 1), mode="wrap")

    def _starts_of(self, number: int) -> NDArray[np.int64]:
        random = np.random.default_rng([self.seed, number])
        starts = random.integers(self.context) + self.context * random.permutation(self.windows_per_pass)
        if len(self.markers) < MANY_DOCUMENTS:
            return starts
        # A prompt is a document's beginning, with or without the start token. So a window that would begin early in
        # a document begins there too; otherwise the prompt "e" reads as the end of a name, not as the start of one.
        marker = self.markers[np.searchsorted(self.markers, starts, side="right") - 1]
        return np.where(starts - marker <= self.context // 2, marker + random.integers(2, size=len(starts)), starts)


def collate_windows(windows: list[NDArray[np.int32]]) -> dict[str, Tensor]:
    batch = torch.from_numpy(np.stack(windows)).long()
    inputs, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
    # With `labels` alone, the last position would have nothing to predict.
    return {"input_ids": inputs, "labels": inputs, "shift_labels": targets}
