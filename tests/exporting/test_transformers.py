import json
import re
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from exporting.cases import AWKWARD, LLAMA, any_switches, bare_characters, documented_cells, model_for, switches_for
from hf_tinygpt import InputError, TinyGPTConfig
from hf_tinygpt.exporting.api import export
from hf_tinygpt.exporting.architectures import STOCK, choose
from support import PRESETS, TINY, padded, random_ids, randomize, run_python, tiny_model


def exported(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        export(model, folder, format="transformers", **options)
        stock = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    assert type(stock).__module__.startswith("transformers.")
    return stock


def assert_same_logits(stock, model):
    ids = random_ids(3, 32)
    assert_close(stock(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_becomes_the_documented_class(preset):
    model = tiny_model(preset, pad_token_id=0)
    stock = exported(model)
    assert type(stock).__name__ == documented_cells("transformers")[preset]
    assert choose(STOCK, TinyGPTConfig.from_preset(preset), "").name == stock.config.model_type  # at its default size
    assert_same_logits(stock, model)
    ids, mask = padded([random_ids(3), random_ids(7)])
    assert_close(*(each.generate(ids, attention_mask=mask, max_length=32) for each in (stock, model)))


@pytest.mark.parametrize("architecture", STOCK, ids=lambda each: each.name + "-mirrored" * each.mirrors_stream)
@settings(max_examples=6)
@given(st.data())
def test_each_class_holds_all_that_it_claims(architecture, data):
    model = tiny_model(**data.draw(switches_for(architecture)))
    stock = exported(model)
    assert_same_logits(stock, model)
    assert_close(*(each.generate(random_ids(1, 3), max_new_tokens=3) for each in (stock, model)))


@given(any_switches)
def test_any_switches_are_exported_exactly_or_refused_by_name(switches):
    model = tiny_model(**switches)
    try:
        stock = exported(model)
    except InputError as error:
        refusal = str(error)
    else:
        assert_same_logits(stock, model)
        return
    named = re.findall(r"(\w+)=([^,]+?)(?:,|\. Use --format onnx\.$)", refusal)
    assert named, refusal
    assert all(repr(getattr(model.config, name)) == value for name, value in named)


@pytest.mark.parametrize(
    ("overrides", "model_type"),
    [(LLAMA, "llama"), (LLAMA | {"lm_head_bias": True}, "ernie4_5_moe"), (LLAMA | {"gated_mlp": False}, "arcee")],
)
def test_llama_style_models_keep_their_width_and_tie(overrides, model_type):
    stock = exported(tiny_model(**overrides))
    assert (stock.config.model_type, stock.config.hidden_size) == (model_type, TINY["hidden_size"])
    assert stock.lm_head.weight is stock.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("overrides", "model_type"),
    [
        (LLAMA | {"qk_norm": True, "attention_scale": 0.2, "hidden_size": 22, "head_dim": 8}, "qwen3"),
        (LLAMA | {"qk_norm": True, "gated_mlp": False}, "apertus"),
        (LLAMA | {"partial_rotary_factor": 0.5, "head_dim": 8}, "stablelm"),
        ({"qk_norm": True, "partial_rotary_factor": 0.5, "head_dim": 8, "rms_norm_eps": 0.01}, "persimmon"),
        ({"partial_rotary_factor": 0.5, "head_dim": 8}, "nemotron"),
        ({"position_embedding_type": "none"}, "gpt2"),
        ({"intermediate_size": 0, "gated_mlp": True, "mlp_bias": True}, "nemotron"),
    ],
)
def test_qk_norm_partly_rotary_positions_and_missing_parts_are_held(overrides, model_type):
    model = tiny_model(**overrides)
    stock = exported(model)
    assert stock.config.model_type == model_type
    assert_same_logits(stock, model)


@pytest.mark.parametrize("overrides", [{"embedding_norm": False}, {"rms_norm_eps": 0.1}, {"final_norm_eps": 0.3}])
def test_a_final_norm_after_post_norm_layers_becomes_a_layer(overrides):
    model = tiny_model("femto", final_norm=True, **overrides)
    stock = exported(model)
    assert stock.config.num_hidden_layers == TINY["num_hidden_layers"] + 1
    assert_same_logits(stock, model)


def test_a_chat_model_answers_where_this_package_cannot_be_imported(assistant, tmp_path):
    result = export(assistant.out, tmp_path / "stock", format="transformers")
    assert not list(result.out.glob("*.py"))
    assert "auto_map" not in (result.out / "config.json").read_text()
    greedy = result.usage.replace("max_new_tokens=", "do_sample=False, max_new_tokens=")
    answer = run_python("-c", f"import sys; sys.modules['hf_tinygpt'] = None\n{greedy}", cwd=tmp_path)

    messages = [{"role": "user", "content": "Hello"}]
    prompt = assistant.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = assistant.model.generate(**prompt, do_sample=False, max_length=32)
    assert (
        answer
        == assistant.tokenizer.decode(expected[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True) + "\n"
    )


def test_the_tokenizer_and_seeded_samples_are_the_same(trained, tmp_path):
    export(trained.out, tmp_path, format="transformers")
    tokenizer, stock = AutoTokenizer.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert tokenizer(AWKWARD)["input_ids"] == trained.tokenizer(AWKWARD)["input_ids"]
    samples = []
    for model in (stock, trained.model):
        torch.manual_seed(0)
        samples.append(model.generate(**tokenizer("The", return_tensors="pt"), max_length=32, temperature=3.0))
    assert_close(*samples)


def test_rounding_does_not_grow_with_a_long_rotary_window(tmp_path):
    model = tiny_model(max_position_embeddings=2048, head_dim=64, num_hidden_layers=1)
    assert export(model, tmp_path, format="transformers").max_error < 1e-5


def test_transformers_4_finds_the_rotation_under_its_own_names(tmp_path):
    export(tiny_model(rope_theta=500.0), tmp_path, format="transformers")
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["rope_theta"], config["partial_rotary_factor"]) == (500.0, 1.0)


def test_a_table_of_characters_stays_text_and_spare_rows_are_never_drawn(tmp_path, capsys):
    tokenizer = bare_characters("abc xyz\n")
    model = model_for(tokenizer, "lecture", vocab_size=64)
    model.generation_config.update(do_sample=True, temperature=2.0)
    result = export(model, tmp_path, format="transformers", tokenizer=tokenizer)
    namespace = {}
    exec(result.usage, namespace)
    assert namespace["tokens"].max() < len(tokenizer)
    assert len(capsys.readouterr().out) == 32 + len("\n")
    assert namespace["tokenizer"].decode(tokenizer.encode("z z"), skip_special_tokens=True) == "z z"
    assert namespace["model"].generation_config.top_k == 0


def test_without_a_tokenizer_the_example_runs_on_ids(tmp_path):
    tiny_model("femto").save_pretrained(tmp_path / "source")
    result, namespace = export(tmp_path / "source", tmp_path / "stock", format="transformers"), {}
    exec(result.usage, namespace)
    assert namespace["tokens"].shape == (1, 32)
    assert "no tokenizer" in result.summary()


@pytest.mark.parametrize("scaled", [True, False])
def test_a_stock_gpt2_is_a_source_too(scaled):
    source = randomize(GPT2LMHeadModel(GPT2Config(**TINY, scale_attn_weights=scaled)))
    assert_same_logits(exported(source), source)
