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


class Monitor:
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
        is_teacher = self.round.kind == "new" and self.round.first  # another model than the one that is followed
        keep = None if is_teacher else run.options.keep
        self.snapshots = Snapshots(run.snapshots, keep, model, tokens.tokenizer, self.step) if keep else None
        self.status: Status = "running"
        self.row: dict[str, Any] = {}  # this step's line of metrics.jsonl

        # By steps and never by the clock, so that a repeated or resumed run keeps the same weights.
        steps = min(SCORING_COST * VALIDATED_STEPS / VALIDATION_SHARE, tokens.count / plan.step_tokens)
        steps = max(steps, TASK_VALIDATION_STEPS) if tokens.is_task else steps
        self.validate_every = AVERAGE_EVERY * max(2, round(steps / AVERAGE_EVERY))
        validated_steps = TASK_VALIDATED_STEPS if tokens.is_task else VALIDATED_STEPS
        self.validated_tokens = validated_steps * plan.step_tokens
        saving_seconds = model.get_memory_footprint() / DISK_BYTES_PER_SECOND
        self.slowest_save = CHECKPOINT_SECONDS + SLOWEST_DISK * saving_seconds
        self._time_next_checkpoint(saving_seconds)
        scored = tokens.validation_count * run.processes.count / plan.step_tokens + validated_steps
        closing = SCORING_COST * scored, SAVING_SECONDS + saving_seconds
        self.pacer = Pacer(self.clock, self.round.end, *closing, self.round.schedule)
        self.pacer.start(self.step, self.end)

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
                if (not is_due or self._validate()) and is_sampled:
                    self.row["sample"] = self.tokens.sample(self.model, self.plan.seed, SAMPLE_TOKENS)

    def _validate(self) -> bool:
        tokens, context = self.tokens, self.plan.context
        score = tokens.quick_score(self.model, context, self.validated_tokens)
        if not math.isfinite(score.loss):
            return False
        self.weights.keep_if_best(score.loss, self.step)
        self.row["validation_loss"] = score.loss
        if isinstance(tokens, ConversationTokens) and tokens.has_short_replies:
            self.row["exact_match"] = score.exact_match
            self.row["training_exact_match"] = tokens.training_score(
                self.model, context, self.validated_tokens
            ).exact_match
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
        seconds_to_save = min(seconds_to_save, self.slowest_save)  # the rest was a stall, and says nothing of the disk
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
