"""The lines that show a run's choices before its first step."""

import torch

from ...inference.loading import vocabulary_size
from ...runtime.options import write_setting
from ...runtime.terminal import format_size
from ..run import Run
from .saving import Prepared

_OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW"}


def describe_plan(prepared: Prepared, run: Run) -> str:
    model, tokens, plan, options = prepared.model, prepared.tokens, prepared.checkpoint.plan, run.options
    device, processes, copied_bytes = run.processes.device, run.processes.count, prepared.data["split"]["copied_bytes"]
    size = f"{model.num_parameters() / 1e6:.2f}M parameters"
    if options.base:
        trained = f"LoRA of rank {plan.lora_rank}" if plan.lora_rank else "all weights"
        about = f"{options.base}, {size}: {trained}"
    else:
        preset = options.preset + " for a task" * tokens.is_task
        about = f"{preset}, {size}: layers {plan.layers}, width {plan.width}, heads {plan.heads}"
    optimizer = f"{_OPTIMIZERS[plan.optimizer]} at learning rate {plan.lr:g}"
    init = f"; init {plan.init}" if plan.init else ""
    changes = "".join(f", {write_setting(*field)}" for field in (options.set or {}).items())
    budget = f"{options.seconds:g} s" if options.seconds else f"{options.steps:,} steps"
    where = device.type + (f", processes {processes}" if processes > 1 else "")
    threads = f", threads {torch.get_num_threads()}" if device.type == "cpu" else ""
    tokenizer = "the base's" if options.base else options.tokenizer
    copies = f"; {format_size(copied_bytes)} left out for repeating that" if copied_bytes else ""
    return (
        f"Text:      {tokens.describe()}{copies}\n"
        f"Tokenizer: {tokenizer}, vocabulary {vocabulary_size(model):,}; {tokens.count:,} tokens\n"
        f"Model:     {about}, context {plan.context}{changes}\n"
        f"Optimizer: {optimizer}, weight decay {plan.weight_decay:g}{init}\n"
        f"Run:       {budget} on {where}{threads}, {plan.precision}, batch size {plan.batch_size}"
    )
