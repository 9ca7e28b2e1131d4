"""The optimizers. A new model has Muon for the matrices inside its blocks, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel

from ..model.modeling_tinygpt import TinyGPTAttention
from .schedule import DEFAULT_LR, Schedule

# Tuned on English, Russian and Chinese, at widths 96 and 128.
DEFAULT_WEIGHT_DECAY = 0.1
FIRST_MOMENTUM, MOMENTUM, MOMENTUM_RISE_STEPS = 0.75, 0.92, 800  # short runs do best with less, long ones with more
ADAMW_BETAS = (0.7, 0.99)
ADAMW_LR_RATIO = 5.0  # AdamW's lr is Muon's x this / width ** 0.5, since embeddings start that much smaller
# Odd quintics, fitted by least squares to take singular values from 0.01 to 1 near to 1. They train as well as five
# rounds of the usual one.
NEWTON_SCHULZ_ROUNDS = ((4.69, -13.236, 9.543), (3.643, -7.38, 4.097), (3.493, -5.616, 3.112))
TINY = 1e-12


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of a batch of wide matrices towards 1."""
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=TINY)
    gram = matrices @ matrices.mT
    # A closer bound on the largest of them, with a margin for rounding: the quintics grow fast beyond 1.
    bound = 1.02 * torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=TINY)
    matrices, gram = matrices * bound.rsqrt(), gram / bound
    for index, (linear, cubic, quintic) in enumerate(NEWTON_SCHULZ_ROUNDS):
        gram = matrices @ matrices.mT if index else gram
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def even_out_columns(matrices: Tensor) -> Tensor:
    """Scale all columns to one norm. In an MLP a column is a neuron, and orthogonal rows alone barely move some."""
    energies = matrices.square().sum(dim=1, keepdim=True)
    return matrices * (energies.mean(dim=2, keepdim=True) / energies.clamp(min=TINY)).sqrt()


def _row_blocks(model: PreTrainedModel) -> dict[Tensor, list[int]]:
    """Muon's weights, each with the heights of the separate matrices stacked in it."""
    head = model.get_output_embeddings()
    linear_layers = (module for module in model.modules() if isinstance(module, nn.Linear) and module is not head)
    blocks: dict[Tensor, list[int]] = {layer.weight: [layer.out_features] for layer in linear_layers}
    for module in model.modules():
        # Orthogonalizing queries, keys and values apart gave 2% fewer bits per byte on Shakespeare.
        if isinstance(module, TinyGPTAttention):
            blocks[module.qkv_proj.weight] = [count * module.head_dim for count in module.head_counts]
    return blocks


class MuonAdamW(torch.optim.Optimizer):
    """The optimizer of `train`. `lr` is Muon's, far above AdamW's usual ones; AdamW's is derived from it.

    It batches matrices of one shape, and orthogonalizes them in `dtype`; bfloat16 is faster where the hardware has it.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        lr: float = DEFAULT_LR,
        weight_decay: float = DEFAULT_WEIGHT_DECAY,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        blocks = _row_blocks(model)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        matrices = [parameter for parameter in trainable if parameter in blocks]
        others = [parameter for parameter in trainable if parameter not in blocks]
        # `fused` tells `load_state_dict` to keep step counts on the parameter's device.
        adamw_group = {"lr": lr * ADAMW_LR_RATIO * model.config.hidden_size**-0.5, "fused": True}
        groups: list[dict[str, Any]] = [
            {"params": matrices, "row_blocks": [blocks[matrix] for matrix in matrices]},
            {"params": [parameter for parameter in others if parameter.ndim > 1], **adamw_group},
            # A key's bias has no gradient where it does not rotate, and a smaller `eps` would amplify rounding there.
            {"params": [each for each in others if each.ndim <= 1], "weight_decay": 0.0, "eps": 1e-7, **adamw_group},
        ]
        super().__init__([group for group in groups if group["params"]], {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dtype": self.dtype}

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if "row_blocks" in group:
                    self._muon_step(group)
                else:
                    self._adamw_step(group)
        return loss

    def _muon_step(self, group: dict[str, Any]) -> None:
        group["steps"] = group.get("steps", 0) + 1
        momentum = FIRST_MOMENTUM + (MOMENTUM - FIRST_MOMENTUM) * min(1, group["steps"] / MOMENTUM_RISE_STEPS)
        batches = defaultdict(list)
        for parameter, heights in zip(group["params"], group["row_blocks"], strict=True):
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            state["momentum"].lerp_(parameter.grad, 1 - momentum)
            nesterov = parameter.grad.lerp(state["momentum"], momentum).to(self.dtype)
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            for weight, direction in zip(parameter.split(heights), nesterov.split(heights), strict=True):
                rows, columns = weight.shape
                if rows > columns:
                    weight, direction = weight.T, direction.T
                batches[weight.shape, weight.device].append((weight, direction, max(1, rows / columns) ** 0.5))

        for batch in batches.values():
            updates = even_out_columns(orthogonalize(torch.stack([direction for _, direction, _ in batch]))).float()
            for (weight, _, scale), update in zip(batch, updates, strict=True):
                weight.add_(update, alpha=-group["lr"] * scale)

    def _adamw_step(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        adamw(
            params=parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=ADAMW_BETAS[0],
            beta2=ADAMW_BETAS[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group.get("eps", 1e-10),
            maximize=False,
        )


def optimizer_and_schedule(
    model: PreTrainedModel, steps: int, *, lr: float = DEFAULT_LR, weight_decay: float = DEFAULT_WEIGHT_DECAY
) -> tuple[MuonAdamW, LambdaLR]:
    """What `train` uses for a run of `steps` optimizer steps, as `Trainer(optimizers=...)` takes it."""
    if steps < 1:
        raise ValueError(f"steps={steps} must be at least 1: the number of optimizer steps in the whole run.")
    optimizer = MuonAdamW(model, lr, weight_decay)
    return optimizer, LambdaLR(optimizer, Schedule.for_steps(steps))


def finetuning_adamw(model: PreTrainedModel, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """AdamW, whose learning rates users know. Embeddings do not decay, since LoRA must leave the old ones alone."""
    tables = set(token_tables(model))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decayed = {parameter for parameter in trainable if parameter.ndim > 1 and parameter not in tables}
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trainable if parameter in decayed]},
        {"params": [parameter for parameter in trainable if parameter not in decayed], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)


def token_tables(model: PreTrainedModel) -> list[Tensor]:
    """The parameters that have a row for each token."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return list(dict.fromkeys(parameter for layer in layers for parameter in layer.parameters()))
