"""What a run shows as it goes: the bar, a line in `metrics.jsonl` for each step, and Accelerate's trackers."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from accelerate import tracking
from tqdm import tqdm

from ...runtime.bars import progress_bar
from ...runtime.errors import InputError
from ...runtime.terminal import say
from ...storage.atomic import writing_whole
from ..checkpoint import Checkpoint
from ..plan.sizing import Plan
from ..run import Run

LOSS_SMOOTHING = 0.1
TAGS = {
    "loss": "train/loss",
    "lr": "train/learning_rate",
    "grad_norm": "train/grad_norm",
    "validation_loss": "eval/loss",
    "exact_match": "eval/exact_match",
    "training_exact_match": "train/exact_match",
}


class Progress:
    def __init__(self, run: Run, state: Checkpoint) -> None:
        self.rounds, plan, first_step = state.rounds, state.plan, state.step
        self.trackers = [_start_tracker(name, run, plan) for name in (run.options.report_to or "").split(",") if name]
        run.metrics_file.parent.mkdir(parents=True, exist_ok=True)
        self.metrics = run.metrics_file.open("a" if first_step else "w", encoding="utf-8", buffering=1)
        self.clock, self.first_step, self.began = run.clock, first_step, run.clock.elapsed()
        self.smoothed_loss: float | None = None
        self.matched: list[str] = []  # the latest exact match, if there is one
        self.bar = progress_bar(
            initial=first_step,
            total=max(plan.expected_steps, first_step + 1),
            bar_format="Training {percentage:3.0f}%|{bar:20}| step {n_fmt}/{total_fmt}{postfix}",
            mininterval=0.2,
            miniters=1,
            disable=run.options.quiet,
        )

    def add(self, figures: dict[str, Any], last_step: int, epoch: float) -> None:
        self.metrics.write(json.dumps(figures) + "\n")
        step, loss = figures["step"], figures["loss"]
        for tracker in self.trackers:
            tracker.log({TAGS[name]: figures[name] for name in TAGS.keys() & figures} | {"train/epoch": epoch}, step)
        previous = loss if self.smoothed_loss is None else self.smoothed_loss
        self.smoothed_loss = previous + LOSS_SMOOTHING * (loss - previous)
        step_seconds = max(1e-9, self.clock.elapsed() - self.began) / (step - self.first_step)
        if self.clock.budget and last_step == self.rounds[-1].end:  # further rounds may fill the time
            last_step = max(last_step, step + int(self.clock.left() / step_seconds))
        self.bar.total, left = last_step, min((last_step - step) * step_seconds, max(0, self.clock.left()))
        if "exact_match" in figures:
            self.matched = [f"exact match {figures['exact_match']:.1%}"]
        facts = [*self._role(), f"loss {self.smoothed_loss:.3f}", *self.matched, f"{tqdm.format_interval(left)} left"]
        self.bar.set_postfix_str(", ".join(facts), refresh=False)
        with contextlib.suppress(OSError):  # whatever read the bar has gone, which is no reason to lose the run
            self.bar.update()

    def _role(self) -> list[str]:
        kinds = [each.kind for each in self.rounds]
        if kinds[-1] == "new" and len(kinds) > 1:
            return [f"teacher {kinds.count('new')}"]
        return ["student"] if kinds[-1] == "student" else []

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.bar.close()
        self.metrics.close()
        for tracker in self.trackers:
            tracker.finish()


def check_trackers(names: str | None) -> None:
    known = tracking.LOGGER_TYPE_TO_CLASS
    for name in names.split(",") if names else ():
        if name not in known:
            raise InputError(f"--report-to {name} is unknown to Accelerate. Choose from {', '.join(known)}.")
        if name not in map(str, tracking.get_available_trackers()):
            raise InputError(f"--report-to {name} needs that package. Run: pip install {name}")


def _start_tracker(name: str, run: Run, plan: Plan) -> tracking.GeneralTracker:
    """The folder and the project's name are those that Trainer would use."""
    kind, folder = tracking.LOGGER_TYPE_TO_CLASS[name], run.folder.private if run.options.out else Path()
    if kind.requires_logging_directory:
        tracker = kind(time.strftime("%b%d_%H-%M-%S"), str(folder / "runs"))
    else:
        tracker = kind(os.environ.get(f"{name.upper()}_PROJECT", "huggingface"))
    tracker.start()
    tracker.store_init_configuration({key: each for key, each in vars(plan).items() if isinstance(each, int | float)})
    return tracker


def repair_metrics(file: Path, steps: int) -> None:
    """Before resuming after so many steps, keep only their sound lines. The weights do not depend on this file."""
    content = file.read_bytes() if file.exists() else b""
    lines = {step: line for line in content.splitlines() if 0 < (step := _step_of(line)) <= steps}
    if len(lines) < steps:
        say(f"Warning: {file} is damaged, so the report's curves will lack {steps - len(lines):,} steps.")
    with writing_whole(file) as stream:
        stream.writelines(lines[step] + b"\n" for step in sorted(lines))


def _step_of(line: bytes) -> int:
    """0 unless the line holds a step's figures."""
    try:
        row = json.loads(line.decode())
        figures = [row["loss"], row["lr"], row["seconds"], *(row[name] for name in row if name != "sample")]
        is_sound = all(isinstance(each, int | float) for each in figures) and isinstance(row.get("sample", ""), str)
        return row["step"] if is_sound and isinstance(row["step"], int) else 0
    except (ValueError, TypeError, KeyError, RecursionError):
        return 0
