"""`hf_tinygpt.train`: the three stages in order, and what an output folder adds to them."""

import contextlib
import dataclasses
import inspect
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..data.read.sources import source_names
from ..evaluation.record import RunRecord
from ..inference.loading import open_model, vocabulary_size
from ..runtime.devices import choose_device
from ..runtime.errors import InputError
from ..runtime.mps import TRAINS_FROM_PARAMETERS
from ..runtime.options import write_setting
from ..runtime.terminal import format_size, say
from ..storage import layout
from ..storage.folder import tie_tokenizer
from .budget import Clock
from .checkpoint import Checkpoint
from .loop import fit
from .options import TrainOptions
from .output.progress import check_trackers, repair_metrics
from .output.record import local_models
from .output.rerun import checkpoint_to_resume, identify, is_done, run_to_extend
from .output.saving import Prepared, finish
from .plan.model_config import read_switches
from .plan.prepare import Tokenized, fresh_plan, plan_run, starting_point
from .result import TrainResult
from .run import Run, open_run
from .step.lora import check_peft_installed
from .step.processes import is_first_process
from .tokens.prepare import tokenize
from .tokens.source import SPLIT_FORMAT, Source, read_source

_OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW"}


def train(data: Any = None, *, texts: Iterable[Any] | None = None, **options: Any) -> TrainResult:
    """Train a tokenizer and a model, and save them in `out`.

    `data` is paths, folders, patterns, `hf://datasets/` addresses or a `Dataset`; `texts` is strings or records. The
    other keywords are the options of `tinygpt train`, with underscores. Without `out`, nothing is saved.
    """
    checked = TrainOptions.from_keywords(options)
    result = run_training(data, texts, checked)
    if not checked.quiet and is_first_process():
        say("\n".join([result.summary(), *result.next_step()]))
    return result


# So that `help` and a notebook's completion list the options.
_own, _options = inspect.signature(train), inspect.signature(TrainOptions).parameters.values()
_parameters = [*list(_own.parameters.values())[:-1], *(each.replace(kind=each.KEYWORD_ONLY) for each in _options)]
train.__signature__ = _own.replace(parameters=_parameters)  # type: ignore[attr-defined]


def check_request(data: Any, texts: Iterable[Any] | None, options: TrainOptions) -> None:
    if options.demo and (data or texts is not None):
        raise InputError("--demo brings its own text. Give either --demo or your own.")
    if options.lora:
        check_peft_installed()
    check_trackers(options.report_to)


def run_training(
    data: Any,
    texts: Iterable[Any] | None,
    options: TrainOptions,
    clock: Clock | None = None,
    tokenized: Tokenized | None = None,
) -> TrainResult:
    """`tokenized` stands in for the data, where a sweep has prepared it."""
    check_request(data, texts, options)
    with open_run(options, clock) as run, contextlib.ExitStack() as folder_lock:
        processes = run.processes
        with processes.sharing_errors():
            prepared = _prepare(data, texts, tokenized, run, folder_lock) if processes.is_first else None
            prepared = processes.broadcast(prepared)
        if prepared is None:
            return _earlier_result(run)
        model, tokens, checkpoint = prepared.model, prepared.tokens, prepared.checkpoint

        if processes.is_first and options.base and not checkpoint.step:
            score = tokens.score(model.to(processes.device), checkpoint.plan.context)
            checkpoint.before = {"base_loss": score.loss, "base_bits_per_byte": score.bits_per_byte}
        with run.interruption:
            outcome = fit(model, tokens, checkpoint.plan, run, checkpoint)
            with processes.sharing_errors():
                record = processes.broadcast(finish(prepared, outcome, run) if processes.is_first else None)
    if record is None:  # interrupted, and the signal's own handler has let the program go on
        raise KeyboardInterrupt
    if options.out:
        model.name_or_path = model.config.name_or_path = options.out
    tie_tokenizer(model, tokens.tokenizer)
    return TrainResult(model, tokens.tokenizer, run.folder.path if options.out else None, record)


