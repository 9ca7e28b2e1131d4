"""Seconds for each job but training and generation, from Python and from the shell, on a small and a large input.

Python's figure is a first call in a new process, after `import hf_tinygpt`. The shell's covers the whole process.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_tinygpt
from benchmark_export import byte_pair_tokenizer
from benchmark_generation import median_seconds, same_shape_models
from benchmark_training import in_new_process
from hf_tinygpt.data.encoding import encode_documents
from hf_tinygpt.runtime.terminal import without_library_bars

STOCK_IMPORT = "from transformers import AutoModelForCausalLM, GPT2LMHeadModel"
COMMANDS = ("train", "sweep", "compare", "generate", "chat", "push", "eval", "inspect", "import", "export")
QUICK_ANSWERS = ("--help", *(f"{command} --help" for command in COMMANDS), "--version", "generate run --sed 1")


def python(*words: object, code: int = 0) -> Any:
    def run() -> None:
        done = subprocess.run([sys.executable, *map(str, words)], capture_output=True)
        if done.returncode != code:
            sys.exit(done.stderr.decode(errors="replace"))

    return run


def load(model: Path) -> None:
    with without_library_bars():
        AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)


def tokenize(model: Path, text: Path) -> None:
    encode_documents(AutoTokenizer.from_pretrained(model), [text.read_text(encoding="utf-8-sig")])


def timed(job: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> float:
    start = time.perf_counter()
    (getattr(hf_tinygpt, job) if isinstance(job, str) else job)(*arguments, **keywords)
    return time.perf_counter() - start


def show(name: str, job: Any, arguments: tuple[Any, ...], command: str | None = None, **keywords: Any) -> None:
    from_python, from_shell = in_new_process(timed, job, arguments, keywords), ""
    if command:
        if "out" in keywords:
            keywords["out"] = keywords["out"].with_stem("again-" + keywords["out"].stem)
        flags = [word for key, value in keywords.items() for word in ("--" + key.replace("_", "-"), value)]
        from_shell = f"{median_seconds([python('-m', 'hf_tinygpt', command, *arguments, *flags)], 1)[0]:.1f}"
    print(f"| {name} | {from_python:.2f} | {from_shell} |", flush=True)


def show_size(size: str, text: Path, scored: Path, folder: Path) -> None:
    stock, ours = same_shape_models(size, "modern")
    for name, model in (("stock", stock), ("ours", ours)):
        with without_library_bars():
            model.save_pretrained(folder / name)
        byte_pair_tokenizer(model.config.vocab_size).save_pretrained(folder / name)
    model = folder / "ours"
    show(f"Load, {size}", load, (model,))
    show(f"`generate`, {size}, 20 tokens", "generate", (model,), "generate", max_new_tokens=20)
    show(f"`eval`, {size}, {scored.stat().st_size / 1e3:,.0f} kB", "evaluate", (model, scored), "eval")
    show(f"`import`, {size}", "import_model", (folder / "stock",), "import", out=folder / "imported")
    show(f"`export` to GGUF, {size}", "export", (model,), "export", format="gguf", out=folder / "model.gguf")
    show(f"Tokenize {text.stat().st_size / 1e6:.1f} MB", tokenize, (model, text))
    shutil.rmtree(folder)


def show_start_up(rounds: int) -> None:
    """Each is a new process, and they take turns. The ratio is to importing stock GPT-2."""
    script = Path(sysconfig.get_path("scripts"), "tinygpt.exe" if os.name == "nt" else "tinygpt")
    starts = {"Import stock GPT-2": ["-c", STOCK_IMPORT], "`import hf_tinygpt`": ["-c", "import hf_tinygpt"]}
    starts |= {f"`tinygpt {words}`": [str(script), *words.split()] for words in QUICK_ANSWERS}
    starts["`python -m hf_tinygpt --help`"] = ["-m", "hf_tinygpt", "--help"]
    calls = [python(*words, code=2 if "--sed" in words else 0) for words in starts.values()]
    seconds = median_seconds(calls, rounds)
    for name, each in zip(starts, seconds, strict=True):
        print(f"| {name} | | {each:.2f} ({each / seconds[0]:.2f}x) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?", help="about 1 MB of text; without it, only start-up is timed")
    parser.add_argument("--sizes", nargs="*", choices=["1M", "124M"], default=["1M", "124M"])
    parser.add_argument("--rounds", type=int, default=5, help="of the start-up rows")
    arguments = parser.parse_args()

    print("| Job | Python | Shell |\n|---|---|---|")
    show_start_up(arguments.rounds)
    if arguments.corpus is None:
        return
    with tempfile.TemporaryDirectory() as name:
        text, folder = arguments.corpus.read_text(encoding="utf-8-sig"), Path(name)
        for file, content in {"long.txt": text * 10, "short.txt": text[:5000]}.items():
            (folder / file).write_bytes(content.encode())
        inputs = {"1M": (arguments.corpus, arguments.corpus), "124M": (folder / "long.txt", folder / "short.txt")}
        for size in arguments.sizes:
            show_size(size, *inputs[size], folder / size)


if __name__ == "__main__":
    main()
