"""`hf_tinygpt.train`: the three stages in order, and what an output folder adds to them."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..data.read.sources import source_names
from ..evaluation.record import RunRecord
from ..inference.loading import open_model
from ..runtime.devices import choose_device
from ..runtime.errors import InputError
from ..runtime.mps import TRAINS_FROM_PARAMETERS
from ..runtime.terminal import say
from ..storage import layout
from ..storage.saving import tie_tokenizer
from .budget import Clock
from .checkpoint import Checkpoint
from .loop import fit
from .options import TrainOptions
from .output.describing import describe_plan
from .output.progress import check_trackers
from .output.record import local_models
from .output.rerun import checkpoint_to_resume, identify, if_same_base, is_done, resume, run_to_extend, start_anew
from .output.saving import Prepared, finish
from .plan.model_config import read_switches
from .plan.prepare import Start, Tokenized, plan_run, starting_point
from .plan.sizing import Plan
from .result import TrainResult
from .run import Run, open_run
from .step.lora import check_peft_installed
from .step.processes import is_first_process
from .tokens.prepare import Tokens, tokenize
from .tokens.source import SPLIT_FORMAT, Source, read_source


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
    """`train`, with options that are checked already. A sweep gives `tokenized` in place of the data."""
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
    folder, processes, overwrite = run.folder, run.processes, run.options.overwrite
    sources = tokenized.sources if tokenized else source_names(data)  # an iterator of paths can be read only once
    _claim_folder(run, sources, folder_lock)
    options, switches = read_switches(run.options)
    source = tokenized or read_source(sources or data, texts, options, run)
    folder.check_spares([file for side in source.record.values() for file in side.get("files", ())])

    # The folder may hold this run already: finished, finished on a smaller budget, or interrupted.
    identity = identify(options, source.record, switches)
    if is_done(folder, identity, overwrite):
        run.tell(f"{folder.path} already holds this run, finished. Add --overwrite to train it again.")
        return None
    extension = run_to_extend(folder, identity, overwrite)
    interrupted = None if extension else checkpoint_to_resume(folder, identity, overwrite)

    if isinstance(source, Source):
        run.tell(source.describe())
    start = (tokenized and tokenized.base) or starting_point(options, run.clock, switches)
    resumed = extension.checkpoint_for(start) if extension else if_same_base(interrupted, start.digest, run)

    # Stage 1, unless a sweep has done it.
    if isinstance(source, Source):
        split, data_record = source.split(resumed.split if resumed else SPLIT_FORMAT)
        del source  # its temporary file is as large as the text
        tokens = tokenize(split, start, options, run, resumed)
    else:
        tokens, data_record = source.tokens, source.record

    # Stage 2.
    plan = plan_run(tokens, start, options, run, resumed.plan if resumed else None)
    if resumed:
        checkpoint = dataclasses.replace(resumed, plan=plan)
    else:
        checkpoint = _first_checkpoint(plan, tokens, start, identity, options)
    model = start.build(tokens, plan, processes)
    if processes.count == 1 and torch.backends.mps.is_available():  # only now is the model's size known
        processes.device = choose_device(options.device, lambda: model.num_parameters() >= TRAINS_FROM_PARAMETERS)
    prepared = Prepared(model, tokens, checkpoint, options, switches, data_record, sources)
    run.tell(describe_plan(prepared, run))

    if extension:
        extension.begin(prepared, start, run)
    elif resumed:
        resume(resumed, run)
    else:
        start_anew(run)
    return prepared


def _first_checkpoint(
    plan: Plan, tokens: Tokens, start: Start, identity: dict[str, Any], options: TrainOptions
) -> Checkpoint:
    """A new run at step 0, with the choices that it must keep if it is resumed."""
    checkpoint = Checkpoint(
        plan,
        identity,
        overwrite=options.overwrite,
        split=SPLIT_FORMAT,
        vocab_size=tokens.vocab_size,
        max_characters=tokens.max_characters,
        scorable=start.scorable_bytes(),
        base_digest=start.digest,
    )
    if options.out and not options.base:
        checkpoint.keep_tokenizer(tokens.tokenizer)
    return checkpoint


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
