"""A plain `Trainer` step on our `gpt2` preset, beside stock GPT-2 of the same shape. The two take turns."""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmark_generation import CONTEXT, VOCABULARY, same_shape_models

SIZES = ("1M", "11M")


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def step_seconds(model: Any, steps: int, batch_size: int) -> list[float]:
    """Each step's time, after one that warms up."""
    rows: Any = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (64, CONTEXT))]
    clock = StepClock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps + 1,
            per_device_train_batch_size=batch_size,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [end - start for start, end in pairwise(clock.ends)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8)
    arguments = parser.parse_args()

    print("| Size | Stock GPT-2, ms | `gpt2` preset, ms | Speed |\n|---|---|---|---|")
    for name in SIZES:
        times: dict[Any, list[float]] = {model: [] for model in same_shape_models(name, "gpt2")}
        for _ in range(arguments.rounds):
            for model, seconds in times.items():
                seconds += step_seconds(model, arguments.steps, arguments.batch_size)
        stock, ours = map(statistics.median, times.values())
        print(f"| {name} | {1000 * stock:,.0f} | {1000 * ours:,.0f} | {stock / ours:.2f}x |")


if __name__ == "__main__":
    main()
