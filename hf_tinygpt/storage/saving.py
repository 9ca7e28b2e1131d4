"""Save a model with its tokenizer, and record in its config which tokenizer that is."""

import json
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..model.configuration_tinygpt import vocabulary_digest
from ..model.hub_tinygpt import TinyGPTHubMixin
from ..runtime.terminal import without_library_bars


def tie_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Mark the weights as trained with this tokenizer, wherever they are saved from now on."""
    vocabulary = tokenizer.get_vocab() if tokenizer is not None and tokenizer.is_fast else {}
    model.config.tokenizer_digest = vocabulary_digest(vocabulary, model.config.get_text_config().vocab_size)
    if isinstance(model, TinyGPTHubMixin):  # for `push_to_hub`
        vars(model).update(tokenizer_digest=model.config.tokenizer_digest, trained_with=tokenizer)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """As `save_pretrained`, but an ordinary token that stands in for padding stays ordinary when loaded again.

    Transformers would mark it special, and decoding would then drop it, unless the config has a list of added tokens.
    """
    tokenizer.save_pretrained(folder)
    file, padding = folder / "tokenizer_config.json", tokenizer.added_tokens_decoder.get(tokenizer.pad_token_id)
    settings = json.loads(file.read_bytes())
    if padding is not None and not padding.special:
        settings.setdefault("added_tokens_decoder", {})
    # Transformers indents by 2, so the file's digest in a run's record shows whether it has been saved again since.
    file.write_bytes(json.dumps(settings, indent=4).encode() + b"\n")


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    tie_tokenizer(model, tokenizer)
    with without_library_bars():
        model.save_pretrained(folder)
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)
