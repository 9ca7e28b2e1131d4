"""Run an earlier release and today's `train` side by side on one corpus, beside two strong compressors.

Each call is given only `time` and a seed, in a new process. The last 10% of the corpus is given to none, and is scored
by today's `evaluate`. With --lines, 1,000 random lines are held out instead. Each is scored alone, with its end.
"""

import argparse
import io
import math
import random
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import hf_tinygpt
from hf_tinygpt.data.chat_format import Example
from hf_tinygpt.data.encoding import encode_documents
from hf_tinygpt.evaluation.findings.baselines import measure_baselines
from hf_tinygpt.evaluation.scoring import token_nats
from hf_tinygpt.inference.loading import open_model

ROOT = Path(__file__).parent.parent
HELD_OUT_LINES = 1000
# Level 5 picks its models anew for each input, which would spoil a difference of two sizes. So fix those for text.
ZPAQ = "x6,0w2c0,1010,255i1c256ci1,1,1,1,1,1,2ac0,2,0,255i1c0,3,0,0,255i1c0,4,0,0,0,255i1mm16ts19t0"
TRAIN = """
import sys, time, hf_tinygpt
file, out, seconds, seed, separator, precision = (word or None for word in sys.argv[1:])
train, start = hf_tinygpt.train, time.perf_counter()
train(file, out=out, time=seconds, seed=int(seed), separator=separator, precision=precision, device="cpu", quiet=True)
print(time.perf_counter() - start)
"""


def check_out(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit, "hf_tinygpt"], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def score(folder: Path, documents: list[str]) -> tuple[float, str]:
    """Bits per byte, or for several documents nats per character; and the model's shape."""
    model, tokenizer = open_model(folder, None, "cpu")
    config = model.config
    shape = f"{config.num_hidden_layers} x {config.hidden_size}, context {config.max_position_embeddings}"
    if len(documents) == 1:
        return hf_tinygpt.evaluate(model, texts=documents, tokenizer=tokenizer).bits_per_byte, shape
    alone = [encode_documents(tokenizer, [each]).ids for each in documents]  # each between its start and end tokens
    rows = [Example(ids, np.arange(len(ids)) > 0, reply_bytes=0, whole=True) for ids in alone]
    return float(token_nats(model, rows).sum()) / sum(len(each) + 1 for each in documents), shape


def zpaq_bits_per_byte(training: str, scored: str, folder: Path) -> float:
    sizes = []
    for index, text in enumerate((training, training + scored)):
        (folder / "text").write_bytes(text.encode())
        subprocess.run(
            ["zpaq", "a", f"{index}.zpaq", "text", "-method", ZPAQ], cwd=folder, capture_output=True, check=True
        )
        sizes.append((folder / f"{index}.zpaq").stat().st_size)
    return 8 * (sizes[1] - sizes[0]) / len(scored.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--earlier", type=float, nargs="*", default=[120], help="budgets of the earlier release")
    parser.add_argument("--today", type=float, nargs="*", default=[40], help="budgets of today's")
    parser.add_argument("--commit", default="38b1156", help="of the earlier release; the default is 0.2.0")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each row is their median")
    parser.add_argument("--precision", default="", help="f32 is as on a CPU without bfloat16")
    parser.add_argument("--lines", action="store_true", help="each line is a document")
    arguments = parser.parse_args()

    text = arguments.corpus.read_text(encoding="utf-8")
    training, scored = text[: int(0.9 * len(text))], [text[int(0.9 * len(text)) :]]
    if arguments.lines:
        random.Random(0).shuffle(lines := text.splitlines())
        training, scored = "\n".join(lines[HELD_OUT_LINES:]), lines[:HELD_OUT_LINES]
    unit, factor = ("Nats a character", math.log(2)) if arguments.lines else ("Bits per byte", 1)
    print(f"| {arguments.corpus.name} | Seconds | {unit} | Model |\n|---|---|---|---|")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (file := folder / "training.txt").write_bytes(training.encode())
        print(f"| PPMd | | {factor * measure_baselines(scored, [training]).strong:.3f} | |")
        if shutil.which("zpaq"):
            bits = zpaq_bits_per_byte(training, "\n".join(scored), folder)
            print(f"| zpaq | | {factor * bits:.3f} | |")
        for release, budgets in ((arguments.commit, arguments.earlier), ("today", arguments.today)):
            source = check_out(release, folder / "earlier") if budgets and release != "today" else ROOT
            for budget in budgets:
                runs = []
                for seed in arguments.seeds:
                    out, separator = folder / f"{release}-{budget}-{seed}", "line" * arguments.lines
                    command = [sys.executable, "-c", TRAIN, file, out, budget, seed, separator, arguments.precision]
                    seconds = float(subprocess.check_output(list(map(str, command)), cwd=source))
                    runs.append((*score(out, scored), seconds))
                figure, shape, seconds = statistics.median_low(runs)
                print(f"| {release}, given {budget:g} s | {seconds:.1f} | {figure:.3f} | {shape} |", flush=True)


if __name__ == "__main__":
    main()
