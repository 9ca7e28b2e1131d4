"""What the package adds to the uploader that is saved with every model. Unlike that code, this can be fixed later."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..model import hub_tinygpt as hub
from ..model.configuration_tinygpt import fits_digest, vocabulary_digest
from ..model.hub_tinygpt import CONFIG, SETTINGS_FILES, TEMPLATE, Card, Files, digest, vocabulary_of
from ..storage.reading import own_tokenizer
from ..storage.saving import save_tokenizer
from . import edits


class PackageUploader(hub.Uploader):
    """Also reads a run's record and release 0.2.0's files, and lets a push revise what an earlier one sent."""

    own_tokenizer = staticmethod(own_tokenizer)
    load_card = staticmethod(edits.load_card)
    own_card = staticmethod(edits.read_card)

    def save_tokenizer(self, model: Any, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
        """A model that `train` returned has its tokenizer with it. That is the default, until the model is resized."""
        if tokenizer is None and len(getattr(model, "trained_with", None) or ()) == model.config.vocab_size:
            tokenizer = model.trained_with
        if tokenizer is not None:
            save_tokenizer(tokenizer, folder)
            if not fits_digest(tokenizer.get_vocab(), model.tokenizer_digest):
                logging.getLogger(__name__).warning("The tokenizer given is not the one this model was saved with.")

    def merge_cards(self, card: Card, old: Card) -> Card:
        """Also records each paragraph that is sent, so that the next push can tell it from one written on the Hub."""
        written_there = [part for part in old.words() if digest(part) not in old.sent]
        sent = [card.text, *(part for part in card.words() if part not in written_there), *card.entries()]
        return replace(edits.merge_cards(card, old), sent=" ".join(map(digest, sent)))

    def files_to_keep(self, ours: Files, theirs: Files, old_card: Card, same_weights: bool) -> set[str]:
        """Where the repo's model came some other way, such as from release 0.2.0, its files are not a person's."""
        old_config, vocabulary = json.loads(theirs.get(CONFIG, "{}")), vocabulary_of(theirs)
        rows = old_config.get("vocab_size", 0)
        if old_config and "tokenizer_digest" not in old_config:  # then the tokenizer there is that model's
            theirs = theirs | {CONFIG: json.dumps({"tokenizer_digest": vocabulary_digest(vocabulary, rows)}).encode()}
        kept = super().files_to_keep(ours, theirs, old_card, same_weights)
        if not old_card.sent and len(vocabulary) <= rows:  # a larger one was pushed first, or has gained tokens
            kept -= ours.keys()
        if ours.keys() - SETTINGS_FILES:  # we bring a tokenizer
            if not old_card.sent and ("tags", "conversational") in old_card.entries():
                kept.discard(TEMPLATE)
            if "tokenizer.json" not in ours:  # so there is no digest to check the repo's against
                kept &= SETTINGS_FILES
        return kept

    def upload(self, repo_id: str, folder: Path, small: Files, card: Card, **options: Any) -> tuple[Any, list[Any]]:
        """First ties the config to the tokenizer, and drops the local paths that some Transformers releases save."""
        cleaned = {}
        for name in small.keys() & {CONFIG, "tokenizer_config.json"}:
            old = json.loads(small[name])
            new = {key: value for key, value in old.items() if not key.endswith(("name_or_path", "_file", "cache_dir"))}
            if name == CONFIG and small.keys() - SETTINGS_FILES:
                new["tokenizer_digest"] = vocabulary_digest(vocabulary_of(small), old.get("vocab_size"))
            if new != old:
                cleaned[name] = json.dumps(new, indent=2).encode()
        return super().upload(repo_id, folder, small | cleaned, card, **options)
