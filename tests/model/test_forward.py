import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    NemotronConfig,
    NemotronForCausalLM,
    Trainer,
    TrainingArguments,
)

from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from support import PRESETS, TINY, padded, random_ids, randomize, tiny_model

every_preset = pytest.mark.parametrize("preset", PRESETS)
flags = ["embedding_norm", "final_norm", "gated_mlp", "attention_bias", "attention_out_bias", "mlp_bias"]
switches = st.fixed_dictionaries(
    {name: st.booleans() for name in [*flags, "lm_head_bias", "tie_word_embeddings"]}
    | {
        "norm_type": st.sampled_from(["layer", "rms"]),
        "norm_placement": st.sampled_from(["pre", "post"]),
        "position_embedding_type": st.sampled_from(["learned", "sinusoidal", "rotary"]),
        "hidden_act": st.sampled_from(["relu", "relu2", "gelu", "silu"]),
        "num_key_value_heads": st.sampled_from([1, 2, 4]),
        "head_dim": st.sampled_from([2, 6, 10]),
        "attn_implementation": st.sampled_from(["eager", "sdpa"]),
    }
)


def llama_style_weights(ours):
    weights = {}
    for name, tensor in ours.state_dict().items():
        name = name.replace("attention_norm", "input_layernorm").replace("mlp_norm", "post_attention_layernorm")
        if "qkv_proj" in name:
            attention = ours.model.layers[0].self_attn
            parts = tensor.split([count * attention.head_dim for count in attention.head_counts])
            weights |= {name.replace("qkv", letter): part for letter, part in zip("qkv", parts, strict=True)}
        else:
            weights[name] = tensor
    return weights


def test_the_gpt2_preset_equals_stock_gpt2():
    config = GPT2Config(vocab_size=61, n_embd=24, n_head=4, n_layer=2, n_positions=32, bos_token_id=0, eos_token_id=0)
    stock, ours = GPT2LMHeadModel(config).eval(), tiny_model("gpt2")
    for (name, theirs), our in zip(stock.named_parameters(), ours.parameters(), strict=True):  # in the same order
        theirs.data.copy_(our.T if name.startswith("transformer.h") and our.ndim == 2 else our)
    ids = random_ids(3, 32)
    assert_close(ours(ids).logits, stock(ids).logits, atol=1e-5, rtol=0)
    for model in (ours, stock):
        model.train()
    torch.manual_seed(0)
    with_dropout = ours(ids).logits
    torch.manual_seed(0)
    assert_close(with_dropout, stock(ids).logits, atol=1e-5, rtol=0)


def test_llamas_switches_equal_stock_llama():
    shared = {"num_key_value_heads": 2, "intermediate_size": 40, "hidden_act": "silu", "tie_word_embeddings": False}
    shared |= {"rms_norm_eps": 1e-3, "rope_theta": 500.0}
    ours = tiny_model(norm_type="rms", gated_mlp=True, embedding_scale=1.0, **shared)
    stock = LlamaForCausalLM(LlamaConfig(**TINY | shared)).eval()
    stock.load_state_dict(llama_style_weights(ours))
    ids = random_ids(3, 32)
    assert_close(ours(ids).logits, stock(ids).logits, atol=1e-5, rtol=1e-5)


def test_stock_nemotron_can_hold_the_modern_preset():
    ours = tiny_model("modern")
    weights, scale = llama_style_weights(ours), ours.config.embedding_scale
    # The embedding's scale moves into the tied table, and its inverse into the final norm.
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] = weights["lm_head.weight"] * scale
    weights["model.norm.weight"] = weights["model.norm.weight"] / scale
    for name in [name for name in weights if "norm" in name]:  # Nemotron stores a gain less one, and a bias
        weights |= {name: weights[name] - 1, name.replace("weight", "bias"): torch.zeros_like(weights[name])}
    config = NemotronConfig(
        **TINY, num_key_value_heads=4, intermediate_size=96, partial_rotary_factor=1.0, tie_word_embeddings=True
    )
    stock = NemotronForCausalLM(config).eval()
    stock.load_state_dict(weights)
    ids = random_ids(3, 32)
    assert_close(ours(ids).logits, stock(ids).logits, atol=1e-5, rtol=1e-5)


