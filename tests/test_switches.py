"""Every config field is held, or refused by name, by fast generation, compiling, import and each exporter."""

import copy
import dataclasses
import shutil

import pytest
import torch
from huggingface_hub.utils import _cache_assets
from torch.testing import assert_close
from transformers import PreTrainedConfig

import hf_tinygpt
from exporting.cases import bare_characters
from hf_tinygpt import InputError, TinyGPTConfig, TinyGPTForCausalLM
from hf_tinygpt.exporting import fields
from hf_tinygpt.exporting.formats import to_gguf
from hf_tinygpt.model.configuration_tinygpt import PRESETS
from support import TINY, padded, random_ids, randomize, tiny_model

SIZES = TINY | {"num_attention_heads": 2, "num_hidden_layers": 1}
# A value other than the default for each field. Add a new field here.
SWITCHES = {
    "window_step": 8,
    "head_dim": 16,
    "num_key_value_heads": 1,
    "intermediate_size": 40,
    "norm_type": "rms",
    "norm_placement": "post",
    "embedding_norm": True,
    "qk_norm": True,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-3,
    "final_norm_eps": 1e-4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "embedding_scale": 24**0.5,
    "attention_scale": 24**-0.5,
    "hidden_act": "silu",
    "gated_mlp": True,
    "attention_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
    "lm_head_bias": True,
    "tie_word_embeddings": False,
    "attention_dropout": 0.3,
    "residual_dropout": 0.3,
    "embedding_dropout": 0.3,
    "classifier_dropout": 0.3,
    "initializer_range": 0.5,
    "scale_residual_init": False,
    "use_cache": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# Those that clash with one of `SWITCHES`, or would hide its effect.
OTHER_SWITCHES = {"position_embedding_type": "learned", "norm_bias": True, "final_norm": False}
# Further values that take a part out of the model.
WITHOUT = {"norm_type": "none", "position_embedding_type": "none", "intermediate_size": 0}
LISTED = SIZES | SWITCHES | OTHER_SWITCHES
FIELDS = sorted(
    {field.name for field in dataclasses.fields(TinyGPTConfig)}
    - {field.name for field in dataclasses.fields(PreTrainedConfig)}
    - {"format_version"}  # it has only one possible value
)
TOKENIZER = bare_characters("".join(map(chr, range(48, 48 + TINY["vocab_size"]))))

GROUPS = [pytest.param(SWITCHES, id="switches"), pytest.param(OTHER_SWITCHES, id="other switches")]
BARE = pytest.param(WITHOUT, id="without")
each_group = pytest.mark.parametrize("switches", [*GROUPS, BARE])
# Compiling and tracing are slow, and test_compiling.py and test_onnx.py already do both for the `femto` preset.
UNTESTED = GROUPS[:1] if OTHER_SWITCHES.items() <= PRESETS["femto"].items() else GROUPS


def model_with(values):
    return randomize(TinyGPTForCausalLM(TinyGPTConfig(**copy.deepcopy(values))))


def logits_of(model):
    return model(random_ids(2, model.config.max_position_embeddings)).logits


def assert_held_or_refused_by_name(run, switches):
    """`run` takes a model with all of `switches`. Those that it refuses are dropped, and the rest must be held."""
    try:
        run(model_with(SIZES | switches))
    except InputError as error:
        rest = {name: value for name, value in switches.items() if f" {name}=" not in str(error)}
        if rest == switches:
            pytest.fail(f"A switch is not held, and is not refused by name. See docs/adding-a-switch.md.\n{error}")
        assert_held_or_refused_by_name(run, rest)


@pytest.mark.parametrize("name", FIELDS)
def test_each_field_is_listed_and_its_value_has_the_declared_effect(name):
    assert name in LISTED, (
        f"Give the new field {name} a value other than its default in SWITCHES, in tests/test_switches.py. In "
        "hf_tinygpt/exporting/fields.py, add it to NO_EFFECT if it changes no logit, or else to each entry of HELD "
        "that holds it; the other entries refuse it by name. See docs/adding-a-switch.md."
    )
    values = SIZES | (OTHER_SWITCHES if name in OTHER_SWITCHES else SWITCHES)
    model, plain = model_with(values), model_with({key: value for key, value in values.items() if key != name})
    assert getattr(model.config, name) != getattr(plain.config, name), f"The value listed for {name} is its default."
    assert torch.equal(logits_of(model), logits_of(plain)) == (name in fields.NO_EFFECT), (
        f"{name} belongs in NO_EFFECT, in hf_tinygpt/exporting/fields.py, if and only if it changes no logit."
    )


def assert_generates_like_the_uncached_loop(model, plain):
    """Sampled, since a switch can change probabilities and keep their order. It runs past the window."""
    for ids, mask in (padded([random_ids(3)]), padded([random_ids(3), random_ids(7)])):
        results = []
        for each, use_cache in ((model, True), (plain, False)):
            torch.manual_seed(0)
            settings = {"do_sample": True, "top_k": 0, "min_new_tokens": 80, "max_new_tokens": 80}
            results.append(each.generate(ids, attention_mask=mask, use_cache=use_cache, **settings))
        assert torch.equal(*results)


@each_group
def test_fast_generation(switches):
    assert_held_or_refused_by_name(lambda model: assert_generates_like_the_uncached_loop(model, model), switches)


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="needs a C++ compiler")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling for a CPU needs torch 2.13")
@pytest.mark.parametrize("switches", UNTESTED)
def test_compiling(switches, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(tmp_path))

    def run(model):
        assert_generates_like_the_uncached_loop(hf_tinygpt.compile_model(copy.deepcopy(model)), model)
        if "without compiled code" in (messages := capsys.readouterr().err):
            raise InputError(messages)

    assert_held_or_refused_by_name(run, switches)


