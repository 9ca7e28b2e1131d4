"""Between a run's rounds: which weights the next one starts from, and which models are kept."""

import copy
import math

from torch import nn
from transformers import PreTrainedModel

from .checkpoint import Checkpoint
from .output.best import Trained, best_of, load_weights, weights_of
from .plan.new_model import untrained_model
from .plan.next_round import next_round, next_task_round
from .run import Run
from .schedule import Round, Schedule, read_rounds
from .tokens.prepare import Tokens


def choose_round(model: PreTrainedModel, tokens: Tokens, state: Checkpoint, run: Run) -> Round | None:
    """The next round, or None if the run is over. `model` has the best weights so far."""
    plan, clock = state.plan, run.clock
    if plan.schedule:
        return next(iter(read_rounds(plan.schedule, plan.max_steps)[len(state.rounds) :]), None)
    if not state.rounds:
        return Round("new", Schedule(), plan.max_steps)
    if state.is_out_of_time or clock.left() <= 0:
        return None
    steps_left, epoch = clock.left() * state.step / clock.elapsed(), tokens.count / plan.step_tokens
    if tokens.is_task and plan.config:
        return next_task_round(plan, state.rounds, best_of(state.models), steps_left)
    training_loss = tokens.training_score(model, plan.context).loss
    return next_round(plan, epoch, state.rounds, state.models, training_loss, steps_left)


def begin_round(model: PreTrainedModel, tokens: Tokens, state: Checkpoint, chosen: Round) -> None:
    if chosen.kind == "new" and state.rounds:
        load_weights(model, weights_of(untrained_model(tokens, state.plan, state.plan.seed + (chosen.first << 32))))
    state.rounds.append(chosen)
    state.end = chosen.schedule.legs[-1][1] if chosen.schedule.legs and not state.plan.schedule else chosen.end


def teachers_of(model: PreTrainedModel, state: Checkpoint) -> list[nn.Module]:
    """The models that take turns to teach in this round. An earlier student gets a turn for each two of its own."""
    teachers: list[nn.Module] = []
    for trained in state.models if state.rounds[-1].kind == "student" else ():
        load_weights(teacher := copy.deepcopy(model).eval(), trained.weights)
        teachers += [teacher] * math.ceil(trained.votes / 2)
    return teachers


def end_round(state: Checkpoint, latest: Trained) -> None:
    """Keep the models that later rounds need: each new one as a teacher, and after any other round only the best."""
    earlier, best = state.models, best_of([*state.models, latest])
    if state.rounds[-1].kind == "new":
        state.models = [*earlier, latest]
    else:
        gain = 1 - latest.score.loss / max(1e-9, best_of(earlier).score.loss)
        state.models, best.votes, best.gain = [best], sum(each.votes for each in earlier), gain
