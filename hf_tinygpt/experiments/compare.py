"""`hf_tinygpt.compare`: existing runs side by side, on one text, with whatever makes that unfair."""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.read.sources import Data
from ..data.store import Text
from ..evaluation.evaluate import read_scored_data, score_data
from ..evaluation.findings.copying import seen_share
from ..evaluation.record import Excerpts, RunRecord
from ..inference.loading import check_settings_files, open_model
from ..runtime.errors import InputError
from ..runtime.options import write_value
from .folder import open_folder
from .options import MOST_RUNS, CompareOptions
from .results import Comparison
from .trials import Trial

# These do not decide what a model learns, or follow from the budget.
_INCIDENTAL = {"out", "overwrite", "quiet", "device", "threads", "report_to", "license", "keep", "seed", "schedule"}
_INCIDENTAL |= {"config", "set", "val", "demo", "column", "separator", "encoding"}  # these count by their content
UNEQUAL = 1.1  # times the steps, or the tokens
SEEN = 0.25  # of the scored text, above what the run's own held-out text shares with its training text
VALUES_SHOWN = 6


@dataclass
class _Entry:
    name: str
    trial: Trial
    chosen: dict[str, Any] = dataclasses.field(default_factory=dict)  # all that decided the run; empty with no record
    given: dict[str, Any] = dataclasses.field(default_factory=dict)  # the part of that which its user set
    texts: tuple[str, ...] = ()  # the hashes of its data and its validation text
    flaws: list[str] = dataclasses.field(default_factory=list)


def compare(runs: Iterable[str | os.PathLike[str]], **keywords: Any) -> Comparison:
    """Score model folders on one text, and compare them. Runs that differ only in their seeds count as one setting.

    `text=` is the text to score; without it, that is the runs' held-out text. `out=` is a folder for the table and the
    report. `column`, `separator`, `encoding` and `device` are as for `evaluate`.
    """
    options = CompareOptions.from_keywords(keywords)
    names = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    folders = list({os.path.realpath(path := Path(name).expanduser()): path for name in names}.values())
    if not 2 <= len(folders) <= MOST_RUNS:
        raise InputError(f"compare takes from 2 to {MOST_RUNS:,} different runs, and was given {len(folders):,}.")
    if missing := next((folder for folder in folders if not (folder / "config.json").is_file()), None):
        raise InputError(f"{missing} holds no model. Name the --out folders of runs, or a sweep's as DIR/runs/*.")
    if options.out is None:
        return _compare(folders, options)
    with open_folder(options.out, "compare") as folder:
        comparison = _compare(folders, options)
        folder.save()
        comparison.write(folder)
    return comparison


def _compare(folders: list[Path], options: CompareOptions) -> Comparison:
    entries = list(map(_read_entry, folders))
    scored_on = _score_alike(entries, options)
    recorded = [each for each in entries if each.chosen]
    varied = _differing([each.given for each in recorded])
    for each in entries:  # steps that the clock chose differ between seeds
        values = {name: value for name, value in each.chosen.items() if name != "steps"} | each.given
        each.trial.setting = {name: values.get(name) for name in varied}
    distinct = {(write_value(each.trial.setting), each.trial.seed) for each in entries}
    if (
        len(distinct) < len(entries) or len({each.texts[:1] for each in entries}) > 1
    ):  # only their names tell them apart
        for each in entries:
            each.trial.setting = {"model": each.name} | each.trial.setting
    differing = _differing([each.chosen for each in recorded])
    shared = {name: value for each in recorded[:1] for name, value in each.chosen.items() if name not in differing}
    unfair = [flaw for each in entries for flaw in each.flaws] + _unfairness(recorded, varied, differing)
    trials = [each.trial for each in entries]
    return Comparison(trials, list(trials[0].setting), {"scored on": scored_on} | shared, unfair)


