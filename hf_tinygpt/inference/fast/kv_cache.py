"""The fast loop's KV cache, the decoding step that extends it, and the windows that refill it.

Shapes are as in modeling_tinygpt.py.
"""

import contextlib
import functools
import math
from typing import Any

import torch
from more_itertools import divide
from torch import Tensor

from ...model.window_tinygpt import pad_left, tokens_in_view, window_moves
from .kernels import FEW_ROWS, fast_linear_layers
from .replay import Recording, UnknownOperationError

# Measured at 1M parameters on an EPYC.
FIRST_CACHE_TOKENS = 4096  # a larger KV cache grows as it fills, since most rows of a large batch may end early
RECORDING_COST = 48  # recording a step for fewer rows takes as long as this many rows take in a step
FILL_TOKENS = 1024  # in one forward pass; the activations of more would leave the processor's cache


class FilledError(Exception):
    """Ends a forward pass that has written its last keys and values."""


class FillingCache:
    """Starts some rows anew, each from one row of the pass, its source. Their tokens attend only to each other."""

    def __init__(self, kv_cache: list[Tensor], rows: Tensor | slice, sources: Tensor | slice, ends_pass: bool) -> None:
        self.kv_cache, self.rows, self.sources, self.ends_pass = kv_cache, rows, sources, ends_pass

    def update(self, key: Tensor, value: Tensor, layer: int, kwargs: Any) -> tuple[Tensor, Tensor]:
        self.kv_cache[2 * layer][self.rows, :, : key.shape[2]] = key[self.sources]
        self.kv_cache[2 * layer + 1][self.rows, :, : key.shape[2]] = value[self.sources]
        if self.ends_pass and 2 * layer + 2 == len(self.kv_cache):
            raise FilledError
        return key, value


