"""Going on from a finished run, when the same command is given a larger budget."""

import dataclasses
import math
import shutil
from typing import Any

from transformers import PreTrainedModel

from ...evaluation.record import RunRecord
from ...inference.loading import open_model
from ...model.configuration_tinygpt import TinyGPTConfig
from ...storage import layout
from ...storage.folder import OutputFolder
from ..checkpoint import Checkpoint
from ..options import TrainOptions
from ..plan.prepare import Start, fresh_plan
from ..plan.sizing import ADAMW_MAX_GRAD_NORM, Plan, weight_decay
from ..run import Run
from ..schedule import Round, Schedule, read_rounds, write_rounds
from ..tokens.prepare import Tokens
from .best import Trained, load_weights, weights_of
from .saving import Prepared

_BUDGET = ("time", "steps")
LARGER = 1.5  # a new run is suggested if its blocks would have this many times the parameters


def is_extension(record: dict[str, Any], identity: dict[str, Any]) -> bool:
    """Whether the command differs from the recorded one only by a larger budget."""
    earlier, metrics = record.get("identity", {}), record.get("metrics", {})
    if not earlier or any(earlier.get(name) != identity.get(name) for name in {*earlier, *identity} - {*_BUDGET}):
        return False
    if identity.get("steps"):
        return identity["steps"] > metrics.get("steps", math.inf)
    return identity["time"] > (earlier.get("time") or metrics.get("seconds", math.inf))


class Extension:
    """A finished run, as a checkpoint between two rounds. It needs only what every release has saved."""

    def __init__(self, folder: OutputFolder, record: RunRecord, identity: dict[str, Any]) -> None:
        self.record, self.metrics, pinned = record, record.fields["metrics"], record.fields["options"]
        self.model, tokenizer = open_model(folder.path, None, "cpu")
        steps, is_new = self.metrics["steps"], "base" not in pinned
        optimizer: Any = "muon" if is_new else pinned.get("optimizer", "adamw")
        sizes = {name: pinned.get(name) for name in ("layers", "width", "heads", "context", "batch_size", "lr")}
        config = self.model.config
        plan = Plan(
            **sizes,
            row_tokens=self.metrics["trained_tokens"] // (steps * pinned["batch_size"]),
            weight_decay=pinned.get("weight_decay", 0.0),
            expected_steps=steps,
            max_steps=steps,
            precision=pinned.get("precision", "f32"),
            optimizer=optimizer,
            init=pinned.get("init", "random") if is_new else None,
            max_grad_norm=Plan.max_grad_norm if optimizer == "muon" else ADAMW_MAX_GRAD_NORM,
            config=config if is_new and isinstance(config, TinyGPTConfig) else None,
        )
        self.checkpoint = Checkpoint(
            plan,
            identity,
            split=record.fields.get("split", {}).get("format", 1),
            vocab_size=pinned.get("vocab_size"),
            max_characters=pinned.get("max_characters"),
            before={name: value for name, value in self.metrics.items() if name.startswith("base_")},
            step=steps,
            seconds=self.metrics["seconds"],
            rounds=read_rounds(pinned["schedule"], steps),
        )
        if is_new:
            self.checkpoint.keep_tokenizer(tokenizer)

    def checkpoint_for(self, start: Start) -> Checkpoint:
        """The checkpoint, with the limit on the validation text, which a record does not hold."""
        return dataclasses.replace(self.checkpoint, scorable=start.scorable_bytes())

    def begin(self, prepared: Prepared, start: Start, run: Run) -> None:
        """Take over the finished run's time, weights and log, and say where it goes on from."""
        run.clock.set_elapsed(run.clock.elapsed() + self.checkpoint.seconds)  # the budget is that of the whole run
        fresh = fresh_plan(prepared.tokens, start, prepared.options, run)
        self._hand_over(prepared.model, prepared.tokens, prepared.checkpoint, fresh, run)
        run.tell(self._describe(fresh, prepared.options))

    def _hand_over(self, model: PreTrainedModel, tokens: Tokens, state: Checkpoint, fresh: Plan, run: Run) -> None:
        """Make the saved model the best so far, and give the plan the new budget. `fresh` is a new run's plan."""
        load_weights(model, weights := weights_of(self.model))
        model.generation_config = self.model.generation_config  # the user may have changed it
        plan, steps, votes = state.plan, run.options.steps, sum(each.kind == "new" for each in state.rounds)
        score = tokens.score(model.to(run.processes.device), plan.context)
        state.models = [Trained(weights, self.metrics["best_step"], score, votes)]

        schedule = None
        if steps:
            usual = weight_decay(steps, tokens.count / plan.step_tokens, plan.lr)
            decay = plan.weight_decay if plan.keeps_weight_decay else usual
            schedule = write_rounds(
                [*state.rounds, Round("more", Schedule.for_steps(steps, first=state.step), steps, decay)]
            )
        state.plan = dataclasses.replace(plan, schedule=schedule, max_steps=fresh.max_steps)
        run.metrics_file.parent.mkdir(exist_ok=True)
        run.metrics_file.write_bytes(self.record.steps)
        if (kept := run.folder.private / layout.SNAPSHOTS).is_dir():
            shutil.copytree(kept, run.snapshots, dirs_exist_ok=True)

    def _describe(self, fresh: Plan, options: TrainOptions) -> str:
        plan, metrics = self.checkpoint.plan, self.metrics
        lines = [
            f"Going on from step {metrics['steps']:,}. The saved model, at {metrics['bits_per_byte']:.3f} bits per "
            "byte, stays until there is a better one."
        ]
        own, other = ((each.layers or 0) * (each.width or 0) ** 2 for each in (plan, fresh))
        reasons = [f"a larger model, {fresh.layers} x {fresh.width}"] if own and other >= LARGER * own else []
        reasons += ["more of the text"] if self.checkpoint.max_characters and not options.max_characters else []
        if reasons:
            lines.append(
                f"A new run with this budget would take {' and '.join(reasons)}, and likely do better. For that, "
                "choose another --out, or add --overwrite."
            )
        return "\n".join(lines)
