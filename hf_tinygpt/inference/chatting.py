"""A conversation with a model that has a chat template."""

import dataclasses
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data.chat_format import HISTORY_KEY, ChatFormat
from ..data.conversations import Message
from ..data.encoding import check_lossless
from ..data.read.reading import check_unicode
from ..data.words import is_word_tokenizer
from ..runtime.errors import InputError
from ..runtime.options import LARGEST_SEED
from .loading import ModelSource, open_model, window_size
from .options import SamplingOptions
from .sampling import continue_ids, room_after


class Chat:
    """Keeps the conversation in `messages`. The model sees as many of the latest exchanges as its window holds.

    One that was trained on single exchanges sees none, since it would repeat its earlier replies. The other
    keywords are the command's options, such as `temperature`, `top_p`, `stop` and `seed`.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        system: str | None = None,
        **keywords: Any,
    ) -> None:
        self.options = SamplingOptions.from_keywords(keywords)
        self.model, self.tokenizer = open_model(model, tokenizer, self.options.device)
        if not self.tokenizer.chat_template:
            raise InputError(
                "This model has no chat template, so it has not learnt to reply. Continue a prompt with `tinygpt "
                "generate`, or teach it: tinygpt train conversations.json --base MODEL --out DIR"
            )
        self.format = ChatFormat(self.tokenizer)
        self.remembers: bool = self.tokenizer.init_kwargs.get(HISTORY_KEY, True)
        self.opening = [self._message("system", system)] if system else []
        self.messages: list[Message] = []

    def reply(self, message: str, *, on_text: Callable[[str], None] | None = None) -> str:
        """The model's answer. `on_text` receives the same text in pieces, as it is made."""
        asked, options = self._message("user", message), self.options
        if options.seed is not None:  # a seed for each reply
            options = dataclasses.replace(options, seed=(options.seed + len(self.messages)) % (LARGEST_SEED + 1))
        answer = continue_ids(self.model, self.tokenizer, self._prompt_ids(asked), options, on_text=on_text)
        self.messages += [asked, Message("assistant", answer)]
        return answer

    def _message(self, role: str, content: str) -> Message:
        heading = f"{role.capitalize()}: " * is_word_tokenizer(self.tokenizer)  # which it may never have seen either
        check_lossless(self.tokenizer, [heading + check_unicode(content, "The message")])
        return Message(role, content)

    def _prompt_ids(self, asked: Message) -> list[int]:
        window = window_size(self.model)
        ids = self.format.prompt_ids([*self.opening, asked])
        if room_after(self.model, len(ids)) < 1:
            raise InputError(f"The message takes {len(ids)} tokens, and this model's window is {window}. Shorten it.")
        for start in reversed(range(0, len(self.messages), 2)) if self.remembers else ():
            longer = self.format.prompt_ids([*self.opening, *self.messages[start:], asked])
            if len(longer) > window - min(self.options.max_new_tokens, window / 2):  # the reply needs room too
                break
            ids = longer
        return ids