class GrowingCache:
    """Adds one token to every row."""

    def __init__(self, kv_cache: list[Tensor], positions: Tensor, length: int) -> None:
        rows, heads, _, size = kv_cache[0].shape
        self.kv_cache, self.length = kv_cache, length
        self.slots = positions.view(rows, 1, 1, 1).expand(rows, heads, 1, size)

    def update(self, key: Tensor, value: Tensor, layer: int, kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.kv_cache[2 * layer], self.kv_cache[2 * layer + 1]
        return (
            keys.scatter_(2, self.slots, key).narrow(2, 0, self.length),
            values.scatter_(2, self.slots, value).narrow(2, 0, self.length),
        )


def next_logits(
    model: Any, kv_cache: list[Tensor], tokens: Tensor, positions: Tensor, length: int, ragged: bool
) -> Tensor:
    """(B, V) from one new token in each row. They attend to `length` slots, or if `ragged`, up to their positions."""
    mask = None
    if ragged:
        unused = torch.arange(length, device=tokens.device) > positions
        mask = torch.where(unused, -math.inf, 0.0).to(kv_cache[0].dtype)[:, None, None]  # (B, 1, 1, S)
    cache = GrowingCache(kv_cache, positions, length)
    states = model.model.decode(model.model.embed_tokens(tokens), positions, mask, cache)  # (B, 1, C)
    return model.compute_logits(states).squeeze(1)


class Step:
    """`next_logits` on tensors that stay in place. Later calls replay the first, if it could be recorded."""

    def __init__(self, model: Any, rows: int, slots: int, ragged: bool, room: list[Tensor] | None = None) -> None:
        config, like = model.config, next(model.parameters())
        # MPS compiles a graph for each length, and some releases misread a slice. So it gets all slots, with a mask.
        self.all_slots = like.is_mps
        self.model, self.slots, self.ragged = model, slots, ragged or self.all_slots
        # Each layer's keys, then its values. A token's slot is its position.
        shape = (rows, config.num_key_value_heads, slots, config.head_dim)
        self.kv_cache = room or [like.new_zeros(shape) for _ in range(2 * config.num_hidden_layers)]
        self.tokens, self.positions = (like.new_zeros(rows, 1, dtype=torch.long) for _ in range(2))
        self.plain_step = functools.partial(next_logits, model, self.kv_cache, self.tokens, self.positions)
        self.recording: Recording | None = None
        self.is_first = True

    def logits(self, length: int) -> Tensor:
        """No row has more than `length` tokens. The next call may overwrite the result."""
        if self.all_slots:
            length = self.slots
        if self.is_first:
            self.is_first = False
            aligned = self.kv_cache if len(self.tokens) > FEW_ROWS and not self.ragged else ()
            with contextlib.suppress(UnknownOperationError), Recording(self.slots, length, aligned) as recording:
                self.result, self.recording = self.plain_step(self.slots, self.ragged), recording
        elif self.recording is not None:
            self.recording.replay(length)
        return self.plain_step(length, self.ragged) if self.recording is None else self.result


class Windows:
    """The rows of one `generate` call. Each moves its window when it is full, whatever the others do."""

    def __init__(self, model: Any, prompts: Tensor, mask: Tensor | None, final_length: int) -> None:
        self.model, self.config = model, model.config
        self.window = self.config.max_position_embeddings
        self.prompts = prompts if mask is None else pad_left(prompts, mask)[0]
        rows = self.all_rows = len(prompts)
        self.padding: list[int] = [0] * rows if mask is None else (mask == 0).sum(dim=1).tolist()
        self.kept: Tensor | None = None  # the call's rows that the step still has; None for all
        self.wasted = 0  # steps of rows that had ended

        self.most_slots = min(self.window, final_length - min(self.padding))
        slots = min(self.most_slots, max(prompts.shape[1] + 8, FIRST_CACHE_TOKENS // rows))
        compiled_step = getattr(model, "compiled_step", None)  # set by `compile_model`
        ragged, slots = len(set(self.padding)) > 1, self.most_slots if prompts.is_mps else slots
        self.step: Step = (compiled_step and compiled_step(model, rows)) or Step(model, rows, slots, ragged)
        self.one = prompts.new_ones(1, 1)  # adds in half the time of a number
        self.longest = 0
        self.largest_weight = max(model.parameters(), key=Tensor.numel)

    def first_logits(self) -> Tensor:
        """Read the prompts: only once, where many rows have the same one."""
        tokens, last = self._in_view(self.prompts, list(range(len(self.prompts))))
        rows: Tensor | slice = slice(None)
        sources: Tensor | slice = rows
        if len(tokens) > 1:
            numbers: dict[tuple[int, ...], int] = {}
            keys = map(tuple, torch.cat((tokens, last), dim=1).tolist())
            sources = last.new_tensor([numbers.setdefault(key, len(numbers)) for key in keys])
            tokens, last = last.new_tensor(list(numbers)).split((tokens.shape[1], 1), dim=1)
        with fast_linear_layers(tokens.numel(), self.largest_weight):
            states = self._read(tokens, FillingCache(self.step.kv_cache, rows, sources, ends_pass=False))
            return self.model.compute_logits(states.take_along_dim(last[..., None], dim=1))[sources, 0]

    def next_logits(self, input_ids: Tensor, tokens: Tensor) -> Tensor:
        """`tokens` is the last column of `input_ids`, which is all that is new since the last call."""
        if self.longest == self.step.slots < self.most_slots:
            self._resize(slice(None), min(self.most_slots, 2 * self.step.slots))
        self.step.tokens.copy_(tokens if self.kept is None else tokens[self.kept])
        self.step.positions.add_(self.one)
        if self.longest < self.window:
            self.longest += 1
        else:
            self._move_full_windows(input_ids if self.kept is None else input_ids[self.kept])
        return self.step.logits(self.longest)

    def for_all_rows(self, values: Tensor) -> Tensor:
        """The step's rows in their places among the call's, with zeros for those that have been dropped."""
        if self.kept is None:
            return values
        return values.new_zeros(self.all_rows, values.shape[1]).index_copy_(0, self.kept, values)

    def drop(self, ended: Tensor) -> None:
        """Take the rows that have ended out of the step, once they have wasted as much time as a new step costs."""
        if type(self.step) is not Step or self.step.all_slots:  # those are built for one shape
            return
        live = ~(ended if self.kept is None else ended[self.kept])[:, 0]
        self.wasted += len(live) - int(live.sum())
        if self.wasted >= RECORDING_COST + len(live) // 16:
            rows, self.wasted = live.nonzero()[:, 0], 0
            self.kept = rows if self.kept is None else self.kept[rows]
            self.prompts, self.padding = self.prompts[rows], [self.padding[row] for row in rows.tolist()]
            self._resize(rows, self.step.slots)

    def _resize(self, rows: Tensor | slice, slots: int) -> None:
        old, positions = self.step, self.step.positions[rows]
        self.longest = int(positions.max()) + 1
        room = [each[: len(positions)] for each in old.kv_cache] if slots == old.slots else None
        self.step = Step(self.model, len(positions), slots, len(set(self.padding)) > 1, room)
        self.step.positions.copy_(positions)
        for new, kept in zip(self.step.kv_cache, old.kv_cache, strict=True):
            new[:, :, : self.longest] = kept[rows, :, : self.longest]

    def _move_full_windows(self, input_ids: Tensor) -> None:
        """Refill their rows of the KV cache. The step then predicts from the newest token, as in every other row."""
        full = [row for row, pads in enumerate(self.padding) if window_moves(input_ids.shape[1] - pads, self.config)]
        history = torch.cat((self.prompts, input_ids[:, self.prompts.shape[1] :]), dim=1)
        for rows in divide(math.ceil(len(full) * self.window / max(self.window, FILL_TOKENS)), full):
            tokens = self._in_view(history, chosen := list(rows))[0]
            cache = FillingCache(self.step.kv_cache, tokens.new_tensor(chosen), slice(None), ends_pass=True)
            with fast_linear_layers(tokens.numel(), self.largest_weight), contextlib.suppress(FilledError):
                self._read(tokens, cache)

    def _in_view(self, history: Tensor, rows: list[int]) -> tuple[Tensor, Tensor]:
        """Those rows' tokens in view, and the last one's position, which the step takes. Padding goes on the right."""
        columns = history.shape[1]
        counts = [tokens_in_view(columns - self.padding[row], self.config) for row in rows]
        chosen = slice(None) if len(rows) == len(history) else rows
        last = torch.tensor(counts, device=history.device)[:, None] - 1  # (rows, 1)
        positions = torch.arange(max(counts), device=history.device)
        self.step.positions[chosen] = last
        self.longest = int(self.step.positions.max()) + 1
        return history[chosen].gather(1, (positions - last).clamp(max=0) + columns - 1), last

    def _read(self, tokens: Tensor, cache: FillingCache) -> Tensor:
        decoder, positions = self.model.model, torch.arange(tokens.shape[1], device=tokens.device)[None]
        return decoder.decode(decoder.embed_tokens(tokens), positions, None, cache)
