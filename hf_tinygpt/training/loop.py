"""Stage 3: the training loop."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.batches import IGNORED
from ..runtime.devices import own_randomness
from ..runtime.errors import InputError
from ..runtime.mps import mps_guards
from .checkpoint import Checkpoint
from .monitor import Monitor, Status
from .optimizer import MuonAdamW, finetuning_adamw
from .output.best import Trained, best_of, load_weights, weights_of
from .output.progress import Progress
from .plan.sizing import Plan
from .rounds import begin_round, choose_round, end_round, teachers_of
from .run import Run
from .step.attention import suitable_attention
from .step.compiling import GradientsOf, compiled_or_plain, repays_compiling
from .step.lora import adapted
from .step.loss import distillation_loss, leaner_loss
from .step.memory import reusing_freed_memory
from .step.precision import DTYPES, autocast
from .step.processes import plain_accelerator
from .tokens.prepare import Tokens


@dataclass(frozen=True)
class Outcome:
    status: Status
    step: int
    best: Trained | None  # whose weights the model now has; None if none were good


def fit(model: PreTrainedModel, tokens: Tokens, plan: Plan, run: Run, checkpoint: Checkpoint | None = None) -> Outcome:
    """Train `model` in place, from the checkpoint's step if there is one, and leave it with its best weights."""
    state, processes = checkpoint or Checkpoint(plan), run.processes
    status: Status = "finished"
    model.to(processes.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(own_randomness(processes.device))
        # Only the first process validates, logs and saves.
        progress = stack.enter_context(contextlib.closing(Progress(run, state))) if processes.is_first else None
        while status == "finished":
            if not state.weights:  # otherwise a round is being resumed
                chosen = processes.broadcast(choose_round(model, tokens, state, run) if progress else None)
                if chosen is None:
                    break
                begin_round(model, tokens, state, chosen)
            status, best_step = train_round(model, tokens, state, run, progress)
            if best_step:
                score = processes.broadcast(tokens.score(model, plan.context) if progress else None)
                assert score
                end_round(state, Trained(weights_of(model), best_step, score))
            if state.models:  # the next round starts from the best weights, or the run ends with them
                load_weights(model, best_of(state.models).weights)
    return Outcome(status, state.step, best_of(state.models) if state.models else None)


def train_round(
    model: PreTrainedModel, tokens: Tokens, state: Checkpoint, run: Run, progress: Progress | None
) -> tuple[Status, int]:
    """Take the steps of one round, and leave the model with its best weights. Returns their step, or 0 if none."""
    plan, this, processes, device = state.plan, state.rounds[-1], run.processes, run.processes.device
    accelerator, schedule = plain_accelerator(device), this.schedule

    with training_mode(model, tokens, plan):
        teachers, batch_of = teachers_of(model, state), tokens.batches(model, plan)
        parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        decay = plan.weight_decay if this.weight_decay is None else this.weight_decay
        if plan.optimizer == "muon":
            optimizer: torch.optim.Optimizer = MuonAdamW(model, plan.lr, decay, DTYPES[plan.precision])
            optimizer.param_groups[0]["steps"] = 0 if this.kind == "new" else this.first  # its momentum rises with them
        else:
            optimizer = finetuning_adamw(model, plan.lr, decay)
        state.restore(parameters, optimizer)

        # With several processes, this wrapper averages their gradients.
        module = accelerator.prepare_model(model, device_placement=False) if processes.count > 1 else model
        gradients_of: GradientsOf = functools.partial(forward_backward, accelerator, plan.precision)
        seconds = processes.broadcast(run.clock.left()) if run.clock.budget else None
        if tokens.has_fixed_shapes and repays_compiling(device, seconds, this.end - state.step):
            gradients_of = compiled_or_plain(gradients_of)
        monitor = Monitor(model, optimizer, tokens, state, run, progress) if progress else None

        for step in range(state.step, this.end):
            # The batch and the dropout depend only on the step, so a checkpoint needs no random state.
            seed_torch(device, int(np.random.SeedSequence([plan.seed, step, processes.rank]).generate_state(1)[0]))
            rows = processes.own_rows(step, plan.batch_size)
            batch = {name: tensor.to(device) for name, tensor in batch_of(rows).items()}

            loss = gradients_of(module, batch, teachers[step % len(teachers)] if teachers else None)
            grad_norm = accelerator.clip_grad_norm_(parameters, plan.max_grad_norm)
            for group in optimizer.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * schedule(step)
            optimizer.step()
            optimizer.zero_grad()
            state.step = step + 1

            with processes.sharing_errors():
                if monitor and monitor.end_step(loss.item(), grad_norm.item()):
                    monitor.validate_if_due()
                    monitor.log()
                    monitor.keep_snapshot_if_due()
                    monitor.save_checkpoint_if_due()
                # The first process's clock decides, so that all follow one schedule and stop at the same step.
                stop, schedule.legs = processes.broadcast((monitor and monitor.should_stop(), schedule.legs))
            if stop:
                break

        with processes.sharing_errors():
            ending = processes.broadcast(monitor.finish() if monitor else None)
        processes.share(parameters)
    state.is_out_of_time, this.end, state.best = state.step < this.end, state.step, {}
    assert ending
    return ending


def forward_backward(
    accelerator: Accelerator, precision: str, model: nn.Module, batch: dict[str, Tensor], teacher: nn.Module | None
) -> Tensor:
    """Compute the gradients. Returns the mean loss over the tokens of all processes."""
    with autocast(precision, batch["input_ids"].device):
        loss = distillation_loss(model, teacher, batch) if teacher else model(**batch, use_cache=False).loss
    if accelerator.num_processes > 1:  # replies differ in length, so weigh each process by its number of targets
        targets = (batch["shift_labels"] != IGNORED).sum().float()
        loss = loss * (targets / accelerator.reduce(targets, "mean"))
    accelerator.backward(loss)
    return accelerator.reduce(loss.detach(), "mean")


@contextlib.contextmanager
def training_mode(model: PreTrainedModel, tokens: Tokens, plan: Plan) -> Iterator[None]:
    """Turn on dropout, any LoRA adapters and the faster kernels, until the block ends."""
    seed_torch(model.device, plan.seed)
    with (
        adapted(model, plan.lora_rank, plan.first_new_token) if plan.lora_rank else contextlib.nullcontext(),
        suitable_attention(model),
        leaner_loss(model),
        mps_guards(model),
        reusing_freed_memory(model, plan.batch_size, tokens.longest_row(plan)),
    ):
        model.train()
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise InputError(f"A step does not fit on {model.device}. Lower --batch-size or --context.") from error
    model.eval()


def seed_torch(device: torch.device, seed: int) -> None:
    """Seed the CPU and this device. `torch.manual_seed` would seed every GPU, and takes a hundred times as long."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
