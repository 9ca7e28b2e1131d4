"""After the last step: score, sample and save."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ...evaluation.record import RunRecord
from ...runtime.errors import InputError
from ...runtime.terminal import say
from ...storage import layout
from ...storage.folder import OutputFolder
from ..checkpoint import Checkpoint
from ..loop import Outcome
from ..options import TrainOptions
from ..run import Run
from ..schedule import write_rounds
from ..tokens.prepare import Tokens
from .record import card_facts, describe_environment, next_commands, repeat_command

SAMPLE_TOKENS = 96
SAMPLE_SHARE = 0.03  # of the budget, when training has left no more
LATE, UNUSED_SHARE = 1.1, 0.1  # of the budget


class Diverged(InputError):
    step = 0


@dataclass(frozen=True)
class Prepared:
    """All that the first process makes before the first step."""

    model: PreTrainedModel
    tokens: Tokens
    checkpoint: Checkpoint  # to start from
    options: TrainOptions  # with the sizes from --config and --set
    switches: dict[str, Any]  # their other fields
    data: dict[str, Any]  # what run.json says of the data
    sources: list[str]  # the data as it was named


def finish(prepared: Prepared, outcome: Outcome, run: Run) -> RunRecord | None:
    """Save the model, or the best so far. None if the run was interrupted."""
    folder = run.folder if run.options.out else None
    if outcome.status == "finished":
        return _score_and_save(prepared, outcome, run, folder)

    saved = ""
    if folder and outcome.best:
        with OutputFolder(folder.unfinished / "model") if run.saves_aside else contextlib.nullcontext(folder) as target:
            _score_and_save(prepared, outcome, run, target)
        saved = f" The best model so far, from step {outcome.best.step:,}, is in {target.path}."
    if outcome.status == "diverged":
        again = ", with --overwrite or another --out" if saved or run.folder.has_checkpoints() else ""
        error = Diverged(f"Training diverged at step {outcome.step}: the loss is NaN.{saved} Try a lower --lr{again}.")
        error.step = outcome.step
        raise error
    say(f"Interrupted at step {outcome.step}.{saved} Run the same command to continue.")
    return None


def _score_and_save(prepared: Prepared, outcome: Outcome, run: Run, folder: OutputFolder | None) -> RunRecord:
    model, tokens, checkpoint = prepared.model, prepared.tokens, prepared.checkpoint
    plan, before, clock, finished = checkpoint.plan, checkpoint.before, run.clock, outcome.status == "finished"
    assert outcome.best
    score, epochs = outcome.best.score, outcome.step * plan.step_tokens / tokens.count
    has_time = bool(clock.budget and clock.left() > UNUSED_SHARE * clock.budget)
    stopped_early = finished and has_time and not checkpoint.is_out_of_time
    if stopped_early:
        run.tell(f"Stopped early, after {epochs:.0f} epochs: further training had ceased to help.")
    if finished and before and score.loss > before["base_loss"]:
        say("Warning: the model now predicts the held-out text worse than its base. Lower --lr.")
    if folder:
        folder.stage(model, tokens.tokenizer)
    max_time = max(clock.left(), SAMPLE_SHARE * clock.budget) if clock.budget else None
    sample = tokens.sample(model, plan.seed, SAMPLE_TOKENS, max_time) if finished else ""

    pinned = _pinned(prepared, outcome)
    fields: dict[str, Any] = {
        "finished": finished,
        "stopped_early": stopped_early,
        "command": repeat_command(prepared.data["data"]["files"], pinned, run.processes.count),
        "next_commands": next_commands(prepared.sources, run.options, pinned, run.processes.count, clock.elapsed()),
        "given": run.options.given(),
        "options": pinned.given(),
        "identity": checkpoint.identity,
        **prepared.data,
        "metrics": {
            **{name: value for name, value in vars(score).items() if value is not None},
            "steps": outcome.step,
            "best_step": outcome.best.step,
            "trained_tokens": outcome.step * plan.step_tokens,
            "passes": epochs,
            "teachers": outcome.best.votes if any(each.kind == "student" for each in checkpoint.rounds) else 0,
            "scored_share": tokens.scored_share,
            "parameters": model.num_parameters(),
            "seconds": clock.elapsed(),
            **before,
        },
        "sample": sample,
        "environment": describe_environment(run.processes.count),
    }
    record = RunRecord(fields, tokens.excerpts, run.metrics_file.read_bytes())
    if folder:
        folder.stage_private(layout.METRICS, record.steps)
        folder.stage_private(layout.EXCERPTS, json.dumps(vars(record.excerpts), ensure_ascii=False).encode())
        if prepared.switches:
            folder.stage_private(layout.SWITCHES, prepared.switches)
        card_facts(pinned, fields, *tokens.nouns).stage(folder, model, tokens.tokenizer)
        folder.commit(fields, model)
    if finished and clock.budget and clock.elapsed() > LATE * clock.budget:
        say(f"Warning: the run took {clock.elapsed():.1f} s; {clock.budget:g} s is too short for this run.")
    return record


def _pinned(prepared: Prepared, outcome: Outcome) -> TrainOptions:
    """The options that repeat the run by steps, with nothing left to choose."""
    options, steps = prepared.checkpoint.plan.pin(prepared.options), outcome.step
    # A file can change, so the command names the run's own copy of its fields, or else spells them out.
    own_copy = options.config and options.out and prepared.switches
    return dataclasses.replace(
        options,
        vocab_size=prepared.tokens.vocab_size,
        max_characters=prepared.tokens.max_characters,
        time=None,
        steps=steps,
        schedule=write_rounds(prepared.checkpoint.rounds),
        device=prepared.model.device.type,
        threads=torch.get_num_threads(),
        config=str(Path(options.out or "", layout.PRIVATE, layout.SWITCHES)) if own_copy else None,
        set=None if own_copy else prepared.switches or None,
    )
