"""`hf_tinygpt.train`: the order of a run, from raw text to a saved model."""

import dataclasses
import inspect
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..devices import choose_device, free_threads, own_randomness, using_threads
from ..errors import InputError
from ..evaluation.scoring import Score
from ..loading import vocabulary_size
from ..publishing.folder import OutputFolder
from ..terminal import say
from ..text.demo import demo_text
from ..text.reading import Paths, find_files, listed_texts
from .budget import Clock, measure_flops
from .dialogues import Dialogues
from .job import Job, prepare_job
from .lora import DEFAULT_RANK, check_peft_installed
from .options import TrainOptions
from .processes import Processes, is_first_process
from .record import card_facts, describe_environment, repeat_command
from .result import TrainResult
from .schedule import Schedule

SAMPLE_SHARE = 0.03  # of the budget, when training has left no more
LATE = 1.1


def train(data: Paths | None = None, *, texts: Iterable[Any] | None = None, **options: Any) -> TrainResult:
    """Train a tokenizer and a model on the files in `data`, or on the items of `texts`, and save them in `out`.

    The other keywords are the options of `tinygpt train`, with underscores. Without `out`, nothing is saved.
    """
    started = time.perf_counter()
    checked = TrainOptions.from_keywords(options)
    result = run_training(data, texts, checked, Clock(started, checked.seconds))
    if not checked.quiet and is_first_process():
        say(result.summary())
    return result


# So that `help` and a notebook's completion list the options.
_own, _options = inspect.signature(train), inspect.signature(TrainOptions).parameters.values()
_parameters = [*list(_own.parameters.values())[:-1], *(each.replace(kind=each.KEYWORD_ONLY) for each in _options)]
train.__signature__ = _own.replace(parameters=_parameters)  # type: ignore[attr-defined]


def run_training(data: Paths | None, texts: Iterable[Any] | None, options: TrainOptions, clock: Clock) -> TrainResult:
    files = find_files(data)
    if options.demo:
        if files or texts is not None:
            raise InputError("--demo brings its own text. Give either --demo or your own.")
        texts = [demo_text()]
    texts = listed_texts(files, texts)
    if options.lora:
        check_peft_installed()
    processes = Processes(choose_device(options.device))
    if options.batch_size and options.batch_size % processes.count:
        raise InputError(
            f"--batch-size {options.batch_size} is shared by {processes.count} processes. Give a multiple of that."
        )
    alone_and_timed = clock.budget and processes.count == 1
    with (
        tempfile.TemporaryDirectory() as scratch,
        using_threads(options.threads or (free_threads() if alone_and_timed else torch.get_num_threads())),
        own_randomness(processes.device),
        torch.inference_mode(False),  # turns gradients on, whatever the caller has set
    ):
        folder = OutputFolder(options.out or scratch)
        processes.from_first(lambda: folder.check_free(options.overwrite))
        # Here and not at the top: importing Trainer takes most of a second, which must count against the budget.
        from .loop import fit

        job = processes.from_first(lambda: _prepare(folder, files, texts, options, clock, processes))
        model = job.model.to(processes.device)
        before = processes.from_first(lambda: job.material.score(model, job.plan.context)) if options.base else None
        steps, schedule = fit(job, clock, processes, folder.metrics_file)
        metrics, sample, command = processes.from_first(
            lambda: _finish(folder, job, options, _pinned(job, folder, steps, schedule), before, clock, processes.count)
        )
    if options.out:
        model.name_or_path = model.config.name_or_path = options.out  # where `push_to_hub` finds the tokenizer
    return TrainResult(model, job.material.tokenizer, metrics, folder.path if options.out else None, sample, command)


def _prepare(
    folder: OutputFolder,
    files: list[Path],
    texts: list[Any] | None,
    options: TrainOptions,
    clock: Clock,
    processes: Processes,
) -> Job:
    flops = processes.count * measure_flops(processes.device) if clock.budget else None
    job = prepare_job(files, texts, options, clock, flops, processes.count)
    folder.create()
    if not options.quiet:
        say(_describe(job, processes))
    if clock.left() <= 0:
        say(f"Warning: preparing the text used up the {clock.budget:g} s budget. Give more --time to train properly.")
    return job


