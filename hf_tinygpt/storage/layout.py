"""The names in an output folder: the model and its card at the top, and everything private under `_run`."""

from pathlib import Path
from typing import Any

from .atomic import file_digest

CARD = "README.md"
# Release 0.2.0 saved these too. They are still ours, to be removed when a folder is overwritten.
OLD_CODE_FILES = ("decoding_tinygpt.py", "generation_tinygpt.py", "kernels_tinygpt.py", "replay_tinygpt.py")
CODE_FILES = ("configuration_tinygpt.py", "hub_tinygpt.py", "modeling_tinygpt.py", "window_tinygpt.py", *OLD_CODE_FILES)
# All that a saved model can consist of, but for its card.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    *CODE_FILES,
)
ONNX_FILE = "onnx/model.onnx"  # in place of the weights, in an ONNX export

PRIVATE = "_run"
RECORD = "run.json"
METRICS = "metrics.jsonl"
SWITCHES = "switches.json"
EXCERPTS = "excerpts.json"
REPORT = "report.html"
LOCK = "lock"
CACHE = "cache"
UNFINISHED = "unfinished"
SNAPSHOTS = "snapshots"

# The folder of a sweep or a comparison has these two and a `REPORT` at its top, and the journal under `PRIVATE`.
RESULTS, RUNS, JOURNAL = "results.csv", "runs", "experiment.json"


def snapshots_in(folder: Path) -> dict[int, Path]:
    """The models in a `SNAPSHOTS` folder, in the order of their steps."""
    return dict(sorted((int(each.name[5:]), each) for each in folder.glob("step-*") if each.name[5:].isdecimal()))


def has_own_weights(folder: Path, record: dict[str, Any]) -> bool:
    """False if the weights are no longer those that the record describes."""
    weights = folder / "model.safetensors"
    recorded = record.get("files", {}).get(weights.name)
    return recorded is None or (weights.is_file() and file_digest(weights) == recorded)


def is_our_output(path: Path) -> bool:
    """Whether one of our commands wrote this file or folder."""
    if path.name in (PRIVATE, RESULTS, RUNS, REPORT) and (path.parent / PRIVATE / JOURNAL).exists():
        return True
    if path.name not in (PRIVATE, CARD, *MODEL_FILES):
        return False
    if not any((path.parent / PRIVATE / name).exists() for name in (RECORD, LOCK)):
        return False
    return path.name != CARD or b"\n- hf_tinygpt\n" in path.read_bytes()[:500]
