"""`inspect`, and what an html export refuses. test_pages.py opens the pages in a browser."""

import copy
import html
import json
import math
import re
import shutil

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import hf_tinygpt
from exporting.cases import bare_characters, bpe, characters, gpt2_style, model_for
from hf_tinygpt import InputError, TinyGPTModel
from hf_tinygpt.data.chat_format import CHAT_TEMPLATE
from hf_tinygpt.data.tokenizer import END_OF_TEXT
from hf_tinygpt.exporting.formats.web_runtime import REQUIREMENTS
from hf_tinygpt.inspecting import result
from support import PRESETS, ROOT, TINY, randomize, tiny_model, word_tokenizer

WORDS, IDS = "w5 w9 w33 w5 w9", [5, 9, 33, 5, 9]
SWITCHES = [
    {"norm_placement": "post"},
    {"final_norm": False},
    {"intermediate_size": 0},
    {"num_key_value_heads": 2, "qk_norm": True, "partial_rotary_factor": 0.7},
    {"norm_type": "none", "position_embedding_type": "none"},
]


def stock(kind, **fields):
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 1)
    return randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY | ids | fields)))


def inspect_words(model, text=WORDS, **options):
    return hf_tinygpt.inspect(model, text, tokenizer=word_tokenizer(), **options)


def assert_predicts(rows, logits):
    expected = logits.softmax(-1).topk(10)
    torch.testing.assert_close(torch.tensor([[share for _, share in row] for row in rows]), expected.values)
    names = [word_tokenizer().convert_ids_to_tokens(row) for row in expected.indices.tolist()]
    assert [[token.strip() for token, _ in row] for row in rows] == names


@pytest.mark.parametrize("case", [*PRESETS, *SWITCHES, "stock gpt2", "stock llama"], ids=str)
@torch.no_grad()
def test_it_gives_what_the_forward_computes(case):
    if isinstance(case, dict):
        model = tiny_model(**case)
    elif case in PRESETS:
        model = tiny_model(case)
    else:
        model = stock(case.split()[1], intermediate_size=32, num_key_value_heads=2)
    seen, ids = inspect_words(model), torch.tensor([IDS])

    model.set_attn_implementation("eager")
    output = model(ids, output_attentions=True)
    assert (seen.ids, seen.tokens) == (IDS, ["w5", " w9", " w33", " w5", " w9"])
    torch.testing.assert_close(seen.attention, torch.cat(output.attentions))
    assert seen.attention.shape == (2, 4, 5, 5)
    assert_predicts(seen.next_tokens, output.logits[0])
    assert (len(seen.lens), seen.lens[-1]) == (2, seen.next_tokens)
    # The first layer's lens is what the model gives without its second layer.
    del getattr(model.base_model, "layers", getattr(model.base_model, "h", None))[1]
    assert_predicts(seen.lens[0], model(ids, use_cache=False).logits[0])


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (bpe, f"“I am” 庄 é\r\n{END_OF_TEXT}"),
        (characters, "café 🙂"),
        (lambda: gpt2_style(eos_token=END_OF_TEXT), "“I am” 床"),
        (lambda: bare_characters("a tale\n"), "a late\n"),
    ],
)
def test_tokens_and_surprise_are_those_of_logprobs(make, text):
    tokenizer = make()
    model = model_for(tokenizer, max_position_embeddings=64, vocab_size=len(tokenizer) + 2)
    start = tokenizer.eos_token is not None
    seen = hf_tinygpt.inspect(model, text, tokenizer=tokenizer, top=100, start_token=start)
    [scored] = hf_tinygpt.logprobs(model, [text], tokenizer=tokenizer)
    assert seen.tokens == [END_OF_TEXT] * start + scored.tokens
    assert "".join(seen.tokens[start:]) == text
    predicted = scored.logprobs if start else scored.logprobs[1:]
    assert seen.surprise == pytest.approx([0, *(-each / math.log(2) for each in predicted)], abs=1e-4)
    guessed = {token for layer in seen.lens for row in layer for token, _ in row}
    assert all(guessed)
    assert not re.search("[ĠĊâĢľ\ufffd]|<0x", "".join([*guessed, *seen.names]))


def test_part_of_a_character_is_named_by_its_bytes():
    for tokenizer in (bpe(), characters()):
        seen = hf_tinygpt.inspect(model_for(tokenizer), "🙂", tokenizer=tokenizer)
        assert (seen.tokens, seen.names) == (["", "", "", "🙂"], [r"\xf0", r"\x9f", r"\x99", r"\x82"])