def _pinned(job: Job, folder: OutputFolder, steps: int, schedule: Schedule) -> TrainOptions:
    """The options that repeat the run by steps."""
    options = job.options
    return dataclasses.replace(
        options,
        time=None,
        steps=steps,
        schedule=str(schedule) or f"{steps}:{steps + 1}",  # a run that was cut off before the rate began to fall
        device=job.model.device.type,
        threads=torch.get_num_threads(),
        config=(str(folder.switches_file) if job.switches else None) if options.out else options.config,
    )


def _finish(
    folder: OutputFolder,
    job: Job,
    given: TrainOptions,
    pinned: TrainOptions,
    before: Score | None,
    clock: Clock,
    processes: int,
) -> tuple[dict[str, Any], str, str]:
    """Score, sample and save. Returns the metrics, the sample and the command."""
    model, material, plan, steps = job.model, job.material, job.plan, pinned.steps or 0
    if clock.budget and steps == plan.max_steps and not given.quiet:
        passes = steps * plan.step_tokens / material.tokens
        say(f"Stopped early: more than {passes:.0f} passes would only memorise this text. More text would help.")
    score = material.score(model, plan.context)
    if before and score.loss > before.loss:
        say("Warning: the model now predicts the held-out text worse than its base. Lower --lr, or take fewer --steps.")
    if given.out:
        folder.stage(model, material.tokenizer)

    max_time = max(clock.left(), SAMPLE_SHARE * clock.budget) if clock.budget else None
    sample = material.sample(model, given.seed, max_time)
    metrics = dataclasses.asdict(score) | {
        "steps": steps,
        "trained_tokens": steps * plan.step_tokens,
        "parameters": model.num_parameters(),
        "seconds": clock.elapsed(),
    }
    if before:
        metrics |= {"base_loss": before.loss, "base_bits_per_byte": before.bits_per_byte}
    command = repeat_command([Path(file) for file in job.data["data"]["files"]], pinned, processes)
    if given.out:
        record = {
            "command": command,
            "given": given.given(),
            "options": pinned.given(),
            **job.data,
            "metrics": metrics,
            "environment": describe_environment(processes),
        }
        if job.switches:
            folder.stage_json(folder.switches_file, job.switches)
        folder.commit(record, card_facts(pinned, record, isinstance(material, Dialogues)))
    if clock.budget and clock.elapsed() > LATE * clock.budget:
        say(f"Warning: the run took {clock.elapsed():.1f} s; {clock.budget:g} s is too short for this run.")
    return metrics, sample, command


def _describe(job: Job, processes: Processes) -> str:
    options, model = job.options, job.model
    size = f"{model.num_parameters() / 1e6:.2f}M parameters"
    if options.base:
        trained = f"LoRA of rank {options.lora_rank or DEFAULT_RANK}" if options.lora else "all weights"
        about = f"{options.base}, {size}: {trained}, rate {job.plan.lr:g}"
    else:
        about = f"{options.preset}, {size}: layers {options.layers}, width {options.width}, heads {options.heads}"
    budget = f"{options.seconds:g} s" if options.seconds else f"{options.steps:,} steps"
    where = processes.device.type + (f", processes {processes.count}" if processes.count > 1 else "")
    threads = f", threads {torch.get_num_threads()}" if processes.device.type == "cpu" else ""
    tokenizer = "the base's" if options.base else options.tokenizer
    return (
        f"Text:      {job.material.describe()}\n"
        f"Tokenizer: {tokenizer}, vocabulary {vocabulary_size(model):,}; {job.material.tokens:,} tokens\n"
        f"Model:     {about}, context {options.context}\n"
        f"Run:       {budget} on {where}{threads}, batch size {options.batch_size}"
    )