def test_sinusoids_are_frozen_and_follow_the_formula():
    model = TinyGPTForCausalLM(TinyGPTConfig(**TINY, position_embedding_type="sinusoidal"))
    angle = 5 / 10000 ** (6 / 24)
    assert_close(model.model.embed_positions.weight[5, 6:8], torch.tensor([math.sin(angle), math.cos(angle)]))
    assert not any("positions" in name for name, _ in model.named_parameters())


@given(switches, st.integers(1, 31))
def test_any_switches_are_causal_and_the_same_cached_or_padded(overrides, cut):
    model, ids = tiny_model(**overrides).double(), random_ids(2, 32)
    whole = model(ids, use_cache=False).logits
    first = model(ids[:, :cut], use_cache=True)
    assert_close(torch.cat([first.logits, model(ids[:, cut:], cache=first.cache).logits], dim=1), whole)

    batch, mask = padded([ids[0], ids[1, :cut]])
    # Rotations are stored in float32, so even a float64 model is only that exact.
    assert_close(model(batch, attention_mask=mask).logits[1, -cut:], whole[1, :cut], atol=1e-5, rtol=1e-5)


@given(switches)
def test_any_switches_give_every_parameter_a_gradient_and_agree_across_attention(overrides):
    model, ids = tiny_model(**overrides).double(), random_ids(2, 9)
    output = model(ids, labels=ids)
    output.loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters() if parameter.ndim == 2)
    model.set_attn_implementation({"eager": "sdpa", "sdpa": "eager"}[overrides["attn_implementation"]])
    assert_close(model(ids).logits, output.logits)


@pytest.mark.parametrize(
    "change",
    [{"final_norm_eps": 0.5}, {"rms_norm_eps": 0.5}, {"embedding_scale": 2.0}, {"attention_scale": 1.0}],
    ids=str,
)
def test_each_number_reaches_the_output(change):
    ids = random_ids(1, 8)
    assert not torch.allclose(tiny_model(**{"final_norm_eps": 1e-5} | change)(ids).logits, tiny_model()(ids).logits)


@pytest.mark.parametrize("dropout", ["attention_dropout", "residual_dropout", "embedding_dropout"])
def test_dropout_acts_only_in_training(dropout):
    model, ids = tiny_model(**{dropout: 0.5}), random_ids(1, 8)
    assert torch.equal(model(ids).logits, tiny_model()(ids).logits)
    assert not torch.equal(model.train()(ids).logits, tiny_model()(ids).logits)


@every_preset
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_left_padded_row_equals_that_row_alone(preset, attention):
    model = tiny_model(preset, attn_implementation=attention)
    rows = [random_ids(length, seed=length) for length in (1, 7, 20)]
    ids, mask = padded(rows)
    logits = model(ids, attention_mask=mask).logits
    assert logits.isfinite().all()
    for row, together in zip(rows, logits, strict=True):
        assert_close(together[-len(row) :], model(row[None]).logits[0], atol=2e-5, rtol=1e-5)


@every_preset
def test_packed_documents_do_not_see_each_other_and_may_exceed_the_window_together(preset):
    model, ids = tiny_model(preset), random_ids(1, 50)
    positions = torch.cat([torch.arange(30), torch.arange(20)])[None]
    assert_close(model(ids, position_ids=positions).logits[:, 30:], model(ids[:, 30:]).logits, atol=2e-5, rtol=1e-5)


