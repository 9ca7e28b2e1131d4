"""How well a model fits its text, and what would improve it. The advice rests on the run's own validation curve."""

from typing import NamedTuple

from ..record import RunRecord
from ..scoring import Score

# Rules of thumb, set on prose in three languages, code, names, sums and instructions.
SLIGHT_GAP, WIDE_GAP = 0.08, 0.25  # the model does better on its training text than on held-out text by this share
WIDE_GAP_WHILE_LEARNING = 0.4  # varied text has a gap of 25% while twice the steps still gain 7%
RISE = 1.03  # of the validation loss after its lowest
LEVEL = 0.005  # the most that the second half of a run gains, once its validation loss has levelled off
LAST_PART = 0.9  # of the steps; a run that is still learning has its best model there
FEW_EPOCHS, FEW_EPOCHS_FROM_A_BASE, MANY_EPOCHS = 5, 2, 20
LEARNT = 0.98  # exact match


class Fit(NamedTuple):
    name: str | None
    finding: str  # in plain words
    advice: str | None = None  # which of the record's `next_commands` would help


def judge_fit(run: RunRecord, training_score: Score) -> Fit:
    metrics, on_training = run.fields["metrics"], training_score.bits_per_byte
    held_out, epochs, has_base = metrics["bits_per_byte"], metrics["passes"], "base_loss" in metrics
    figures = (
        f"{on_training:.2f} bits per byte on its training text and {held_out:.2f} on held-out text, "
        f"after {epochs:.1f} epochs"
    )
    if run.is_repeated:
        return Fit(
            None, f"Unknown, since the held-out text is not new to it: {figures}. Give more varied text, or --val."
        )
    if held_out > (base := metrics.get("base_bits_per_byte", held_out)):
        finding = f"Worse than its base, which needed {base:.2f}: {figures}. Lower --lr, or keep the base."
        return Fit("worse than its base", finding, "lower_lr")
    if task := _judge_task(run, training_score.exact_match or 0):
        return task

    checks = {row["step"]: row["validation_loss"] for row in run.rows("validation_loss")} or {0: 0}
    lowest, halfway = min(checks.values()), [loss for step, loss in checks.items() if step <= metrics["steps"] / 2]
    # An interrupted run is last scored in mid-course, while its weights are still noisy.
    rose = run.fields.get("finished", True) and checks[max(checks)] > RISE * lowest
    levelled = bool(halfway) and lowest > (1 - LEVEL) * min(halfway)
    gap = 1 - on_training / held_out
    peaked = gap > WIDE_GAP and metrics["best_step"] < LAST_PART * metrics["steps"]
    is_done = run.fields.get("stopped_early")
    is_learning = not (rose or levelled or peaked or is_done or epochs >= MANY_EPOCHS)
    # Further epochs would not help, but a timed run from scratch spends more time on teachers.
    teachers_help = not (is_learning or is_done or has_base or "steps" in run.fields.get("given", {}))
    longer = "longer" if is_learning or teachers_help else None

    if epochs < 2 and gap > WIDE_GAP:
        return Fit(
            "under-trained",
            f"Under-trained for the held-out text, which is unlike the rest: {figures}. Give more text of that kind.",
        )
    if rose and gap < SLIGHT_GAP:
        finding = (
            f"Unsteady: {figures}. It was best at step {metrics['best_step']:,}, and that model was kept. Lower --lr."
        )
        return Fit("under-trained", finding, "lower_lr")
    if rose or gap > (WIDE_GAP_WHILE_LEARNING if is_learning or metrics.get("teachers") else WIDE_GAP):
        kept = f" It was best at step {metrics['best_step']:,}, and that model was kept." if rose else ""
        time = "may still gain a little" if longer else "would gain little or nothing"
        return Fit("overfitting", f"Overfitting: {figures}.{kept} More text would help most; more time {time}.", longer)
    if levelled and gap < SLIGHT_GAP:
        return Fit(
            "well-fitted",
            f"Levelled off: {figures}. The second half of the run gained almost nothing. If the text has a pattern "
            "that the samples miss, try a larger model or many more --steps.",
        )
    if is_learning and (epochs < FEW_EPOCHS_FROM_A_BASE if has_base else epochs < FEW_EPOCHS or gap < SLIGHT_GAP):
        finding = f"Under-trained: {figures}. It was still learning, so give it more --time or --steps."
        return Fit("under-trained", finding, longer)
    time = "and more time may gain a little" if teachers_help else "but more time would gain little"
    time = "and so would more time: it was still learning" if is_learning else time
    return Fit("well-fitted", f"Well fitted: {figures}. More text would help, {time}.", longer)


def _judge_task(run: RunRecord, on_training: float) -> Fit | None:
    """For a model that gets its own records right. Its losses are near 0, where their ratio says nothing."""
    held_out, epochs = run.score.exact_match, run.fields["metrics"]["passes"]
    if held_out is None or max(on_training, held_out) < LEARNT:
        return None
    figures = f"{on_training:.1%} exact match in training and {held_out:.1%} held out, after {epochs:.1f} epochs"
    if held_out >= LEARNT:
        return Fit("well-fitted", f"Well fitted: {figures}. It has learnt the task.")
    later = "If the replies follow a rule, it may find that much later (grokking)"
    return Fit("overfitting", f"Overfitting: {figures}. More records would help most. {later}.", "longer")
