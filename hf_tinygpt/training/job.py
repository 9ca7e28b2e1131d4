"""All that is settled before the first step: the data, the tokenizer, the plan and the starting model."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..loading import window_size
from ..model.configuration_tinygpt import TinyGPTConfig
from ..model.modeling_tinygpt import TinyGPTForCausalLM
from ..text.chat_format import as_text
from ..text.conversations import Conversation, read_conversations, split_conversations
from ..text.reading import count_bytes, find_files, read_documents
from ..text.splitting import Split, split_documents
from .base_model import BaseModel
from .budget import Clock
from .corpus import Corpus, make_tokenizer, prepare_corpus, scorable_bytes
from .dialogues import Dialogues, prepare_dialogues
from .finetuning import finetuning_bytes, plan_finetuning
from .model_config import build_config, read_config_file
from .options import TrainOptions
from .record import describe_data
from .sizing import SAMPLE_TEMPERATURE, Compute, Plan, check_context, expected_bytes, make_plan

LONGEST_CONVERSATION = 1024  # tokens, unless --context is given


@dataclass(frozen=True)
class Job:
    model: PreTrainedModel  # on the CPU
    material: Corpus | Dialogues
    plan: Plan
    options: TrainOptions  # with each choice pinned
    switches: dict[str, Any]  # from --config
    data: dict[str, Any]  # for the record
    new_rows: range  # added to a base model


@dataclass(frozen=True)
class _Data:
    split: Split  # conversations too, as text
    conversations: tuple[list[Conversation], list[Conversation]] | None
    record: dict[str, Any]


def prepare_job(
    files: list[Path],
    texts: Sequence[Any] | None,
    given: TrainOptions,
    clock: Clock,
    flops: float | None,
    processes: int,
) -> Job:
    """`flops` is the speed of all the processes together, in a timed run."""
    options, switches = read_config_file(given)
    data = _read_data(files, texts, options)
    text_bytes = count_bytes(data.split.training)
    torch.manual_seed(options.seed)
    base = BaseModel.open(options.base, options, clock) if options.base else None
    if base:
        base.add_missing_tokens(data.split.training, data.split.validation)
        tokenizer = base.tokenizer
        bytes_to_read = finetuning_bytes(base.model, options, text_bytes, Compute.left_on(clock, flops))
    else:
        tokenizer, vocab_size = make_tokenizer(data.split, options, Compute.left_on(clock, flops))
        options = dataclasses.replace(options, vocab_size=vocab_size)
        bytes_to_read = expected_bytes(options, text_bytes, len(tokenizer), Compute.left_on(clock, flops))
    scorable = scorable_bytes(bytes_to_read, scorings=2 if base else 1) if clock.budget else None
    material = _encode(data, tokenizer, base, options, clock, scorable)

    if isinstance(material, Corpus):
        check_context(options, material.tokens)
    plan = _plan(material, base, options, Compute.left_on(clock, flops)).shared_by(processes)
    options = dataclasses.replace(plan.pin(options), max_characters=material.max_characters)
    model = base.model if base else _new_model(build_config(options, switches, tokenizer), tokenizer, options.seed)
    return Job(model, material, plan, options, switches, data.record, base.new_rows if base else range(0))


def _read_data(files: list[Path], texts: Sequence[Any] | None, options: TrainOptions) -> _Data:
    validation_files = find_files(options.val)
    conversations, given_validation = read_conversations(files, texts), read_conversations(validation_files)
    if options.val and (conversations is None) != (given_validation is None):
        kind = "plain text" if conversations is None else "conversations"
        raise InputError(f"--val {options.val} must hold {kind}, as the training data does.")
    if conversations is None:
        documents, sides = read_documents(files, texts), None
        split = split_documents(documents, read_documents(validation_files) if options.val else None)
    else:
        documents, sides = list(map(as_text, conversations)), split_conversations(conversations, given_validation)
        split = Split(*(list(map(as_text, side)) for side in sides))
    record = {"data": describe_data(files, documents), "validation": describe_data(validation_files, split.validation)}
    return _Data(split, sides, record)


def _encode(
    data: _Data,
    tokenizer: PreTrainedTokenizerBase,
    base: BaseModel | None,
    options: TrainOptions,
    clock: Clock,
    scorable: int | None,
) -> Corpus | Dialogues:
    if data.conversations is None:
        return prepare_corpus(data.split, tokenizer, options, clock, scorable)
    window = window_size(base.model) if base else math.inf
    context = options.context or int(min(window, LONGEST_CONVERSATION))
    dialogues = prepare_dialogues(
        *data.conversations,
        tokenizer,
        context=context,
        fix="Raise --context." if context < window else "Shorten them, or use a base with a longer window.",
        max_characters=options.max_characters,
        clock=clock,
        scorable_bytes=scorable,
        validation_given=bool(options.val),
    )
    if base:
        base.stop_after_replies(dialogues.training[0])
    return dialogues


def _plan(material: Corpus | Dialogues, base: BaseModel | None, options: TrainOptions, compute: Compute | None) -> Plan:
    # A conversation fills a row only as far as it goes, so a step's cost follows their mean length.
    row_tokens = None if isinstance(material, Corpus) else math.ceil(material.tokens / len(material.training))
    sized = dataclasses.replace(options, context=row_tokens or options.context)
    if base:
        plan = plan_finetuning(base.model, sized, material.tokens, compute)
    else:
        plan = make_plan(sized, material.tokens, len(material.tokenizer), compute)
    if isinstance(material, Corpus):
        return plan
    longest = max(map(len, material.training + material.validation))
    window = window_size(base.model) if base else 2 ** math.ceil(math.log2(longest))
    return dataclasses.replace(plan, context=options.context or int(min(window, LONGEST_CONVERSATION)))


def _new_model(config: TinyGPTConfig, tokenizer: PreTrainedTokenizerBase, seed: int) -> TinyGPTForCausalLM:
    torch.manual_seed(seed)
    model = TinyGPTForCausalLM(config)
    tokenizer.model_max_length = config.max_position_embeddings
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=SAMPLE_TEMPERATURE,
        top_k=0,
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        pad_token_id=config.pad_token_id,
        suppress_tokens=[config.pad_token_id],
    )
    return model
