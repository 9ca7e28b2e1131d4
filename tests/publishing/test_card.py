import hashlib
import os
import re
import shutil

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import hf_tinygpt
from hf_tinygpt.publishing.card import literal
from support import prose


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def test_it_states_the_run_and_nothing_private(trained, book):
    card = card_of(trained.out)
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["hf_tinygpt", "custom_code"],
    }
    facts = [
        f"{trained.metrics['parameters']:,} parameters",
        f"{trained.metrics['bits_per_byte']:.3f}",
        "60,000 bytes",
        hashlib.sha256(book.read_bytes()).hexdigest(),
        f"tinygpt train book.txt --out {trained.out.name} --steps 120",
        f"hf_tinygpt {hf_tinygpt.__version__}",
    ]
    assert [fact for fact in facts if fact not in card.text] == []
    assert book.parent.parent.name not in card.content
    assert not [line for line in book.read_text().splitlines() if line[:20] in card.content]


def test_its_example_runs(trained, assistant, monkeypatch, capsys):
    for run in (trained, assistant):
        monkeypatch.chdir(run.out.parent)
        exec(re.search(r"```python\n(.*?)```", card_of(run.out).text, re.DOTALL)[1], {})
        assert capsys.readouterr().out.strip()


def test_every_path_is_cut_to_its_base_name(trained, book, tmp_path):
    (switches := tmp_path / "switches.json").write_text('{"mlp_bias": true}')
    (other := tmp_path / "other.txt").write_text(prose(2000, seed=5))
    hf_tinygpt.train(book, out=tmp_path / "a", val=other, config=switches, tokenizer=trained.out, steps=2)
    hf_tinygpt.train(texts=[prose(2000)], out=tmp_path / "b", base=trained.out, steps=2, license="MIT")
    for name in "ab":
        assert tmp_path.parent.name not in card_of(tmp_path / name).content
    assert (card_of(tmp_path / "b").data.license, card_of(tmp_path / "b").data.base_model) == ("mit", None)
    assert "before fine-tuning" in card_of(tmp_path / "b").text


def test_a_base_from_the_hub_is_credited(hub, trained, book, tmp_path):
    hf_tinygpt.push(trained.out, "you/base")
    hf_tinygpt.train(book, out=tmp_path, base="you/base", steps=2)
    assert card_of(tmp_path).data.base_model == "you/base"


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids these names")
def test_names_stay_text(book, tmp_path):
    name = "``` <img src=x> [a](b)\n---\n# {{ 7*7 }} *b*\x1b"
    shutil.copy(book, tmp_path / f"{name}.txt")
    hf_tinygpt.train(tmp_path / f"{name}.txt", out=tmp_path / name, steps=2)
    card = card_of(tmp_path / name)
    html = MarkdownIt().render(card.text)
    assert set(re.findall(r"<(\w+)", html)) == {"h1", "h2", "p", "ul", "li", "pre", "code"}
    assert (html.count("<h1"), "\x1b" in html, card.data.library_name) == (1, False, "transformers")


@given(st.text("`*<>[]\\&a |", min_size=1).filter(lambda text: text == text.strip()))
def test_any_name_is_one_code_span(name):
    [paragraph] = MarkdownIt().parseInline(literal(name))
    assert [(token.type, token.content) for token in paragraph.children] == [("code_inline", name)]


def test_a_readme_of_the_users_is_never_replaced(book, tmp_path, capsys):
    options = {"out": tmp_path, "steps": 2, "overwrite": True}
    hf_tinygpt.train(book, **options)
    hf_tinygpt.train(book, **options, license="mit")
    assert card_of(tmp_path).data.license == "mit"
    (tmp_path / "README.md").write_text(edited := card_of(tmp_path).content + "My notes.")
    hf_tinygpt.train(book, **options)
    assert (tmp_path / "README.md").read_text() == edited
    assert card_of(tmp_path / "_run").data.license is None
    assert "was left as it is" in capsys.readouterr().err


def test_overwriting_leaves_none_of_the_earlier_model(assistant, book, tmp_path):
    shutil.copytree(assistant.out, tmp_path / "run")
    hf_tinygpt.train(book, out=tmp_path / "run", overwrite=True, steps=2)
    assert not (tmp_path / "run" / "chat_template.jinja").exists()
