"""The order in which training reads the tokens."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..text.encoding import TokenStream

RARE_COUNT = 2
RARE_START_EVERY = 8
COUNTED_TOKENS = 10_000_000


class WindowDataset(torch.utils.data.Dataset[NDArray[np.int32]]):
    """Windows of `context` + 1 tokens, to be read in order. Item i depends only on the seed and i.

    Each epoch cuts the stream at a new offset and shuffles the windows, so the text is covered evenly.

    Some windows start with a token that the text lacks or hardly has, in place of their own. Otherwise the model
    never learns what follows such tokens, and answers an empty prompt or a new character with more of them.
    """

    def __init__(self, stream: TokenStream, vocab_size: int, context: int, length: int, seed: int) -> None:
        self.ids = ids = stream.ids
        self.markers = np.flatnonzero(~stream.is_text)
        self.context = context
        self.length = length
        self.seed = seed
        self.windows_per_epoch = -(-len(ids) // context)
        counts = np.bincount(ids[:: -(-len(ids) // COUNTED_TOKENS)], minlength=vocab_size)
        self.rare_tokens = np.random.default_rng(seed).permutation(np.flatnonzero(counts <= RARE_COUNT))
        self._epoch = -1
        self._starts = np.empty(0, dtype=np.int64)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        if not 0 <= index < self.length:
            raise IndexError(index)
        epoch, place = divmod(index, self.windows_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._starts = epoch, self._starts_of(epoch)
        # Wrapping round treats the ends of the stream like the rest.
        window = self.ids.take(np.arange(self.context + 1) + self._starts[place], mode="wrap")
        turn, skipped = divmod(index, RARE_START_EVERY)
        if not skipped and len(self.rare_tokens):
            window[0] = self.rare_tokens[turn % len(self.rare_tokens)]
        return window

    def _starts_of(self, epoch: int) -> NDArray[np.int64]:
        random = np.random.default_rng([self.seed, epoch])
        starts = random.integers(self.context) + self.context * random.permutation(self.windows_per_epoch)
        if len(self.markers) <= 2:  # one document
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
