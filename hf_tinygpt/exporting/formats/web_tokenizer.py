"""A tokenizer as the playground needs it: its rules for Hugging Face's JavaScript library, and its tokens' names."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...data.chat_format import HISTORY_KEY
from ...data.words import is_word_tokenizer
from ...inspecting.names import special_tokens, token_namer
from ...runtime.errors import InputError
from ..check import awkward_text

# What these pre-tokenizers match. The JavaScript library has them built in, with JavaScript's own \s and \w, which
# are not Rust's. It translates a pattern that is spelt out.
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
WORDS = {"WhitespaceSplit": r"\S+", "Whitespace": r"\w+|[^\w\s]+"}


def describe_tokenizer(tokenizer: PreTrainedTokenizerBase, rows: int) -> dict[str, Any]:
    if not tokenizer.is_fast:
        raise InputError(f"A page needs a tokenizer.json, which this {type(tokenizer).__name__} does not have.")
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    rules["pre_tokenizer"] = rules["pre_tokenizer"] and _spelt_out(rules["pre_tokenizer"])
    text = awkward_text(tokenizer)
    chat = tokenizer.chat_template and {
        "template": tokenizer.get_chat_template(),
        "variables": tokenizer.special_tokens_map,
        "remembers": tokenizer.init_kwargs.get(HISTORY_KEY, True),
    }
    return {
        "rules": rules,
        "names": list(map(token_namer(tokenizer), range(rows))),
        "special": list(special_tokens(tokenizer)),
        "chat": chat or None,
        "isWords": is_word_tokenizer(tokenizer),
        # The page encodes this as it starts, and warns if its ids are others.
        "probe": {"text": text, "ids": tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]},
    }


def _spelt_out(step: dict[str, Any]) -> dict[str, Any]:
    """The same pre-tokenizer, in a form that splits text in JavaScript as it does here."""
    if step["type"] == "Sequence":
        return step | {"pretokenizers": list(map(_spelt_out, step["pretokenizers"]))}
    if step["type"] in WORDS:
        return _matches_of(WORDS[step["type"]])
    if step["type"] == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]:
        return {"type": "Sequence", "pretokenizers": [_matches_of(GPT2_WORDS), step | {"use_regex": False}]}
    if step["type"] == "Split" and "Regex" in step["pattern"]:  # the library ignores case in ASCII only
        pattern = step["pattern"]["Regex"].replace("(?i:'s|", "(?i:'s|'\N{LATIN SMALL LETTER LONG S}|")
        return step | {"pattern": {"Regex": pattern}}
    return step


def _matches_of(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}
