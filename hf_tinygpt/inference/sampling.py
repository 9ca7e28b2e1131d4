"""Text from a prompt: one sample as it is made, or many in batches."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, overload

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from ..data.chat_format import ChatFormat
from ..data.conversations import Conversation
from ..data.encoding import check_lossless
from ..data.options import ReadOptions
from ..data.read.reading import check_unicode
from ..data.read.sources import read_data
from ..data.store import Text
from ..data.tokenizer import start_token_id
from ..data.words import is_word_tokenizer
from ..model.configuration_tinygpt import TinyGPTConfig
from ..model.modeling_tinygpt import TinyGPTForCausalLM
from ..runtime.bars import progress_bar
from ..runtime.devices import own_randomness
from ..runtime.errors import InputError
from ..runtime.terminal import say
from .fast import loop
from .fast.compile import compile_model
from .healing import Endings, endings
from .loading import (
    ModelSource,
    check_ids_fit,
    end_token_ids,
    inference,
    open_model,
    spare_rows,
    vocabulary_size,
    window_size,
)
from .novelty import KnownText, new_samples
from .options import GenerateOptions, SamplingOptions
from .run_text import run_texts
from .streaming import Completion, Completions

GREEDY_BELOW = 1e-6  # dividing by a smaller temperature can overflow
# A batch's size follows from the model and the options alone, never from free memory, since the samples depend on it.
BATCH_NUMBERS = 2**27  # in its KV cache and its scores, if no row ends early: 512 MB in float32
MOST_ROWS, MOST_STOCK_ROWS = 1024, 64  # Transformers' loop runs every row until the last one ends
SLACK = 1e-3  # the bar adds up fractions, and tqdm warns if rounding takes it past its total

OnText = Callable[[str], None] | None


@dataclass(frozen=True)
class Sample:
    text: str  # the prompt and its completion
    completion: str
    tokens: int  # that were drawn
    finish_reason: str  # end (of the document), stop (string), length or time


@overload
def generate(model: ModelSource, prompt: str = "", *, count: int, **keywords: Any) -> list[str]: ...
@overload
def generate(model: ModelSource, prompt: str = "", *, count: None = None, **keywords: Any) -> str: ...
def generate(model: ModelSource, prompt: str = "", *, count: int | None = None, **keywords: Any) -> str | list[str]:
    """Return the prompt and its continuation, or with `count` a list of that many.

    `model` is a folder, a Hub id, or a model object given with its `tokenizer=`. `on_text=` receives a single sample in
    pieces, as it is made. `max_time=` is in seconds, and `quiet=True` hides the progress bar. The other keywords are
    the command's options: `max_new_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`, `stop`,
    `seed`, `new`, `text`, `column`, `encoding`, `no_healing`, `device` and `compile`. `texts=` gives `new` the
    training text as strings or records, where `text` names files.
    """
    texts = [each.text for each in sample(model, prompt, count=count, **keywords)]
    if count is None and not texts:
        raise InputError("No new sample was found. Raise the temperature, or change the prompt.")
    return texts[0] if count is None else texts


def sample(
    source: ModelSource,
    prompt: str = "",
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    max_time: float | None = None,
    on_text: OnText = None,
    texts: Iterable[Any] | None = None,
    quiet: bool = False,
    **keywords: Any,
) -> list[Sample]:
    """`generate`, with how each sample ended."""
    options = GenerateOptions.from_keywords(keywords)
    if on_text is not None and (options.count or options.new):
        raise InputError("on_text= follows one sample as it is made, so it cannot go with count= or new=.")
    if texts is not None and not options.new:
        raise InputError("texts= is the training text, for new=True. Give the text to continue as the prompt.")
    check_unicode(prompt, "The prompt")
    model, tokenizer = open_model(source, tokenizer, options.device)
    prompt = prompt.rstrip(" \t") if is_word_tokenizer(tokenizer) else prompt  # the next symbol brings its own space
    ids = _prompt_ids(model, tokenizer, prompt)
    if room_after(model, len(ids)) < options.max_new_tokens:
        raise InputError(
            f"The prompt's {len(ids)} tokens and --max-new-tokens {options.max_new_tokens} do not fit this "
            f"{model.config.model_type} model's window of {window_size(model)} tokens. Lower one of them."
        )
    known = KnownText(_given_text(options, texts) or run_texts(source, tokenizer)) if options.new else None
    if known and known.is_list and not options.stop:
        options = replace(options, stop=("\n",))
        if not quiet:
            say("The training text is a list, so each sample is one line. Give --stop to end samples elsewhere.")
    if options.compile:
        compile_model(model)
    if on_text is not None:
        on_text(prompt)
    sampler, count = Sampler(model, tokenizer, ids, options, max_time, prompt), options.count or 1
    if not options.no_healing:
        sampler.endings = endings(model, tokenizer, prompt, ids, _start_token(model, tokenizer))
    layout = "Sampling {percentage:3.0f}%|{bar}| {remaining} left"
    hidden = quiet or not (options.count or options.new)
    with (
        sampler.seeded(),
        progress_bar(total=count + SLACK, bar_format=layout, delay=2, leave=False, disable=hidden) as bar,
    ):
        if known is None:
            return sampler.draw(count, on_text, bar.update)

        def draw(size: int) -> list[Sample]:
            bar.total = bar.n + size + SLACK  # how many must be drawn is known only round by round
            return sampler.draw(size if sampler.settings["do_sample"] else int(not sampler.drawn), None, bar.update)

        return new_samples(draw, count, known)


def _given_text(options: GenerateOptions, texts: Iterable[Any] | None) -> list[Text]:
    if not options.text and texts is None:
        return []
    reading = ReadOptions.from_keywords({"column": options.column, "encoding": options.encoding})
    data = read_data(options.text or None, texts, reading)
    data.warn_of_losses()
    return [data.text]


class Sampler:
    """Continuations of one prompt, through `model.generate`."""

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase,
        ids: list[int],
        options: SamplingOptions,
        max_time: float | None = None,
        prompt: str = "",
    ) -> None:
        self.model, self.tokenizer, self.ids, self.options, self.prompt = model, tokenizer, ids, options, prompt
        self.deadline = None if max_time is None else time.perf_counter() + max_time
        self.endings: Endings | None = None
        self.drawn = 0
        samples = options.temperature is None or options.temperature >= GREEDY_BELOW
        given = {name: getattr(options, name) for name in ("repetition_penalty", *(loop.WARPERS if samples else ()))}
        self.settings = {name: value for name, value in given.items() if value is not None} | {"do_sample": samples}
        if spare := spare_rows(model, tokenizer):
            self.settings["suppress_tokens"] = [*(model.generation_config.suppress_tokens or ()), *spare]

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        seed = self.options.seed
        with inference(self.model), contextlib.nullcontext() if seed is None else own_randomness(self.model.device):
            if seed is not None:
                torch.manual_seed(seed)
            yield

    def draw(
        self, count: int, on_text: OnText = None, advance: Callable[[float], Any] = lambda done: None
    ) -> list[Sample]:
        """That many samples, or fewer if time runs out. `advance` is told of the work done, in samples."""
        samples: list[Sample] = []
        is_fast = count > 1 and self._has_fast_loop()
        most = min(MOST_ROWS if is_fast else MOST_STOCK_ROWS, self._rows_that_fit())
        for left in range(math.ceil(count / most), 0, -1):
            if self.drawn and self.deadline is not None and time.perf_counter() >= self.deadline:
                break
            samples += self._batch(self._healed(math.ceil((count - len(samples)) / left)), is_fast, on_text, advance)
        return samples

    def _has_fast_loop(self) -> bool:
        ours, settings = isinstance(self.model, TinyGPTForCausalLM), self.model.generation_config
        ids = torch.tensor([self.ids], device=self.model.device)
        return ours and bool(loop.choose_loop(self.model, ids, settings, {"attention_mask": torch.ones_like(ids)}))

    def _rows_that_fit(self) -> int:
        config = self.model.config.get_text_config()
        slots = min(window_size(self.model), len(self.ids) + self.options.max_new_tokens)
        cached = 2 * getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1) * slots
        return max(1, int(BATCH_NUMBERS // (cached + 8 * vocabulary_size(self.model))))  # top-p copies the scores

    def _healed(self, rows: int) -> list[list[int]]:
        """The prompt for each row. Its ending is drawn as a token is."""
        if self.endings is None:
            return [self.ids] * rows
        scores = self.endings.logprobs
        if not self.settings["do_sample"]:
            return self.endings.rows([int(scores.argmax())] * rows)
        for name, warper in loop.WARPERS.items():
            if value := self.settings.get(name, getattr(self.model.generation_config, name)):
                scores = warper(value if name == "top_k" else float(value))(None, scores)
        return self.endings.rows(torch.multinomial(scores[0].softmax(-1), rows, replacement=True).tolist())

    def _batch(
        self, prompts: list[list[int]], is_fast: bool, on_text: OnText, advance: Callable[[float], Any]
    ) -> list[Sample]:
        model, stops, width = self.model, self.options.stop or (), max(map(len, prompts))
        check_ids_fit(model, max(map(max, prompts)))
        limit = int(min(self.options.max_new_tokens, room_after(model, width)))
        rows = [Completion(self.tokenizer, self.ids, prompt, stops, on_text) for prompt in prompts]
        watcher = Completions(rows, end_token_ids(model.generation_config), limit, advance)
        settings: dict[str, Any] = self.settings | {"max_new_tokens": limit, "num_return_sequences": 1}
        if self.deadline is not None:
            settings["max_time"] = max(0.0, self.deadline - time.perf_counter())
        settings |= {"stopping_criteria": StoppingCriteriaList([watcher])} if stops else {"streamer": watcher}
        if is_fast:
            streamer = settings.pop("streamer", None)
            settings["custom_generate"] = functools.partial(loop.decode, streamer=streamer, own_draws=True)
        input_ids = torch.tensor([row[:1] * (width - len(row)) + row for row in prompts], device=model.device)
        mask = torch.arange(width, 0, -1) <= torch.tensor([[len(row)] for row in prompts])  # padded on the left
        if limit > 0:  # healing can lengthen a prompt that filled a stock model's window
            model.generate(input_ids, attention_mask=mask.to(input_ids), **settings)
        for row in rows:
            row.finish("length" if row.tokens == limit else "time")
        self.drawn += len(rows)
        return [Sample(self.prompt + row.text, row.text, row.tokens, str(row.finish_reason)) for row in rows]


def continue_ids(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    ids: list[int],
    options: SamplingOptions,
    max_time: float | None = None,
    on_text: OnText = None,
) -> str:
    """The new text alone."""
    sampler = Sampler(model, tokenizer, ids, options, max_time)
    with sampler.seeded():
        return sampler.draw(1, on_text)[0].completion


def sample_documents(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    tokens: int,
    seed: int,
    max_time: float | None = None,
) -> list[str]:
    """The beginnings of `count` new documents."""
    options = SamplingOptions(max_new_tokens=tokens, seed=seed)
    sampler = Sampler(model, tokenizer, _prompt_ids(model, tokenizer, ""), options, max_time)
    with sampler.seeded():
        return [each.text for each in sampler.draw(count)]


def sample_reply(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    request: Conversation,
    tokens: int,
    seed: int,
    max_time: float | None = None,
) -> str:
    ids = ChatFormat(tokenizer).prompt_ids(request)
    return continue_ids(model, tokenizer, ids, SamplingOptions(max_new_tokens=tokens, seed=seed), max_time)


def _prompt_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    check_lossless(tokenizer, [prompt])
    ids = tokenizer(prompt, split_special_tokens=True, verbose=False)["input_ids"]
    if not ids and (start := _start_token(model, tokenizer)) is not None:
        ids = [start]
    if not ids:
        raise InputError("This model has no start token, so it needs some text to continue. Give --prompt.")
    check_ids_fit(model, max(ids))
    return ids


def _start_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    own = model.generation_config.bos_token_id
    return start_token_id(tokenizer) if own is None else own


def room_after(model: PreTrainedModel, prompt_tokens: int) -> float:
    """The most tokens that can follow. Other architectures crash or drift past their window, where ours slide it."""
    ours = model.config.model_type == TinyGPTConfig.model_type
    return math.inf if ours else window_size(model) + 1 - prompt_tokens
