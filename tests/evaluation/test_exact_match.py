import json

import pytest
import torch

import hf_tinygpt
from hf_tinygpt import Chat, evaluate, train
from support import prose, questions, sums


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    return train(texts=sums(20), out=tmp_path_factory.mktemp("adder"), steps=200, device="cpu", quiet=True)


def greedy_share(result, pairs):
    chat = Chat(result.model, tokenizer=result.tokenizer, temperature=0, max_new_tokens=30)
    return sum(chat.reply(prompt) == reply for prompt, reply in pairs) / len(pairs)


def test_it_is_the_share_of_replies_that_greedy_decoding_gets_right(adder, assistant):
    records = sums(25)[::7]
    share = evaluate(adder.out, texts=records).exact_match
    assert 0.1 < share < 0.9
    assert share == greedy_share(adder, [(each["prompt"], each["completion"]) for each in records])
    records = questions(40, seed=5)
    expected = greedy_share(assistant, [(each["instruction"], each["output"]) for each in records])
    assert evaluate(assistant.out, texts=records).exact_match == expected


@pytest.mark.parametrize(
    ("spelling", "right"), [(["k", "i", "n", "g"], True), (["k", "i", "n"], False), (["k", "i", "n", "g", "s"], False)]
)
def test_the_text_counts_and_not_its_tokens(spelling, right):
    """The model is made to spell its reply letter by letter, where the tokenizer has one token for it."""
    records = [{"prompt": f"Who is {number}?", "completion": "king"} for number in range(30)]
    result = train(texts=records, steps=1, device="cpu", quiet=True)
    model, tokenizer, seen = result.model, result.tokenizer, {}
    assert len(tokenizer.tokenize("king")) == 1
    chain = [
        tokenizer("Assistant:\n").input_ids[-1],
        *tokenizer.convert_tokens_to_ids(spelling),
        tokenizer.eos_token_id,
    ]
    table = torch.eye(len(tokenizer))
    following = torch.zeros(len(tokenizer), dtype=torch.long).index_put(
        (torch.tensor(chain[:-1]),), torch.tensor(chain[1:])
    )

    def note(module, arguments, keywords):
        kept = keywords.get("logits_to_keep", 0)
        seen["ids"] = keywords["input_ids"][kept] if torch.is_tensor(kept) else keywords["input_ids"][:, -kept:]

    model.register_forward_pre_hook(note, with_kwargs=True)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: table[following[seen["ids"]]].view_as(logits))
    assert evaluate(model, tokenizer=tokenizer, texts=records[:2]).exact_match == right


def test_it_is_reported_during_the_run_in_the_verdict_and_by_eval(adder, tinygpt, tmp_path):
    rows = [json.loads(line) for line in (adder.out / "_run" / "metrics.jsonl").read_text().splitlines()]
    checks = [row for row in rows if "validation_loss" in row]
    assert checks[0]["training_exact_match"] < 0.5 < checks[-1]["training_exact_match"]
    held_out = adder.metrics["exact_match"]
    assert next(row["exact_match"] for row in checks if row["step"] == adder.metrics["best_step"]) == held_out
    for text in (adder.summary(), str(adder.verdict()), str(hf_tinygpt.verdict(adder.out))):
        assert f"{held_out:.1%} exact match" in text

    (file := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, sums(12))))
    share = evaluate(adder.out, file).exact_match
    assert json.loads(tinygpt("eval", adder.out, file, "--json")[1])["exact_match"] == share
    assert f"{share:.2%} exact match" in tinygpt("eval", adder.out, file)[1]


def test_plain_text_and_long_replies_have_none(trained):
    assert "exact_match" not in trained.metrics
    assert evaluate(trained.out, texts=[prose(500)]).exact_match is None
    records = [{"prompt": str(seed), "completion": prose(100, seed)} for seed in range(30)]
    assert "exact_match" not in train(texts=records, steps=1, quiet=True).metrics


def test_a_task_is_learnt_with_the_defaults():
    """Rare words get no merges, so the model can work on their letters."""
    words = {
        "".join(map("bcdfghjklm".__getitem__, digits))
        for digits in torch.randint(10, (900, 4), generator=torch.Generator().manual_seed(0)).tolist()
    }
    result = train(texts=[{"prompt": word, "completion": word[::-1]} for word in sorted(words)], steps=150, quiet=True)
    assert result.metrics["exact_match"] > 0.95
    assert "It has learnt the task" in " ".join(str(result.verdict()).split())
