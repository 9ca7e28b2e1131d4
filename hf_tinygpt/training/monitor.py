"""What the first process does between steps: pacing, validation, samples, snapshots and checkpoints."""

import dataclasses
import math
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from .budget import Pacer
from .checkpoint import Checkpoint
from .output.best import AVERAGE_EVERY, BestWeights
from .output.progress import Progress
from .output.snapshots import Snapshots
from .plan.sizing import Plan
from .run import Run
from .tokens.conversations import ConversationTokens
from .tokens.prepare import Tokens

SCORING_COST = 0.4  # of training on the same tokens
SAVING_SECONDS, DISK_BYTES_PER_SECOND = 0.15, 200e6  # with the closing sample

VALIDATED_STEPS = 3  # validation during the run scores this many steps' worth of tokens
VALIDATION_SHARE = 0.01  # of the steps' time; but every epoch is validated
TASK_VALIDATED_STEPS, TASK_VALIDATION_STEPS = 8, 40  # a share of right answers needs more records than a loss does
SAMPLED_STEPS = frozenset(4**power for power in range(2, 16))
SAMPLE_TOKENS = 32
CHECKPOINT_SHARE = 0.02  # of the time
CHECKPOINT_SECONDS = 2.0  # between two, at least
SLOWEST_DISK = 20  # times the time to write the weights alone

Status = Literal["running", "finished", "interrupted", "diverged"]


def _validation_pace(tokens: Tokens, plan: Plan) -> tuple[int, int]:
    """The steps between validations, and how many steps' worth of tokens each scores.

    They never depend on the clock, so that a repeated or resumed run keeps the same weights.
    """
    steps = min(SCORING_COST * VALIDATED_STEPS / VALIDATION_SHARE, tokens.count / plan.step_tokens)
    steps = max(steps, TASK_VALIDATION_STEPS) if tokens.is_task else steps
    every = AVERAGE_EVERY * max(2, round(steps / AVERAGE_EVERY))
    return every, TASK_VALIDATED_STEPS if tokens.is_task else VALIDATED_STEPS