def _read_entry(folder: Path) -> _Entry:
    entry = _Entry(str(folder), Trial({}, None, "finished", folder=folder))
    check_settings_files(folder)
    if (run := RunRecord.load(folder)) is None:
        entry.flaws.append(f"{folder} has no record of its training, so its text and its budget are unknown.")
        return entry
    record = run.fields
    entry.trial.read(folder, record)
    entry.trial.seed, identity = record["options"].get("seed"), record.get("identity", {})
    asked = {name: value for name, value in record["options"].items() if name in identity}
    budget = {name: identity.get(name) for name in ("steps", "time")}
    entry.chosen, entry.given = (
        {name: value for name, value in each.items() if name not in _INCIDENTAL and value is not None}
        | identity.get("switches", {})
        for each in (record["options"], asked | budget)
    )
    entry.texts = record["data"]["sha256"], record["validation"]["sha256"]
    if not record.get("finished", True):
        entry.flaws.append(f"{folder} was stopped before its end.")
    return entry


def _score_alike(entries: list[_Entry], options: CompareOptions) -> str:
    """Give every trial its score on one text, and say which. Recorded scores stand if they are all on the same."""
    scored = {(each.texts[1:], each.trial.metrics.get("bytes")) for each in entries}
    if options.text is None and len(scored) == 1 and entries[0].texts:
        return "their held-out text"
    if options.text is not None:
        data, name = read_scored_data(options.text, None, options, quiet=True), options.text
    elif (first := next((each for each in entries if each.texts), None)) and (run := RunRecord.load(first.name)):
        data, name = _held_out(run.excerpts), f"the held-out text of {first.name}"
    else:
        raise InputError("None of these models has a record of its held-out text. Name a text to score with --text.")
    for entry in entries:
        try:
            model, tokenizer = open_model(entry.name, None, options.device)
            score = score_data(model, tokenizer, data, None, progress=False)
        except InputError as error:
            entry.trial.status, entry.trial.error, entry.trial.metrics = "refused", str(error), {}
            continue
        entry.trial.metrics |= vars(score) | {"parameters": model.num_parameters()}
        entry.trial.metrics = {key: value for key, value in entry.trial.metrics.items() if value is not None}
        if (run := RunRecord.load(entry.name)) and (share := seen_share(run, data)) > SEEN:
            entry.flaws.append(f"{entry.name} was trained on about {share:.0%} of the scored text. Give unseen --text.")
    if len(scored) > 1:  # each curve is on its own run's held-out text
        entries[0].flaws.append("Their held-out texts differ, so the curves cannot be compared. The scores can.")
    return name


def _held_out(excerpts: Excerpts) -> Data:
    return Data(Text.of(excerpts.validation), excerpts.validation_conversations)


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]


def _unfairness(entries: list[_Entry], varied: list[str], differing: list[str]) -> list[str]:
    def values_of(name: str) -> str:
        values = list(dict.fromkeys(write_value(each.chosen[name]) for each in entries if name in each.chosen))
        return f"{name} ({', '.join(values[:VALUES_SHOWN])}{', ...' * (len(values) > VALUES_SHOWN)})"

    found = []
    if len({each.texts[0] for each in entries}) > 1:
        found.append("They were trained on different texts.")
    budgets = {"steps": "steps", "trained_tokens": "tokens"}
    for metric, unit in budgets.items():
        amounts = [each.trial.metrics[metric] for each in entries if each.trial.metrics]
        if amounts and max(amounts) > UNEQUAL * min(amounts):
            found.append(f"They trained for different numbers of {unit}: from {min(amounts):,} to {max(amounts):,}.")
            break
    if unasked := [name for name in differing if name not in (*varied, "steps")]:
        found.append(
            f"Choices that train made by itself differ too: {', '.join(map(values_of, unasked))}. A sweep holds them."
        )
    settings = {tuple(write_value(each.given.get(name)) for name in varied) for each in entries}
    # A name's effect shows only between two runs that agree on all the others.
    mixed = [
        name
        for at, name in enumerate(varied)
        if len({each[:at] + each[at + 1 :] for each in settings}) == len(settings)
    ]
    if len(mixed) > 1:
        found.append(f"Several settings change at once, so their effects cannot be told apart: {', '.join(mixed)}.")
    return found
