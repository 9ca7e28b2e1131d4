"""Transformers' next-token loss, reading the logits twice instead of six times. It was a third of a CPU's step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...data.batches import IGNORED

# Both tuned on 100 kB of a novel.
TEACHER_SHARE = 0.8  # of a student's target; the rest is the true token
CHANGED_SHARE = 0.05  # of its input tokens


class _CrossEntropy(torch.autograd.Function):
    """The summed loss. Its gradient, the probabilities less the one-hot targets, is all that is kept for backward."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, teacher_logits: Tensor | None) -> Tensor:
        gradient, counted = logits.softmax(-1), targets != IGNORED
        # Indexing, since `scatter_` would copy all of a bfloat16 tensor twice.
        at_targets = torch.arange(len(targets), device=targets.device), targets.clamp(min=0)
        of_targets, gradient[at_targets] = gradient[at_targets].float(), 0
        of_others = gradient.sum(dim=1)  # near 1, a probability in bfloat16 has no digits left for its distance from 1
        gradient[at_targets] = -of_others.to(gradient.dtype)
        if teacher_logits is not None:
            gradient[at_targets] += TEACHER_SHARE
            gradient.sub_(teacher_logits.softmax(-1), alpha=TEACHER_SHARE)
        context.save_for_backward(gradient, counted[:, None])
        unlikely = of_targets.clamp(min=torch.finfo(torch.float32).tiny).log()
        return -(torch.where(of_targets > 0.5, (-of_others.float()).log1p(), unlikely) * counted).sum()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient, counted = context.saved_tensors
        return gradient.mul_((upstream * counted).to(gradient.dtype)), None, None


def next_token_loss(
    logits: Tensor, *unused: Any, shift_labels: Tensor, num_items_in_batch: Any = None, **also_unused: Any
) -> Tensor:
    count = (shift_labels != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
    return _CrossEntropy.apply(logits.flatten(0, -2), shift_labels.flatten(), None) / count


def distillation_loss(student: nn.Module, teacher: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Its gradient moves the student towards the teacher's probabilities. Its value is the usual loss, to compare."""
    inputs = {name: tensor for name, tensor in batch.items() if not name.endswith("labels")}
    # The teacher knows the text by heart. On a changed one, it shows how it generalises.
    ids, targets = inputs["input_ids"], batch["shift_labels"].flatten()
    others = ids.flatten()[torch.randint_like(ids, ids.numel())]
    inputs["input_ids"] = torch.where(torch.rand_like(ids, dtype=torch.float32) < CHANGED_SHARE, others, ids)
    with torch.no_grad():
        taught = teacher(**inputs, use_cache=False).logits.flatten(0, -2)
    logits = student(**inputs, use_cache=False).logits.flatten(0, -2)
    return _CrossEntropy.apply(logits, targets, taught) / (targets != IGNORED).sum()


@contextlib.contextmanager
def leaner_loss(model: PreTrainedModel) -> Iterator[None]:
    if model.device.type == "cpu":
        model.loss_function = next_token_loss
    try:
        yield
    finally:
        vars(model).pop("_loss_function", None)  # the property has no deleter
