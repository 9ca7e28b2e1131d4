"""Twelve short runs: `tinygpt sweep` against a shell loop of `tinygpt train`. Both times cover whole processes.

The loop gives each run the sweep's choices, but all the cores. It also checks a recorded command's weights.
"""

import argparse
import csv
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds_of(*commands: list[str]) -> float:
    start = time.perf_counter()
    for words in commands:
        done = subprocess.run([sys.executable, "-m", "hf_tinygpt", *words], capture_output=True, encoding="utf-8")
        if done.returncode:
            sys.exit(done.stderr)
    return time.perf_counter() - start


def without(words: list[str], option: str) -> list[str]:
    at = words.index(option)
    return words[:at] + words[at + 2 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--steps", default="100")
    parser.add_argument("--seeds", default="3")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        grid = ["--vary", "norm_placement=pre,post", "--vary", "lr=0.01,0.03", "--seeds", arguments.seeds]
        ours = seconds_of(["sweep", arguments.text, "--out", folder, "--steps", arguments.steps, *grid])
        with Path(folder, "results.csv").open(encoding="utf-8", newline="") as file:
            runs = list(csv.DictReader(file))
        commands = [shlex.split(run["command"])[1:] for run in runs]
        loop = seconds_of(*(without(without(words, "--threads"), "--eval-every") for words in commands))
        seconds_of([*commands[-1], "--overwrite"])
        first, again = (Path(runs[-1]["run"] + end, "model.safetensors").read_bytes() for end in ("", "-again"))

    print("| Runs | Steps | Shell loop | Sweep | Ratio | Same weights |\n|---|---|---|---|---|---|")
    print(f"| {len(runs)} | {arguments.steps} | {loop:.1f} s | {ours:.1f} s | {loop / ours:.1f}x | {first == again} |")


if __name__ == "__main__":
    main()
