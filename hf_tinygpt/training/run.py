"""`hf_tinygpt.train`: the order of a run, from raw text to a saved model."""

import dataclasses
import inspect
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..devices import choose_device, free_threads, own_randomness, using_threads
from ..errors import InputError
from ..evaluation.scoring import score_model
from ..model.configuration_tinygpt import TinyGPTConfig
from ..model.modeling_tinygpt import TinyGPTForCausalLM
from ..sampling import generate
from ..terminal import format_size, say
from ..text.demo import demo_text
from ..text.reading import Paths, find_files, read_documents
from ..text.splitting import split_documents
from .budget import Clock, measure_flops
from .corpus import Corpus, prepare_corpus
from .folder import RunFolder
from .model_config import build_config, read_config_file
from .options import TrainOptions
from .record import describe_data, describe_environment, repeat_command
from .result import TrainResult
from .sizing import Compute, check_context, make_plan

SAMPLE_TOKENS = 96
SAMPLE_TEMPERATURE = 0.8
SAMPLE_SHARE = 0.03  # of the budget, when training has left no more
LATE = 1.1


def train(data: Paths | None = None, *, texts: Iterable[str] | None = None, **options: Any) -> TrainResult:
    """Train a tokenizer and a model on the files in `data`, or on the strings in `texts`, and save them in `out`.

    The other keywords are the options of `tinygpt train`, with underscores. Without `out`, nothing is saved.
    """
    started = time.perf_counter()
    checked = TrainOptions.from_keywords(options)
    result = run_training(data, texts, checked, Clock(started, checked.seconds))
    if not checked.quiet:
        say(result.summary())
    return result


# So that `help` and a notebook's completion list the options.
_own, _options = inspect.signature(train), inspect.signature(TrainOptions).parameters.values()
_parameters = [*list(_own.parameters.values())[:-1], *(each.replace(kind=each.KEYWORD_ONLY) for each in _options)]
train.__signature__ = _own.replace(parameters=_parameters)  # type: ignore[attr-defined]


def run_training(data: Paths | None, texts: Iterable[str] | None, options: TrainOptions, clock: Clock) -> TrainResult:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("train runs in one process. Start it without torchrun or accelerate launch.")
    files = find_files(data)
    if options.demo:
        if files or texts is not None:
            raise InputError("--demo brings its own text. Give either --demo or your own.")
        texts = [demo_text()]
    threads = options.threads or (free_threads() if clock.budget else torch.get_num_threads())
    device = choose_device(options.device)
    with (
        tempfile.TemporaryDirectory() as scratch,
        using_threads(threads),
        own_randomness(device),
        torch.inference_mode(False),  # turns gradients on, whatever the caller has set
    ):
        folder = RunFolder(options.out or scratch)
        folder.check_free(options.overwrite)
        return _train_into(folder, files, texts, options, clock, device)


def _train_into(
    folder: RunFolder,
    files: list[Path],
    texts: Iterable[str] | None,
    given: TrainOptions,
    clock: Clock,
    device: torch.device,
) -> TrainResult:
    tell = (lambda message: None) if given.quiet else say
    options, switches = read_config_file(given)
    documents = read_documents(files, texts)
    validation_files = find_files(options.val)
    split = split_documents(documents, read_documents(validation_files) if options.val else None)
    data = {"data": describe_data(files, documents), "validation": describe_data(validation_files, split.validation)}

    # Here and not at the top: importing Trainer takes most of a second, which must count against the budget.
    from .loop import fit

    flops = measure_flops(device) if clock.budget else None
    corpus = prepare_corpus(split, options, clock, flops)
    del documents, split
    tokenizer, tokens = corpus.tokenizer, len(corpus.training)
    check_context(options, tokens)
    plan = make_plan(options, tokens, len(tokenizer), Compute.left_on(clock, flops))
    options = plan.pin(options)
    config = build_config(options, switches, tokenizer)
    folder.create()
    model = _new_model(config, tokenizer, options.seed).to(device)
    tell(_describe(corpus, model, options))
    if clock.left() <= 0:
        say(f"Warning: preparing the text used up the {clock.budget:g} s budget. Give more --time to train properly.")

    steps, schedule = fit(model, corpus, plan, options, clock, folder.metrics_file)
    if clock.budget and steps == plan.max_steps:
        passes = steps * plan.step_tokens / tokens
        tell(f"Stopped early: more than {passes:.0f} passes would only memorise this text. More text would help.")
    score = score_model(model, corpus.validation, text_bytes=corpus.validation_bytes, context=plan.context)
    if options.out:
        folder.stage(model, tokenizer, switches)

    pinned = dataclasses.replace(
        options,
        time=None,
        steps=steps,
        schedule=str(schedule) or f"{steps}:{steps + 1}",  # a run that was cut off before the rate began to fall
        device=device.type,
        threads=torch.get_num_threads(),
        vocab_size=corpus.vocab_size,
        config=(str(folder.switches_file) if switches else None) if options.out else options.config,
        max_characters=corpus.max_characters,
    )
    command = repeat_command(files, pinned)
    max_time = max(clock.left(), SAMPLE_SHARE * clock.budget) if clock.budget else None
    sample = generate(model, tokenizer=tokenizer, max_new_tokens=SAMPLE_TOKENS, seed=options.seed, max_time=max_time)
    metrics = dataclasses.asdict(score) | {
        "steps": steps,
        "trained_tokens": steps * plan.step_tokens,
        "parameters": model.num_parameters(),
        "seconds": clock.elapsed(),
    }
    folder.commit(
        {
            "command": command,
            "given": given.given(),
            "options": pinned.given(),
            **data,
            "metrics": metrics,
            "environment": describe_environment(),
        }
    )
    if clock.budget and clock.elapsed() > LATE * clock.budget:
        say(f"Warning: the run took {clock.elapsed():.1f} s; {clock.budget:g} s is too short for this run.")
    return TrainResult(model, tokenizer, metrics, folder.path if options.out else None, sample, command)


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


def _describe(corpus: Corpus, model: TinyGPTForCausalLM, options: TrainOptions) -> str:
    budget = f"{options.seconds:g} s" if options.seconds else f"{options.steps:,} steps"
    threads = f", threads {torch.get_num_threads()}" if model.device.type == "cpu" else ""
    return (
        f"Text:      {format_size(corpus.training_bytes)} to train on, "
        f"{format_size(corpus.validation_bytes)} held out\n"
        f"Tokenizer: {options.tokenizer}, vocabulary {model.config.vocab_size:,}; {len(corpus.training):,} tokens\n"
        f"Model:     {options.preset}, {model.num_parameters() / 1e6:.2f}M parameters: "
        f"layers {options.layers}, width {options.width}, heads {options.heads}, context {options.context}\n"
        f"Run:       {budget} on {model.device.type}{threads}, batch size {options.batch_size}"
    )
