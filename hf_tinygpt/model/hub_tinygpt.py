"""`push_to_hub` that leaves a usable repo: the library's own sends no tokenizer, and a card of blanks."""

import json
import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, ModelCard
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.utils.hub import cached_file

from .configuration_tinygpt import AUTO_MAP, TinyGPTConfig

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

logger = logging.getLogger(__name__)


def loading_example(name: str, architecture: str, with_tokenizer: bool = True) -> str:
    """A card's Python lines that load a model of that class."""
    ours = [auto for auto, target in AUTO_MAP.items() if target.endswith(f".{architecture}")]
    auto = ours[0] if ours else "AutoModelForCausalLM"
    trust = ", trust_remote_code=True" if ours else ""
    lines = [f"from transformers import {auto}, AutoTokenizer\n", _name_line(name)]
    lines.append(f"model = {auto}.from_pretrained(name{trust})")
    if with_tokenizer:
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(name{trust})")
    return "\n".join(lines)


def _name_line(name: str) -> str:
    text = json.dumps(name, ensure_ascii=not name.isprintable())  # Python reads JSON's pairs of surrogates apart
    return f"name = {text}  # a folder or a Hub id"


def card_for_repo(card: str, repo_id: str) -> str:
    """The card, with its example loading from the repo."""
    return re.sub(r'^name = ".*"  # a folder or a Hub id$', lambda _: _name_line(repo_id), card, flags=re.MULTILINE)


def plain_card(repo_id: str, architecture: str, with_tokenizer: bool) -> str:
    """For weights whose training nothing is known about."""
    return (
        "---\nlibrary_name: transformers\ntags:\n- hf_tinygpt\n---\n\n# A small language model\n\n"
        f"```python\n{loading_example(repo_id, architecture, with_tokenizer)}\n```\n"
    )


def is_model_card(text: str) -> bool:
    """A README without metadata is somebody's notes, which must not be published in passing."""
    return re.match(r"\ufeff?\s*---\s*\n.*?^(library_name|tags|pipeline_tag|license):", text, re.S | re.M) is not None


class TinyGPTHubMixin(PreTrainedModel):
    config: TinyGPTConfig

    def push_to_hub(self, repo_id: str, *, tokenizer: PreTrainedTokenizerBase | None = None, **kwargs: Any) -> Any:
        """The library's `push_to_hub`, then a tokenizer and a card.

        The tokenizer is the one given, or else the one saved where this model was loaded from. A card that the repo
        already has is kept.
        """
        token = kwargs.get("token")
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=kwargs.get("private"), exist_ok=True).repo_id
        had_card = api.file_exists(repo_id, "README.md")
        commit: Any = super().push_to_hub(repo_id, **kwargs)
        revision = commit.pr_revision or kwargs.get("revision")

        with tempfile.TemporaryDirectory() as folder:
            if tokenizer is None:
                has_tokenizer = self._add_source_tokenizer(Path(folder), repo_id, token, revision)
            else:
                has_tokenizer = bool(tokenizer.save_pretrained(folder))
            if not has_tokenizer:
                logger.warning("%s has no tokenizer yet. Call tokenizer.push_to_hub, or pass tokenizer=.", repo_id)
            if not had_card:
                card = self._source_card(token) or plain_card(repo_id, type(self).__name__, has_tokenizer)
                _write_card(Path(folder), card_for_repo(card, repo_id), kwargs.get("tags"), self.model_tags)
            if not any(Path(folder).iterdir()):
                return commit
            message = "Upload tokenizer and card"
            extras = api.upload_folder(repo_id=repo_id, folder_path=folder, revision=revision, commit_message=message)
        return commit if commit.pr_revision else extras

    def _add_source_tokenizer(self, folder: Path, repo_id: str, token: Any, revision: str | None) -> bool:
        """Copy the tokenizer beside the loaded weights, if it still fits. Returns whether the repo will have one."""
        config = saved_file(self.name_or_path, "config.json", token)
        resized = config is None or json.loads(config.read_bytes()).get("vocab_size") != self.config.vocab_size
        ours = None if resized else _saved_vocabulary(self.name_or_path, token, None)
        theirs = _saved_vocabulary(repo_id, token, revision)
        # One that was pushed first may have gained tokens or a chat template since.
        if ours and not (theirs and ours.items() <= theirs.items()):
            for name in TOKENIZER_FILES:
                if file := saved_file(self.name_or_path, name, token):
                    shutil.copyfile(file, folder / name)
        return bool(ours or theirs)

    def _source_card(self, token: Any) -> str | None:
        """The card beside the loaded weights, if they are unchanged: otherwise its results are no longer true."""
        card, weights = (saved_file(self.name_or_path, name, token) for name in ("README.md", "model.safetensors"))
        if card is None or weights is None or self.config.architectures != [type(self).__name__]:
            return None
        current = self.state_dict()
        with safe_open(weights, "pt") as saved:
            names = saved.keys()
            if not all(name in current and torch.equal(saved.get_tensor(name), current[name].cpu()) for name in names):
                return None
        text = card.read_text(encoding="utf-8-sig", errors="replace")
        return text if is_model_card(text) else None


def saved_file(source: str | None, name: str, token: Any, revision: str | None = None) -> Path | None:
    try:
        path = cached_file(source, name, token=token, revision=revision) if source else None
    except (OSError, ValueError):  # no such file, or the folder has been moved
        return None
    return Path(path) if path else None


def _saved_vocabulary(source: str | None, token: Any, revision: str | None) -> dict[str, int] | None:
    file = saved_file(source, "tokenizer.json", token, revision)
    return None if file is None else PreTrainedTokenizerFast(tokenizer_file=str(file)).get_vocab()


def _write_card(folder: Path, text: str, *tag_lists: str | list[str] | None) -> None:
    card = ModelCard(text)
    asked = [tag for tags in tag_lists for tag in ([tags] if isinstance(tags, str) else tags or [])]
    card.data["tags"] = list(dict.fromkeys([*card.data.get("tags", []), *asked]))
    card.save(folder / "README.md")
