"""Make and load tokenizers. Ours are plain `tokenizers` files; the two here encode any text without loss."""

import hashlib
import json
import os
import re
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..runtime.errors import InputError
from ..runtime.terminal import say

END_OF_TEXT = "<|endoftext|>"
PADDING = "<|pad|>"  # not END_OF_TEXT: collators drop the labels of padding, and samples would then never end
END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")  # their usual spellings
PADDING_TOKENS = (PADDING, "<pad>", "[PAD]")
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # stands for one byte, and not for the text that it is spelt with

# The word boundaries that llama.cpp knows as `qwen35`. Unlike GPT-2's, they keep line breaks with the punctuation
# before them (2% fewer bits per byte on Shakespeare) and combining marks with their letters.
WORD_PATTERN = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
TRAINING_PIECE = 1000  # bounds the length of a "word" in text without spaces, where merging is quadratic
MAX_TOKEN_BYTES = 32  # so that a repeated passage cannot become one token


def train_bpe(documents: list[str], vocab_size: int) -> PreTrainedTokenizerBase:
    """Byte-level BPE with at most `vocab_size` tokens; fewer if the text runs out of repeated pairs."""
    words = pre_tokenizers.Split(Regex(WORD_PATTERN), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # A Han character is about a word. Learning no merge across one gave 5% fewer bits per byte on Chinese poems.
    han_characters = pre_tokenizers.Split(Regex(r"\p{Han}"), behavior="isolated")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([han_characters, words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        max_token_length=MAX_TOKEN_BYTES,
        special_tokens=[END_OF_TEXT, PADDING],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces = (text[at : at + TRAINING_PIECE] for text in documents for at in range(0, len(text), TRAINING_PIECE))
    tokenizer.train_from_iterator(pieces, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return wrap(tokenizer)


def train_characters(documents: Iterable[str]) -> PreTrainedTokenizerBase:
    """One token for each character of the text. Any other character is spelt as its UTF-8 bytes."""
    tokens = [END_OF_TEXT, PADDING, *sorted(set().union(*documents)), *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return wrap(tokenizer)


def wrap(tokenizer: Tokenizer, **other_roles: str) -> PreTrainedTokenizerBase:
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        pad_token=PADDING,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **other_roles,
    )


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """A tokenizer from a folder, a `tokenizer.json` or the Hub."""
    try:
        if os.path.isfile(name):
            return PreTrainedTokenizerFast(tokenizer_file=name)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # for a stock model, Transformers makes an empty one
            raise FileNotFoundError("It has no vocabulary.")
        return tokenizer
    except Exception as error:  # `tokenizers` reports a bad file as a bare Exception
        raise InputError(
            f"No tokenizer could be loaded from {name}. It must be a folder with tokenizer files, a tokenizer.json "
            f"or a Hub id. ({str(error).strip().splitlines()[0]})"
        ) from error


def borrow_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """Another model's tokenizer, with its vocabulary unchanged, so that the two models can exchange ids.

    A role that it leaves open goes to one of its special tokens. Only an end-of-text token is ever added.
    """
    tokenizer = load_tokenizer(name)
    tokenizer.chat_template = None  # the new model has never seen that format
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    if tokenizer.eos_token is None:
        end = next((token for token in END_TOKENS if token in special), END_OF_TEXT)
        if end not in tokenizer.get_vocab():
            say(f"Warning: {name} has no end-of-text token, so {end} is added to its vocabulary.")
        tokenizer.add_special_tokens({"eos_token": end})
    # The unknown token is free, since a text that needs it is refused.
    spare = special - {tokenizer.eos_token}
    choices = (tokenizer.pad_token, *PADDING_TOKENS, tokenizer.unk_token)
    tokenizer.pad_token = next((token for token in choices if token in spare), tokenizer.eos_token)
    return tokenizer


def start_token_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def rules_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """A hash of all that decides how the tokenizer encodes a text."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"model": tokenizer.get_vocab()}
    parts = [rules.get(part) for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
    markers = [start_token_id(tokenizer), tokenizer.eos_token_id]
    return hashlib.sha256(json.dumps(parts + markers, sort_keys=True).encode()).hexdigest()


def embedding_rows(tokenizer: PreTrainedTokenizerBase) -> int:
    """The embedding rows that its ids need: more than `len(tokenizer)` if they have gaps."""
    return max(tokenizer.get_vocab().values()) + 1
