"""`hf_tinygpt.inspect`: what a model does on one text, from one forward pass."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.chat_format import ChatFormat
from ..data.conversations import Message
from ..data.encoding import check_lossless
from ..data.read.reading import check_unicode
from ..data.tokenizer import start_token_id
from ..evaluation.evaluate import check_finite
from ..evaluation.logprobs import token_texts
from ..evaluation.scoring import token_losses
from ..inference.loading import ModelSource, check_ids_fit, inference, open_model, window_size
from ..publishing.card import public_name
from ..runtime.errors import InputError
from ..runtime.terminal import say
from ..storage.layout import PRIVATE, SNAPSHOTS, snapshots_in
from .names import special_tokens, token_namer
from .options import InspectOptions
from .page import model_facts
from .recording import eager_attention, lens_logits, recording, unknown_layout
from .result import Inspection, Prediction

MOST_TOKENS = 2048
MOST_ATTENTION_WEIGHTS = 2**28  # 1 GB in float32
LENS_TOLERANCE = 0.02  # of the largest logit; a model may run under autocast, and the lens does not


def inspect(
    model: ModelSource, text: str, *, tokenizer: PreTrainedTokenizerBase | None = None, **keywords: Any
) -> Inspection:
    """The tokens of `text`, what the model predicts after each, its attention, and the logit lens.

    `model` is a folder, a Hub id, or a model object given with its `tokenizer`, which is left as it was. The other
    keywords are the command's options: `top`, `chat`, `reply`, `start_token` and `device`.
    """
    options = InspectOptions.from_keywords(keywords)
    if not isinstance(text, str):
        raise InputError(f"The text is a {type(text).__name__}; it must be one string.")
    check_unicode(text, "The text")
    check_unicode(options.reply or "", "The reply")
    is_named = isinstance(model, str | os.PathLike)
    name = os.path.expanduser(model) if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
    kept = snapshots_in(Path(name, PRIVATE, SNAPSHOTS).absolute()) if is_named else {}

    def inspect_snapshot(folder: Path) -> Inspection:
        return _inspect(*open_model(folder, None, options.device), text, options, folder.name, {})

    later = {step: functools.partial(inspect_snapshot, folder) for step, folder in kept.items()}
    opened, tokenizer = open_model(model, tokenizer, options.device)
    if tokenizer.chat_template and not options.chat:
        say("Note: this model learnt to reply to messages, and the text is read as it is. For a message, add --chat.")
    return _inspect(opened, tokenizer, text, options, public_name(name) if name else "model", later)


def _inspect(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    options: InspectOptions,
    name: str,
    snapshots: Mapping[int, Callable[[], Inspection]],
) -> Inspection:
    bare = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's adapters are inside it
    if not hasattr(bare, "get_output_embeddings") or bare.get_output_embeddings() is None:
        raise InputError(f"This model is a {type(bare).__name__}. Give one that predicts the next token.")
    ids, given = (
        _chat_ids(tokenizer, text, options.reply or "") if options.chat else (_ids(tokenizer, text, options), 1)
    )
    _check_length(bare, len(ids))
    check_ids_fit(model, max(ids))

    inputs, spell, special = torch.tensor(ids, device=model.device), token_namer(tokenizer), special_tokens(tokenizer)
    with inference(model):
        with eager_attention(bare), recording(bare) as recorded:
            logits = model(input_ids=inputs[None], use_cache=False)[0][0]  # (T, V)
        check_finite(float(logits.sum(dtype=torch.float32)))
        if len(logits) != len(ids):
            raise InputError("This model adds virtual tokens to the text, which inspect cannot show.")
        # The last layer's lens is the model's own prediction. If it were not, every layer's would be wrong.
        error = (lens_logits(bare, recorded.streams[-1][0]) - logits).abs().max()
        if error > LENS_TOLERANCE * logits.abs().max() or any(weights is None for weights in recorded.attention):
            raise unknown_layout(bare)
        lens = [_likeliest(lens_logits(bare, stream[0]), options.top, spell) for stream in recorded.streams[:-1]]
    next_tokens = _likeliest(logits, options.top, spell)
    attention = torch.cat([weights.float().cpu() for weights in recorded.attention])
    if attention[:, :, 0, 1:].any():  # the first token looks at later ones
        raise unknown_layout(bare)

    nats = [0.0] * given + token_losses(logits[:-1], inputs[1:]).tolist()[given - 1 :]
    texts = token_texts(tokenizer, lambda token: "" if token in special else spell(token), ids, text)
    return Inspection(
        name=name,
        facts=model_facts(bare),
        ids=ids,
        tokens=[special.get(token, piece) for token, piece in zip(ids, texts, strict=True)],
        names=list(map(spell, ids)),
        is_special=[token in special for token in ids],
        given=given,
        surprise=[each / math.log(2) for each in nats],
        next_tokens=next_tokens,
        attention=attention,
        lens=[*lens, next_tokens],
        _snapshots=snapshots,
    )


def _chat_ids(tokenizer: PreTrainedTokenizerBase, message: str, reply: str) -> tuple[list[int], int]:
    """The ids, and how many are the prompt's. Training does not predict those, so their surprise means nothing."""
    if not tokenizer.chat_template:
        raise InputError("This model has no chat template, so it has not learnt to reply. Leave out --chat.")
    check_lossless(tokenizer, [message, reply])
    prompt = ChatFormat(tokenizer).prompt_ids([Message("user", message)])
    replied = tokenizer(reply, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    return prompt + replied, len(prompt)


def _ids(tokenizer: PreTrainedTokenizerBase, text: str, options: InspectOptions) -> list[int]:
    check_lossless(tokenizer, [text])
    ids, start = tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"], start_token_id(tokenizer)
    if (options.start_token or not ids) and ids[:1] != [start]:
        if start is None:
            fix = "Leave out --start-token." if ids else "The text is empty: give some."
            raise InputError(f"This model has no start token. {fix}")
        return [start, *ids]
    return ids


def _check_length(model: Any, tokens: int) -> None:
    config = model.config.get_text_config()
    heads = config.num_hidden_layers * getattr(config, "num_attention_heads", 1)
    most, window = min(MOST_TOKENS, math.isqrt(MOST_ATTENTION_WEIGHTS // heads)), window_size(model)
    if tokens > min(most, window):
        limit = f"this model's window is {window:,}" if window <= most else f"inspect takes {most:,} for this model"
        raise InputError(f"The text takes {tokens:,} tokens, counting any start token, and {limit}. Shorten it.")


def _likeliest(logits: Tensor, count: int, spell: Callable[[int], str]) -> list[list[Prediction]]:
    probabilities, ids = logits.float().softmax(dim=-1).topk(min(count, logits.shape[-1]))  # each (T, count)
    rows = zip(ids.tolist(), probabilities.tolist(), strict=True)
    return [list(map(Prediction, map(spell, tokens), values)) for tokens, values in rows]
