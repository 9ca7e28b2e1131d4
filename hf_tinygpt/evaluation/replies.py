"""Score the replies in conversations: their loss and, where they are short, how many the model gets exactly."""

import functools
from collections.abc import Iterator

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.chat_format import Example, has_short_replies
from ..inference.loading import end_token_ids
from ..inference.options import SamplingOptions
from ..inference.sampling import continue_ids
from ..inference.streaming import INCOMPLETE, decode
from .scoring import Score, collator_for, token_scores


def score_replies(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: list[Example],
    context: int,
    progress: bool = False,
    with_match: bool | None = None,
) -> Score:
    """The token that ends a reply counts, since stopping is part of replying. Short replies get an exact match too."""
    rows, with_match = sorted(examples, key=len), has_short_replies(examples) if with_match is None else with_match
    bar_tokens = sum(map(len, rows)) if progress else 0
    nats, likeliest = token_scores(model, rows, bar_tokens, collator_for(model), with_match)
    matches = list(_matches(model, tokenizer, rows, likeliest.tolist())) if with_match else []
    share = sum(matches) / len(matches) if matches else None
    return Score.of(nats, sum(row.reply_bytes for row in rows), context, share)


def _matches(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: list[Example], likeliest: list[int]
) -> Iterator[bool]:
    """For each reply, whether greedy decoding would give its text and then stop.

    Up to its first slip, decoding sees the true tokens, so the pass that gave the loss nearly always tells.
    """
    ends, done = {*end_token_ids(model.generation_config), tokenizer.eos_token_id}, 0
    spell = functools.cache(lambda ids: decode(tokenizer, [list(ids)])[0])
    for row in rows:
        ids = row.ids.tolist()
        for start, end in np.flatnonzero(np.diff(row.is_reply, prepend=False, append=False)).reshape(-1, 2).tolist():
            reply, guesses, done = ids[start:end], likeliest[done : done + end - start], done + end - start
            last = next((at for at, token in enumerate(reply) if token in ends), len(reply) - 1)
            slip = next((at for at in range(last + 1) if guesses[at] != reply[at]), None)
            if slip is None:
                yield True
                continue
            wanted, before = spell(tuple(reply[: last + 1])), spell(tuple(reply[:slip]))
            begun = spell((*reply[:slip], guesses[slip]))
            if guesses[slip] in ends:
                yield before == wanted
            elif begun != before and wanted.startswith(begun.rstrip(INCOMPLETE) or "\0"):  # spelt in other tokens?
                greedy = SamplingOptions(max_new_tokens=len(wanted.encode()) + 1, temperature=0)
                yield continue_ids(model, tokenizer, ids[:start], greedy) == wanted
            else:
                yield False
