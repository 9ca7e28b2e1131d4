"""What a run does with the rest of its budget, each time that a round ends.

A model that has read its text about ten times gains little from reading it again: it learns it by heart. But models
from different seeds err in different ways, so their average is better than each. A timed run therefore trains several
as teachers, and distils them into one student of the same size, which it saves.
"""

import math

from ..output.best import Trained, best_of
from ..schedule import LONG_ADDITION, Round, Schedule
from .sizing import (
    MIN_TEACHER_STEPS,
    SHORTEST_TEACHER,
    STUDENT_COST,
    Plan,
    has_time_for_teachers,
    teacher_steps,
    weight_decay,
)

# Tuned on 100 and 300 kB of a novel, on Shakespeare and on names.
MOST_TEACHERS = 6  # new ones, for one student
LONGEST_STUDENT = 3  # times a teacher's steps
STUDENT_DECAY = 0.4  # of the usual weight decay
MEMORISED = 0.12  # from this gap between training and validation loss, the text has probably run out
LEAST_GAIN = 0.003  # of the validation loss, for a kind of round to be worth another try
TEACHERS_GAIN = 0.015  # once the text has run out, twice the epochs must gain this much to beat teachers
NOISE, FEWEST_SCORED_TOKENS = 0.2, 150  # a gain is uncertain by the first / sqrt(tokens); with fewer, none would show
AMPLE = 8  # times a teacher's steps; with so many left, try further epochs first
SHORTEST_ROUND = 0.1  # of the steps so far


def next_round(
    plan: Plan, epoch: float, rounds: list[Round], models: list[Trained], training_loss: float, steps_left: float
) -> Round | None:
    """None if nothing would help. `epoch` is in steps, and `training_loss` is the best model's."""
    done, best, has_taught = rounds[-1].end, best_of(models), any(each.kind == "student" for each in rounds)
    if best.score.tokens < FEWEST_SCORED_TOKENS and plan.config and done >= MIN_TEACHER_STEPS and len(models) == 1:
        return None
    noise = NOISE / math.sqrt(best.score.tokens)
    # A teacher gets as many steps as helped the first model.
    later = [each.end - each.first for each in rounds[1:] if each.kind == "new"]
    helped = rounds[-1].first if best.gain < TEACHERS_GAIN + noise else done
    teacher = max(teacher_steps(epoch), max(later) if later else min(helped, steps_left / (1 + STUDENT_COST)))

    def planned(kind: str, steps: float, decay: float = 1.0) -> Round:
        usual = weight_decay(min(steps, steps_left) + done * (kind == "more"), epoch, plan.lr)
        chosen = plan.weight_decay if plan.keeps_weight_decay else float(f"{decay * usual:.2g}")
        return Round(kind, Schedule(first=done), done + math.ceil(steps), chosen)

    def more(steps: float) -> Round:
        """One long round learns more than two, so it takes all the time that would not make a second like it."""
        steps = math.ceil(steps if steps_left > 2 * steps else 2 * steps_left)
        chosen, end = planned("more", steps), done + math.ceil(min(steps, steps_left))
        if end < LONG_ADDITION * done:
            chosen.schedule = Schedule.for_steps(end, first=done)
        return chosen

    if len(models) == 1:
        is_stuck, is_memorised = best.gain < max(LEAST_GAIN, noise), training_loss < (1 - MEMORISED) * best.score.loss
        has_time = has_time_for_teachers(teacher_steps(epoch) + steps_left, epoch)
        if steps_left < SHORTEST_ROUND * done or (has_taught and (is_stuck or not has_time)):
            return None
        if plan.config is None:  # a base model has no untrained weights to make teachers from
            is_spent = is_stuck or (is_memorised and done >= plan.max_steps)
            return None if is_spent else more(max(done, plan.max_steps - done))
        if done < SHORTEST_TEACHER * teacher_steps(epoch):
            return more(teacher - done if has_time_for_teachers(done + steps_left, epoch) else steps_left)
        is_tried = math.isfinite(best.gain)
        has_run_out = is_memorised and (best.gain < TEACHERS_GAIN + noise if is_tried else steps_left < AMPLE * teacher)
        lost_teachers = rounds[-1].kind == "new" and len(rounds) > 1  # a finished run keeps only its best model
        if lost_teachers or not (has_time and (has_taught or has_run_out or is_stuck)):
            return more(done)

    # As many teachers as leave the student their number of steps, and all of one length.
    fitting = math.floor(steps_left / teacher / SHORTEST_TEACHER**0.5 - STUDENT_COST)
    if (teachers := max(min(fitting, MOST_TEACHERS + 1 - len(models)), 2 - len(models))) > 0:
        return planned("new", min(teacher, steps_left / (teachers + STUDENT_COST)))
    return planned("student", LONGEST_STUDENT * teacher, STUDENT_DECAY)


def next_task_round(plan: Plan, rounds: list[Round], best: Trained, steps_left: float) -> Round | None:
    """A task has one right answer, so teachers have nothing to add. It goes on until it is learnt, or stuck."""
    done = rounds[-1].end
    if best.score.exact_match == 1 or best.gain < LEAST_GAIN or steps_left < SHORTEST_ROUND * done:
        return None
    return Round("more", Schedule(first=done), done + max(plan.max_steps, 2 * done), plan.weight_decay)