def test_it_sees_what_generate_sees(trained):
    seen = hf_tinygpt.inspect(trained.out, "The king")
    written = hf_tinygpt.generate(trained.out, "The king", temperature=0, max_new_tokens=1, no_healing=True)
    assert "".join(seen.tokens) + seen.next_tokens[-1][0].token == written


def test_chat_puts_the_text_in_the_template_and_scores_only_the_reply(capsys):
    tokenizer = bpe()
    tokenizer.chat_template = CHAT_TEMPLATE
    model = model_for(tokenizer, max_position_embeddings=64)
    asked = hf_tinygpt.inspect(model, "Hi", tokenizer=tokenizer, chat=True)
    assert "".join(asked.tokens) == f"{END_OF_TEXT}User:\nHi\nAssistant:\n"
    assert (asked.given, any(asked.surprise), "bits" in asked.summary()) == (len(asked.ids), False, False)

    seen = hf_tinygpt.inspect(model, "Hi", tokenizer=tokenizer, chat=True, reply="4 6")
    assert (seen.given, "".join(seen.tokens[seen.given :])) == (asked.given, "4 6")
    ids = torch.tensor([seen.ids])
    loss = model(ids, labels=ids.where(torch.arange(len(seen.ids)) >= seen.given, -100)).loss.item()
    assert sum(seen.surprise) / (len(seen.ids) - seen.given) == pytest.approx(loss / math.log(2), abs=1e-4)

    assert "--chat" not in capsys.readouterr().err
    hf_tinygpt.inspect(model, "Hi", tokenizer=tokenizer)
    assert "add --chat" in capsys.readouterr().err


@pytest.mark.parametrize("make", [lambda: tiny_model("gpt2"), lambda: stock("gpt2")], ids=["ours", "stock"])
def test_the_model_is_left_as_it_was(make):
    def state():
        modules = [(each.training, len(each._forward_hooks), sorted(vars(each))) for each in model.modules()]
        return modules, model.config._attn_implementation, model.config.to_dict(), torch.get_rng_state().tolist()

    model = make().train()
    model.get_input_embeddings().eval()
    before, first = state(), inspect_words(model)
    assert state() == before
    assert first.surprise == inspect_words(model.eval()).surprise  # there was no dropout


