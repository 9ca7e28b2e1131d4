"""Import a bare state dict with its reference logits, in a new process: seconds and peak memory, saving included.

With --no-mask, time the refusal of a model that sees later tokens.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from benchmark_generation import CONTEXT, SHAPES, same_shape_models
from benchmark_training import in_new_process, peak_bytes
from hf_tinygpt import InputError
from hf_tinygpt.importing.api import import_model


@torch.no_grad()
def save_checkpoint(size: str, folder: Path, no_mask: bool) -> int:
    """Stock GPT-2's tensors, with no config to tell their switches. Returns their bytes."""
    torch.manual_seed(0)
    model = same_shape_models(size)[0].eval()
    ids = torch.randint(model.config.vocab_size, (4, CONTEXT))
    torch.save(model.state_dict(), folder / "model.pt")
    mask = torch.zeros(len(ids), 1, CONTEXT, CONTEXT) if no_mask else None
    torch.save({"input_ids": ids, "logits": model(ids, attention_mask=mask).logits}, folder / "reference.pt")
    return 4 * model.num_parameters()


def measure(folder: Path, weights: int) -> str:
    start = time.perf_counter()
    try:
        status = import_model(folder / "model.pt", reference=folder / "reference.pt", out=folder / "out").status
    except InputError as refusal:
        status = str(refusal).partition(":")[0]
    seconds, peak = time.perf_counter() - start, peak_bytes()
    return f"{status} | {seconds:.1f} | {peak / 1e9:.2f} | {peak / weights:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=["11M", "124M"])
    parser.add_argument("--no-mask", action="store_true")
    arguments = parser.parse_args()
    print("| Size | Status | Seconds | Peak GB | x the weights |\n|---|---|---|---|---|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            weights = in_new_process(save_checkpoint, size, Path(folder), arguments.no_mask)
            print(f"| {size} | {in_new_process(measure, Path(folder), weights)} |", flush=True)


if __name__ == "__main__":
    main()
