"""Two tasks with a right answer: two-digit addition, and grokking on addition mod 97."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import pandas
from matplotlib.figure import Figure

import hf_tinygpt

PRIME, TRAINING_SHARE = 97, 0.3


def write_records(file: Path, pairs: list[tuple[str, int]]) -> Path:
    file.write_text("".join(json.dumps({"prompt": prompt, "completion": str(reply)}) + "\n" for prompt, reply in pairs))
    return file


def addition(out: Path, budget: str | None) -> hf_tinygpt.TrainResult:
    sums = write_records(out / "sums.jsonl", [(f"{a}+{b}=", a + b) for a in range(100) for b in range(100)])
    return hf_tinygpt.train(sums, out=out / "run", time=budget or "30s")


def grokking(out: Path, budget: str | None) -> hf_tinygpt.TrainResult:
    pairs = [(f"{a} + {b}", (a + b) % PRIME) for a in range(PRIME) for b in range(PRIME)]
    random.Random(0).shuffle(pairs)
    seen = round(TRAINING_SHARE * len(pairs))
    training, held_out = (
        write_records(out / "seen.jsonl", pairs[:seen]),
        write_records(out / "unseen.jsonl", pairs[seen:]),
    )
    settings: dict[str, Any] = {
        "tokenizer": "word",
        "layers": 2,
        "width": 64,
        "batch_size": 128,
        "weight_decay": 0.1,
        "eval_every": 50,
    }
    return hf_tinygpt.train(training, val=held_out, out=out / "run", steps=int(budget or 4000), **settings)


def plot(run: Path, file: Path) -> None:
    rows = pandas.read_json(run / "_run" / "metrics.jsonl", lines=True).dropna(subset="exact_match")
    figure = Figure(figsize=(5.6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(rows.step, 100 * rows.training_exact_match, "--", label="Training")
    axes.plot(rows.step, 100 * rows.exact_match, label="Held out")
    axes.set(xlabel="Step", ylabel="Exact match, %")
    axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    experiments = {"addition": addition, "grokking": grokking}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--out", type=Path, help="gets the data, the run and plot.png; default: the experiment's name")
    parser.add_argument("--budget", help="a time for addition, or steps for grokking")
    arguments = parser.parse_args()

    out = arguments.out or Path(arguments.experiment)
    out.mkdir(exist_ok=True)
    print(experiments[arguments.experiment](out, arguments.budget).verdict())
    plot(out / "run", out / "plot.png")


if __name__ == "__main__":
    main()