def test_adapters_and_the_users_hooks_take_effect():
    model = tiny_model(tie_word_embeddings=False)
    plain = inspect_words(model)
    adapted = get_peft_model(
        copy.deepcopy(model), LoraConfig(target_modules=["qkv_proj", "lm_head"], init_lora_weights=False)
    )
    seen, merged = inspect_words(adapted), inspect_words(copy.deepcopy(adapted).merge_and_unload())
    torch.testing.assert_close(seen.attention, merged.attention, atol=1e-4, rtol=0)
    assert not torch.allclose(seen.attention, plain.attention, atol=1e-2)

    model.model.layers[1].register_forward_hook(lambda module, inputs, output: inputs[0])  # skips that layer
    assert [row[0].token for row in inspect_words(model).next_tokens] == [row[0].token for row in plain.lens[0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: inspect_words(tiny_model(), "w5 " * 33), "33 tokens, counting any start token, and .* window is 32"),
        (lambda: inspect_words(tiny_model(max_position_embeddings=4096), "w5 " * 2049), "inspect takes 2,048"),
        (lambda: hf_tinygpt.inspect(tiny_model(), "", tokenizer=bare_characters("ab")), "The text is empty"),
        (lambda: inspect_words(tiny_model(), ["w5"]), "must be one string"),
        (lambda: inspect_words(tiny_model(), "w5 stranger"), "drops or alters|stranger"),
        (lambda: inspect_words(tiny_model(), chat=True), "no chat template"),
        (lambda: inspect_words(tiny_model(), reply="w5"), "Add --chat"),
        (lambda: inspect_words(tiny_model(), top=0), "--top is 0"),
        (lambda: inspect_words(tiny_model(model_class=TinyGPTModel)), "predicts the next token"),
        (
            lambda: inspect_words(stock("granite", intermediate_size=8, logits_scaling=8.0)),
            "cannot follow this Granite",
        ),
        (
            lambda: inspect_words(
                get_peft_model(stock("gpt2"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
            ),
            "virtual tokens",
        ),
    ],
)
def test_what_it_cannot_show_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def frames_of(page):
    return json.loads(re.search('<script id="data"[^>]*>([^<]*)', page)[1])["frames"]


def test_the_command_prints_bars_and_writes_a_page(tinygpt, trained, tmp_path):
    out = tmp_path / "new" / "page.html"
    for _ in range(2):  # it replaces its own page
        code, printed, _ = tinygpt("inspect", trained.out, "--prompt", "The\x1b[2J king", "--top", 3, "--out", out)
        assert code == 0
    bars = printed.split('After " king":\n')[1].splitlines()
    best = hf_tinygpt.inspect(trained.out, "The\x1b[2J king").next_tokens[-1][0]
    assert (len(bars), "\x1b" in printed, '"\\x1b"' in printed) == (3, False, True)
    assert re.fullmatch(f'"{best.token}" +{best.probability:.1%} [█-▏]+', bars[0])
    assert str(trained.out.parent) not in out.read_text(encoding="utf-8")

    (mine := tmp_path / "mine.html").write_text("<p>mine")
    for name, message in ((mine, "not a page that inspect wrote"), (tmp_path / "page.txt", "must end in .html")):
        code, printed, error = tinygpt("inspect", trained.out, "--prompt", "The", "--out", name)
        assert (code, printed, message in error) == (1, "", True)
    assert mine.read_text() == "<p>mine"


def test_snapshots_come_in_order_and_are_thinned_to_fit(tmp_path, monkeypatch, capsys):
    def save(folder, seed):
        tiny_model(seed=seed).save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)

    save(tmp_path, 0)
    for step in (100, 20, 0):
        save(tmp_path / "_run" / "snapshots" / f"step-{step}", step + 1)
    (tmp_path / "_run" / "snapshots" / "step-7.partial").mkdir()
    seen = hf_tinygpt.inspect(tmp_path, WORDS)
    assert list(seen.snapshots) == [0, 20, 100]
    assert seen.snapshots[20].surprise == inspect_words(tiny_model(seed=21)).surprise

    def labels():
        page = html.unescape(re.search('srcdoc="([^"]*)"', seen._repr_html_())[1])
        return [frame["label"] for frame in frames_of(page)]

    assert labels() == ["Step 0", "Step 20", "Step 100", "Final model"]
    monkeypatch.setattr(result, "MOST_SNAPSHOTS", 2)
    assert labels() == ["Step 0", "Step 100", "Final model"]
    shutil.rmtree(tmp_path / "_run" / "snapshots" / "step-0")
    assert labels() == ["Step 100", "Final model"]
    assert re.search("room for 2 of the run's 3 snapshots.*leaves out step 0", capsys.readouterr().err, re.DOTALL)

    monkeypatch.setattr(result, "LARGEST_PAGE", 1000)
    monkeypatch.setattr(result, "LARGEST_IN_NOTEBOOK", 1000)
    assert "too long to draw in a notebook" in seen._repr_html_()
    with pytest.raises(InputError, match=r"the limit is 1\.0 kB"):
        seen.save(tmp_path / "page.html")


def test_an_export_that_cannot_be_a_page_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    from hf_tinygpt.exporting.formats import to_html

    def refusal(out="page.html", **options):
        with pytest.raises(InputError) as error:
            hf_tinygpt.export(
                tiny_model(), tmp_path / out, **{"format": "html", "tokenizer": word_tokenizer()} | options
            )
        return str(error.value)

    assert "must end in .html" in refusal("page")
    assert "--runtime is for --format html" in refusal(format="onnx", runtime=tmp_path)
    assert "needs a tokenizer" in refusal(tokenizer=None)
    assert re.search('has no onnxruntime-web.*npm install .* "?onnxruntime-web@', refusal(runtime=tmp_path), re.DOTALL)
    other = tmp_path / "node_modules" / "onnxruntime-web" / to_html.LIBRARIES["ort"].file
    other.parent.mkdir(parents=True)
    other.write_text("// another version")
    assert "is not the file of onnxruntime-web" in refusal(runtime=tmp_path / "node_modules")
    inspect_words(tiny_model()).save(tmp_path / "seen.html")
    assert "no export of ours wrote" in refusal("seen.html", overwrite=True)
    monkeypatch.setattr(to_html, "LARGEST_WEIGHTS", 1000)
    assert "a page holds 1.0 kB" in refusal()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["node_modules", "seen.html"]


@pytest.mark.network
def test_a_real_gpt2():
    seen = hf_tinygpt.inspect("distilbert/distilgpt2", "“I am the President of the United")
    assert seen.tokens[:4] == ["", "“", "I", " am"]
    assert (seen.next_tokens[-1][0].token, seen.attention.shape) == (" States", (6, 12, 9, 9))


def test_the_manual_names_the_pinned_runtime():
    assert " ".join(REQUIREMENTS) in (ROOT / "docs" / "playground.md").read_text(encoding="utf-8")
