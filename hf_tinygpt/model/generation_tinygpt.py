"""Generation at any length: each token is predicted from the last `max_position_embeddings` tokens before it."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor, LogitsProcessorList, MaxLengthCriteria
from transformers.cache_utils import Cache
from transformers.generation.configuration_utils import GenerationMode
from transformers.utils.deprecation import deprecate_kwarg

from .configuration_tinygpt import TinyGPTConfig

# These predict one token per forward pass, so each pass can have its own window.
CROPPING_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)
DEFAULT_NEW_TOKENS = 20  # the library's default, which it would cut short at the window


def positions_from_mask(attention_mask: Tensor) -> Tensor:
    return (attention_mask.bool().cumsum(dim=-1) - 1).clamp(min=0)


def past_window_error(what: str, window: int, fix: str) -> ValueError:
    return ValueError(f"{what} cannot go past this model's window of {window} tokens (max_position_embeddings). {fix}")


class WindowGuard(LogitsProcessor):
    """Stops a decoding mode at the first token that it would predict from the wrong window."""

    def __init__(self, mode: GenerationMode, window: int) -> None:
        self.mode = mode
        self.window = window

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] > self.window:
            raise past_window_error(
                f"Decoding by {self.mode.value.replace('_', ' ')}",
                self.window,
                "Ask for fewer tokens, or use plain greedy, sampled or beam decoding.",
            )
        return scores


@contextlib.contextmanager
def without_length_reminder() -> Iterator[None]:
    """Drop the library's warning that output past the window may be wrong: here it is not."""

    def keep(record: logging.LogRecord) -> bool:
        return "predefined maximum length" not in record.getMessage()

    logger = logging.getLogger(MaxLengthCriteria.__module__)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def pad_left(input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row's padding to its left, keeping its tokens in order."""
    columns = attention_mask.long().argsort(dim=1, stable=True)
    return input_ids.gather(1, columns), attention_mask.gather(1, columns)


def end_rows_in_tokens(input_ids: Tensor, mask: Tensor | None, bos_token_id: int | None) -> tuple[Tensor, Tensor]:
    """Decoding continues the last column, so put each row's last token there, or the start token if it has none."""
    if mask is None or input_ids.shape[1] == 0:
        input_ids = mask = torch.zeros(len(input_ids), 1, dtype=torch.long, device=input_ids.device)
    input_ids, mask = pad_left(input_ids.long(), mask)
    empty = mask[:, -1] == 0
    if empty.any():
        if bos_token_id is None:
            raise ValueError("A prompt is empty, and this model has no bos_token_id. Give at least one token.")
        input_ids[empty, -1] = bos_token_id
        mask[empty, -1] = 1
    return input_ids, mask


class TinyGPTGenerationMixin(GenerationMixin):
    config: TinyGPTConfig

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The library's `generate`, at any length. Sampling draws from the whole softmax unless `top_k` is set."""
        settings = self._merged_settings(generation_config, kwargs)
        if inputs is None:
            inputs = kwargs.pop("input_ids", None)
        mask = kwargs.get("attention_mask")
        # These are aligned with the columns as given, which must then stay where they are.
        aligned = any(kwargs.get(name) is not None for name in ("inputs_embeds", "position_ids"))
        aligned = aligned or (kwargs.get("cache") is not None and kwargs["cache"].get_seq_length() > 0)
        if inputs is not None and not aligned and (inputs.numel() == 0 or (mask is not None and not mask[:, -1].all())):
            inputs, kwargs["attention_mask"] = end_rows_in_tokens(inputs, mask, settings.bos_token_id)

        adjustments = self._adjustments(settings, prompt_length=1 if inputs is None else inputs.shape[-1])
        if generation_config is None:
            kwargs |= adjustments
        else:  # the library deprecates settings given both ways at once
            generation_config = copy.copy(generation_config)
            vars(generation_config).update(adjustments)
            kwargs |= {name: value for name, value in adjustments.items() if name in kwargs}

        # `assistant_model` is the fourth parameter after `logits_processor`.
        mode = settings.get_generation_mode(args[3] if len(args) > 3 else kwargs.get("assistant_model"))
        if mode not in CROPPING_MODES:
            guard = WindowGuard(mode, self.config.max_position_embeddings)
            logits_processor = LogitsProcessorList([*(logits_processor or ()), guard])
        with without_length_reminder():
            return super().generate(inputs, generation_config, logits_processor, *args, **kwargs)

    def _merged_settings(self, given: GenerationConfig | None, kwargs: dict[str, Any]) -> GenerationConfig:
        """What this call asks for, before the library's own defaults: keywords, over `given`, over the model's."""
        settings = copy.copy(self.generation_config)
        for source in (vars(given) if given else {}, kwargs):
            vars(settings).update({k: v for k, v in source.items() if v is not None and hasattr(settings, k)})
        return settings

    def _adjustments(self, settings: GenerationConfig, prompt_length: int) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if settings.do_sample and settings.top_k is None:
            changes |= {"do_sample": True, "top_k": 0}
        if settings.max_length is None and settings.max_new_tokens is None:
            changes["max_new_tokens"] = DEFAULT_NEW_TOKENS

        window = self.config.max_position_embeddings
        new_tokens = changes.get("max_new_tokens", settings.max_new_tokens)
        final_length = settings.max_length if new_tokens is None else prompt_length + new_tokens
        spare = window + 1 - final_length  # the last token is never an input
        if settings.prompt_lookup_num_tokens and spare >= 0:
            # Prompt lookup drafts beyond the length asked for, which must not take a call that fits past the window.
            changes["prompt_lookup_num_tokens"] = min(settings.prompt_lookup_num_tokens, spare + 1)
        if settings.cache_implementation == "paged" and spare < 0:
            # Its loop runs in a thread, which would only log the error and return fewer tokens.
            raise past_window_error("Continuous batching", window, "Ask for fewer tokens, or use the default cache.")
        return changes

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        window = self.config.max_position_embeddings
        histories = (input_ids, attention_mask, kwargs.get("position_ids"))
        length = max(history.shape[-1] for history in histories if history is not None)
        if length > window:
            if inputs_embeds is not None or input_ids.shape[1] < length:
                raise past_window_error(
                    "Generating from inputs_embeds, a chunked prefill or a cache without its tokens",
                    window,
                    "Pass the whole prompt as input_ids, or ask for fewer tokens.",
                )
            if attention_mask is None:
                input_ids = input_ids[:, -window:]
                kwargs["position_ids"] = torch.arange(window, device=input_ids.device).unsqueeze(0)
            else:
                input_ids, attention_mask = (rows[:, -window:] for rows in pad_left(input_ids, attention_mask))
                kwargs["position_ids"] = positions_from_mask(attention_mask)
            # Every cached key saw tokens that have now left the window.
            if cache is not None:
                cache.reset()
            next_sequence_length = None
        return super().prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=next_sequence_length,
            cache=cache,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            **kwargs,
        )
