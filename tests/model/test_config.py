import dataclasses
import json

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM, TinyGPTModel
from support import PRESETS, TINY, tiny_model


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        ({"hidden_size": 30, "num_attention_heads": 4}, "hidden_size"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"num_hidden_layers": True}, "num_hidden_layers"),
        ({"vocab_size": 10.5}, "vocab_size"),
        ({"max_position_embeddings": None}, "max_position_embeddings"),
        ({"intermediate_size": -1}, "intermediate_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"head_dim": 0}, "head_dim"),
        ({"norm_type": "batch"}, "norm_type"),
        ({"norm_type": "rms", "norm_bias": True}, "norm_bias"),
        ({"norm_placement": "before"}, "norm_placement"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"hidden_act": "GELU"}, "hidden_act"),
        ({"attention_dropout": 1.0}, "attention_dropout"),
        ({"residual_dropout": -0.1}, "residual_dropout"),
        ({"rms_norm_eps": 0}, "rms_norm_eps"),
        ({"attention_scale": float("nan")}, "attention_scale"),
        ({"gated_mlp": "false"}, "gated_mlp"),
        ({"rope_theta": -1}, "rope_parameters"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters"),
        ({"vocab_size": 50, "eos_token_id": 50}, "eos_token_id"),
        ({"format_version": 2}, "format_version"),
    ],
)
def test_an_impossible_config_names_the_field(overrides, field):
    with pytest.raises(ValueError, match=f"{field}="):
        TinyGPTConfig.from_preset("modern", **overrides)


def test_misspellings_are_named():
    with pytest.raises(ValueError, match=r"'hiden_size'.*'hidden_size'"):
        TinyGPTConfig.from_preset("femto", hiden_size=8)
    with pytest.raises(ValueError, match=r"'fempto'.*femto"):
        TinyGPTConfig.from_preset("fempto")


def test_a_field_assigned_later_is_checked_when_the_model_is_built():
    config = TinyGPTConfig()
    config.norm_placement = "after"
    with pytest.raises(ValueError, match="norm_placement="):
        TinyGPTForCausalLM(config)


@pytest.mark.parametrize(
    ("preset", "head_dim", "scale"),
    [("modern", 20, 20), ("gpt2", 20, 20), ("lecture", 20, 60), ("lecture-tied", 20, 60), ("femto", 8, 8)],
)
def test_derived_sizes_follow_overrides(preset, head_dim, scale):
    config = TinyGPTConfig.from_preset(preset, hidden_size=60, num_attention_heads=3, attention_scale=None)
    assert (config.head_dim, config.num_key_value_heads, config.intermediate_size) == (head_dim, 3, 240)
    assert config.attention_scale == scale**-0.5
    assert TinyGPTConfig.from_preset(preset, attention_scale=0.5, intermediate_size=7).attention_scale == 0.5


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("gpt2", 124_439_808), ("lecture-tied", 124_462_417), ("lecture", 10_788_929), ("femto", 32_292)],
)
def test_default_sizes(preset, parameters):
    with torch.device("meta"):
        assert TinyGPTForCausalLM(TinyGPTConfig.from_preset(preset)).num_parameters() == parameters


def test_gpt2_has_its_token_ids_only_with_its_vocabulary():
    assert TinyGPTConfig.from_preset("gpt2").eos_token_id == 50256
    assert TinyGPTConfig.from_preset("gpt2", vocab_size=65).eos_token_id is None
    assert TinyGPTConfig.from_preset("gpt2", eos_token_id=0).eos_token_id == 0


@pytest.mark.parametrize("preset", ["lecture", "lecture-tied", "femto"])
def test_reference_presets_start_from_small_weights_and_zero_biases(preset):
    torch.manual_seed(0)
    model = TinyGPTForCausalLM(TinyGPTConfig.from_preset(preset, **TINY))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            assert parameter.std().item() == pytest.approx(0.02, rel=0.15), name
        else:
            assert (parameter == (0 if name.endswith("bias") else 1)).all(), name


@pytest.mark.parametrize("preset", PRESETS)
def test_a_saved_config_spells_out_every_switch(preset, tmp_path):
    config = TinyGPTConfig.from_preset(preset)
    config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    own_fields = [field.name for field in dataclasses.fields(config) if field.name in TinyGPTConfig.__annotations__]
    assert {name: saved[name] for name in own_fields} == {name: getattr(config, name) for name in own_fields}
    assert [name for name in own_fields if saved[name] is None and not name.endswith("token_id")] == []
    assert (saved["model_type"], saved["format_version"]) == ("hf_tinygpt", 1)
    assert type(AutoConfig.from_pretrained(tmp_path)) is TinyGPTConfig


def test_a_saved_model_opens_even_with_a_token_id_beyond_its_vocabulary(tmp_path):
    model = tiny_model()
    model.config.pad_token_id = 1000
    model.save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.pad_token_id == 1000


def test_auto_classes_build_from_a_config():
    config = AutoConfig.for_model("hf_tinygpt", **TINY)
    assert type(AutoModel.from_config(config)) is TinyGPTModel
    assert type(AutoModelForCausalLM.from_config(config)) is TinyGPTForCausalLM
