"""`head_mask` is refused by every route, and the manual's way to ablate a head works in its place."""

import pytest
import torch
from torch.testing import assert_close

from hf_tinygpt import (
    TinyGPTForCausalLM,
    TinyGPTForSequenceClassification,
    TinyGPTForTokenClassification,
    TinyGPTModel,
)
from support import random_ids, tiny_model

HEAD_MASK = torch.tensor([[1.0, 0.0, 1.0, 1.0]] * 2)


@pytest.mark.parametrize(
    "model_class", [TinyGPTModel, TinyGPTForCausalLM, TinyGPTForSequenceClassification, TinyGPTForTokenClassification]
)
def test_forward_refuses_a_head_mask(model_class):
    model, ids = tiny_model(model_class=model_class), random_ids(2, 5)
    with pytest.raises(ValueError, match=r"no head_mask.*o_proj"):
        model(ids, head_mask=HEAD_MASK)
    assert torch.equal(model(ids, head_mask=None)[0], model(ids)[0])


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"use_cache": False}, {"num_beams": 2}], ids=str)
def test_generate_refuses_a_head_mask(settings):
    """Without the mask, the first two would take the fast loop, which does not call `forward`."""
    with pytest.raises(ValueError, match="head_mask"):
        tiny_model().generate(random_ids(1, 5), head_mask=HEAD_MASK, max_new_tokens=3, **settings)


def test_a_hook_ablates_a_head_as_zeroed_columns_do():
    hooked, zeroed, ids = tiny_model(), tiny_model(), random_ids(2, 5)
    size, plain = hooked.config.head_dim, hooked.generate(ids, max_new_tokens=40)
    zeroed.model.layers[0].self_attn.o_proj.weight.data[:, size : 2 * size] = 0
    kept = HEAD_MASK[0].repeat_interleave(size)
    hooked.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda module, inputs: inputs[0] * kept)
    assert_close(hooked(ids).logits, zeroed(ids).logits)
    assert torch.equal(ablated := hooked.generate(ids, max_new_tokens=40), zeroed.generate(ids, max_new_tokens=40))
    assert not torch.equal(ablated, plain)
