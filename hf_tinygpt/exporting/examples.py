"""A prompt that a model's tokenizer can encode, for the commands that an export prints."""

from transformers import PreTrainedTokenizerBase

from ..text.chat_format import ChatFormat
from ..text.conversations import Message
from .source import Source

MOST_NEW_TOKENS = 200


def encodable(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    """`text` without the characters that the tokenizer raises an error for, or drops."""
    return "".join(character for character in text if _token_count(tokenizer, character))


def _token_count(tokenizer: PreTrainedTokenizerBase, text: str) -> int:
    try:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    except Exception:  # `tokenizers` reports an unknown character as a bare Exception
        return 0


def example_prompt(source: Source) -> tuple[str, list[int]]:
    """A word and its ids; without a tokenizer, one id. It comes from no training text: cards repeat it."""
    if (tokenizer := source.tokenizer) is None:
        return "", [source.settings.bos_token_id or 0]
    vocabulary = tokenizer.get_vocab()
    letters = sorted(token for token in vocabulary if len(token) == 1 and token.isalnum())
    # A model of Chinese or Russian text has the letters of "The" as bytes at best, and has never seen them.
    word = "The" if set("The") <= set(letters) and source.window > 4 else None
    word = word or next(iter(letters), None) or str(tokenizer.decode([max(vocabulary.values())]))
    return word, list(tokenizer.encode(word, verbose=False))


def example_message(source: Source) -> tuple[str, list[int]] | None:
    """For a chat model: a user's message and the ids of its whole prompt, if they leave room for a reply."""
    tokenizer, message = source.tokenizer, "Hello"
    if tokenizer is None or not tokenizer.chat_template or encodable(tokenizer, message) != message:
        return None
    ids = ChatFormat(tokenizer).prompt_ids([Message("user", message)])
    return (message, ids) if len(ids) < source.window else None


def new_tokens(source: Source, prompt: list[int]) -> int:
    """How many to ask for, so that they end inside the window."""
    return max(1, min(MOST_NEW_TOKENS, source.window - len(prompt)))
