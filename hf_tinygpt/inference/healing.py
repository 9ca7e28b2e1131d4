"""Token healing: the ways in which a model could have written a prompt's end, and how likely each is.

Alone, "very " ends in a token for the space, which training text has only before odd things. In running text that space
begins the next token. So a way to write the prompt is a stem of tokens that stops short of its end, and then one token
that reaches or passes it. All of this compares tokens as the vocabulary spells them, so it may cut a character's bytes.
"""

import bisect
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from more_itertools import ilen, longest_common_prefix, unique_everseen
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.tokenizer import BYTE_TOKEN
from ..data.words import is_word_tokenizer
from .loading import inference, vocabulary_size, window_size
from .streaming import decode

TAIL_CHARACTERS = 200  # of the prompt; no token before these is changed
PROBES = 16  # for each place where the last token could begin

Stem = tuple[int, ...]


@dataclass(frozen=True)
class Endings:
    choices: list[tuple[Stem, int]]
    logprobs: Tensor  # (1, choices), up to a constant

    def rows(self, picks: list[int]) -> list[list[int]]:
        return [[*self.choices[pick][0], self.choices[pick][1]] for pick in picks]


def endings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, ids: list[int], start_token: int | None
) -> Endings | None:
    """None if there is nothing to choose: the prompt's own `ids` are the only way."""
    if is_word_tokenizer(tokenizer):  # e4 is not the start of e4+
        return None
    if not prompt or not decode(tokenizer, [ids])[0].endswith(prompt[-1]):  # the tokenizer drops or alters its end
        return None
    ways = _ways(tokenizer, prompt[-TAIL_CHARACTERS:], ids)
    banned, rows = set(model.generation_config.suppress_tokens or ()) - {ids[-1]}, vocabulary_size(model)
    ways = {stem: [token for token in last if token < rows and token not in banned] for stem, last in ways.items()}
    if sum(map(len, ways.values())) < 2:
        return None

    shared, longest = ilen(longest_common_prefix(ways)), max(map(len, ways))
    opening = () if shared or start_token is None else (start_token,)  # something must predict the first token
    shared, longest = shared + len(opening), longest + len(opening)
    first = int(max(0, longest - window_size(model)))
    if first >= shared:
        return None

    @functools.cache
    def logprobs_after(stem: Stem) -> Tensor:
        """(positions, V): for each token that the stems do not share, and the next."""
        inputs, kept = torch.tensor([(opening + stem)[first:]], device=model.device), len(opening + stem) - shared + 1
        return model(input_ids=inputs, use_cache=False, logits_to_keep=kept)[0][0, -kept:].float().log_softmax(-1).cpu()

    scores = []
    with inference(model):
        for stem, last in ways.items():
            # One forward pass serves every stem that begins another.
            logprobs = logprobs_after(max((other for other in ways if other[: len(stem)] == stem), key=len))
            own = (opening + stem)[shared:]
            scores.append(sum(logprobs[at, token] for at, token in enumerate(own)) + logprobs[len(own), last])
    return Endings([(stem, token) for stem, last in ways.items() for token in last], torch.cat(scores)[None])


def _ways(tokenizer: PreTrainedTokenizerBase, tail: str, ids: list[int]) -> dict[Stem, list[int]]:
    """Each stem, with the tokens that can follow it."""
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    spellings = sorted(token for token in vocabulary if token not in added and not BYTE_TOKEN.fullmatch(token))

    def starting_with(rest: str) -> list[str]:
        return spellings[bisect.bisect_left(spellings, rest) : bisect.bisect_left(spellings, rest + "\U0010ffff")]

    def spell(texts: list[str]) -> list[list[str]]:
        rows = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        return [list(tokenizer.convert_ids_to_tokens(row)) for row in rows]

    [own] = spell([tail])
    spelt, ways = "".join(own), {tuple(ids[:-1]): [ids[-1]]}
    # The tokenizer itself finds the stems, from the tail with some likely continuations: "Elizab" may be E|l|iz|ab,
    # where "Elizabeth" is El|izabeth.
    probes = _continuations(spelt, starting_with, vocabulary, tokenizer) | {"a", *tail[-PROBES:]}
    stems = [own[:length] for length in range(len(own))]
    for tokens in spell([tail + probe for probe in sorted(probes)]):
        stems.append(tokens[: bisect.bisect_left(list(itertools.accumulate(map(len, tokens))), len(spelt))])
    for stem in unique_everseen(stems, tuple):
        same, begun = ilen(longest_common_prefix([stem, own])), "".join(stem)
        kept = len(ids) - len(own[same:])
        fits_prompt = kept >= 0 and ids[kept:] == [vocabulary[token] for token in own[same:]]
        if fits_prompt and spelt.startswith(begun) and (last := starting_with(spelt[len(begun) :])):
            key = (*ids[:kept], *(vocabulary[token] for token in stem[same:]))
            ways[key] = sorted({*ways.get(key, ()), *(vocabulary[token] for token in last)})
    return ways


def _continuations(
    spelt: str, starting_with: Callable[[str], list[str]], ranks: dict[str, int], tokenizer: PreTrainedTokenizerBase
) -> set[str]:
    """What the commonest tokens that begin with an end of the prompt would add to it."""
    return {
        tokenizer.convert_tokens_to_string([token[size:]])
        for size in range(1, len(spelt) + 1)
        for token in sorted(starting_with(spelt[-size:]), key=ranks.__getitem__)[:PROBES]
    }
