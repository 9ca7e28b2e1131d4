"""The faster ways to take a step, against the plain one."""

import contextlib
import copy
import json
import signal

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_tinygpt import InputError, train
from hf_tinygpt.training import loop
from hf_tinygpt.training.output.progress import Progress
from hf_tinygpt.training.plan.embedding_start import start_embeddings
from hf_tinygpt.training.step import precision
from hf_tinygpt.training.step.attention import suitable_attention
from hf_tinygpt.training.step.loss import leaner_loss, next_token_loss
from support import NO_DROPOUT, PRESETS, assert_same_weights, padded, random_ids, tiny_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("items", [None, torch.tensor(7)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_the_loss_and_its_gradient_are_those_of_transformers(items, dtype, tolerance):
    logits = (3 * torch.randn(3, 9, 61, generator=torch.Generator().manual_seed(0))).to(dtype).requires_grad_()
    targets = random_ids(3, 9).masked_fill(random_ids(3, 9, seed=2) < 20, -100)
    results = []
    for function in (next_token_loss, ForCausalLMLoss):
        loss = function(logits, None, 61, shift_labels=targets, num_items_in_batch=items)
        results.append((loss, *torch.autograd.grad(2 * loss, logits)))
    torch.testing.assert_close(*results, atol=tolerance / 10, rtol=10 * tolerance)


def test_a_very_unlikely_target_has_a_finite_loss_and_nan_stays_nan():
    logits, targets = torch.tensor([[[0.0, 500.0]]]), torch.tensor([[0]])
    assert next_token_loss(logits, shift_labels=targets).isfinite()
    assert next_token_loss(logits * torch.nan, shift_labels=targets).isnan()


@pytest.mark.parametrize("lead", [6.0, 9.0, 15.0])
def test_a_confident_target_keeps_its_loss_and_gradient_in_bfloat16(lead):
    logits, targets = torch.tensor([[[lead, 0.0, -1.0]]], dtype=torch.float64, requires_grad=True), torch.tensor([[0]])
    results = [
        (loss.double(), *torch.autograd.grad(loss, logits))
        for loss in (next_token_loss(logits.bfloat16(), shift_labels=targets), -logits.log_softmax(-1)[0, 0, 0])
    ]
    torch.testing.assert_close(*results, atol=0, rtol=0.02)


def models():
    torch.manual_seed(0)
    stock = GPT2Config(vocab_size=61, n_embd=24, n_head=4, n_layer=2, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    ours = [tiny_model(preset, **NO_DROPOUT) for preset in PRESETS]
    return [*ours, tiny_model(num_key_value_heads=2), tiny_model(qk_norm=True), GPT2LMHeadModel(stock)]


@pytest.mark.parametrize("model", models(), ids=[*PRESETS, "grouped", "qk_norm", "stock"])
@pytest.mark.parametrize("lengths", [(12, 12), (5, 12)])
def test_a_step_in_bfloat16_has_nearly_the_gradient_of_float32(model, lengths):
    ids, mask = padded([random_ids(length, seed=length + row) for row, length in enumerate(lengths)])
    targets = random_ids(2, 12, seed=9).masked_fill(mask == 0, -100)

    def gradient():
        loss = model(ids, attention_mask=mask, labels=targets, shift_labels=targets, use_cache=False).loss
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    expected, config = gradient(), copy.deepcopy(vars(model.config))
    with suitable_attention(model), leaner_loss(model), precision.autocast("bf16", CPU):
        found = gradient()
    assert 0 < (found - expected).norm() < 0.2 * expected.norm()
    assert vars(model.config) == config
    assert torch.equal(gradient(), expected)


@pytest.mark.parametrize("length", [1, 128, 129, 300])
def test_attention_in_blocks_has_the_gradient_of_the_fused_kernel(length):
    model, ids = tiny_model(max_position_embeddings=300), random_ids(2, length)

    def gradients():
        return torch.autograd.grad(model(ids, use_cache=False).logits.square().mean(), list(model.parameters()))

    expected = gradients()
    with suitable_attention(model):
        torch.testing.assert_close(gradients(), expected)


def test_bfloat16_is_chosen_only_where_it_is_fast_and_the_run_is_timed(monkeypatch):
    for facts, expected in (({}, "f32"), ({"avx512_f": True}, "f32"), ({"avx512_bf16": True}, "bf16")):
        monkeypatch.setattr(precision, "processor_facts", lambda facts=facts: facts)
        assert precision.choose_precision(None, CPU, timed=True) == expected
        assert precision.choose_precision(None, CPU, timed=False) == "f32"
        assert precision.choose_precision("bf16", CPU, timed=False) == "bf16"
    for native, expected in ((True, "bf16"), (False, "f32")):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation, native=native: native)
        assert precision.choose_precision(None, torch.device("cuda"), timed=False) == expected
    with pytest.raises(InputError, match="Use f32"):
        precision.choose_precision("bf16", torch.device("cuda"), timed=False)


def test_a_run_in_bfloat16_learns_as_well_repeats_and_saves_float32(book, tmp_path):
    options = {"steps": 60, "width": 32, "layers": 2, "context": 32, "device": "cpu", "quiet": True}
    plain, first = train(book, **options), train(book, out=tmp_path, precision="BF16", **options)
    assert first.metrics["loss"] == pytest.approx(plain.metrics["loss"], rel=0.03)
    assert first.metrics["loss"] != plain.metrics["loss"]
    assert "--precision bf16" in first.command
    assert_same_weights(first.model, train(book, precision="bf16", **options).model)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float32
    assert "hf_tinygpt_cpu" not in json.dumps(vars(first.model.config), default=str)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot trace the model, and trains it plainly")
def test_a_compiled_run_traces_once_and_matches_the_plain_one(book, monkeypatch, capsys):
    options, graphs, compile = (
        {"steps": 20, "width": 16, "layers": 1, "device": "cpu", "quiet": True},
        [],
        torch.compile,
    )
    plain = train(book, **options)
    monkeypatch.setattr(loop, "leaner_loss", contextlib.nullcontext)  # both as on a GPU
    monkeypatch.setattr(loop, "suitable_attention", contextlib.nullcontext)
    assert not loop.repays_compiling(CPU, 10**6, 10**9)
    monkeypatch.setattr(loop, "repays_compiling", lambda *given: True)
    monkeypatch.setattr(
        torch, "compile", lambda model: compile(model, backend=lambda graph, _: graphs.append(1) or graph)
    )
    assert train(book, **options).metrics["loss"] == pytest.approx(plain.metrics["loss"], rel=1e-3)
    assert len(graphs) == 1
    monkeypatch.setattr(torch, "compile", lambda model: compile(model, backend=lambda *given: 1 / 0))
    torch.compiler.reset()
    assert train(book, **options).metrics["loss"] == pytest.approx(plain.metrics["loss"], rel=1e-3)
    assert "training without compiled code" in capsys.readouterr().err


def test_a_run_goes_on_if_only_the_backward_pass_cannot_be_compiled(book, monkeypatch, capsys):
    def failing_backward(model):
        def forward(**inputs):
            output = model(**inputs)
            model.model.embed_tokens.weight.register_hook(fail_once)  # by then other gradients have been written
            return output

        return forward

    def fail_once(gradient):
        if errors:
            raise errors.pop()

    options, errors = {"steps": 5, "width": 16, "layers": 1, "device": "cpu"}, [RuntimeError("no compiler")]
    plain = train(book, **options)
    monkeypatch.setattr(loop, "repays_compiling", lambda *given: True)
    monkeypatch.setattr(torch, "compile", failing_backward)
    assert_same_weights(train(book, **options).model, plain.model)
    assert "training without compiled code" in capsys.readouterr().err


def test_a_run_resumes_in_float32_where_there_is_no_bfloat16(book, tmp_path, monkeypatch):
    options = {"out": tmp_path, "time": 3, "width": 8, "layers": 1, "max_characters": 1000, "device": "cpu"}
    monkeypatch.setattr(precision, "processor_facts", lambda: {"avx512_bf16": True})
    with monkeypatch.context() as patches:
        patches.setattr(Progress, "add", lambda *given: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train(book, **options)
    monkeypatch.setattr(precision, "processor_facts", dict)
    assert "--precision f32" in train(book, **options).command


@pytest.mark.parametrize(("preset", "steps"), [("modern", [16, 32]), ("lecture", [1, 1])])
def test_only_modern_models_move_their_window_in_steps(preset, steps, book, tmp_path):
    first = train(book, out=tmp_path, steps=1, preset=preset, context=64, quiet=True)
    second = train(book, steps=1, config=tmp_path / "config.json", context=128, quiet=True)
    assert [run.model.config.window_step for run in (first, second)] == steps


@pytest.mark.parametrize("length", [3000, 600_000])
def test_tokens_with_the_same_neighbours_start_close_together(length):
    # Tokens 0 to 9 and 10 to 19 take turns, and 20 to 29 never occur.
    ids = np.random.default_rng(0).integers(10, size=length) + 10 * (np.arange(length) % 2)
    torch.manual_seed(0)
    table = 0.1 * torch.randn(30, 16)
    start_embeddings(table, ids.astype(np.uint16), size=0.1)
    distances = torch.cdist(table, table)
    assert 0 < distances[:10, :10].max() < distances[:10, 10:20].min()
    assert len(table.unique(dim=0)) == 30
    assert 0.05 < table.std() < 0.1


@pytest.mark.parametrize("ids", [[3], [3] * 50, [1, 2]])
def test_any_text_gives_usable_embeddings(ids):
    table = torch.randn(5, 8)
    start_embeddings(table, np.array(ids), size=1)
    assert table.isfinite().all()
    assert len(table.unique(dim=0)) == 5
