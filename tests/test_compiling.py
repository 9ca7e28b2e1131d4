import contextlib
import copy
import dataclasses
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedConfig

from hf_tinygpt import InputError, TinyGPTConfig, compile_model
from hf_tinygpt.inference.fast import building, graphed, native
from hf_tinygpt.model import modeling_tinygpt
from support import padded, random_ids, run_python, tiny_model

needs_compiler = pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="needs a C++ compiler")
# Between them, every operation that the graph is rewritten for.
KINDS = {
    "modern": {"num_key_value_heads": 2, "window_step": 8, "num_hidden_layers": 1},
    "femto": {"num_hidden_layers": 1},
}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "compiled"
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(folder))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))
    return folder


@pytest.fixture
def native_steps(monkeypatch):
    lengths, logits = [], native.NativeStep.logits
    monkeypatch.setattr(
        native.NativeStep, "logits", lambda step, length: lengths.append(length) or logits(step, length)
    )
    return lengths


def sampled(model, ids, **settings):
    torch.manual_seed(0)
    return model.generate(ids, max_new_tokens=60, do_sample=True, **settings)


@needs_compiler
@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling for a CPU needs torch 2.13")
@pytest.mark.parametrize("preset", KINDS)
def test_compiled_tokens_are_the_plain_ones_and_the_code_is_reused(preset, cache, native_steps, monkeypatch, capsys):
    plain, prompt = tiny_model(preset, **KINDS[preset]), random_ids(1, 1)
    model = compile_model(copy.deepcopy(plain))
    assert capsys.readouterr().err.startswith("Compiling.")
    assert torch.equal(sampled(model, prompt), sampled(plain, prompt))
    assert set(native_steps) == set(range(2, 33))

    # Other weights, in a new process as far as the code can tell.
    native._load.cache_clear()
    plain = tiny_model(preset, seed=5, **KINDS[preset])
    model = copy.deepcopy(compile_model(copy.deepcopy(plain)))
    assert capsys.readouterr().err == ""
    for each in (plain, model):
        each.model.layers[0].mlp.up_proj.weight.data.neg_()
    native_steps.clear()
    assert torch.equal(sampled(model, prompt), sampled(plain, prompt))
    assert native_steps
    ids, mask = padded([random_ids(3), random_ids(7)])
    assert torch.equal(sampled(model, ids, attention_mask=mask), sampled(plain, ids, attention_mask=mask))

    # Neither a changed model nor a damaged file may run the old code.
    monkeypatch.setattr(building, "build", mock.Mock(side_effect=RuntimeError("built again")))
    for each in (plain, model):
        each.model.layers[0].self_attn.scaling = 3.0
    assert torch.equal(sampled(model, prompt), sampled(plain, prompt))
    assert "built again" in capsys.readouterr().err
    native._load.cache_clear()
    for file in cache.rglob("*.pt2"):
        file.write_bytes(file.read_bytes()[:9999])
    compile_model(tiny_model(preset, **KINDS[preset]))
    assert "built again" in capsys.readouterr().err


def test_models_that_differ_only_in_their_head_do_not_share_code(monkeypatch):
    monkeypatch.setattr(native, "_load", load := mock.Mock())
    for activation in (torch.nn.Tanh(), torch.nn.ReLU(), torch.nn.ReLU()):
        model = tiny_model()
        model.lm_head = torch.nn.Sequential(activation, model.lm_head)
        compile_model(model)
    assert len({call.args for call in load.call_args_list}) == 2


def test_every_config_field_is_in_the_cache_key(monkeypatch):
    monkeypatch.setattr(native, "_load", mock.Mock())
    step = native.NativeStep(tiny_model())
    ours, inherited = ({field.name for field in dataclasses.fields(kind)} for kind in (TinyGPTConfig, PreTrainedConfig))
    for name in ours - inherited:
        before = step._describe()
        vars(step.model.config)[name] = "changed"
        assert step._describe() != before, name


@needs_compiler
@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling for a CPU needs torch 2.13")
def test_an_attention_mask_is_refused_and_not_dropped(monkeypatch, capsys):
    forward, plain = modeling_tinygpt.TinyGPTAttention.forward, tiny_model(num_hidden_layers=1, vocab_size=62)
    masked = eval(  # as if the model's own file added a mask
        "lambda forward: lambda self, states, attention_mask, **rest: forward(self, states, torch.zeros(1, 1), **rest)",
        vars(modeling_tinygpt),
    )
    monkeypatch.setattr(modeling_tinygpt.TinyGPTAttention, "forward", masked(forward))
    assert compile_model(plain).compiled_step is None
    assert "no mask" in capsys.readouterr().err


def test_without_a_compiler_the_command_says_so_and_generates(trained, tinygpt, tmp_path):
    words = ["generate", str(trained.out), "--seed", "1", "--device", "cpu"]
    script = f"import sys; sys.stderr = sys.stdout; import hf_tinygpt.cli as c; c.main({[*words, '--compile']})"
    warning, text = run_python("-c", script, cwd=tmp_path, CXX="no-such-compiler").split("\n", 1)
    assert "no C++ compiler was found" in warning
    assert text == tinygpt(*words)[1]


def test_what_cannot_be_compiled_is_named(capsys):
    with pytest.raises(InputError, match="GPT2LMHeadModel"):
        compile_model(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1)))
    assert compile_model(tiny_model().bfloat16()).compiled_step is None
    assert "float32" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_cuda_graph_gives_the_plain_tokens():
    plain, (ids, mask) = tiny_model(**KINDS["modern"]).cuda(), padded([random_ids(3), random_ids(7)])
    model, ids, mask = compile_model(copy.deepcopy(plain)), ids.cuda(), mask.cuda()
    assert torch.equal(sampled(model, ids, attention_mask=mask), sampled(plain, ids, attention_mask=mask))
    assert model.compiled_step is not None


def test_the_step_for_a_gpu_traces_whole_and_is_right_when_its_graph_is_imitated(monkeypatch):
    traced, steps = torch.compile(graphed.next_logits, backend="eager", fullgraph=True), []
    stream = SimpleNamespace(wait_stream=lambda other: None)

    def remembered(*arguments):
        steps.append((arguments, result := traced(*arguments)))
        return result

    graph = SimpleNamespace(replay=lambda: steps[-1][1].copy_(traced(*steps[-1][0])))
    for name, value in {"Stream": stream, "current_stream": stream, "CUDAGraph": graph}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    for name in ("device", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch, "compile", lambda step: remembered)

    model, (ids, mask) = tiny_model(**KINDS["modern"]), padded([random_ids(3), random_ids(7)])
    expected = sampled(model, ids, attention_mask=mask)
    model.compiled_step = graphed.GraphedStep
    assert torch.equal(sampled(model, ids, attention_mask=mask), expected)
    assert len(steps) == graphed.WARM_UP_STEPS + 1