@every_preset
def test_too_many_tokens_name_the_limit(preset):
    model = tiny_model(preset)
    with pytest.raises(ValueError, match=r"33 positions.*32 tokens"):
        model(random_ids(1, 33))
    with pytest.raises(ValueError, match=r"33 positions.*32 tokens"):
        model(random_ids(1, 1), cache=model(random_ids(1, 32)).cache)
    with pytest.raises(ValueError, match=r"41 positions.*32 tokens"):
        model(random_ids(1, 1), position_ids=torch.tensor([[40]]))


@every_preset
def test_inputs_embeds_equal_ids(preset):
    model, ids = tiny_model(preset), random_ids(2, 9)
    assert torch.equal(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, model(ids).logits)
    with pytest.raises(ValueError, match="exactly one"):
        model()


@every_preset
def test_hidden_states_and_attention_maps(preset):
    model, ids = tiny_model(preset, attn_implementation="eager"), random_ids(2, 9)
    output = model(ids, output_hidden_states=True, output_attentions=True)
    assert [state.shape for state in output.hidden_states] == [(2, 9, 24)] * 3
    assert torch.equal(model.lm_head(output.hidden_states[-1]), output.logits)
    maps = torch.stack(output.attentions)
    assert maps.shape == (2, 2, 4, 9, 9)
    assert_close(maps.sum(-1), torch.ones(2, 2, 4, 9))
    assert not maps.triu(1).any()


def test_tuple_outputs_and_logits_to_keep():
    model, ids = tiny_model(return_dict=False), random_ids(2, 9)
    loss, logits, _ = model(ids, labels=ids)
    assert_close(loss, torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))
    assert_close(model(ids, logits_to_keep=2)[0], logits[:, -2:])


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_the_caches_former_name_is_not_silently_ignored():
    model, ids = tiny_model(), random_ids(1, 9)
    continued = model(ids[:, 8:], past_key_values=model(ids[:, :8]).cache).logits
    assert_close(continued, model(ids).logits[:, 8:], atol=2e-5, rtol=1e-5)


@every_preset
def test_activation_checkpointing_recomputes_the_same_gradients(preset):
    gradients, calls = [], []
    for checkpointing in (False, True):
        model, ids = tiny_model(preset).train(), random_ids(2, 9)
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, on=checkpointing: calls.append(on))
        if checkpointing:
            model.activation_checkpointing_enable()
        torch.manual_seed(0)
        model(ids, labels=ids).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert calls == [False, True, True]
    assert_close(*gradients)


@every_preset
def test_accumulation_over_rows_of_unequal_length_equals_one_batch(preset, tmp_path):
    start = tiny_model(preset, attention_dropout=0.0, residual_dropout=0.0, embedding_dropout=0.0)
    rows = [random_ids(length, seed=length) for length in (2, 30, 5, 17, 3, 26, 9, 12)]

    def collate(batch):
        ids, mask = padded(batch, side="right")
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    results = []
    for batch_size, accumulation in ((8, 1), (2, 4)):
        arguments = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            save_strategy="no",
        )
        trainer = Trainer(copy.deepcopy(start), arguments, collate, rows)
        results.append((trainer.train().training_loss, trainer.model.state_dict()))
    assert_close(*results, atol=1e-5, rtol=1e-5)
    assert not torch.equal(results[0][1]["lm_head.weight"], start.lm_head.weight)


@every_preset
def test_resizing_keeps_the_old_logits_and_the_tie(preset):
    model, ids = tiny_model(preset), random_ids(2, 9)
    before = model(ids).logits
    model.resize_token_embeddings(70)
    assert_close(model(ids).logits[..., :61], before)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    larger = torch.tensor([[69, 3, 68]])
    assert model(larger, labels=larger).loss.isfinite()


def test_half_precision_stays_finite_on_padding():
    model = randomize(TinyGPTForCausalLM(TinyGPTConfig(**TINY, attn_implementation="eager", attention_scale=8.0)))
    ids, mask = padded([random_ids(2), random_ids(20)])
    assert model.half()(ids, attention_mask=mask).logits.isfinite().all()
