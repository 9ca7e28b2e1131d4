"""A model in TransformerLens gives the values that its own forward gives, or is refused."""

import copy
import importlib.metadata
import warnings

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import hf_tinygpt
from hf_tinygpt import InputError
from support import PRESETS, need_tools, padded, random_ids, tiny_model, word_tokenizer
from test_switches import OTHER_SWITCHES, SWITCHES, capped_model

need_tools("transformer_lens")

from transformer_lens.factories import architecture_adapter_factory as factory  # noqa: E402
from transformer_lens.model_bridge import TransformerBridge  # noqa: E402
from transformer_lens.model_bridge.sources import build_bridge_from_module  # noqa: E402

pytestmark = [
    pytest.mark.deprecated_call,  # release 4.3 passes `past_key_values`
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),
    pytest.mark.filterwarnings("ignore:TinyGPTAdapter does not support"),
]
IDS = random_ids(2, 9)
# Every field is in the first two, which test_switches.py keeps complete.
VARIANTS = {
    "switches": ("modern", SWITCHES | {"head_dim": 8}),
    "other switches": ("modern", OTHER_SWITCHES),
    "switches before the sums": ("modern", SWITCHES | {"norm_placement": "pre", "hidden_act": "mish"}),
    "layer norms": ("gpt2", {"qk_norm": True, "embedding_norm": True, "num_key_value_heads": 2, "gated_mlp": True}),
    "norm biases alone": ("modern", {"norm_bias": True, "final_norm_eps": 0.1}),
    "sinusoids": ("gpt2", {"position_embedding_type": "sinusoidal", "embedding_scale": 3.0}),
    "no norm": ("gpt2", {"norm_type": "none"}),
    "no positions": ("modern", {"position_embedding_type": "none"}),
    "no MLP": ("modern", {"intermediate_size": 0}),
    **{preset: (preset, {}) for preset in PRESETS},
}


def assert_near(actual, expected):
    assert_close(actual, expected, atol=2e-5 * max(1, expected.abs().max().item()), rtol=0)


def boot(model):
    return TransformerBridge.boot_transformers("tiny", hf_model=copy.deepcopy(model), tokenizer=word_tokenizer())


@pytest.fixture(scope="module", params=VARIANTS)
def pair(request, tmp_path_factory):
    """A model, and its folder in TransformerLens. Tests must leave both as they are."""
    preset, switches = VARIANTS[request.param]
    model, folder = tiny_model(preset, **copy.deepcopy(switches)), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    model.set_attn_implementation("eager")
    return model, TransformerBridge.boot_transformers(str(folder), device="cpu")


def own_activations(model):
    """The last block's values under their hooks' names, from the model's own forward."""
    config, block, seen = model.config, model.model.layers[-1], {}
    handles = [
        module.register_forward_hook(lambda module, inputs, output, name=name: seen.update({name: (inputs[0], output)}))
        for name, module in block.named_modules()
    ]
    pattern = model(IDS, output_attentions=True).attentions[-1]
    for handle in handles:
        handle.remove()
    heads = seen["self_attn.qkv_proj"][1].unflatten(-1, (-1, config.head_dim))
    values = dict(
        zip(("attn.hook_q", "attn.hook_k", "attn.hook_v"), heads.split(block.self_attn.head_counts, 2), strict=True)
    )
    values |= {
        "hook_resid_pre": seen[""][0],
        "attn.hook_pattern": pattern,
        "attn.hook_z": seen["self_attn.o_proj"][0].unflatten(-1, (-1, config.head_dim)),
        "hook_attn_out": seen["self_attn"][1][0],
        "hook_resid_post": seen[""][1],
    }
    if config.intermediate_size:
        values |= {
            "hook_resid_mid": seen["mlp_norm" if config.norm_placement == "pre" else "mlp"][0],
            "mlp.hook_pre": seen["mlp.act_fn"][0],
            "mlp.hook_post": seen["mlp.down_proj"][0],
            "hook_mlp_out": seen["mlp"][1],
        }
    return values


