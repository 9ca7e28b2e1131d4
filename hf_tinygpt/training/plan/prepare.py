"""Stage 2: tokens and options to a plan, in which nothing is left to choose."""

import dataclasses
import math
from typing import Any

from ...runtime.errors import InputError
from ..budget import Clock
from ..options import TrainOptions
from ..run import Run
from ..schedule import Schedule
from ..step.precision import choose_precision
from ..tokens.prepare import Tokens
from .base_model import BaseModel
from .new_model import NewModel
from .sizing import Compute, Plan

Start = NewModel | BaseModel


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """All that stage 1 makes. Runs that share it need not read the text again."""

    tokens: Tokens
    base: BaseModel | None  # with the rows that the text has added
    record: dict[str, Any]  # what run.json says of the data
    sources: list[str]  # the data as it was named

    @classmethod
    def of(cls, tokens: Tokens, start: Start, record: dict[str, Any], sources: list[str]) -> "Tokenized":
        return cls(tokens, start if isinstance(start, BaseModel) else None, record, sources)


def starting_point(options: TrainOptions, clock: Clock, switches: dict[str, Any] | None = None) -> Start:
    return BaseModel(options.base, options, clock) if options.base else NewModel(switches or {})


def plan_run(tokens: Tokens, start: Start, options: TrainOptions, run: Run, resumed: Plan | None = None) -> Plan:
    """Choose all that the options leave open. A `resumed` plan is only fitted to this machine."""
    count = run.processes.count
    if plan := resumed:
        if plan.precision == "bf16":  # this may be another device
            plan = dataclasses.replace(plan, precision=choose_precision(options.precision, run.processes.device, True))
        if plan.batch_size % count:
            raise InputError(f"This run's batch of {plan.batch_size} cannot be shared by {count} processes.")
    else:
        plan = _choose_sizes(tokens, start, options, run.compute_left())
        plan = dataclasses.replace(
            plan,
            context=options.context or tokens.context(plan, start.window),
            batch_size=count * math.ceil(plan.batch_size / count),
            precision=run.precision,
        )
    schedule = plan.schedule or options.schedule or (str(Schedule.for_steps(options.steps)) if options.steps else None)
    keeps = bool(options.base) or tokens.is_task or options.weight_decay is not None
    plan = dataclasses.replace(
        plan, seed=options.seed, eval_every=options.eval_every, schedule=schedule, keeps_weight_decay=keeps
    )
    return start.complete(plan, tokens, options)


def fresh_plan(tokens: Tokens, start: Start, options: TrainOptions, run: Run) -> Plan:
    """The sizes that a new run would choose, with the whole budget before it."""
    compute = run.compute_left()
    whole = compute and dataclasses.replace(compute, seconds=compute.seconds + run.clock.elapsed())
    return _choose_sizes(tokens, start, options, whole)


def _choose_sizes(tokens: Tokens, start: Start, options: TrainOptions, compute: Compute | None) -> Plan:
    """Size the run by the mean length of a row, which for conversations is less than the context."""
    return start.choose_sizes(tokens, dataclasses.replace(options, context=tokens.row_length(options)), compute)
