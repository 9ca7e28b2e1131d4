"""No norm, no positions, no MLP, QK norm and partly rotary positions, through each way of using a model."""

import math

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from hf_tinygpt.inference.fast.replay import Recording
from support import TINY, padded, random_ids, tiny_model

VARIANTS = {
    "no norm": {"norm_type": "none", "norm_bias": True, "embedding_norm": True, "norm_placement": "post"},
    "no positions": {"position_embedding_type": "none", "head_dim": 5},
    "no MLP": {"intermediate_size": 0, "gated_mlp": True, "mlp_bias": True},
    "QK norm": {"qk_norm": True, "norm_bias": True, "num_key_value_heads": 2},
    "QK norm alone": {"qk_norm": True, "norm_type": "none", "position_embedding_type": "none"},
    "partly rotary": {"partial_rotary_factor": 0.5, "head_dim": 8},
}
each_variant = pytest.mark.parametrize("switches", VARIANTS.values(), ids=VARIANTS)


@each_variant
def test_replayed_generation_equals_the_uncached_loop(switches, monkeypatch):
    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self, length: replays.append(length) or replay(self, length))
    model, (ids, mask) = tiny_model(**switches, pad_token_id=0), padded([random_ids(3), random_ids(7)])
    results = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        results.append(model.generate(ids, attention_mask=mask, use_cache=use_cache, do_sample=True, max_new_tokens=30))
    assert torch.equal(*results)
    assert replays


@each_variant
def test_a_saved_model_is_the_same_with_its_blocks_on_disk(switches, tmp_path):
    model, ids = tiny_model(**switches), random_ids(2, 9)
    model.save_pretrained(tmp_path)
    places = {f"model.{name}": "cpu" for name, _ in model.model.named_children()}
    places |= {"lm_head": "cpu", "model.layers": "disk"}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert_close(loaded(ids).logits, model(ids).logits)


@each_variant
def test_a_new_model_starts_near_uniform_and_trainer_moves_every_parameter(switches, tmp_path):
    torch.manual_seed(0)
    model, ids = TinyGPTForCausalLM(TinyGPTConfig(**TINY | switches)), random_ids(8, 16)
    assert model(ids, labels=ids).loss < math.log(TINY["vocab_size"]) + 0.5
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    arguments = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no", disable_tqdm=True)
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    assert not [name for name, parameter in model.named_parameters() if parameter.equal(before[name])]


def test_without_positions_one_layer_ignores_the_order_of_earlier_tokens():
    model, ids = tiny_model(position_embedding_type="none", num_hidden_layers=1), random_ids(1, 9)
    shuffled = torch.cat([ids[:, :-1].flip(1), ids[:, -1:]], dim=1)
    assert_close(model(shuffled).logits[:, -1], model(ids).logits[:, -1])


def test_the_rotated_share_can_be_changed_on_loading(tmp_path):
    tiny_model(head_dim=8, partial_rotary_factor=0.5).save_pretrained(tmp_path)
    loaded, ids = AutoModelForCausalLM.from_pretrained(tmp_path, partial_rotary_factor=0.25), random_ids(1, 9)
    assert_close(loaded(ids).logits, tiny_model(head_dim=8, partial_rotary_factor=0.25)(ids).logits)


@pytest.mark.parametrize("share", [0, 0.1, 0.375, 1.5, -0.5, math.nan, "half"])
def test_a_share_that_is_not_whole_pairs_is_refused(share):
    with pytest.raises(ValueError, match="partial_rotary_factor"):
        TinyGPTConfig(head_dim=8, partial_rotary_factor=share)


def test_head_mask_is_refused_and_not_ignored():
    with pytest.raises(ValueError, match="head_mask"):
        tiny_model()(random_ids(1, 4), head_mask=torch.ones(2, 4))
