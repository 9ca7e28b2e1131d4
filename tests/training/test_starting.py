"""How a new model's weights start."""

import json
import math

import pytest
import torch
from tokenizers import Tokenizer

from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM, train
from hf_tinygpt.data.read.demo import demo_text

UNTRAINED = {"steps": 1, "lr": 1e-8, "device": "cpu", "quiet": True}


@pytest.mark.parametrize("width", [64, 128, 384])
def test_an_untrained_modern_model_has_the_loss_of_a_uniform_guess(width):
    torch.manual_seed(0)
    model, ids = TinyGPTForCausalLM(TinyGPTConfig(hidden_size=width, num_hidden_layers=2)), torch.randint(1024, (4, 64))
    assert model(ids, labels=ids).loss.item() == pytest.approx(math.log(1024), abs=0.35)


@pytest.mark.parametrize(("width", "unused_tokens"), [(64, 0), (256, 0), (128, 30_000)])
def test_a_runs_first_loss_is_about_that_of_a_uniform_guess(width, unused_tokens, trained, tmp_path):
    options = {}
    if unused_tokens:  # as in GPT-2's tokenizer, on a short text
        rules = json.loads(trained.tokenizer.backend_tokenizer.to_str())
        known = len(rules["model"]["vocab"])
        rules["model"]["vocab"] |= {f"unused{index}": known + index for index in range(unused_tokens)}
        Tokenizer.from_str(json.dumps(rules)).save(str(file := tmp_path / "tokenizer.json"))
        options = {"tokenizer": file}
    result = train(texts=[demo_text()[:30_000]], out=tmp_path / "run", width=width, **UNTRAINED | options)
    first = json.loads((tmp_path / "run" / "_run" / "metrics.jsonl").read_text())["loss"]
    assert -1 < first - math.log(len(result.tokenizer)) < 0.4


@pytest.mark.parametrize("width", [96, 128, 192])
def test_a_new_model_copies_from_its_context_before_any_training(width):
    result = train(texts=[demo_text()[:60_000]], width=width, context=256, **UNTRAINED)
    passage = result.tokenizer(demo_text()[1000:3000], return_tensors="pt").input_ids[:, :100]
    ids = torch.cat((passage, passage), dim=1)
    losses = torch.nn.functional.cross_entropy(result.model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
    assert losses[100:].mean() < losses[:100].mean() - 0.7


@pytest.mark.parametrize(
    "switches",
    [
        {"num_key_value_heads": 1},
        {"norm_type": "rms"},
        {"final_norm": False},
        {"head_dim": 96},
        {"head_dim": 18},
        {"qk_norm": True},
        {"partial_rotary_factor": 0.5},
        {"norm_type": "none"},
        {"position_embedding_type": "none"},
        {"intermediate_size": 0},
    ],
    ids=str,
)
def test_a_model_that_the_circuit_does_not_fit_still_trains(switches, book, tmp_path):
    (config := tmp_path / "switches.json").write_text(json.dumps(switches))
    result = train(book, config=config, steps=12, heads=2, context=32, device="cpu", quiet=True)
    assert result.metrics["loss"] < math.log(len(result.tokenizer)) - 1
