"""Run the yardstick and `hf_tinygpt.train` side by side on one corpus.

The last 10% of the corpus is scored, by one scorer, and given to neither. The yardstick's time T covers its training
loop only. Each `train` call gets `time` and nothing else, and is timed whole, in a new process.
"""

import argparse
import multiprocessing
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import hf_tinygpt
from hf_tinygpt.evaluation.scoring import score_stream
from hf_tinygpt.text.encoding import TokenStream, encode_documents
from hf_tinygpt.text.reading import read_text
from yardstick import CONTEXT, STEPS, train_yardstick


@dataclass
class Row:
    seconds: float
    bits_per_byte: float
    parameters: int
    steps: int
    peak_bytes: int


def peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@torch.no_grad()
def bits_per_byte(
    predict: Callable[[torch.Tensor], torch.Tensor], stream: TokenStream, text: str, context: int, vocab_size: int
) -> float:
    size = len(text.encode())
    return score_stream(predict, stream, text_bytes=size, context=context, vocab_size=vocab_size).bits_per_byte


def run_yardstick(training: str, scored: str, seed: int, steps: int) -> Row:
    # As in nanoGPT, the alphabet comes from the whole corpus, so no scored character is unknown to it.
    run = train_yardstick(training, set(training + scored), seed, steps)
    ids = np.array([run.ids[character] for character in scored], dtype=np.int32)
    score = bits_per_byte(run.model, TokenStream(ids, np.ones(len(ids), dtype=bool)), scored, CONTEXT, len(run.ids))
    return Row(run.seconds, score, sum(weight.numel() for weight in run.model.parameters()), steps, peak_bytes())


def run_product(training: str, scored: str, seed: int, budget: float) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "training.txt")).write_bytes(training.encode())
        start = time.perf_counter()
        # The yardstick runs on the CPU, so this must too.
        run = hf_tinygpt.train(file, out=Path(folder, "run"), time=budget, seed=seed, device="cpu", quiet=True)
        seconds = time.perf_counter() - start
    config, stream = run.model.config, encode_documents(run.tokenizer, [scored])
    context = config.max_position_embeddings
    score = bits_per_byte(lambda ids: run.model(ids).logits, stream, scored, context, config.vocab_size)
    return Row(seconds, score, run.model.num_parameters(), int(run.metrics["steps"]), peak_bytes())


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(name: str, row: Row, yardstick: Row) -> None:
    verdict = "" if row is yardstick else "yes" if row.bits_per_byte <= yardstick.bits_per_byte else "no"
    print(
        f"| {name} | {row.seconds:.1f} | {yardstick.seconds / row.seconds:.1f} | {row.bits_per_byte:.3f} | {verdict} "
        f"| {row.parameters / 1e6:.2f}M | {row.steps:,} | {row.peak_bytes / 1e9:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--divisors", type=float, nargs="+", default=[8, 3, 1], help="give train T over each of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--yardstick-steps", type=int, default=STEPS, help="fewer make a smoke test, not a yardstick")
    arguments = parser.parse_args()

    text = read_text(arguments.corpus)
    cut = int(0.9 * len(text))
    parts = (text[:cut], text[cut:], arguments.seed)
    print(
        f"{arguments.corpus.name}: {platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    print("| Run | Seconds | T / seconds | Bits per byte | Beats the yardstick | Parameters | Steps | Peak GB |")
    print("|---|---|---|---|---|---|---|---|")
    yardstick = in_new_process(run_yardstick, *parts, arguments.yardstick_steps)
    show("Yardstick", yardstick, yardstick)
    for divisor in arguments.divisors:
        show(f"train, T/{divisor:g}", in_new_process(run_product, *parts, yardstick.seconds / divisor), yardstick)


if __name__ == "__main__":
    main()
