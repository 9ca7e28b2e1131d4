"""The three tutorial decoders, against figures computed with their original code."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM

FOLDERS = Path(__file__).parent / "reference"
# Preset, vocabulary, context, width, heads, and whatever else the preset does not derive.
CASES = {
    "lecture-tied": ("lecture-tied", 53, 12, 24, 4, {}),
    "femto": ("femto", 100, 10, 32, 4, {}),
    "femto-free-head": ("femto", 41, 10, 20, 3, {"head_dim": 4}),
    "lecture": ("lecture", 53, 12, 24, 3, {}),
    "lecture-ragged": ("lecture", 37, 9, 22, 4, {}),
}
RENAMES = {
    r"^(token_embedding_table|wemb)": "model.embed_tokens",
    r"^(pos(ition)?_embedding_table|wpos)": "model.embed_positions",
    r"^(layernorm|ln_f)": "model.norm",
    r"^out": "lm_head",
    r"^transformer\.0": "model.embedding_norm",
    r"^transformer\.(\d)": lambda match: f"model.layers.{int(match[1]) - 1}",
    r"^(tf)?blocks": "model.layers",
    r"layernorm1|ln1|att_norm": "attention_norm",
    r"layernorm2|ln2|ff_norm": "mlp_norm",
    r"(sa|sa_heads|attention)\.proj(ection)?": "self_attn.o_proj",
    r"attention\.QKV|(sa|sa_heads)\.heads\.\d\.\w+": "self_attn.qkv_proj",
    r"(ffwd|feed_forward)\.(net\.0|emb)": "mlp.up_proj",
    r"(ffwd|feed_forward)\.(net\.2|proj)": "mlp.down_proj",
}


def our_weights(source):
    parts = {}
    queries_keys_values = sorted(source, key=lambda name: (".value" in name, ".key" in name, name))
    for name in queries_keys_values:
        if not name.endswith(("tril", "mask")):
            ours = name
            for pattern, replacement in RENAMES.items():
                ours = re.sub(pattern, replacement, ours)
            parts.setdefault(ours, []).append(source[name])
    return {name: torch.cat(tensors) for name, tensors in parts.items()}


def test_every_folder_is_a_case():
    assert {folder.name for folder in FOLDERS.iterdir()} == set(CASES)


@pytest.fixture(params=[(name, attention) for name in CASES for attention in ("sdpa", "eager")], ids="-".join)
def case(request):
    name, attention = request.param
    preset, vocabulary, context, width, heads, others = CASES[name]
    config = TinyGPTConfig.from_preset(
        preset,
        vocab_size=vocabulary,
        max_position_embeddings=context,
        hidden_size=width,
        num_attention_heads=heads,
        num_hidden_layers=2,
        attn_implementation=attention,
        **others,
    )
    model = TinyGPTForCausalLM(config).eval()
    model.load_state_dict(our_weights(torch.load(FOLDERS / name / "checkpoint.pt", weights_only=True)))
    return model, load_file(FOLDERS / name / "reference.safetensors")


def test_logits_loss_and_gradients(case):
    model, reference = case
    ids = reference["input_ids"]
    output = model(ids, labels=ids)
    assert model.num_parameters(only_trainable=True) == reference["parameters"]
    torch.testing.assert_close(output.logits, reference["logits"], atol=1e-5, rtol=0)
    torch.testing.assert_close(output.loss, reference["loss"], atol=1e-5, rtol=0)

    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.testing.assert_close(model(ids).logits, reference["logits_after_step"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("kind", ["greedy", "sampled"])
def test_generated_tokens(case, kind, use_cache):
    model, reference = case
    torch.manual_seed(0)
    if kind == "sampled" and torch.multinomial(torch.ones(4, 50), 1).flatten().tolist() != [47, 8, 28, 18]:
        pytest.skip("this build of torch draws other numbers from a seed than the one that made the reference")
    torch.manual_seed(0)
    tokens = model.generate(
        reference["prompt"],
        max_new_tokens=3 * model.config.max_position_embeddings,
        do_sample=kind == "sampled",
        use_cache=use_cache,
    )
    assert torch.equal(tokens, reference[kind])