def test_logits_and_cached_values_are_the_models_own(pair):
    model, bridge = pair
    logits, cache = bridge.run_with_cache(IDS)
    assert_near(logits, model(IDS).logits)
    for name, expected in own_activations(model).items():
        assert_near(cache[f"blocks.1.{name}"], expected)
    assert_near(cache["attn_scores", 1].softmax(-1), cache["pattern", 1])
    assert_near(cache["embed.hook_out"], bridge.W_E[IDS])
    if model.config.norm_placement == "pre":
        assert_near(cache.decompose_resid().sum(0), cache["resid_post", 1])
    if model.config.position_embedding_type == "rotary":
        query, key = cache["rot_q", 1], cache["rot_k", 1].repeat_interleave(4 // model.config.num_key_value_heads, 2)
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / bridge.cfg.attn_scale
        assert_near(scores.tril(), cache["attn_scores", 1].tril())


def test_padding_changes_nothing(pair):
    model, bridge = pair
    ids, mask = padded([IDS[0], IDS[1, :4]])
    assert_near(bridge(ids, attention_mask=mask)[1, -4:], model(IDS[1:, :4]).logits[0])


@pytest.mark.parametrize(("hook", "axis"), [("hook_z", 2), ("hook_pattern", 1), ("hook_result", 2)])
def test_a_head_is_ablated_as_by_hand(pair, hook, axis):
    (model, bridge), zeroed = pair, copy.deepcopy(pair[0])
    size = model.config.head_dim
    zeroed.model.layers[0].self_attn.o_proj.weight.data[:, size : 2 * size] = 0
    hooks = [(f"blocks.0.attn.{hook}", lambda value, hook: value.index_fill(axis, torch.tensor(1), 0))]
    bridge.set_use_attn_result(hook == "hook_result")
    logits = bridge.run_with_hooks(IDS, fwd_hooks=hooks)
    bridge.set_use_attn_result(False)
    assert_near(logits, zeroed(IDS).logits)
    assert (logits - model(IDS).logits).abs().max() > 1e-3


def test_patching_the_residual_stream_replaces_all_before_it(pair):
    model, bridge = pair
    logits, cache = bridge.run_with_cache(IDS)
    for name in ["pre", "post"] + ["mid"] * bool(model.config.intermediate_size):
        hooks = [(f"blocks.0.hook_resid_{name}", lambda value, hook, name=name: cache[f"resid_{name}", 0])]
        assert_near(bridge.run_with_hooks(IDS.flip(1), fwd_hooks=hooks), logits)


def test_generation_is_the_models_own(pair):
    model, bridge = pair
    expected = model.generate(IDS, max_new_tokens=30, eos_token_id=None)
    greedy = {"do_sample": False, "stop_at_eos": False}
    assert torch.equal(bridge.generate(IDS, max_new_tokens=6, verbose=False, **greedy), expected[:, :15])
    assert torch.equal(bridge.hf_generate(IDS, max_new_tokens=30, **greedy), expected)  # past the window


def test_weight_processing_keeps_the_predictions(pair):
    model, config = pair[0], pair[0].config
    bridge = boot(model)
    bridge.enable_compatibility_mode()
    bridge.set_use_split_qkv_input(True)
    logits, cache = bridge.run_with_cache(IDS)
    assert_near(logits.log_softmax(-1), model(IDS).logits.log_softmax(-1))
    if config.norm_placement == "pre" and config.norm_type != "none" and config.final_norm:
        assert_near(bridge.blocks[0].ln1.weight, torch.ones(config.hidden_size))
        parts = cache.apply_ln_to_stack(cache.decompose_resid(), layer=-1)  # the embeddings and each layer's output
        assert_near(parts.sum(0) @ bridge.W_U + bridge.b_U, logits)
        if config.norm_type == "layer" and not config.embedding_norm:
            assert_near(cache["resid_post", 1].mean(-1), torch.zeros(IDS.shape))


def test_weight_processing_that_changes_the_predictions_is_refused():
    with pytest.raises(InputError, match="cannot hold qk_norm=True"):
        boot(tiny_model("gpt2", qk_norm=True)).enable_compatibility_mode(refactor_factored_attn_matrices=True)


def test_the_check_of_weight_processing_is_not_misled_by_hooks_or_dropout():
    bridge, calls = boot(tiny_model("gpt2")).train(), []
    bridge.add_perma_hook("blocks.0.attn.hook_z", lambda value, hook: calls.append(1) or value * 0)
    bridge.enable_compatibility_mode(refactor_factored_attn_matrices=True)
    assert (calls, bridge.original_model.training) == ([], True)
    bridge(IDS)
    assert calls == [1]


def test_a_field_that_the_adapter_does_not_list_is_refused_unless_it_has_its_default():
    with pytest.raises(InputError, match=r"TransformerLens cannot hold trial_cap=2\.0"):
        boot(capped_model(2.0))
    assert_near(boot(model := capped_model(None))(IDS), model(IDS).logits)


def test_another_model_with_the_same_config_is_left_alone():
    model = tiny_model()
    twin, expected = type(model)(model.config), model.config.embedding_scale
    build_bridge_from_module(model, "TinyGPTForCausalLM", hf_config=model.config)
    assert (twin.config.embedding_scale, twin.config.tie_word_embeddings) == (expected, True)


def assert_reads_text(bridge, folder, text):
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    assert_near(bridge(text), expected)
    assert_near(bridge([text, text * 2])[:1, : ids.shape[1]], expected)


def imported(characters, tmp_path):
    (tmp_path / "text.txt").write_text(characters * 20, encoding="utf-8")
    hf_tinygpt.import_model(tiny_model("lecture"), text=tmp_path / "text.txt", out=tmp_path / "out", quiet=True)
    return str(tmp_path / "out")


def test_a_trained_folder_reads_text_as_the_model_does(book, tmp_path):
    hf_tinygpt.train(book, out=tmp_path, steps=2, context=32, width=32, device="cpu", quiet=True)
    assert_reads_text(TransformerBridge.boot_transformers(str(tmp_path), device="cpu"), tmp_path, "The king sold")


def test_an_imported_folder_reads_text_as_the_model_does(tmp_path):
    folder = imported("".join(map(chr, range(48, 48 + 61))), tmp_path)
    assert_reads_text(TransformerBridge.boot_transformers(folder, device="cpu"), folder, "Hi12")


def test_a_model_without_the_letter_a_can_be_wrapped(tmp_path):
    folder = imported("".join(map(chr, range(0x4E00, 0x4E00 + 61))), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(folder)
    bridge = build_bridge_from_module(model, "TinyGPTForCausalLM", hf_config=model.config)
    bridge.tokenizer = AutoTokenizer.from_pretrained(folder)
    assert_reads_text(bridge, folder, "一丁七")


def test_the_entry_point_alone_finds_the_adapter_and_disturbs_no_other_model(monkeypatch):
    if not importlib.metadata.entry_points(group="transformer_lens.architectures", name="TinyGPTForCausalLM"):
        pytest.skip("needs the package installed from this pyproject.toml")
    native = {name: adapter for name, adapter in factory.SUPPORTED_ARCHITECTURES.items() if "TinyGPT" not in name}
    monkeypatch.setattr(factory.ArchitectureAdapterFactory, "_adapters", native)
    monkeypatch.setattr(factory.ArchitectureAdapterFactory, "_entry_points_discovered", False)
    stock = GPT2LMHeadModel(GPT2Config(vocab_size=61, n_embd=24, n_layer=1, n_head=4)).eval()
    for model in (stock, tiny_model()):
        expected = model(IDS).logits
        with warnings.catch_warnings(action="error", category=UserWarning):
            bridge = build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
        assert_near(bridge(IDS), expected)
