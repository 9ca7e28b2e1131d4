"""QK norm, partly rotary positions and missing parts are held. Parts that ours lacks are refused by name."""

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from hf_tinygpt import InputError
from hf_tinygpt.importing.api import import_model
from hf_tinygpt.importing.search import likelihood, matching
from importing import later_authors as later
from importing.authors import Style, assert_same, decoder, reference_of, shake

V, T, C = Style.vocabulary, Style.length, Style.width


class Stock(nn.Module):
    def __init__(self, model_type, **fields):
        super().__init__()
        sizes = {"vocab_size": V, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 40, "max_position_embeddings": T, "bos_token_id": 0, "eos_token_id": 0}
        self.inner = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | fields))

    def forward(self, ids):
        return self.inner(ids, use_cache=False).logits


def from_logits(model):
    return import_model(dict(sorted(model.state_dict().items())), reference=reference_of(model))


NO_MLP, NO_NORM, QK = {"intermediate_size": 0}, {"norm_type": "none"}, {"qk_norm": True}
HELD = {
    "book Qwen3": (later.BookQwen, QK | {"head_dim": 16, "num_key_value_heads": 2}),
    "heads as wide as the model": (lambda: later.BookQwen(C), QK | {"num_attention_heads": 4}),
    "complex rotation": (later.ComplexMind, QK | {"num_key_value_heads": 1}),
    "cosine attention": (lambda: later.stacked(later.CosineAttention), QK | NO_MLP | {"attention_scale": 1.0}),
    "circuit": (lambda: later.stacked(later.Circuit), NO_MLP | NO_NORM | {"position_embedding_type": "none"}),
    "torch attention": (later.TorchAttentionOnly, NO_MLP | {"norm_placement": "post"}),
    "one attention": (later.OneAttention, NO_MLP | NO_NORM),
    "norms between attentions": (later.FlatAttentionOnly, NO_MLP | {"num_hidden_layers": 2}),
    "no norm": (lambda: decoder(norm="none", qk_norm="shared"), NO_NORM | QK),
    "two kinds of norm": (lambda: decoder(qk_norm="rms", positions="rotary-pairs"), QK | {"head_dim": 12}),
    "unbiased QK norm": (lambda: decoder(qk_norm="separate", norm="unbiased", depth=1, disguise=2), QK),
    "some pairs rotate": (
        lambda: decoder(positions="rotary-pairs", head_size=22, turned=6, masks=True, qk_norm="separate", depth=1),
        {"rotary_dim": 6},
    ),
    "stock GPT-NeoX": (lambda: Stock("gpt_neox", use_parallel_residual=False), {"partial_rotary_factor": 0.25}),
}


@pytest.mark.parametrize("name", HELD)
def test_from_logits_and_a_file_that_lost_its_order(name):
    make, expected = HELD[name]
    result = from_logits(model := shake(make()))
    assert result.status == "verified"
    assert {field: getattr(result.model.config, field) for field in expected} == expected
    assert_same(result, model)


@pytest.mark.parametrize("make", [later.Speedrun, lambda: Stock("qwen3", num_key_value_heads=1, head_dim=8)])
def test_qk_norm_from_a_live_module(make):
    result = import_model(model := shake(make()))
    assert result.model.config.qk_norm
    assert result.model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters())
    assert_same(result, model)


def test_from_text_alone(learner, book, monkeypatch):
    monkeypatch.setattr(likelihood, "TRIALS", (40, 100))
    model = learner(hidden=0, norm="none", qk_norm="separate", head_size=8, positions="rotary-halves", turned=4)
    assert_same(
        import_model(model.state_dict(), text=book, theta=1e4, context=16), model, vocabulary=model.style.vocabulary
    )


def test_flags_decide_the_switches_that_leave_no_tensor():
    model = decoder(hidden=0, norm="none", qk_norm="free", qkv="per-head", positions="rotary-pairs", turned=4)
    flags = {"norm_type": "none", "qk_norm": "parameter-free", "positions": "rotary-pairs", "theta": 1e4}
    flags |= {"embedding_scale": 1, "attention_scale": "head", "context": T}
    assert_same(import_model(model.state_dict(), rotary_size=4, **flags), model)
    with pytest.raises(InputError, match=r"--rotary-size is 8, but a head has only 6"):
        import_model(model.state_dict(), rotary_size=8, **flags)
    with pytest.raises(InputError, match=r"--rotary-size is 3.* even number"):
        import_model(model.state_dict(), rotary_size=3, **flags)
    with pytest.raises(InputError, match=r"--qk-norm is learned, .* allow only: none, parameter-free"):
        import_model(model.state_dict(), qk_norm="learned")


LACKING = {
    "sees later tokens": lambda: decoder(causal=False, depth=1, act="relu", post=True),
    "parallel blocks": lambda: Stock("gpt_neox"),
    "ALiBi": lambda: Stock("bloom"),
    "logit cap, 3 x": lambda: nn.Sequential(decoder(depth=1), later.Cap(3)),
    "mixture of experts": lambda: Stock("mixtral", num_local_experts=3, num_key_value_heads=1),
    "sandwich norms": lambda: Stock("gemma2", num_key_value_heads=1, head_dim=8),
    "has a full-width QK norm": lambda: Stock("olmo2", num_key_value_heads=1, pad_token_id=0),
    "to have a full-width QK norm": lambda: decoder(qk_norm="full-width", depth=1),
    "separate gains for each head": lambda: Stock("stablelm", num_key_value_heads=2, qk_layernorm=True),
}


@pytest.mark.parametrize("feature", LACKING)
def test_a_refusal_names_the_feature_without_a_full_search(feature, monkeypatch):
    trials, assemble = [], matching.assemble
    monkeypatch.setattr(matching, "assemble", lambda *arguments: trials.append(1) or assemble(*arguments))
    with pytest.raises(InputError, match=feature):
        from_logits(shake(LACKING[feature]()))
    assert len(trials) < 600


@pytest.mark.parametrize(
    ("name", "tensor", "feature"),
    [
        ("m", 2 ** -torch.arange(2.0, 9, 2), "ALiBi"),
        ("rel_bias.weight", torch.randn(T, 4, generator=torch.Generator().manual_seed(0)), "a relative position bias"),
        ("mask", torch.ones(T, T).tril().triu(-3), "a sliding window of 4 tokens"),
        ("cross_attn.kv.weight", torch.full((2 * C, C), 0.1), "cross-attention"),
    ],
)
def test_a_foreign_tensor_names_its_feature(name, tensor, feature):
    with pytest.raises(InputError, match=f"This model has {feature} .layers.0.{name}"):
        import_model(decoder().state_dict() | {f"layers.{layer}.{name}": tensor for layer in (0, 1)})


def test_a_model_that_lost_its_mlps_is_not_taken_for_attention_only():
    with pytest.raises(InputError, match="missing MLP"):
        import_model({name: tensor for name, tensor in decoder().state_dict().items() if ".ffn." not in name})


def test_the_text_shows_that_a_model_was_trained_without_a_mask(learner, book, monkeypatch):
    monkeypatch.setattr(likelihood, "TRIALS", (40, 40))
    with pytest.raises(InputError, match=r"sees later tokens.* nats without a mask"):
        import_model(learner(causal=False).state_dict(), text=book)
