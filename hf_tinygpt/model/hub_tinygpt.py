"""`push_to_hub` that leaves a usable repo: the library's own sends no tokenizer, and a card of blanks."""

import hashlib
import json
import logging
import os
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

TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", TEMPLATE_FILE)

_NAME_LINE = re.compile(r'^name = ".*"  # a folder or a Hub id$', re.MULTILINE)
_SEAL = re.compile(r"<!-- hf_tinygpt: (\w+) -->")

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
    return _NAME_LINE.sub(lambda _: _name_line(repo_id), card)


def plain_card(repo_id: str, architecture: str, with_tokenizer: bool) -> str:
    """For weights whose training nothing is known about."""
    return sealed_card(
        "---\nlibrary_name: transformers\ntags:\n- hf_tinygpt\n---\n\n# A small language model\n\n"
        f"```python\n{loading_example(repo_id, architecture, with_tokenizer)}\n```\n"
    )


def sealed_card(card: str) -> str:
    """The card, ending in a hash that shows whether anyone has edited it since."""
    return f"{_SEAL.sub('', card).rstrip()}\n\n<!-- hf_tinygpt: {_card_digest(card)} -->\n"


def is_unedited(card: str) -> bool:
    return _SEAL.findall(card) == [_card_digest(card)]


def _card_digest(card: str) -> str:
    return hashlib.sha256("".join(_NAME_LINE.sub("", _SEAL.sub("", card)).split()).encode()).hexdigest()[:16]


def saved_card(source: str | None, token: Any = None) -> str | None:
    """The card of a folder or a repo. A README without a model's metadata is somebody's notes, and not for sending."""
    # A run puts its card under `_run` if the README at the top is the user's, and so not about this model.
    for name in ["_run/README.md"] * os.path.isdir(source or "") + ["README.md"]:
        if file := saved_file(source, name, token):
            text = file.read_text(encoding="utf-8-sig", errors="replace")
            if re.match(r"\s*---\s*\n(?:(?!---).*\n)*?(library_name|pipeline_tag):", text):
                return text
    return None


class TinyGPTHubMixin(PreTrainedModel):
    config: TinyGPTConfig
    trained_with: PreTrainedTokenizerBase | None = None  # set on the model that `train` returns

    def push_to_hub(self, repo_id: str, *, tokenizer: PreTrainedTokenizerBase | None = None, **kwargs: Any) -> Any:
        """The library's `push_to_hub`, then a tokenizer and a card.

        The tokenizer is the one given, or else the one saved where this model was loaded from. A card that someone has
        written or edited in the repo is kept.
        """
        token = kwargs.get("token")
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=kwargs.get("private"), exist_ok=True).repo_id
        had_model, old_card = api.file_exists(repo_id, "config.json"), saved_file(repo_id, "README.md", token)
        needs_card = old_card is None or is_unedited(old_card.read_text(encoding="utf-8", errors="replace"))
        unchanged = self._is_as_saved(token)
        commit: Any = super().push_to_hub(repo_id, **kwargs)
        revision = commit.pr_revision or kwargs.get("revision")

        if tokenizer is None and len(self.trained_with or ()) == self.config.vocab_size:  # so not resized since
            tokenizer = self.trained_with
        with tempfile.TemporaryDirectory() as folder:
            if tokenizer is not None:
                has_tokenizer = bool(tokenizer.save_pretrained(folder))
            else:
                has_tokenizer = self._add_source_tokenizer(
                    Path(folder), repo_id, token, revision, had_model and unchanged
                )
            if not has_tokenizer:
                logger.warning("%s has no tokenizer yet. Call tokenizer.push_to_hub, or pass tokenizer=.", repo_id)
            if needs_card:
                # A card's results hold only for the weights that it was written for.
                card = saved_card(self.name_or_path, token) if unchanged else None
                card = card or plain_card(repo_id, type(self).__name__, has_tokenizer)
                _write_card(Path(folder), card_for_repo(card, repo_id), kwargs.get("tags"), self.model_tags)
            if not any(Path(folder).iterdir()):
                return commit
            extras = api.upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                revision=revision,
                commit_message="Upload tokenizer and card",
                delete_patterns=TEMPLATE_FILE if had_model and Path(folder, "tokenizer.json").exists() else None,
            )
        return commit if commit.pr_revision else extras

    def _add_source_tokenizer(
        self, folder: Path, repo_id: str, token: Any, revision: str | None, replace: bool
    ) -> bool:
        """Copy the tokenizer beside the loaded weights, if it still fits. Returns whether the repo will have one."""
        config = saved_file(self.name_or_path, "config.json", token)
        resized = config is None or json.loads(config.read_bytes()).get("vocab_size") != self.config.vocab_size
        ours = None if resized else _saved_vocabulary(self.name_or_path, token, None)
        theirs = _saved_vocabulary(repo_id, token, revision)
        names: tuple[str, ...] = TOKENIZER_FILES if ours else ()
        # One that was pushed first may have gained tokens or a chat template, so it only gets what it lacks.
        if ours and theirs and ours.items() <= theirs.items() and not replace:
            names = () if saved_file(repo_id, TEMPLATE_FILE, token, revision) else (TEMPLATE_FILE,)
        for name in names:
            if file := saved_file(self.name_or_path, name, token):
                shutil.copyfile(file, folder / name)
        return bool(ours or theirs)

    def _is_as_saved(self, token: Any) -> bool:
        """Whether the weights are those where this model was loaded from."""
        weights = saved_file(self.name_or_path, "model.safetensors", token)
        if weights is None or self.config.architectures != [type(self).__name__]:
            return False
        current = {name: tensor for name, tensor in self.state_dict().items() if not tensor.is_meta}
        with safe_open(weights, "pt") as saved:
            names = saved.keys()
            return all(name in current and torch.equal(saved.get_tensor(name), current[name].cpu()) for name in names)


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
    (folder / "README.md").write_bytes((sealed_card(str(card)) if is_unedited(text) else str(card)).encode())
