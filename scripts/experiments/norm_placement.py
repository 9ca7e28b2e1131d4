"""Pre-norm against post-norm, at three learning rates and three seeds."""

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import hf_tinygpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="such as Tiny Shakespeare")
    parser.add_argument("--out", type=Path, default=Path("norms"), help="gets the sweep, and plot.png")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()

    grid = {"norm_placement": ["pre", "post"], "lr": [0.005, 0.02, 0.08]}
    size: dict[str, Any] = {"layers": 4, "width": 64, "context": 128}
    result = hf_tinygpt.sweep(
        arguments.text,
        out=arguments.out,
        vary=grid,
        seeds=arguments.seeds,
        steps=arguments.steps,
        jobs=arguments.jobs,
        **size,
    )
    print(result)

    figure = Figure(figsize=(5.6, 3.2), layout="constrained")
    axes = figure.subplots()
    for (placement, runs), marker in zip(result.table.groupby("norm_placement", sort=False), "os", strict=True):
        scores = runs.groupby("lr").bits_per_byte
        axes.errorbar(
            scores.mean().index, scores.mean(), scores.std(), marker=marker, capsize=3, label=f"{placement}-norm"
        )
    axes.set(xscale="log", xlabel="Learning rate", ylabel="Held-out bits per byte")
    axes.set_xticks(result.table.lr.unique(), map(str, result.table.lr.unique()))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(arguments.out / "plot.png", dpi=110)


if __name__ == "__main__":
    main()
