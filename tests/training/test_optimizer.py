import copy

import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_tinygpt import MuonAdamW, TinyGPTConfig, TinyGPTForCausalLM, optimizer_and_schedule
from hf_tinygpt.text.encoding import encode_documents
from hf_tinygpt.training import optimizer as optimizer_module
from support import PRESETS, prose, random_ids, tiny_model


def backward(model, seed):
    model.zero_grad()
    ids = random_ids(4, 16, seed=seed)
    model(ids, labels=ids).loss.backward()


@pytest.mark.parametrize("preset", PRESETS)
def test_every_trainable_parameter_moves_and_frozen_ones_do_not(preset):
    model = tiny_model(preset)
    model.model.layers[0].mlp.requires_grad_(False)
    before = copy.deepcopy(model)
    backward(model, 0)
    MuonAdamW(model, weight_decay=0).step()
    for (name, parameter), old in zip(model.named_parameters(), before.parameters(), strict=True):
        assert torch.equal(parameter, old) != parameter.requires_grad, name


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this release of torch has no Muon to compare with")
def test_it_matches_torchs_own_muon_and_adamw():
    model = tiny_model(num_key_value_heads=2)
    optimizer = MuonAdamW(model, lr=0.02, weight_decay=0.3)
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[1].mlp
    # Each part of our parameters, beside a copy that torch's optimizers update with the same gradients.
    parts = [
        (attention.qkv_proj.weight, slice(0, 24)),
        (attention.qkv_proj.weight, slice(24, 36)),
        (mlp.up_proj.weight, slice(None)),
        (mlp.down_proj.weight, slice(None)),
        (model.model.embed_tokens.weight, slice(None)),
    ]
    starts = [parameter[rows].detach().clone() for parameter, rows in parts]
    copies = [start.clone().requires_grad_() for start in starts]
    muon = torch.optim.Muon(copies[:4], lr=0.02, weight_decay=0.3, momentum=0.9, ns_steps=3)
    adamw_rate = 0.02 * optimizer_module.ADAMW_RATE_RATIO / 24**0.5
    adamw = torch.optim.AdamW(copies[4:], lr=adamw_rate, weight_decay=0.3, betas=(0.8, 0.95), eps=1e-10)
    for step in range(3):
        backward(model, step)
        for (parameter, rows), twin in zip(parts, copies, strict=True):
            twin.grad = parameter.grad[rows].clone()
        for each in (optimizer, muon, adamw):
            each.step()
    for (parameter, rows), twin, start in zip(parts[:4], copies, starts, strict=False):
        assert (parameter[rows] - twin).norm() < 0.05 * (twin - start).norm()  # torch's works in bfloat16
    torch.testing.assert_close(model.model.embed_tokens.weight, copies[4])


def run_trainer(folder, model, rows, steps, optimizers=(None, None), resume=None, **arguments):
    arguments = TrainingArguments(folder, max_steps=steps, use_cpu=True, disable_tqdm=True, **arguments)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=dataset, optimizers=optimizers)
    return trainer.train(resume_from_checkpoint=resume).training_loss


def test_a_users_trainer_resumes_bit_for_bit(tmp_path):
    straight, resumed, rows = tiny_model("lecture"), tiny_model("lecture", seed=9), random_ids(64, 16)
    run_trainer(tmp_path, straight, rows, 12, optimizer_and_schedule(straight, 12), save_steps=6)
    run_trainer(tmp_path, resumed, rows, 12, optimizer_and_schedule(resumed, 12), str(tmp_path / "checkpoint-6"))
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), atol=0, rtol=0)


def test_a_users_trainer_learns_faster_with_it_than_with_adamw(trained, tmp_path):
    rows = torch.from_numpy(encode_documents(trained.tokenizer, [prose(80_000)]).ids).long().unfold(0, 32, 32)
    torch.manual_seed(0)
    start = TinyGPTForCausalLM(TinyGPTConfig(vocab_size=len(trained.tokenizer), hidden_size=64, num_hidden_layers=2))
    adamw = run_trainer(tmp_path, copy.deepcopy(start), rows, 60, learning_rate=3e-3)
    model = copy.deepcopy(start)
    assert run_trainer(tmp_path, model, rows, 60, optimizer_and_schedule(model, 60)) < 0.9 * adamw
    model = copy.deepcopy(start)
    assert run_trainer(tmp_path, model, rows, 60, (MuonAdamW(model), None)) < 0.9 * adamw
