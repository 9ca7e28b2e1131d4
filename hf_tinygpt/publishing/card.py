"""The model card of an output folder. It is public, so it holds no training text and no path."""

import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tokenizers
import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import __version__
from ..inference.loading import vocabulary_size, window_size
from ..model.configuration_tinygpt import TinyGPTConfig
from ..model.hub_tinygpt import CARD, Card, loading_example, weights_digest
from ..runtime.terminal import first_few, printable, say
from ..storage.atomic import file_digest
from ..storage.folder import OutputFolder
from ..storage.layout import PRIVATE
from .edits import is_edited, load_card, merge_cards

FILES_SHOWN = 10
CONTINUE_TEXT = """tokens = model.generate(**tokenizer({text}, return_tensors="pt"), max_new_tokens={count})
print(tokenizer.decode(tokens[0], skip_special_tokens=True))"""
ANSWER_MESSAGE = """messages = [{{"role": "user", "content": {text}}}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens={count})
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))"""


@dataclass(frozen=True)
class CardFacts:
    """What a job says of its model. The texts are Markdown: pass anything of the user's through `literal`."""

    origin: str  # a sentence on how the model came to be
    sections: dict[str, list[str]] = field(default_factory=dict)  # each heading's bullet points
    command: str | None = None  # with each path cut down by `public_name`; shown as it is
    base_model: str | None = None  # a Hub id
    license: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)  # any other entries
    example: str | None = None  # Python that runs an export, in place of the usual lines
    library: str = "transformers"

    def stage(self, folder: OutputFolder, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Add a card to the folder's staged model, of which `model` needs only the shapes. No edit is lost."""
        out, staging = folder.path, folder.staging()
        card, target = render_card(public_name(out), model, tokenizer, self, weights_digest(staging)), staging / CARD
        aside = out / PRIVATE / CARD
        if (out / CARD).exists() and is_edited(out / CARD):
            say(f"Warning: {out / CARD} is yours, and was left as it is. The new card is {aside}.")
            target = staging / PRIVATE / CARD
        if aside.exists() and is_edited(aside):
            try:
                card = merge_cards(card, load_card(aside))
            except ValueError:  # no reason to lose the run, or the file
                aside.replace(kept := aside.with_name(f"README.{file_digest(aside)}.md"))
                say(f"Warning: the metadata in {aside} cannot be read. That file is now {kept}.")
        target.write_bytes(str(card).encode())


def is_local(source: str | os.PathLike[str]) -> bool:
    """Whether it is a path, and not a Hub id."""
    return os.path.lexists(source) or not re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", os.fspath(source))


def base_name(path: str | os.PathLike[str]) -> str:
    """A path's last part, also for `.` and for a path that ends in a slash."""
    return os.path.basename(os.path.abspath(path))


def public_name(source: str | os.PathLike[str]) -> str:
    """A file or folder by its base name; a Hub id as it is."""
    return base_name(source) if is_local(source) else os.fspath(source)


def literal(text: str) -> str:
    """A code span that shows `text` as it is, whatever markup it holds."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return fence + padding + _one_line(text) + padding + fence


def _one_line(text: str) -> str:
    # A file name need not be valid Unicode.
    return printable(text).replace("\n", "\\n").encode(errors="backslashreplace").decode()


def describe_files(files: Sequence[str]) -> str:
    return first_few(files, FILES_SHOWN, show=literal, between=", ")


def library_versions() -> dict[str, str]:
    return {
        "hf_tinygpt": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "tokenizers": tokenizers.__version__,
    }


def generating_example(chats: bool, text: str, count: int) -> str:
    """Python lines that continue `text`, or answer it, after those of `loading_example`."""
    return (ANSWER_MESSAGE if chats else CONTINUE_TEXT).format(text=json.dumps(text, ensure_ascii=False), count=count)


def render_card(
    name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, facts: CardFacts, weights: str
) -> Card:
    """`name` is the folder's base name, and `weights` their digest."""
    ours = model.config.model_type == TinyGPTConfig.model_type and not facts.example
    chats = tokenizer is not None and bool(tokenizer.chat_template)
    metadata: dict[str, Any] = {
        "library_name": facts.library,
        "pipeline_tag": "text-generation",
        "tags": ["hf_tinygpt", *["custom_code"] * ours, *["conversational"] * chats],
        "base_model": facts.base_model,
        "license": facts.license,
        **facts.metadata,
    }
    example = loading_example(name, type(model).__name__, with_tokenizer=tokenizer is not None)
    if tokenizer is not None:
        example += "\n" + generating_example(chats, "Hello" if chats else "The", 50)

    parts = [
        f"# {literal(name)}",
        f"A causal language model of {model.num_parameters():,} parameters ({literal(type(model).__name__)}), with a "
        f"vocabulary of {vocabulary_size(model):,} and a window of {window_size(model):,} tokens. {facts.origin}",
        f"## Use\n\n```python\n{facts.example or example}\n```",
    ]
    if ours:
        parts.append(
            "`trust_remote_code=True` runs the Python files stored here, and needs Transformers 5.24 or later. After "
            "`import hf_tinygpt` it can be left out. `transformers serve` and `transformers chat` load only stock "
            "classes: give them the folder that `tinygpt export MODEL --format transformers --out stock` writes."
        )
    for heading, points in facts.sections.items():
        parts.append(f"## {heading}\n\n" + "\n".join(f"- {point}" for point in points))
    if facts.command:
        parts.append(f"## Command\n\nFiles are shown by base name.\n\n    {_one_line(facts.command)}")
    versions = ", ".join(f"{library} {version}" for library, version in library_versions().items())
    parts.append(f"## Versions\n\n{versions}.")
    parts.append(
        "## Limits\n\nA model this small imitates its training text, and must not inform any decision. It can repeat "
        "that text word for word, with whatever is private or offensive in it."
    )
    given = {key: value for key, value in metadata.items() if value is not None}
    return Card.generated(given, "\n\n".join(parts), weights)
