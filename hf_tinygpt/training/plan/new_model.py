"""A model that is trained from scratch. `BaseModel` has the same methods, for fine-tuning."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...data.conversations import is_task
from ...data.encoding import check_lossless
from ...data.split.text import Split
from ...data.tokenizer import borrow_tokenizer, train_bpe, train_characters
from ...data.words import is_word_tokenizer, train_words
from ...model.modeling_tinygpt import TinyGPTForCausalLM
from ...runtime.errors import InputError
from ..options import INITS, TrainOptions
from ..step.memory import check_memory
from ..step.processes import Processes
from ..tokens.prepare import Tokens
from ..tokens.text import TextTokens
from . import task
from .copying_start import COPYING_SWITCHES, can_copy, start_copying
from .embedding_start import start_embeddings
from .model_config import build_config, is_modern, matrix_parameters
from .sizing import SAMPLE_TEMPERATURE, Compute, Plan, choose_vocab_size, expected_bytes, make_plan
from .window import useful_context

SAMPLE_CHARACTERS_PER_TOKEN = 300  # BPE learns from this much text for each token of its vocabulary
SILENT = 0.01  # not 0, which would leave the layers before without a gradient in the first step
LOGIT_GAIN = 1.3  # tuned on Shakespeare and on Python's library


@dataclass(frozen=True)
class NewModel:
    switches: dict[str, Any]  # config fields, from --config and --set
    window = math.inf
    digest = None  # of a base from the Hub

    def make_tokenizer(
        self, split: Split, options: TrainOptions, compute: Compute | None
    ) -> tuple[PreTrainedTokenizerBase, int | None]:
        """The tokenizer, and the size that BPE was asked for."""
        text = split.training
        if options.tokenizer == "char":
            return train_characters(text.characters), None
        if options.tokenizer == "word":
            return train_words(text, split.validation), None
        if options.tokenizer != "bpe":
            tokenizer = borrow_tokenizer(options.tokenizer)
            check_lossless(tokenizer, text)
            check_lossless(tokenizer, split.validation)
            return tokenizer, None
        vocab_size = options.vocab_size or choose_vocab_size(
            text, text.size, expected_bytes(options, text.size, compute)
        )
        sample = text.sample(SAMPLE_CHARACTERS_PER_TOKEN * vocab_size).documents()
        if split.conversations and is_task(split.conversations[0]):
            sample = task.without_rare_words(sample)
        return train_bpe(sample, vocab_size), vocab_size

    def scorable_bytes(self) -> None:
        """There is no limit to the validation text."""

    def choose_sizes(self, tokens: Tokens, options: TrainOptions, compute: Compute | None) -> Plan:
        if tokens.is_task:
            return task.make_task_plan(options, tokens.count, len(tokens.tokenizer), compute)
        longest = useful_context(tokens.stream.ids, tokens.documents) if isinstance(tokens, TextTokens) else math.inf
        return make_plan(options, tokens.count, len(tokens.tokenizer), compute, longest)

    def complete(self, plan: Plan, tokens: Tokens, options: TrainOptions) -> Plan:
        if plan.config:  # the run is going on
            return plan
        sized, tokenizer = plan.pin(options), tokens.tokenizer
        suits_task = tokens.is_task and options.preset == "modern" and options.init != "copying"
        config = build_config(sized, (task.SWITCHES if suits_task else {}) | self.switches, tokenizer)
        best = "residuals" if config.norm_placement == "pre" else "embeddings"
        default = None if is_modern(options.preset, vars(config)) and not tokens.is_task else "random"
        if (options.init or default) in (None, "copying"):
            for_copying = build_config(sized, COPYING_SWITCHES | self.switches, tokenizer)
            if can_copy(for_copying):
                config, best = for_copying, "copying"
        init = options.init or default or best
        if INITS.index(init) > INITS.index(best):
            raise InputError(f"--init {init} does not suit this model's sizes or switches. Use --init {best}.")
        return dataclasses.replace(plan, config=config, init=init)

    def build(self, tokens: Tokens, plan: Plan, processes: Processes) -> PreTrainedModel:
        config = plan.config
        assert config
        check_memory(config, matrix_parameters(config), plan, tokens.longest_row(plan), processes)
        model = untrained_model(tokens, plan, plan.seed)
        tokens.tokenizer.model_max_length = config.max_position_embeddings
        unknown = [tokens.tokenizer.unk_token_id] if is_word_tokenizer(tokens.tokenizer) else []
        model.generation_config = GenerationConfig(
            do_sample=True,
            temperature=SAMPLE_TEMPERATURE,
            top_k=0,
            bos_token_id=config.bos_token_id,
            eos_token_id=config.eos_token_id,
            pad_token_id=config.pad_token_id,
            suppress_tokens=sorted({config.pad_token_id, *unknown} - {config.eos_token_id}) or None,
        )
        return model


@torch.no_grad()
def untrained_model(tokens: Tokens, plan: Plan, seed: int) -> TinyGPTForCausalLM:
    """Random weights, with the head start that the plan names."""
    config = copy.deepcopy(plan.config)
    assert config
    torch.default_generator.manual_seed(seed)
    model = TinyGPTForCausalLM(config)
    if plan.init in (None, "random"):
        return model
    if tokens.stream is not None:
        start_embeddings(model.model.embed_tokens.weight, tokens.stream.ids, config.initializer_range)
    if plan.init != "embeddings":  # each block starts by adding nothing, so that noise does not drown the rest
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight.mul_(SILENT)
            elif name == "model.norm.weight":
                weight.mul_(LOGIT_GAIN)
    if plan.init == "copying":
        start_copying(model)
    return model
