"""`generate` at any length, by the faster loop wherever that can take the call."""

import contextlib
import copy
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.cache_utils import Cache
from transformers.generation.configuration_utils import GenerationMode
from transformers.utils.deprecation import deprecate_kwarg

from .configuration_tinygpt import TinyGPTConfig
from .decoding_tinygpt import decode_directly
from .replay_tinygpt import can_replay
from .window_tinygpt import Step, pad_left, tokens_in_view

# These predict one token per forward pass, so each pass can have its own window.
CROPPING_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)
DEFAULT_NEW_TOKENS = 20  # the library's default, which it would cut short at the window
LATER_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[4:-1]  # after `logits_processor`

# The faster loop takes a call that has no argument but these and settings, and none of the settings below.
DIRECT_ARGUMENTS = ("attention_mask", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer")
LIBRARY_SETTINGS = (
    "cache_implementation",
    "compile_config",
    "guidance_scale",
    "is_assistant",
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "return_dict_in_generate",
    "token_healing",
)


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
    # Set by `hf_tinygpt.compile_model`. From the model and a number of rows to a step, if it has one for them.
    compiled_step: Callable[[Any, int], Step | None] | None = None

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
        self.config.check_window_step()  # users set it on a loaded model
        kwargs = dict(**dict(zip(LATER_PARAMETERS[: len(args)], args, strict=True)), **kwargs)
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
        mode = settings.get_generation_mode(kwargs.get("assistant_model"))
        if mode not in CROPPING_MODES:
            guard = WindowGuard(mode, self.config.max_position_embeddings)
            logits_processor = LogitsProcessorList([*(logits_processor or ()), guard])
        elif self._suits_direct_loop(inputs, settings, kwargs):
            # The library hands a custom loop no streamer, and then has no tokenizer for stop strings.
            kwargs["custom_generate"] = functools.partial(decode_directly, streamer=kwargs.get("streamer"))
            if settings.stop_strings is not None:
                stop = StopStringCriteria(kwargs["tokenizer"], settings.stop_strings)
                kwargs["stopping_criteria"], adjustments["stop_strings"] = StoppingCriteriaList([stop]), None

        if generation_config is None:
            kwargs |= adjustments
        else:  # the library deprecates settings given both ways at once
            generation_config = copy.copy(generation_config)
            vars(generation_config).update(adjustments)
            kwargs |= {name: value for name, value in adjustments.items() if name in kwargs}
        with without_length_reminder():
            return super().generate(inputs, generation_config, logits_processor, **kwargs)

    def _suits_direct_loop(self: Any, inputs: Tensor | None, settings: Any, kwargs: dict[str, Any]) -> bool:
        given = {name for name, value in kwargs.items() if value is not None and not hasattr(settings, name)}
        if (
            not given.issubset(DIRECT_ARGUMENTS)
            or (settings.num_beams or 1) > 1
            or settings.use_cache is False
            or any(getattr(settings, name, None) for name in LIBRARY_SETTINGS)
        ):
            return False
        if settings.stop_strings is not None and (
            "tokenizer" not in given or "stopping_criteria" in given or self.generation_config.stop_strings is not None
        ):
            return False
        if inputs is not None and (inputs.ndim != 2 or inputs.device != self.device):
            return False
        if (mask := kwargs.get("attention_mask")) is not None:
            if inputs is None or (mask.shape, mask.device) != (inputs.shape, inputs.device):
                return False
        elif (padding := settings.pad_token_id) is not None and (
            padding == settings.bos_token_id if inputs is None else padding in inputs[:, -1]
        ):
            return False  # the library guesses a mask, under which a row would end in padding
        return can_replay(self)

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
                input_ids = input_ids[:, -tokens_in_view(length, self.config) :]
                kwargs["position_ids"] = torch.arange(input_ids.shape[1], device=input_ids.device).unsqueeze(0)
            else:
                input_ids, attention_mask = self._rows_in_view(input_ids, attention_mask)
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

    def _rows_in_view(self, input_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        counts = [tokens_in_view(count, self.config) for count in mask.count_nonzero(dim=1).tolist()]
        columns = self.config.max_position_embeddings
        from_the_end = torch.arange(columns, 0, -1, device=mask.device)
        in_view = from_the_end <= torch.tensor(counts, device=mask.device)[:, None]
        return pad_left(input_ids, mask)[0][:, -columns:], in_view.to(mask.dtype)
