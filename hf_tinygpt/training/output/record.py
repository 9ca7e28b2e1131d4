"""What a run was, and how to repeat it."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...data.options import OWN_TOKENIZERS
from ...data.read.records import HUB_PREFIX
from ...data.store import Text
from ...publishing.card import (
    FILES_SHOWN,
    CardFacts,
    base_name,
    describe_files,
    is_local,
    library_versions,
    literal,
    public_name,
)
from ...runtime.options import flag, write_setting
from ...runtime.terminal import format_size, shell_command
from ..options import MAX_STEPS, TrainOptions

LONGER, LOWER = 3, 3  # times the budget, and the learning rate


def local_models(options: TrainOptions) -> dict[str, str]:
    """The options that name a model or a tokenizer on this machine."""
    names = {"base": options.base, "tokenizer": None if options.tokenizer in OWN_TOKENIZERS else options.tokenizer}
    return {option: name for option, name in names.items() if name and is_local(name)}


def repeat_command(files: list[str], pinned: TrainOptions, processes: int) -> str:
    """The command that makes the same weights again, from any directory. For `texts=` it is a Python call."""
    again = dataclasses.replace(pinned, out=os.path.abspath(pinned.out or "run") + "-again")
    return _command(files, again, processes, absolute_path)


def next_commands(
    sources: list[str], given: TrainOptions, pinned: TrainOptions, processes: int, seconds: float
) -> dict[str, str]:
    """For the verdict's advice: the commands that train for `longer`, and anew with a `lower_lr`."""
    if given.steps:
        longer = dataclasses.replace(given, steps=min(MAX_STEPS, LONGER * given.steps))
    else:
        longer = dataclasses.replace(given, time=math.ceil(LONGER * max(given.seconds or 0, seconds)))
    another = given.out and os.path.abspath(given.out) + "-2"
    # Neither of these can go on: one has replaced its own base, and the other's schedule has ended.
    is_in_place = given.base and given.out and os.path.realpath(given.base) == os.path.realpath(given.out)
    if is_in_place or given.schedule:
        longer = dataclasses.replace(longer, out=another, schedule=None)
    lr = float(f"{max(1e-8, (pinned.lr or 0) / LOWER):.1g}")
    lower = dataclasses.replace(given, out=another, lr=lr, optimizer=pinned.optimizer)
    return {
        name: _command(sources, options, processes, absolute_path)
        for name, options in (("longer", longer), ("lower_lr", lower))
    }


def _command(files: Sequence[str], options: TrainOptions, processes: int, show_path: Callable[[str], str]) -> str:
    shown = dataclasses.replace(options, overwrite=False, quiet=False, report_to=None).given()
    defaults = () if options.threads else ("seed", "preset", "tokenizer")  # a pinned command spells out everything
    shown = {name: value for name, value in shown.items() if name not in defaults or value != vars(TrainOptions)[name]}
    shown |= {
        name: show_path(shown[name]) for name in ("out", "val", "config", *local_models(options)) if name in shown
    }
    if not files and not options.demo:
        return f"hf_tinygpt.train(texts=texts, {', '.join(f'{name}={value!r}' for name, value in shown.items())})"
    program = ["torchrun", "--nproc-per-node", str(processes), "-m", "hf_tinygpt"] if processes > 1 else ["tinygpt"]
    words = [*program, "train", *map(show_path, files)]
    for name, value in shown.items():
        if name == "set":
            words += [word for field in value.items() for word in ("--set", write_setting(*field))]
        else:
            words += [flag(name)] if value is True else [flag(name), str(value)]
    return shell_command(words)


def card_facts(pinned: TrainOptions, record: dict[str, Any], items: str, scored: str) -> CardFacts:
    """What is public of a run's record. `items` names what the data holds, and `scored` what the loss is on."""
    data, metrics = record["data"], record["metrics"]
    files = data["files"]
    if pinned.base:
        how = " with LoRA adapters, which are merged into its weights" if pinned.lora else ""
        origin = f"It was fine-tuned from {literal(public_name(pinned.base))}{how}, by hf_tinygpt."
    else:
        origin = f"It was trained from scratch by hf_tinygpt, with the {literal(pinned.preset)} preset."
    if metrics["teachers"]:
        origin += f" It was distilled from {metrics['teachers']} models of its own size."
    if not record["finished"]:
        origin += " Its run was stopped before the end."
    source = describe_files([_base_name(file) for file in files]) or (
        "Python's language reference" if pinned.demo else "given from Python"
    )
    results = [f"Bits per byte: {metrics['bits_per_byte']:.3f}", f"Loss: {metrics['loss']:.3f} nats per token"]
    if "base_loss" in metrics:
        results[0] += f", from {metrics['base_bits_per_byte']:.3f} before fine-tuning"
        results[1] += f", from {metrics['base_loss']:.3f}"
    results += [f"Exact match: {metrics['exact_match']:.1%} of the replies"] if "exact_match" in metrics else []
    results.append(
        f"Measured on {format_size(metrics['bytes'])} of held-out {scored}, at step {metrics['best_step']:,}"
    )
    listed = files if len(files) <= FILES_SHOWN else [*files[:FILES_SHOWN], "..."]
    return CardFacts(
        origin=origin,
        sections={
            "Data": [
                f"Source: {source}",
                f"Size: {data['bytes']:,} bytes; {items}: {data['documents']:,}",
                f"SHA-256 of the text as read: `{data['sha256']}`",
            ],
            "Results": results,
        },
        command=_command(listed, pinned, record["environment"]["processes"], _base_name),
        base_model=None if "base" in local_models(pinned) else pinned.base,
        license=pinned.license,
    )


def absolute_path(path: str) -> str:
    return path if path.startswith(HUB_PREFIX) else os.path.abspath(path)


def _base_name(path: str) -> str:
    return path if path.startswith(HUB_PREFIX) else base_name(path)


def describe_data(files: list[str], text: Text) -> dict[str, Any]:
    return {
        "files": list(map(absolute_path, files)),
        "documents": text.count,
        "bytes": text.size,
        "sha256": text.sha256,
    }


def describe_environment(processes: int) -> dict[str, Any]:
    """What else must match for a repeat to be the same bit for bit."""
    return library_versions() | {"cpu": torch.backends.cpu.get_cpu_capability(), "processes": processes}
