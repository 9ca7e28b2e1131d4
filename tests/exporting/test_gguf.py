import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from torch.testing import assert_close

import hf_tinygpt
from exporting import cases
from exporting.cases import AWKWARD, TEXT, bare_characters, bpe, characters, gpt2_style, model_for
from hf_tinygpt import InputError
from hf_tinygpt.data.tokenizer import END_OF_TEXT, train_bpe
from hf_tinygpt.exporting.api import export
from hf_tinygpt.exporting.architectures import LLAMA_CPP
from support import PRESETS, prose, word_tokenizer

needs_llama_cpp = pytest.mark.skipif(
    not all(shutil.which(f"llama-{tool}") for tool in ("completion", "tokenize", "debug")),
    reason="needs llama.cpp's programs on the PATH",
)
EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
BPE = bpe()


def llama_cpp(*words, text=""):
    done = subprocess.run(
        list(map(str, words)),
        input=text.encode(),
        capture_output=True,
        env=os.environ | {"LLAMA_ARG_THREADS": "1"},
        timeout=60,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def their_ids(file, text):
    return json.loads(llama_cpp("llama-tokenize", "-m", file, "--stdin", "--ids", "--no-escape", text=text))


def their_last_logits(file, prompt):
    llama_cpp("llama-debug", "-m", file, "-p", prompt, "--save-logits", "--logits-output-dir", file.parent, *EXACT)
    return torch.from_numpy(np.fromfile(file.parent / f"llamacpp-{file.stem}.bin", np.float32))


def assert_the_printed_command_is_greedy_like_the_source(result, model, tokenizer):
    words = shlex.split(result.usage)
    text, count = words[words.index("-p") + 1], int(words[words.index("-n") + 1])
    prompt = tokenizer(text, return_tensors="pt")
    if tokenizer.chat_template:
        message = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(message, add_generation_prompt=True, return_tensors="pt")
    assert prompt["input_ids"].shape[1] + count == model.config.max_position_embeddings
    spare = list(range(len(tokenizer), model.config.vocab_size))
    suppressed = [*(model.generation_config.suppress_tokens or ()), *spare] or None
    ours = model.generate(prompt["input_ids"], do_sample=False, max_new_tokens=count, suppress_tokens=suppressed)
    expected = tokenizer.decode(ours[0], skip_special_tokens=True)
    for _ in range(40):  # on a busy machine, llama.cpp can exit before its logging thread has printed everything
        printed = llama_cpp(*words, "--temp", 0)
        endings = (expected + "\n\n", expected + " [end of text]\n\n\n")
        if printed in endings or not any(whole.startswith(printed) for whole in endings):
            break
    assert printed.removesuffix("\n\n").removesuffix(" [end of text]\n") == expected


def to_gguf(model, folder, tokenizer=BPE, **options):
    return export(model, Path(folder, "model.gguf"), format="gguf", tokenizer=tokenizer, **options)


@pytest.mark.parametrize("precision", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize("preset", PRESETS)
def test_each_cell_of_the_table(preset, precision, tmp_path):
    cell = cases.documented_cells(f"gguf` {precision}" if precision == "f32" else "gguf` f16, q8_0")[preset]
    model = model_for(BPE, preset)
    if cell.startswith("refused"):
        with pytest.raises(InputError, match=cell.split("`")[1] + r"=.*--format transformers or --format onnx"):
            to_gguf(model, tmp_path, precision=precision)
        assert not list(tmp_path.iterdir())
        return
    result = to_gguf(model, tmp_path, precision=precision)
    file = gguf.GGUFReader(result.out)
    assert file.fields["general.architecture"].contents() == cell
    assert {tensor.tensor_type.name for tensor in file.tensors if "ffn_up.weight" in tensor.name} == {precision.upper()}
    if precision == "f32":
        assert result.max_error < 1e-4
    else:
        assert 0 < result.check.divergence < 1e-2
        assert f"{result.check.agreement:.1%}" in result.summary()


@needs_llama_cpp
@pytest.mark.parametrize("preset", ["modern", "gpt2", "lecture", "lecture-tied"])
def test_llama_cpp_gives_the_same_greedy_tokens_across_the_window(preset, tmp_path):
    model = model_for(BPE, preset)
    assert_the_printed_command_is_greedy_like_the_source(to_gguf(model, tmp_path), model, BPE)


@needs_llama_cpp
@pytest.mark.parametrize("precision", ["f16", "q8_0"])
@pytest.mark.parametrize(("preset", "width"), [("modern", 32), ("gpt2", 32), ("modern", 24)])
def test_llama_cpp_runs_reduced_precision(preset, width, precision, tmp_path):
    model, prompt = model_for(BPE, preset, hidden_size=width), prose(60).strip()
    ours = model(torch.tensor([BPE.encode(prompt)])).logits[0, -1]
    theirs = their_last_logits(to_gguf(model, tmp_path, precision=precision).out, prompt)
    assert (theirs - ours).norm() < {"f16": 0.005, "q8_0": 0.08}[precision] * ours.norm()


@needs_llama_cpp
@pytest.mark.parametrize("architecture", LLAMA_CPP, ids=lambda each: each.name + "-mirrored" * each.mirrors_stream)
@settings(max_examples=6)
@given(st.data())
def test_each_graph_of_llama_cpp_holds_all_that_it_claims(architecture, data):
    model, prompt = model_for(BPE, **data.draw(cases.switches_for(architecture))), prose(60).strip()
    with tempfile.TemporaryDirectory() as folder:
        theirs = their_last_logits(to_gguf(model, folder).out, prompt)
    limit = 5e-3 if "gelu" in model.config.hidden_act else 1e-4  # it looks GELU up in a table of 16-bit numbers
    assert_close(theirs, model(torch.tensor([BPE.encode(prompt)])).logits[0, -1], atol=limit, rtol=0)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("overrides", "architecture"),
    [
        (cases.LLAMA | {"qk_norm": True, "head_dim": 16}, "qwen3"),
        (cases.LLAMA | {"partial_rotary_factor": 0.5}, "stablelm"),
        ({"partial_rotary_factor": 0.25}, "nemotron"),
        ({"position_embedding_type": "none"}, "nemotron"),
        ({"intermediate_size": 0, "position_embedding_type": "none", "hidden_act": "relu"}, "gpt2"),
    ],
)
def test_llama_cpp_holds_qk_norm_partly_rotary_positions_and_missing_parts(overrides, architecture, tmp_path):
    model, prompt = model_for(BPE, **overrides), prose(60).strip()
    file = to_gguf(model, tmp_path).out
    assert gguf.GGUFReader(file).fields["general.architecture"].contents() == architecture
    ours = model(torch.tensor([BPE.encode(prompt)])).logits[0, -1]
    assert_close(their_last_logits(file, prompt), ours, atol=1e-4, rtol=0)


@settings(max_examples=20)
@given(cases.any_switches)
def test_any_switches_are_written_exactly_or_refused_with_a_format_that_holds_them(switches):
    model = model_for(BPE, **switches)
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = to_gguf(model, folder)
        except InputError as error:
            advice = re.fullmatch(r"llama.cpp has no .* cannot hold \w+=.* Use --format (\w+).*", str(error))[1]
            if advice == "onnx":
                return
            result = export(model, folder, format=advice)
    assert result.max_error < 1e-4


def with_added_tokens(tokenizer):
    """As `train --base` extends one."""
    tokenizer.add_tokens([AddedToken(character, normalized=False) for character in "ë\\Z\t"])
    tokenizer.add_special_tokens({"eos_token": END_OF_TEXT})
    return tokenizer


def with_start_token():
    return gpt2_style(bos_token="<s>", eos_token=END_OF_TEXT, add_bos_token=True)


ASCII = prose(500) + "<|>\\x\t"
TOKENIZERS = {
    "bpe": (bpe, AWKWARD),
    "bpe without merges": (lambda: train_bpe([TEXT], 258), AWKWARD[:1]),
    "char": (characters, AWKWARD),
    "char without a space": (lambda: characters("anna\nmia\n"), AWKWARD),
    "extended char": (lambda: with_added_tokens(characters(prose(500))), AWKWARD),
    "gpt2": (lambda: gpt2_style(eos_token=END_OF_TEXT), AWKWARD),
    "gpt2 with a start token": (with_start_token, AWKWARD[:1]),
    "gpt2 without an end token": (gpt2_style, AWKWARD[:1]),
    "ascii table": (lambda: bare_characters(ASCII), [" \\x  a\t\n\n" + ASCII]),
    "chinese table": (lambda: bare_characters(AWKWARD[3] + "\n"), [f"  {AWKWARD[3]}\n"]),
    "extended table": (lambda: with_added_tokens(bare_characters(ASCII)), [f" Zë\\ \ta{END_OF_TEXT} a"]),
}


@needs_llama_cpp
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids_on_awkward_text(kind, tmp_path):
    make, texts = TOKENIZERS[kind]
    tokenizer, text = make(), "".join(texts)
    assert their_ids(to_gguf(model_for(tokenizer), tmp_path, tokenizer).out, text) == tokenizer.encode(text)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["ascii table", "chinese table"])
