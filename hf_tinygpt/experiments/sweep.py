"""`hf_tinygpt.sweep`: many plans over one set of tokens."""

import dataclasses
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
            this.hold_choices(identify(first, this.dataset.record, {}) | switches)
            this.plan_runs(is_local=executor is None)
        this.train(executor)
        comparison = Comparison(this.trials, list(grid.vary), grid.shared(folder.journal.held))
        comparison.write(folder)
    return comparison


class _Sweep:
    def __init__(self, options: SweepOptions, grid: Grid, folder: ExperimentFolder, dataset: Dataset) -> None:
        self.options, self.grid, self.folder, self.dataset = options, grid, folder, dataset
        self.tell = (lambda message: None) if options.quiet else say
        self.trials: list[Trial] = []
        self.waiting: dict[Job, Trial] = {}
        self.needs: list[Need] = []

    def hold_choices(self, fixed: dict[str, Any]) -> None:
        """`fixed` is what must be equal for this to be the same sweep as an earlier one in the folder."""
        self.tell(self.dataset.description)
        self.folder.go_on(fixed, list(self.grid.vary), self.options.overwrite)
        earlier = self.folder.journal.held

        def choose(setting: Setting) -> dict[str, Any]:
            reference, switches = self.grid.options_of(setting, earlier)
            plan, tokenized, _ = self.dataset.plan(reference, switches)
            return self.grid.hold(plan, tokenized.tokens, reference, earlier)

        self.folder.journal.held = held = self.grid.first_possible(choose)
        if earlier.get("init") not in (None, held.get("init")):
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

        self.folder.remove_replaced()
        threads = self.options.threads or held.get("threads") or choose_threads(self.needs, self.options.jobs, is_local)
        held["threads"] = threads
        for trials, options, identity, file in planned:
            for trial, seed in zip(trials, self.grid.seeds, strict=True):
                self._place(
                    trial, dataclasses.replace(options, seed=seed, threads=threads), identity | {"seed": seed}, file
                )
        self.folder.save()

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
        elif is_done(OutputFolder(trial.folder), identity, overwrite=False):
            trial.end("finished")
        else:
            self.waiting[Job(options, tokens)] = trial

    def train(self, executor: Executor | None) -> None:
        held, jobs = self.folder.journal.held, list(self.waiting)
        device = self.dataset.run.processes.device
        slots = choose_slots(self.needs, self.options.jobs, self.options.threads or held["threads"], device)
        where = "on the executor" if executor else f"{min(len(slots), len(jobs))} at a time"
        self.tell(f"Held:      {' '.join(write_setting(*each) for each in self.grid.shared(held).items())}")
        self.tell(f"Runs:      {len(self.trials):,}, of which {len(jobs):,} to train" + (f", {where}" if jobs else ""))
        layout = "Sweeping {percentage:3.0f}%|{bar:20}| run {n_fmt}/{total_fmt}, {remaining} left"
        with progress_bar(
            total=len(jobs), bar_format=layout, smoothing=0, disable=self.options.quiet or not jobs
        ) as bar:
            for job, (status, reason) in train_all(jobs, executor, slots):
                self.waiting[job].end(status, reason)
                if status == "diverged":  # it would do so again, whereas a refusal or a failure may pass
                    self.folder.journal.runs[Path(str(job.options.out)).name]["diverged"] = reason
                    self.folder.save()
                bar.update()