@each_group
def test_import(switches):
    def run(model):
        assert_close(logits_of(hf_tinygpt.import_model(model, quiet=True).model), logits_of(model), atol=1e-4, rtol=0)

    assert_held_or_refused_by_name(run, switches)


@pytest.mark.parametrize("switches", [*UNTESTED, BARE])
def test_onnx(switches, tmp_path):
    pytest.importorskip("onnxscript")

    def run(model):
        assert hf_tinygpt.export(model, tmp_path / "model.onnx", format="onnx").max_error < 1e-4

    assert_held_or_refused_by_name(run, switches)


@pytest.mark.parametrize("format", ["transformers", "gguf"])
@pytest.mark.parametrize("name", [name for name in SWITCHES | OTHER_SWITCHES if name not in fields.NO_EFFECT])
def test_formats_with_fixed_architectures(name, format, tmp_path):
    """One switch at a time, because these refuse most combinations."""
    model = tiny_model("gpt2" if name in OTHER_SWITCHES else "modern", **SIZES | {name: copy.deepcopy(LISTED[name])})
    try:
        outcome = hf_tinygpt.export(model, tmp_path / "out", format=format, tokenizer=TOKENIZER).max_error
    except InputError as error:
        outcome = str(error)
    assert f" {name}=" in outcome if isinstance(outcome, str) else outcome < 1e-4, outcome


@pytest.mark.parametrize("format", ["transformers", "gguf"])
def test_formats_with_fixed_architectures_refuse_a_model_without_norms_by_name(format, tmp_path):
    with pytest.raises(InputError, match=r"cannot hold norm_type='none'\. Use --format onnx"):
        hf_tinygpt.export(tiny_model(norm_type="none"), tmp_path / "out", format=format, tokenizer=TOKENIZER)


class CappedConfig(TinyGPTConfig):
    trial_cap: float | None = None


def capped_model(cap):
    model = randomize(TinyGPTForCausalLM(CappedConfig(**SIZES, trial_cap=cap)))
    if cap is not None:
        model.lm_head.register_forward_hook(lambda module, inputs, logits: cap * (logits / cap).tanh())
    return model


@pytest.mark.parametrize("target", [name for name in fields.HELD if name != "transformer_lens"])
def test_a_field_that_no_table_lists_is_refused_unless_it_has_its_default(target, tmp_path):
    def run(model):
        if target == "import":
            return hf_tinygpt.import_model(model)
        return hf_tinygpt.export(model, tmp_path / "out", format=target, tokenizer=TOKENIZER)

    if target == "onnx":
        pytest.importorskip("onnxscript")
    with pytest.raises(InputError, match=r"cannot hold trial_cap=2\.0"):
        run(capped_model(2.0))
    assert not list(tmp_path.iterdir())
    assert fields.unheld_fields(capped_model(None).config, target) == []


def test_a_gguf_file_is_checked_with_only_the_switches_that_it_holds(tmp_path, monkeypatch):
    """Our own class could reapply a switch that never reached the file."""
    monkeypatch.setattr(to_gguf.Decoder, "_fold_attention_scale", lambda self: None)
    with pytest.raises(InputError, match="logits differ"):
        hf_tinygpt.export(tiny_model(attention_scale=1.0), tmp_path / "out", format="gguf", tokenizer=TOKENIZER)
