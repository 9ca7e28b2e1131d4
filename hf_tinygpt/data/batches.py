"""The order in which training reads text and conversations, and their batches."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from .chat_format import Example
from .encoding import TokenStream
from .split.text import MANY_DOCUMENTS
from .tokenizer import embedding_rows

IGNORED = -100  # the label of a token that is not to be predicted
BATCHES_SORTED_TOGETHER = 8  # by length, which halves the padding; more would fix who shares a batch
RARE_COUNT = 2
RARE_START_EVERY = 8
LINE_START_EVERY = 16
COUNTED_TOKENS = 10_000_000


class WindowDataset:
    """Endless windows of `context` + 1 tokens, to be read in order. Item i depends only on the seed and i.

    Each epoch cuts the stream at a new offset and shuffles the windows, so the text is covered evenly. Some windows
    then get another beginning, one that prompts have and the text does not.
    """

    def __init__(
        self, stream: TokenStream, documents: int, tokenizer: PreTrainedTokenizerBase, context: int, seed: int
    ) -> None:
        self.ids, self.is_text = np.asarray(stream.ids), np.asarray(stream.is_text)
        self.context = context
        self.seed = seed
        self.windows_per_epoch = -(-len(stream) // context)
        self.many_documents = documents >= MANY_DOCUMENTS

        rows = embedding_rows(tokenizer)
        counts = np.bincount(stream.ids[:: -(-len(stream) // COUNTED_TOKENS)], minlength=rows)
        self.rare_tokens = np.random.default_rng(seed).permutation(np.flatnonzero(counts <= RARE_COUNT))
        self.ends_line = np.zeros(rows, dtype=bool)
        if not self.many_documents:
            present = np.flatnonzero(counts)
            self.ends_line[present] = [text.endswith("\n") for text in tokenizer.decode(present[:, None].tolist())]
        self._epoch = -1
        self._starts = np.empty(0, dtype=np.int64)

    def __getitem__(self, index: int) -> NDArray[Any]:
        epoch, place = divmod(index, self.windows_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._starts = epoch, self._starts_of(epoch)
        start = self._starts[place]
        if self.many_documents:
            start = self._document_start(start, with_marker=(epoch + place) % 2 == 0)
        window = self._window(start)
        if index % RARE_START_EVERY == 0 and len(self.rare_tokens):
            # Otherwise the model answers a character that its text lacked with more such characters.
            window[0] = self.rare_tokens[index // RARE_START_EVERY % len(self.rare_tokens)]
        elif index % LINE_START_EVERY == 1 and len(line_ends := np.flatnonzero(self.ends_line[window])):
            # A few documents teach the start token too little, and an empty prompt would begin in the middle of a word.
            window = self._window(start + line_ends[0])
            window[0] = self.ids[0]
        return window

    def _window(self, start: int) -> NDArray[Any]:
        # Wrapping round treats the ends of the stream like the rest.
        return self.ids.take(start + np.arange(self.context + 1), mode="wrap")

    def _starts_of(self, epoch: int) -> NDArray[np.int64]:
        random = np.random.default_rng([self.seed, epoch])
        return random.integers(self.context) + self.context * random.permutation(self.windows_per_epoch)

    def _document_start(self, start: int, with_marker: bool) -> int:
        """A prompt is a document's beginning, with or without the start token.

        So a window that would begin early in a document begins there too. Otherwise the prompt "e" reads as the end of
        a name, and not as the start of one.
        """
        earliest = max(0, start - self.context // 2)
        markers = np.flatnonzero(~self.is_text[earliest : start + 1])
        return earliest + int(markers[-1]) + (not with_marker) if len(markers) else start


def collate_windows(windows: list[NDArray[Any]]) -> dict[str, Tensor]:
    batch = torch.from_numpy(np.stack(windows).astype(np.int64))
    inputs, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
    # With `labels` alone, the last position would have nothing to predict.
    return {"input_ids": inputs, "labels": inputs, "shift_labels": targets}


class ExampleDataset:
    """Endless epochs of examples, to be read `batch_size` at a time. Item i depends only on the seed and i."""

    def __init__(self, examples: list[Example], batch_size: int, seed: int) -> None:
        self.examples = examples
        self.lengths = np.array([len(example) for example in examples])
        self.batch_size = batch_size
        self.seed = seed
        self.rows_per_epoch = -(-len(examples) // batch_size) * batch_size
        self._epoch = -1
        self._order = np.empty(0, dtype=np.int64)

    def __getitem__(self, index: int) -> Example:
        epoch, place = divmod(index, self.rows_per_epoch)
        if epoch != self._epoch:
            random = np.random.default_rng([self.seed, epoch])
            order = np.resize(random.permutation(len(self.examples)), self.rows_per_epoch)
            group = np.arange(len(order)) // (BATCHES_SORTED_TOGETHER * self.batch_size)
            batches = order[np.lexsort((self.lengths[order], group))].reshape(-1, self.batch_size)
            self._epoch, self._order = epoch, random.permutation(batches).ravel()
        return self.examples[self._order[place]]


def collate_examples(
    examples: list[Example], replies_only: bool, multiple: int = 1, window: float = math.inf
) -> dict[str, Tensor]:
    """A batch, padded to a `multiple` of tokens as far as the `window` allows.

    `replies_only` skips the head at the other positions, where it can be half of a small model's work.
    """
    # Padding on the right needs no mask: no real token can see it.
    ids = pad_sequence([torch.from_numpy(example.ids) for example in examples], batch_first=True).long()
    is_reply = pad_sequence([torch.from_numpy(example.is_reply[1:]) for example in examples], batch_first=True)
    length = is_reply.shape[1]
    padding = (0, int(min(-length % multiple, window - length)))
    ids, is_reply = pad(ids, padding), pad(is_reply, padding)
    inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].masked_fill(~is_reply, IGNORED)
    if replies_only:
        targets = targets[is_reply]
        return {"input_ids": inputs, "labels": targets, "shift_labels": targets, "logits_to_keep": is_reply}
    return {"input_ids": inputs, "labels": pad(targets, (1, -1), value=IGNORED), "shift_labels": targets}
