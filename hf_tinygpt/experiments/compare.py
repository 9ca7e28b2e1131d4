"""`hf_tinygpt.compare`: existing runs side by side, on one text, with whatever makes that unfair."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from ..data.read.sources import Data
from ..data.store import Text
from ..evaluation.evaluate import read_scored_data, score_data
from ..evaluation.findings.copying import seen_share
from ..evaluation.record import Excerpts, RunRecord
from ..inference.loading import check_settings_files, open_model
from ..runtime.errors import InputError
from ..runtime.options import write_value
from ..runtime.terminal import first_few
from ..storage.reading import read_config
from .fairness import unequal, word_against_others
from .folder import open_folder
from .options import MOST_RUNS, CompareOptions
from .results import Comparison
from .trials import Trial

# These do not decide what a model learns, or follow from the budget.
_INCIDENTAL = {"out", "overwrite", "quiet", "device", "threads", "report_to", "license", "keep", "seed", "schedule"}
_INCIDENTAL |= {"config", "set", "val", "demo", "column", "separator", "encoding"}  # these count by their content
SEEN = 0.25  # of the scored text, above what the run's own held-out text shares with its training text
VALUES_SHOWN = 6


@dataclass
class _Entry:
    name: str
    trial: Trial
    chosen: dict[str, Any] = dataclasses.field(default_factory=dict)  # all that decided the run; empty with no record
    given: dict[str, Any] = dataclasses.field(default_factory=dict)  # the part of that which its user set
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    texts: tuple[str, ...] = ()  # the hashes of its data and its validation text
    flaws: list[str] = dataclasses.field(default_factory=list)


def compare(runs: Iterable[str | os.PathLike[str]], **keywords: Any) -> Comparison:
    """Score model folders on one text, and compare them. Runs that differ only in their seeds count as one setting.

    `text=` is the text to score; without it, that is the runs' held-out text. `out=` is a folder for the table and the
    report. `column`, `separator`, `encoding` and `device` are as for `evaluate`.
    """
    options = CompareOptions.from_keywords(keywords)
    names: list[Any] = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    if strays := [type(name).__name__ for name in names if not isinstance(name, str | os.PathLike)]:
        raise InputError(f"compare takes the paths of model folders, not {strays[0]}. For a run's result, give `.out`.")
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
    asked = _differing([each.given for each in recorded])
    for each in recorded:  # what one run was given, another may have by default
        each.chosen = {name: each.config[name] for name in asked if name in each.config} | each.chosen
    # Steps that the clock chose differ between seeds.
    values = {each.name: each.chosen | {"steps": None} | each.given for each in recorded}
    varied = [name for name in _differing(list(values.values())) if name in asked]
    for each in entries:
        each.trial.setting = {name: values.get(each.name, {}).get(name) for name in varied}
    _name_models(entries)
    differing = _differing([each.chosen for each in recorded])
    shared = {name: value for each in recorded[:1] for name, value in each.chosen.items() if name not in differing}
    unfair = [flaw for each in entries for flaw in each.flaws] + _unfairness(recorded, varied, differing)
    unfair += word_against_others(each.chosen.get("tokenizer") for each in recorded)
    if unknown := [each.name for each in entries if not each.chosen]:
        unfair.append(f"There is no record of the training text or the budget of {first_few(unknown)}.")
    trials = [each.trial for each in entries]
    return Comparison(trials, list(trials[0].setting), {"scored on": scored_on} | shared, unfair)


def _name_models(entries: list[_Entry]) -> None:
    """Add a column of names if the settings do not tell the rows apart. A setting's seeds share a name."""
    seen = Counter[tuple[Any, ...]]()

    def row_of(entry: _Entry) -> tuple[Any, ...]:
        key = write_value(entry.trial.setting), entry.texts[:1] or entry.name
        seen[key, entry.trial.seed] += 1  # a repeated run is no further seed
        return *key, seen[key, entry.trial.seed]

    rows = map_reduce(entries, row_of)
    if len({row[1:] for row in rows}) > 1:
        for row in rows.values():
            name = row[0].name + f" and {len(row) - 1} more" * (len(row) > 1)
            for each in row:
                each.trial.setting = {"model": name} | each.trial.setting


def _read_entry(folder: Path) -> _Entry:
    entry = _Entry(str(folder), Trial({}, None, "finished", folder=folder))
    check_settings_files(folder)
    if (run := RunRecord.load(folder)) is None:
        return entry
    record, config = run.fields, read_config(folder)
    entry.config = config | (config.get("rope_parameters") or {})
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
    recorded = [each for each in entries if each.texts]
    held_out = {(each.texts[1], each.trial.metrics.get("bytes")) for each in recorded}
    if options.text is None and len(held_out) == 1 and len(recorded) == len(entries):
        return "their held-out text"
    if options.text is not None:
        data, name = read_scored_data(options.text, None, options, quiet=True), options.text
    elif recorded and (run := RunRecord.load(recorded[0].name)):
        data, name = _held_out(run.excerpts), f"the held-out text of {recorded[0].name}"
    else:
        raise InputError("None of these models has a record of its held-out text. Name a text to score with --text.")
    for entry in entries:
        try:
            model, tokenizer = open_model(entry.name, None, options.device)
            score = score_data(model, tokenizer, data, None, progress=False)
        except InputError as error:
            entry.trial.status, entry.trial.error, entry.trial.metrics = "refused", str(error), {}
            continue
        metrics = entry.trial.metrics | vars(score) | {"parameters": model.num_parameters()}
        entry.trial.metrics = {key: value for key, value in metrics.items() if value is not None}
        if (run := RunRecord.load(entry.name)) and (share := seen_share(run, data)) > SEEN:
            entry.flaws.append(f"{entry.name} was trained on about {share:.0%} of the scored text. Give unseen --text.")
    if len(held_out) > 1:
        entries[0].flaws.append("Each curve is on its run's own held-out text, and those differ.")
    return name


def _held_out(excerpts: Excerpts) -> Data:
    return Data(Text.of(excerpts.validation), excerpts.validation_conversations)


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]


def _unfairness(entries: list[_Entry], varied: list[str], differing: list[str]) -> list[str]:
    def values_of(name: str) -> list[str]:
        return list(dict.fromkeys(write_value(each.chosen[name]) for each in entries if name in each.chosen))

    def describe(name: str) -> str:
        values = values_of(name)
        return f"{name} ({', '.join(values[:VALUES_SHOWN])}{', ...' * (len(values) > VALUES_SHOWN)})"

    found = []
    if len({each.texts[0] for each in entries}) > 1:
        found.append("They were trained on different texts.")
    budgets = {"steps": "steps", "trained_tokens": "tokens"}
    for metric, unit in budgets.items():
        if amounts := unequal([each.trial for each in entries], metric):
            found.append(f"They trained for different numbers of {unit}: {amounts}.")
            break
    # One that only some runs have, such as BPE's vocabulary, follows from a setting unless those disagree.
    if unasked := [name for name in differing if name not in (*varied, "steps") and len(values_of(name)) > 1]:
        found.append(
            f"Choices that train made by itself differ too: {', '.join(map(describe, unasked))}. A sweep holds them."
        )
    settings = {tuple(write_value(each.trial.setting[name]) for name in varied) for each in entries}
    # A name's effect shows only between two runs that agree on all the others.
    mixed = [
        name
        for at, name in enumerate(varied)
        if len({each[:at] + each[at + 1 :] for each in settings}) == len(settings)
    ]
    if len(mixed) > 1:
        found.append(f"Several settings change at once, so their effects cannot be told apart: {', '.join(mixed)}.")
    return found
