"""Conversations to token ids through a chat template, with each reply's tokens marked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from ..runtime.errors import InputError
from ..runtime.terminal import say
from .conversations import SHORT_REPLY, Conversation, Message, replies
from .read.reading import count_bytes
from .read.skipping import Skipped

# Plain words, so that a base model needs no new token; short, since a tiny model's window is.
CHAT_TEMPLATE = """\
{{- bos_token or '' }}
{%- for message in messages %}
    {{- message['role'] | capitalize + ':\\n' }}
    {%- if message['role'] == 'assistant' %}
        {%- generation %}{{ message['content'] + eos_token }}{% endgeneration %}
    {%- else %}
        {{- message['content'] + '\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:\\n' }}
{%- endif %}
"""
HISTORY_KEY = "chat_history"  # in tokenizer_config.json; false if the model has only ever seen single exchanges
_BREAK = "\0"  # in no message, so it can mark where the tokenizer must not join characters


@dataclass(frozen=True)
class Example:
    ids: NDArray[np.int32]
    is_reply: NDArray[np.bool_]  # with the token that ends each reply
    reply_bytes: int
    whole: bool  # False if its later turns did not fit

    def __len__(self) -> int:
        return len(self.ids)


def has_short_replies(examples: list[Example]) -> bool:
    return sum(example.reply_bytes for example in examples) <= SHORT_REPLY * len(examples)


def teach_chat(tokenizer: PreTrainedTokenizerBase, conversations: list[Conversation]) -> None:
    """Give the tokenizer a chat template, and note in it whether those conversations have several turns."""
    if any(len(replies([conversation])) > 1 for conversation in conversations):
        tokenizer.init_kwargs.pop(HISTORY_KEY, None)
    elif not tokenizer.chat_template:
        tokenizer.init_kwargs[HISTORY_KEY] = False
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE


class ChatFormat:
    """A tokenizer's own chat template, or ours where it has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        if not tokenizer.chat_template and tokenizer.eos_token is None:
            raise InputError("This model has no chat template and no end-of-text token, so it cannot end a reply.")
        self.template = None if tokenizer.chat_template else CHAT_TEMPLATE
        self.markers = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._marker = re.compile("|".join(map(re.escape, self.markers.values())) or "(?!)")

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """What the model continues to answer the last message."""
        return self._encode(self._render(messages, asking=True))

    def examples(self, conversations: list[Conversation], context: int) -> list[Example | None]:
        """Each conversation, up to its last reply that ends inside `context` tokens; None if no reply does."""
        return [self._example(conversation, context) for conversation in conversations]

    def _example(self, conversation: Conversation, context: int) -> Example | None:
        ids: list[int] = []
        is_reply: list[bool] = []
        done, kept = "", []
        for index, message in enumerate(conversation):
            if message.role != "assistant" or index == 0:
                continue
            asked = self._render(conversation[:index], asking=True)
            answered = self._render(conversation[: index + 1], asking=False)
            if not (asked.startswith(done) and answered.startswith(asked)):
                raise InputError(
                    "This model's chat template rewrites earlier turns, so the replies cannot be told from the rest. "
                    "Remove chat_template.jinja from a copy of its folder, and ours is used."
                )
            # Prompt and reply are encoded apart, so that the prompt has the tokens that it has when the model is used.
            prompt, reply = self._encode(asked[len(done) :]), self._encode(answered[len(asked) :])
            if len(ids) + len(prompt) + len(reply) > context + 1:  # the last token is never an input
                break
            ids += prompt + reply
            is_reply += [False] * len(prompt) + [True] * len(reply)
            done = answered
            kept.append(index)
        if not kept:
            return None
        reply_bytes = count_bytes(conversation[index].content for index in kept)
        return Example(np.array(ids, np.int32), np.array(is_reply), reply_bytes, kept[-1] == len(conversation) - 1)

    def _render(self, messages: Sequence[Message], asking: bool) -> str:
        # A marker such as <|endoftext|> inside a message is text, and must not become the special token.
        unmarked = [
            {"role": role, "content": self._marker.sub(lambda found: found[0][0] + _BREAK + found[0][1:], content)}
            for role, content in messages
        ]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    unmarked, chat_template=self.template, add_generation_prompt=asking, tokenize=False
                )
            )
        except jinja2.TemplateError as error:
            roles = ", ".join(role for role, _ in messages[:10])
            raise InputError(f"This model's chat template refuses a conversation of {roles}: {error}") from error

    def _encode(self, text: str) -> list[int]:
        parts = self.tokenizer(text.split(_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for part in parts for token in part]


def fitting_examples(
    conversations: list[Conversation], examples: list[Example | None], context: int, what: str, fix: str
) -> list[Example]:
    """The examples that fit the context; the rest are reported. A cut reply would teach stopping in mid-sentence."""
    fitting = [example for example in examples if example is not None]
    if not fitting:
        raise InputError(f"All {len(examples):,} {what} are longer than the context of {context} tokens. {fix}")
    skipped, reason = Skipped(), f"{what} that are too long for the context of {context} tokens"
    for conversation, example in zip(conversations, examples, strict=True):
        if example is None or not example.whole:
            part = "" if example is None else "endings of "
            skipped.add(part + reason, getattr(conversation, "place", "unknown"))
    for line in skipped.describe():
        say(f"{line}. {fix}")
    return fitting