class Monitor:
    """Follows one round. The loop calls `end_step`, and then each method that acts if its turn has come."""

    def __init__(
        self,
        model: PreTrainedModel,
        optimizer: torch.optim.Optimizer,
        tokens: Tokens,
        checkpoint: Checkpoint,
        run: Run,
        progress: Progress,
    ) -> None:
        self.model, self.optimizer, self.tokens, self.round = model, optimizer, tokens, checkpoint.rounds[-1]
        self.checkpoint, self.run, self.clock, self.progress = checkpoint, run, run.clock, progress
        self.plan = plan = checkpoint.plan
        trained: list[Any] = [each for each in model.parameters() if each.requires_grad]
        self.weights = BestWeights(trained, checkpoint.best, math.gcd(AVERAGE_EVERY, plan.eval_every or 0))
        self.end = checkpoint.end
        self.status: Status = "running"
        self.row: dict[str, Any] = {}  # this step's line of metrics.jsonl

        self.snapshots = self._open_snapshots()
        self.validate_every, self.validated_steps = _validation_pace(tokens, plan)
        self.writing_seconds = model.get_memory_footprint() / DISK_BYTES_PER_SECOND  # an estimate, for the weights
        self._time_next_checkpoint(self.writing_seconds)
        self.pacer = self._start_pacer()

    def _open_snapshots(self) -> Snapshots | None:
        """None without `--keep`, and while a teacher is trained: the snapshots follow one model."""
        keep, is_teacher = self.run.options.keep, self.round.kind == "new" and self.round.first
        if not keep or is_teacher:
            return None
        return Snapshots(self.run.snapshots, keep, self.model, self.tokens.tokenizer, self.step)

    def _start_pacer(self) -> Pacer:
        """A pacer that leaves time for the last validation, the final score and saving."""
        scored = self.tokens.validation_count * self.run.processes.count / self.plan.step_tokens + self.validated_steps
        closing_steps, closing_seconds = SCORING_COST * scored, SAVING_SECONDS + self.writing_seconds
        pacer = Pacer(self.clock, self.round.end, closing_steps, closing_seconds, self.round.schedule)
        pacer.start(self.step, self.end)
        return pacer

    @property
    def step(self) -> int:
        return self.checkpoint.step

    def end_step(self, loss: float, grad_norm: float) -> bool:
        """Note the step, and let a timed run move its end. Returns False if the run has diverged."""
        if not math.isfinite(loss + grad_norm):
            self.status = "diverged"
            return False
        if self.clock.budget:
            self.end = self.pacer.step_done()
        if self.step >= self.end:
            self.status = "finished"
        self.weights.update_average(self.step - self.round.first)
        self.row = {
            "step": self.step,
            "loss": loss,
            "lr": self.optimizer.param_groups[0]["lr"],
            "grad_norm": grad_norm,
            "trained_tokens": self.step * self.plan.step_tokens,
            "seconds": round(self.clock.elapsed(), 3),
        }
        return True

    def validate_if_due(self) -> None:
        if self.status == "finished":
            self._validate()
            return
        is_sampled = self.step in SAMPLED_STEPS and not self.round.first
        if given := self.plan.eval_every:
            is_due = self.step % given == 0
        else:
            is_due = is_sampled or (self.step - self.round.first) % self.validate_every == 0
        if is_due or is_sampled:
            with self.weights.averaged():
                is_finite = self._validate() if is_due else True
                if is_sampled and is_finite:
                    self.row["sample"] = self.tokens.sample(self.model, self.plan.seed, SAMPLE_TOKENS)

    def _validate(self) -> bool:
        """Score the model, and keep its weights if they are the best so far. Returns whether the loss is finite."""
        tokens, context, count = self.tokens, self.plan.context, self.validated_steps * self.plan.step_tokens
        score = tokens.quick_score(self.model, context, count)
        if not math.isfinite(score.loss):
            return False
        self.weights.keep_if_best(score.loss, self.step)
        self.row["validation_loss"] = score.loss
        if isinstance(tokens, ConversationTokens) and tokens.has_short_replies:
            self.row["exact_match"] = score.exact_match
            self.row["training_exact_match"] = tokens.training_score(self.model, context, count).exact_match
        return True

    def keep_snapshot_if_due(self) -> None:
        if self.snapshots:
            self.snapshots.save_if_due(self.step, self.end)

    def log(self) -> None:
        self.progress.add(self.row, self.end, self.row["trained_tokens"] / self.tokens.count)

    def save_checkpoint_if_due(self) -> None:
        if self.status == "finished" or not self.run.options.out:
            return
        began = self.clock.elapsed()
        if self.run.interruption.received is not None:
            self.status = "interrupted"
        elif began < self.next_checkpoint:
            return
        dataclasses.replace(
            self.checkpoint,
            end=self.end,
            seconds=began,
            weights=[parameter.detach() for parameter in self.weights.parameters],
            optimizer=self.optimizer.state_dict(),
            best=self.weights.state(),
        ).save(self.run.folder.unfinished)
        self._time_next_checkpoint(self.clock.elapsed() - began)

    def _time_next_checkpoint(self, seconds_to_save: float) -> None:
        slowest = CHECKPOINT_SECONDS + SLOWEST_DISK * self.writing_seconds
        seconds_to_save = min(seconds_to_save, slowest)  # the rest was a stall, and says nothing of the disk
        self.next_checkpoint = self.clock.elapsed() + max(CHECKPOINT_SECONDS, seconds_to_save / CHECKPOINT_SHARE)

    def should_stop(self) -> bool:
        return self.status != "running"

    def finish(self) -> tuple[Status, int]:
        """Give the model the round's best weights, and return their step."""
        if self.status == "interrupted":
            self._validate()
        if self.weights.best:
            self.weights.restore()
        return self.status if self.weights.best else "diverged", self.weights.step
