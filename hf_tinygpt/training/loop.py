"""The Trainer run: pacing, the progress bar and `metrics.jsonl`."""

import contextlib
import json
import math
import os
import sys
from pathlib import Path
from typing import Any, TextIO

import torch
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import TrainerControl, TrainerState

from ..errors import InputError
from .budget import Clock, Pacer
from .finetuning import finetuning_optimizer
from .job import Job
from .lora import DEFAULT_RANK, adapted
from .optimizer import MuonAdamW
from .processes import Processes
from .schedule import Schedule
from .sizing import Plan

LOSS_SMOOTHING = 0.1
SCORING_COST = 0.4  # of training on the same tokens
SAVING_SECONDS, DISK_BYTES_PER_SECOND = 0.15, 200e6  # with the closing sample


class OneDeviceArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        # With several GPUs in sight, Trainer would multiply the batch size.
        return min(1, super().n_gpu)


class LeanTrainer(Trainer):
    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        # Trainer would count the parameters again at every step, for a figure that nothing here reads.
        return 0


class StepReporter(TrainerCallback):
    """After each step: records its figures, moves the bar, and ends the run when the pacer says so."""

    def __init__(
        self, plan: Plan, clock: Clock, pacer: Pacer | None, processes: Processes, bar: tqdm, metrics: TextIO
    ) -> None:
        self.processes = processes
        self.plan = plan
        self.clock = clock
        self.pacer = pacer
        self.bar = bar
        self.metrics = metrics
        self.smoothed_loss: float | None = None
        self.began = clock.elapsed()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = self.clock.elapsed()
        if self.pacer:
            self.pacer.start()
        if not self.processes.is_first:  # or every process would drop out the same units
            torch.manual_seed(torch.initial_seed() + self.processes.rank)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if pacer := self.pacer:
            # One clock rules, or the processes would follow different rates and stop at different steps.
            pacer.end, pacer.schedule.legs = self.processes.from_first(pacer.step_done)
            control.should_training_stop |= state.global_step >= pacer.end

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs, step = kwargs["logs"], state.global_step
        state.log_history.clear()  # it would grow without bound, and the file has the same figures
        if "loss" not in logs:
            return
        if not math.isfinite(logs["loss"] + logs["grad_norm"]):
            raise InputError(f"Training diverged at step {step}, with loss {logs['loss']}. Try a lower --lr.")
        figures = {
            "step": step,
            "loss": logs["loss"],
            "lr": logs["learning_rate"],
            "grad_norm": logs["grad_norm"],
            "trained_tokens": step * self.plan.step_tokens,
            "seconds": round(self.clock.elapsed(), 3),
        }
        self.metrics.write(json.dumps(figures) + "\n")
        self._move_bar(step, logs["loss"])

    def _move_bar(self, step: int, loss: float) -> None:
        previous = loss if self.smoothed_loss is None else self.smoothed_loss
        self.smoothed_loss = previous + LOSS_SMOOTHING * (loss - previous)
        self.bar.total = total = self.pacer.end if self.pacer else self.plan.max_steps
        left = min((total - step) * (self.clock.elapsed() - self.began) / step, max(0, self.clock.left()))
        self.bar.set_postfix_str(f"loss {self.smoothed_loss:.3f}, {tqdm.format_interval(left)} left", refresh=False)
        self.bar.update()


def keep_freed_memory() -> None:
    """Freeing one block just under 32 MiB makes glibc reuse blocks up to that size; elsewhere it does nothing.

    Otherwise the logits go back to the system at every step, and page faults take a third of a step's time.
    """
    torch.empty(2**25 - 2**13, dtype=torch.uint8)


def fit(job: Job, clock: Clock, processes: Processes, metrics_file: Path) -> tuple[int, Schedule]:
    """Train the job's model in place, on its device. Returns the steps taken, and the schedule they followed."""
    model, material, plan, options = job.model, job.material, job.plan, job.options
    pacer = None
    if clock.budget:
        scoring_steps = SCORING_COST * processes.count * material.validation_tokens / plan.step_tokens
        saving_seconds = SAVING_SECONDS + model.get_memory_footprint() / DISK_BYTES_PER_SECOND
        pacer = Pacer(clock, plan.max_steps, scoring_steps, saving_seconds)
        schedule = pacer.schedule
    else:
        schedule = Schedule.parse(options.schedule) if options.schedule else Schedule.for_steps(plan.max_steps)

    arguments = OneDeviceArguments(
        output_dir=str(metrics_file.parent),
        max_steps=plan.max_steps,
        per_device_train_batch_size=plan.batch_size // processes.count,
        train_sampling_strategy="sequential",  # the dataset shuffles itself
        seed=options.seed,
        use_cpu=model.device.type == "cpu",
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = material.collator(model)
    use_cache = getattr(model.config, "use_cache", True)
    torch.manual_seed(options.seed)
    with (
        adapted(model, options.lora_rank or DEFAULT_RANK, job.new_rows) if options.lora else contextlib.nullcontext(),
        open(metrics_file if processes.is_first else os.devnull, "w", encoding="utf-8", buffering=1) as metrics,
        tqdm(
            total=plan.expected_steps,
            bar_format="Training {percentage:3.0f}%|{bar:20}| step {n_fmt}/{total_fmt}{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 2.0,  # a log file keeps every redraw
            miniters=1,
            disable=options.quiet or not processes.is_first,
        ) as bar,
    ):
        optimizer = finetuning_optimizer(model, plan) if options.base else MuonAdamW(model, plan.lr, plan.weight_decay)
        trainer = LeanTrainer(
            model=model,
            args=arguments,
            train_dataset=material.dataset(plan, options.seed),
            data_collator=collator,
            optimizers=(optimizer, LambdaLR(optimizer, schedule)),
            callbacks=[StepReporter(plan, clock, pacer, processes, bar, metrics)],
        )
        trainer.remove_callback(PrinterCallback)
        keep_freed_memory()
        trainer.train()
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # a launcher may have asked for autocast
    model.config.use_cache = use_cache  # Trainer turned it off, and that would be saved
    model.eval()
    return trainer.state.global_step, schedule