def _prepare(
    data: Any, texts: Iterable[Any] | None, tokenized: Tokenized | None, run: Run, folder_lock: contextlib.ExitStack
) -> Prepared | None:
    """Stages 1 and 2, and the starting model. None if this same run has finished before."""
    given, folder, clock, processes = run.options, run.folder, run.clock, run.processes
    tell = (lambda message: None) if given.quiet else say
    sources = tokenized.sources if tokenized else source_names(data)  # an iterator of paths can be read only once
    _claim_folder(run, sources, folder_lock)
    options, switches = read_switches(given)
    source = tokenized or read_source(sources or data, texts, options, run)
    folder.check_spares([file for side in source.record.values() for file in side.get("files", ())])
    identity = identify(options, source.record, switches)
    if is_done(folder, identity, given.overwrite):
        tell(f"{folder.path} already holds this run, finished. Add --overwrite to train it again.")
        return None
    extension = run_to_extend(folder, identity, given.overwrite)
    resumed = extension.checkpoint if extension else checkpoint_to_resume(folder, identity, given.overwrite)
    if isinstance(source, Source):
        tell(source.describe())
    start = (tokenized and tokenized.base) or starting_point(options, clock, switches)
    base_digest = getattr(start, "digest", None)
    if extension:
        extension.checkpoint.scorable = start.scorable_bytes()
    if resumed and resumed.base_digest not in (None, base_digest):
        if not given.overwrite:
            raise InputError(
                f"--base {options.base} has changed on the Hub since the run in {folder.path} began, so that run "
                "cannot go on. Choose another folder, or add --overwrite to start anew."
            )
        resumed = None
    if isinstance(source, Source):
        split, data_record = source.split(resumed.split if resumed else SPLIT_FORMAT)
        del source  # its temporary file is as large as the text
        tokens = tokenize(split, start, options, run, resumed)
    else:
        tokens, data_record = source.tokens, source.record
    plan = plan_run(tokens, start, options, run, resumed.plan if resumed else None)
    if resumed:
        checkpoint = dataclasses.replace(resumed, plan=plan)
    else:
        choices = tokens.vocab_size, tokens.max_characters, start.scorable_bytes()
        checkpoint = Checkpoint(plan, identity, given.overwrite, SPLIT_FORMAT, *choices)
        checkpoint.base_digest = base_digest
        if given.out and not given.base:
            checkpoint.keep_tokenizer(tokens.tokenizer)
    model = start.build(tokens, plan, processes)
    prepared = Prepared(model, tokens, checkpoint, options, switches, data_record, sources)

    if processes.count == 1 and torch.backends.mps.is_available():  # only now is the model's size known
        processes.device = choose_device(given.device, lambda: model.num_parameters() >= TRAINS_FROM_PARAMETERS)
    tell(_describe(prepared, run))
    if extension:
        clock.set_elapsed(clock.elapsed() + checkpoint.seconds)  # the budget is that of the whole run
        fresh = fresh_plan(tokens, start, options, run)
        extension.hand_over(model, tokens, checkpoint, fresh, run)
        tell(extension.describe(fresh, options))
    elif resumed:
        repair_metrics(run.metrics_file, resumed.step)
        say(f"Resuming from step {resumed.step}")
        clock.set_elapsed(resumed.seconds)
    else:
        if folder.has_checkpoints():
            tell("Starting anew: --overwrite discards the checkpoints of an interrupted run.")
        for earlier in (folder.unfinished, run.snapshots):
            shutil.rmtree(earlier, ignore_errors=True)
        if clock.left() <= 0:
            say(f"Warning: preparing the text used up the {clock.budget:g} s budget. Give more --time.")
    return prepared


def _claim_folder(run: Run, sources: list[str], folder_lock: contextlib.ExitStack) -> None:
    """Lock the output folder, unless writing it would destroy an input or a model that is not ours to replace."""
    options, folder = run.options, run.folder
    is_base = options.base is not None and os.path.realpath(options.base) == os.path.realpath(folder.path)
    files = [name for name in sources if not layout.is_our_output(Path(name))]
    models = [path for name, path in local_models(options).items() if not (name == "base" and is_base)]
    folder.check_spares([*files, options.val, options.config], models)
    folder_lock.enter_context(folder)
    folder.check_record(options.overwrite)
    run.saves_aside = folder.has_finished_model() or is_base
    if folder.has_model() and not options.overwrite:
        folder.check_unchanged()


def _earlier_result(run: Run) -> TrainResult:
    record = RunRecord.load(run.folder.path)
    if record is None:
        raise InputError(f"The record in {run.folder.private} is damaged. Add --overwrite to train again.")
    model, tokenizer = open_model(run.folder.path, None, run.processes.device.type)
    return TrainResult(model, tokenizer, run.folder.path, record)


def _describe(prepared: Prepared, run: Run) -> str:
    model, tokens, plan, options = prepared.model, prepared.tokens, prepared.checkpoint.plan, run.options
    device, processes, copied_bytes = run.processes.device, run.processes.count, prepared.data["split"]["copied_bytes"]
    size = f"{model.num_parameters() / 1e6:.2f}M parameters"
    if options.base:
        trained = f"LoRA of rank {plan.lora_rank}" if plan.lora_rank else "all weights"
        about = f"{options.base}, {size}: {trained}"
    else:
        preset = options.preset + " for a task" * tokens.is_task
        about = f"{preset}, {size}: layers {plan.layers}, width {plan.width}, heads {plan.heads}"
    optimizer = f"{_OPTIMIZERS[plan.optimizer]} at learning rate {plan.lr:g}"
    init = f"; init {plan.init}" if plan.init else ""
    changes = "".join(f", {write_setting(*field)}" for field in (options.set or {}).items())
    budget = f"{options.seconds:g} s" if options.seconds else f"{options.steps:,} steps"
    where = device.type + (f", processes {processes}" if processes > 1 else "")
    threads = f", threads {torch.get_num_threads()}" if device.type == "cpu" else ""
    tokenizer = "the base's" if options.base else options.tokenizer
    copies = f"; {format_size(copied_bytes)} left out for repeating that" if copied_bytes else ""
    return (
        f"Text:      {tokens.describe()}{copies}\n"
        f"Tokenizer: {tokenizer}, vocabulary {vocabulary_size(model):,}; {tokens.count:,} tokens\n"
        f"Model:     {about}, context {plan.context}{changes}\n"
        f"Optimizer: {optimizer}, weight decay {plan.weight_decay:g}{init}\n"
        f"Run:       {budget} on {where}{threads}, {plan.precision}, batch size {plan.batch_size}"
    )
