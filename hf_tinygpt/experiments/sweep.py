"""`hf_tinygpt.sweep`: many plans over one set of tokens."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from ..runtime.bars import progress_bar
from ..runtime.errors import InputError
from ..runtime.options import write_setting
from ..runtime.terminal import say
from ..storage.folder import OutputFolder
from ..training.api import check_request
from ..training.budget import StoppedClock
from ..training.options import TrainOptions
from ..training.output.record import absolute_path, local_models, repeat_command
from ..training.output.rerun import identify, is_done
from ..training.run import open_run
from .dataset import Dataset
from .fairness import unequal, word_against_others
from .folder import ExperimentFolder, open_folder
from .grid import Grid, Setting
from .options import SweepOptions
from .results import Comparison
from .trials import Trial
from .workers import Job, Need, choose_slots, choose_threads, train_all


def sweep(
    data: Any = None, *, texts: Iterable[Any] | None = None, executor: Executor | None = None, **keywords: Any
) -> Comparison:
    """Train every combination of the values in `vary`, with several `seeds` each, and compare them.

    `vary` maps options of `train`, or config fields, to lists of values. The other keywords are those of `train`, for
    all runs. `executor` is any `concurrent.futures` executor whose workers share a file system with this process.
    """
    options = SweepOptions.from_keywords(keywords)
    if executor is not None and not isinstance(executor, Executor):
        raise InputError("executor= must be a concurrent.futures executor. For Dask, pass client.get_executor().")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("A sweep starts its own processes. Run it without torchrun or accelerate launch.")
    grid = Grid(options)
    first, switches = grid.first_possible(lambda setting: grid.options_of(setting, {}))
    check_request(data, texts, first)

    with open_folder(str(options.out), "sweep") as folder:
        planning = dataclasses.replace(first, out=str(folder.scratch.absolute()), threads=options.threads or 1)
        with open_run(planning, StoppedClock(first.seconds)) as run:
            this = _Sweep(options, grid, folder, Dataset(data, texts, run))
            this.hold_choices(identify(first, this.dataset.record, switches))
            this.plan_runs(is_local=executor is None)
        try:
            this.train(executor)
        except KeyboardInterrupt:
            say("Stopped. The finished runs are kept, and the same command goes on.")
            raise
        comparison = Comparison(this.trials, list(grid.vary), this.shared, this.unfairness())
        comparison.write(folder)
    return comparison


class _Sweep:
    def __init__(self, options: SweepOptions, grid: Grid, folder: ExperimentFolder, dataset: Dataset) -> None:
        self.options, self.grid, self.folder, self.dataset = options, grid, folder, dataset
        self.tell = (lambda message: None) if options.quiet else say
        self.trials: list[Trial] = []
        self.shared: dict[str, Any] = {}
        self.waiting: dict[str, tuple[Job, list[Trial]]] = {}  # by folder; two settings may make the same run
        self.needs: list[Need] = []

    def hold_choices(self, fixed: dict[str, Any]) -> None:
        """`fixed` is what must be equal for this to be the same sweep as an earlier one in the folder."""
        self.tell(self.dataset.description)
        overwriting = json.dumps([self.grid.vary, self.options.seeds]) if self.options.overwrite else ""
        self.folder.go_on(fixed, self.grid.changing, overwriting)
        earlier = self.folder.journal.held

        def choose(setting: Setting) -> dict[str, Any]:
            reference, switches = self.grid.options_of(setting, earlier)
            plan, tokenized, _ = self.dataset.plan(reference, switches)
            return self.grid.hold(plan, tokenized.tokens, reference, earlier)

        self.folder.journal.held = held = self.grid.first_possible(choose)
        if earlier.get("init") not in (None, held.get("init")) and "init" not in self.grid.fixed | self.grid.vary:
            say(f"Warning: --init {earlier['init']} would not suit all of this grid, so the earlier runs are redone.")

    def plan_runs(self, is_local: bool) -> None:
        """Make a trial of each run, and a job of each that has yet to end."""
        held, planned = self.folder.journal.held, []
        for setting in self.grid.settings:
            try:
                options, switches = self.grid.options_of(setting, held)
                plan, tokenized, file = self.dataset.plan(options, switches)
            except InputError as error:
                self.trials += [Trial(setting, seed, "refused", str(error)) for seed in self.grid.seeds]
                continue
            self.needs.append(Need.of(plan, tokenized, self.dataset.run.processes.device))
            self.folder.check_spares([*self.dataset.record["data"]["files"], *local_models(options).values()])
            self.trials += (trials := [Trial(setting, seed) for seed in self.grid.seeds])
            planned.append((trials, options, identify(options, self.dataset.record, switches), file))
        if not planned:
            raise InputError(self.trials[0].error)
        self._check_named_files()

        self.folder.remove_replaced()
        threads = self.options.threads or held.get("threads") or choose_threads(self.needs, self.options.jobs, is_local)
        held["threads"] = threads
        self.shared = self.grid.shared([dataclasses.replace(options, threads=threads) for _, options, *_ in planned])
        for trials, options, identity, file in planned:
            for trial, seed in zip(trials, self.grid.seeds, strict=True):
                self._place(
                    trial, dataclasses.replace(options, seed=seed, threads=threads), identity | {"seed": seed}, file
                )
        self.folder.save()

    def _check_named_files(self) -> None:
        """Refuse a varied file or model that no setting could use, as with a misspelt name."""
        for name in ("config", "tokenizer", "base"):
            for value in self.grid.vary.get(name, ()):
                trials = [trial for trial in self.trials if trial.setting[name] == value]
                if all(trial.error for trial in trials):
                    raise InputError(f"No run could take --vary {name}={value}. {trials[0].error}")

    def _place(self, trial: Trial, options: TrainOptions, identity: dict[str, Any], tokens: Path) -> None:
        name = self.folder.name_of(identity, trial.setting | {"seed": trial.seed})
        trial.folder = self.folder.runs / name
        # A cluster's workers have a working directory of their own.
        paths = {"out": trial.folder, "config": options.config, **local_models(options)}
        absolute: dict[str, Any] = {option: path and os.path.abspath(path) for option, path in paths.items()}
        absolute["val"] = options.val and absolute_path(options.val)
        options = dataclasses.replace(options, quiet=True, overwrite=False, **absolute)
        trial.command = repeat_command(self.dataset.record["data"]["files"], options, processes=1)
        if reason := self.folder.journal.runs[name].get("diverged"):
            trial.end("diverged", reason)
            return
        with contextlib.suppress(InputError):  # a damaged folder: its job will say so, in that run's row
            if is_done(OutputFolder(trial.folder), identity, overwrite=False):
                trial.end("finished")
                return
        self.waiting.setdefault(name, (Job(options, tokens), []))[1].append(trial)

    def train(self, executor: Executor | None) -> None:
        held, trials_of = self.folder.journal.held, dict(self.waiting.values())
        jobs = list(trials_of)
        device = self.dataset.run.processes.device
        slots = choose_slots(self.needs, self.options.jobs, self.options.threads or held["threads"], device)
        where = "on the executor" if executor else f"{min(len(slots), len(jobs))} at a time"
        self.tell(f"Held:      {' '.join(write_setting(*each) for each in self.shared.items())}")
        self.tell(f"Runs:      {len(self.trials):,}, of which {len(jobs):,} to train" + (f", {where}" if jobs else ""))
        layout = "Sweeping {percentage:3.0f}%|{bar:20}| run {n_fmt}/{total_fmt}, {remaining} left"
        with progress_bar(
            total=len(jobs), bar_format=layout, smoothing=0, disable=self.options.quiet or not jobs
        ) as bar:
            for job, (status, reason) in train_all(jobs, executor, slots):
                folder = Path(str(job.options.out))
                is_in_the_way = status == "refused" and (folder / "config.json").exists()  # as when it is damaged
                for trial in trials_of[job]:
                    trial.end(status, reason + " To redo only this run, delete its folder." * is_in_the_way)
                if status == "diverged":  # it would do so again, whereas a refusal or a failure may pass
                    self.folder.journal.runs[folder.name]["diverged"] = reason
                    self.folder.save()
                bar.update()
        self.folder.journal.overwriting = ""
        self.folder.save()

    def unfairness(self) -> list[str]:
        """What differs between the runs although it was not named, and cannot be held."""
        has_equal_steps = "steps" in self.grid.fixed
        tokens = unequal(self.trials, "trained_tokens") if has_equal_steps else None
        found = [f"In the same steps, they read different numbers of tokens: {tokens}."] if tokens else []
        return found + word_against_others(self.grid.vary.get("tokenizer", ()))