def test_a_table_of_characters_never_stops_early_or_draws_a_spare_row(kind, tmp_path):
    tokenizer = TOKENIZERS[kind][0]()
    model = model_for(tokenizer, "lecture", vocab_size=128)
    assert_the_printed_command_is_greedy_like_the_source(to_gguf(model, tmp_path, tokenizer), model, tokenizer)


@needs_llama_cpp
@pytest.mark.parametrize("run", ["trained", "assistant"])
def test_a_trained_tied_model_with_its_own_bpe_generates_and_chats(run, request, tmp_path):
    run = request.getfixturevalue(run)
    assert run.model.config.tie_word_embeddings
    assert_the_printed_command_is_greedy_like_the_source(to_gguf(run.out, tmp_path, None), run.model, run.tokenizer)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("corpus", "kind"), [("tinyshakespeare.txt", "bpe"), ("tang_poems_zh.txt", "bpe"), ("tang_poems_zh.txt", "char")]
)
def test_models_of_real_corpora_generate_in_llama_cpp(corpora, corpus, kind, tmp_path):
    text = (corpora / corpus).read_text(encoding="utf-8")
    sizes = {"context": 32, "layers": 1, "width": 32, "heads": 2, "batch_size": 4}
    run = hf_tinygpt.train(texts=[text[:30_000]], tokenizer=kind, steps=40, device="cpu", **sizes)
    result = to_gguf(run.model, tmp_path, run.tokenizer)
    assert their_ids(result.out, text[-20_000:]) == run.tokenizer.encode(text[-20_000:], verbose=False)
    assert_the_printed_command_is_greedy_like_the_source(result, run.model, run.tokenizer)
    assert result.usage.split(" -p ")[1].isascii() == text.isascii()


