import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import hf_tinygpt
from hf_tinygpt import InputError, train
from hf_tinygpt.data import store
from hf_tinygpt.data.encoding import encode_documents
from hf_tinygpt.data.store import Text
from hf_tinygpt.data.words import MARKERS, symbols_of, train_words

MOVES = ["e4", "e4+", "Nf3", "O-O", "O-O-O", "Qxd8#", "1.", "½-½", "##", "n't", ".", "♞f6"]
QUICK = {"tokenizer": "word", "steps": 3, "width": 16, "device": "cpu", "quiet": True}


def games(count, seed=0):
    draw = random.Random(seed)
    return "".join(" ".join(draw.choices(MOVES, k=30)) + "\n" for _ in range(count))


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    return train(texts=[games(600)], out=tmp_path_factory.mktemp("player"), max_characters=50_000, **QUICK)


def test_each_symbol_is_one_token_and_no_sample_or_split_cuts_one(player):
    tokenizer, text = AutoTokenizer.from_pretrained(player.out), games(400, seed=1)
    assert set(tokenizer.get_vocab()) == {*MOVES, "\n", *MARKERS}
    assert tokenizer.tokenize(" e4+\t O-O \r\nNf3") == ["e4+", "O-O", "\n", "Nf3"]
    assert tokenizer.decode(encode_documents(tokenizer, [text]).ids[1:-1]) == text
    assert player.verdict().fit
    assert player.report().is_file()


def test_it_continues_with_whole_symbols(player):
    text = hf_tinygpt.generate(player.out, "1. e4 ", max_new_tokens=60, temperature=3, seed=0)
    assert text.split()[:2] == ["1.", "e4"]
    assert (set(text.split()) <= set(MOVES), "  " in text) == (True, False)
    assert hf_tinygpt.logprobs(player.out, ["1. e4\nNf3"])[0].tokens == ["1.", " e4", "\n", "Nf3"]


@pytest.mark.parametrize("symbol", ["Zz9", "e4e4", "<|endoftext|>"])
def test_an_unknown_symbol_is_named(symbol, player):
    for use in (
        lambda text: hf_tinygpt.generate(player.out, text),
        lambda text: hf_tinygpt.logprobs(player.out, [text]),
        lambda text: hf_tinygpt.evaluate(player.out, texts=[games(2000) + text + "\n" + games(2000)]),
    ):
        with pytest.raises(InputError, match=f"no token for '{symbol.replace('|', '.')}'"):
            use(f"e4 {symbol} Nf3")
    assert player.tokenizer.decode(player.tokenizer("e4 Zz9").input_ids) == "e4 <|unknown|>"


def test_fine_tuning_adds_new_symbols(player, tmp_path):
    train(texts=[games(20).replace("Nf3", "Nf")], base=player.out, out=tmp_path, steps=2, quiet=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.get_vocab() == player.tokenizer.get_vocab() | {"Nf": len(player.tokenizer)}
    assert tokenizer.tokenize("Nf Nf3") == ["Nf", "Nf3"]


def test_replies_and_symbols_that_only_the_validation_text_has(tmp_path):
    (held_out := tmp_path / "val.jsonl").write_text(json.dumps({"prompt": "40 + 1", "completion": "41"}))
    records = [{"prompt": f"{a} + {b}", "completion": str(a + b)} for a in range(9) for b in range(9)]
    result = train(texts=records, val=held_out, **QUICK)
    assert "41" in result.tokenizer.get_vocab()
    with pytest.raises(InputError, match="no token for 'System:'"):
        hf_tinygpt.Chat(result.model, tokenizer=result.tokenizer, system="1").reply("1 + 1")


def test_formats_that_cannot_hold_it_say_so(player, tmp_path):
    pytest.importorskip("gguf")
    with pytest.raises(InputError, match=r"llama\.cpp"):
        hf_tinygpt.export(player.out, tmp_path / "model.gguf", format="gguf")
    assert hf_tinygpt.export(player.out, tmp_path / "stock", format="transformers").max_error < 1e-4
    assert AutoTokenizer.from_pretrained(tmp_path / "stock").tokenize("e4+ e4") == ["e4+", "e4"]


@pytest.mark.parametrize(("extra", "message"), [("x" * 300, "over 256 bytes"), ("<|endoftext|>", "--separator")])
def test_unsuitable_text_is_refused(extra, message):
    with pytest.raises(InputError, match=message):
        train(texts=[f"{games(20)}{extra} {games(20, seed=1)}"], **QUICK)


@given(st.lists(st.text("ab é\n\t\u2003😀", max_size=30), min_size=1, max_size=4))
def test_the_vocabulary_has_every_symbol_however_the_text_is_stored(documents):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "BLOCK_BYTES", 7)
        symbols, tokenizer = symbols_of(Text.of(documents)), train_words(Text.of(documents))
    assert {token for document in documents for token in tokenizer.tokenize(document)} == symbols
