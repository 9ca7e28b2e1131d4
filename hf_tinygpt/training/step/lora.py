"""Training through PEFT's low-rank adapters, which are merged into the weights at the end."""

import contextlib
import copy
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ...runtime.errors import InputError
from ..optimizer import token_tables

ALPHA_PER_RANK = 2
_WRAPPER = "_with_adapters"  # PEFT's model around ours, while it trains


def check_peft_installed() -> None:
    if importlib.util.find_spec("peft") is None:
        raise InputError("--lora needs PEFT. Run: pip install peft")


@contextlib.contextmanager
def adapted(model: PreTrainedModel, rank: int, first_new_token: int | None) -> Iterator[None]:
    """Give each matrix in the model's blocks an adapter. Only those and the embeddings of new tokens learn."""
    from peft import LoraConfig, get_peft_model

    def new_rows_only(gradient: Tensor) -> Tensor:
        return torch.cat((torch.zeros_like(gradient[:first_new_token]), gradient[first_new_token:]))

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    settings = LoraConfig(
        r=rank, lora_alpha=ALPHA_PER_RANK * rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    with_adapters: Any = get_peft_model(model, settings)  # changes the model in place
    tables = token_tables(model) if first_new_token else []
    hooks = [table.requires_grad_().register_hook(new_rows_only) for table in tables]
    vars(model)[_WRAPPER] = with_adapters
    yield
    vars(model).pop(_WRAPPER).merge_and_unload()
    for hook in hooks:
        hook.remove()
    for parameter in trainable:
        parameter.requires_grad_()


def merged(model: PreTrainedModel) -> PreTrainedModel:
    """A copy with the adapters merged into its weights, or the model itself if it has none."""
    return copy.deepcopy(vars(model)[_WRAPPER]).merge_and_unload() if _WRAPPER in vars(model) else model