def test_the_file_has_the_sampling_settings_and_no_path(trained, tmp_path):
    result = to_gguf(trained.out, tmp_path, None)
    fields = {name: field.contents() for name, field in gguf.GGUFReader(result.out).fields.items()}
    sampling = [fields[f"general.sampling.{name}"] for name in ("temp", "top_k", "top_p", "min_p")]
    assert sampling == pytest.approx([trained.model.generation_config.temperature, 0, 1, 0])
    assert "Bits per byte" in fields["general.description"]
    assert str(tmp_path.parent).encode() not in result.out.read_bytes()


def lowercasing():
    tokenizer = bpe()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: None, "has no tokenizer"),
        (word_tokenizer, "a WordLevel tokenizer"),
        (lowercasing, "Lowercase normalizer"),
        (lambda: bare_characters("a ▁"), "takes for a space"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_differently_is_refused(make, reason, tmp_path):
    with pytest.raises(InputError, match=f"{reason}.*--format transformers"):
        to_gguf(model_for(BPE), tmp_path, make())


@pytest.mark.parametrize("precision", ["f16", "q8_0"])
def test_weights_that_overflow_the_precision_are_refused(precision, tmp_path):
    model = model_for(BPE)
    model.model.layers[0].mlp.up_proj.weight.data *= 2.0**26
    model.model.layers[0].mlp.down_proj.weight.data /= 2.0**52
    with pytest.raises(InputError, match="Use --precision f32"):
        to_gguf(model, tmp_path, precision=precision)
    assert to_gguf(model, tmp_path).max_error < 1e-4
