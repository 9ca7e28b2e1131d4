"""`tinygpt train` for a few steps on ever larger corpora: its time, and its peak private memory."""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STEPS = 10


def write_corpus(file: Path, words: list[str], size: int, line_end: str) -> None:
    """Words drawn at random, so that no passage repeats."""
    draw = random.Random(0)
    with file.open("wb") as stream:
        while stream.tell() < size:
            lines = (" ".join(draw.choices(words, k=12)) for _ in range(1000))
            stream.write((line_end.join(lines) + line_end).encode())


def private_bytes(process: psutil.Process) -> int:
    """Without mapped files, which the system can drop at will."""
    memory = process.memory_info()
    return getattr(memory, "private", None) or memory.rss - getattr(memory, "shared", 0)


def measure(file: Path) -> tuple[float, int]:
    command = ["-m", "hf_tinygpt", "train", file, "--out", file.with_suffix(""), "--steps", str(STEPS), "--quiet"]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, private_bytes(process))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", type=Path, help="a text to draw the words from")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[1, 10, 100, 1000])
    parser.add_argument("--shapes", nargs="+", choices=["lines", "one-line"], default=["lines", "one-line"])
    arguments = parser.parse_args()
    words = arguments.words.read_text(encoding="utf-8").split()

    print("| MB | Shape | Seconds | Peak private memory, GB |\n|---|---|---|---|")
    for megabytes in arguments.megabytes:
        for shape in arguments.shapes:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "corpus.txt")
                write_corpus(file, words, int(megabytes * 1e6), "\n" if shape == "lines" else " ")
                seconds, peak = measure(file)
            print(f"| {megabytes:,g} | {shape} | {seconds:.1f} | {peak / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()
