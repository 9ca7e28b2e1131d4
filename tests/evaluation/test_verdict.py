import json
import random
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_tinygpt
from hf_tinygpt import InputError, train
from hf_tinygpt.data.read.demo import demo_text
from hf_tinygpt.evaluation.findings.baselines import measure_baselines
from hf_tinygpt.evaluation.findings.copying import CopyFinder
from hf_tinygpt.evaluation.record import Excerpts
from hf_tinygpt.evaluation.surprise import surprising_passage
from support import invented, prose

SMALL = demo_text()[:5000]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def overtrained(tmp_path_factory):
    return train(texts=[SMALL], out=tmp_path_factory.mktemp("overtrained"), steps=600, weight_decay=0, device="cpu")


def test_a_long_run_on_5_kb_is_called_overfitting_and_keeps_its_best_model(overtrained):
    rows = [json.loads(line) for line in (overtrained.out / "_run/metrics.jsonl").read_text().splitlines()]
    checks = {row["step"]: row["validation_loss"] for row in rows if "validation_loss" in row}
    assert overtrained.metrics["best_step"] == min(checks, key=checks.get) < 300
    assert overtrained.metrics["loss"] == pytest.approx(min(checks.values()))
    assert checks[600] > 1.2 * overtrained.metrics["loss"]
    assert overtrained.verdict().fit == "overfitting"
    assert "More text would help most; more time would gain little" in overtrained.verdict().findings["Fit"]


def test_a_long_budget_on_a_small_text_is_no_worse_than_a_short_one():
    short, long = (
        train(texts=[SMALL], steps=steps, width=64, device="cpu").metrics["bits_per_byte"] for steps in (150, 1000)
    )
    assert long < 1.02 * short


def test_a_short_run_is_called_under_trained(book):
    verdict = train(book, steps=5, device="cpu").verdict()
    assert (verdict.fit, verdict.copied_share, "more --time" in verdict.findings["Fit"]) == ("under-trained", 0, True)
    assert str(verdict).startswith("Verdict:   Worse than both a plain file compressor and a strong one")


def test_a_model_that_recites_is_called_a_copier(tmp_path):
    (held_out := tmp_path / "a.txt").write_text(SMALL[:1000])
    train(texts=[SMALL[:1500]], val=held_out, out=tmp_path / "run", steps=300, weight_decay=0, device="cpu")
    assert hf_tinygpt.verdict(tmp_path / "run").copied_share > 0.6


def test_eval_gives_the_verdict_on_other_text_with_or_without_the_runs_record(trained, tmp_path):
    other = [prose(3000, seed=8)]
    verdict = hf_tinygpt.verdict(trained.out, texts=other)
    assert verdict.score == hf_tinygpt.evaluate(trained.out, texts=other)
    assert verdict.score.bits_per_byte < verdict.compressor_bits_per_byte
    assert (verdict.fit, verdict.copied_share) == (trained.verdict().fit, trained.verdict().copied_share)
    shutil.copytree(trained.out, tmp_path / "bare", ignore=shutil.ignore_patterns("_run"))
    bare = hf_tinygpt.verdict(tmp_path / "bare", texts=other)
    assert (bare.fit, list(bare.findings)) == (None, ["Verdict"])
    assert bare.compressor_bits_per_byte > 1.5 * verdict.compressor_bits_per_byte
    with pytest.raises(InputError, match="no record of its run"):
        hf_tinygpt.verdict(tmp_path / "bare")


def test_the_compressors_are_charged_only_for_what_the_text_adds():
    noise = random.Random(0).randbytes(3000).hex()
    assert measure_baselines([noise], [])[:2] == pytest.approx([4.3, 4.3], rel=0.1)
    assert measure_baselines([noise], [random.Random(1).randbytes(30_000).hex()])[:2] == pytest.approx(
        [4.3, 4.3], rel=0.1
    )
    assert max(measure_baselines([noise], [noise])[:2]) < 0.15


def test_sums_get_a_sound_baseline_and_no_alarm():
    sums = [f"{a}+{b}={(a + b) % 97}" for a in range(97) for b in range(97)]
    verdict = train(texts=sums, steps=40, device="cpu").verdict()
    # Which sum comes next is 13.2 bits in 8.7 bytes, whatever else is known.
    assert 1.4 < verdict.strong_compressor_bits_per_byte < verdict.compressor_bits_per_byte < 3.5
    assert ("memorised" in str(verdict), verdict.held_out_copied_share) == (False, None)


def test_short_documents_that_any_good_model_repeats_raise_no_alarm():
    names = [a + b + c + d for a in "bdklmnrt" for b in "aeio" for c in "bdklmnrt" for d in "aeio"]
    result = train(texts=names, steps=60, device="cpu")
    verdict = result.verdict()
    assert verdict.copied_share > 0.6
    assert "Any good model would repeat" in verdict.findings["Copying"]
    assert not re.search("memorised|of the held-out", verdict.findings["Copying"])
    # Each is 10 bits, and with its end 5 bytes.
    assert verdict.compared_bits_per_byte == pytest.approx(2.1, abs=0.15)
    assert verdict.score.bits_per_byte == pytest.approx(2.6, abs=0.15)


def test_memorised_short_documents_raise_the_alarm(tmp_path):
    codes = [f"PIN {random.Random(seed).randrange(10**9):09}" for seed in range(12)]
    # Memorising lowers the loss on these, so the model that is kept is one that recites.
    (val := tmp_path / "val.json").write_text(json.dumps([code + " " for code in codes]))
    verdict = train(texts=codes, val=val, steps=120, width=64, weight_decay=0, device="cpu").verdict()
    assert verdict.findings["Copying"].startswith("It has memorised passages")


def test_each_compressor_is_named_with_whether_it_was_beaten(trained):
    verdict = trained.verdict()
    bits, plain, strong = (
        verdict.score.bits_per_byte,
        verdict.compressor_bits_per_byte,
        verdict.strong_compressor_bits_per_byte,
    )
    assert (verdict.compressor, verdict.strong_compressor, bits < strong < plain) == ("xz", "PPMd", True)
    assert verdict.findings["Verdict"].startswith("Better than both a plain file compressor and a strong one")
    assert f"xz needs {plain:.2f} and PPMd {strong:.2f}, having seen the training text" in verdict.findings["Verdict"]


def test_a_model_between_the_two_compressors_is_not_flattered(book):
    verdict = train(book, steps=15, context=32, width=128, device="cpu").verdict()
    assert verdict.strong_compressor_bits_per_byte < verdict.score.bits_per_byte < verdict.compressor_bits_per_byte
    assert "Better than a plain file compressor, but worse than a strong one" in verdict.findings["Verdict"]


def test_reposts_do_not_flatter_the_score():
    posts = [invented(12, seed) for seed in range(160)]
    result = train(texts=[*posts[:100], *(f"RT @x: {post}" for post in posts[:100])], steps=200, width=64, device="cpu")
    new = hf_tinygpt.evaluate(result.model, texts=posts[100:], tokenizer=result.tokenizer)
    assert result.metrics["bits_per_byte"] == pytest.approx(new.bits_per_byte, rel=0.1)


def test_text_that_was_trained_on_gets_no_verdict(overtrained):
    assert (
        hf_tinygpt.verdict(overtrained.out, texts=[SMALL]).findings["Verdict"].startswith("Unknown: the training text")
    )
    verdict = train(texts=[SMALL[:300] * 40], steps=5, device="cpu").verdict()
    assert (verdict.fit, verdict.findings["Verdict"][:7], verdict.findings["Fit"][:7]) == (None, "Unknown", "Unknown")


def test_runs_on_the_same_data_score_the_same_text_whatever_their_time(tmp_path, capsys):
    text = [invented(30_000)]
    assert (
        len({train(texts=text, **budget).metrics["bytes"] for budget in ({"time": 0.01}, {"time": 1}, {"steps": 2})})
        == 1
    )
    (val := tmp_path / "val.txt").write_text(invented(70_000, seed=1), encoding="utf-8")
    short, long = (train(texts=text, val=val, **budget) for budget in ({"time": 0.01}, {"steps": 2}))
    assert short.metrics["bytes"] == long.metrics["bytes"] == pytest.approx(200_000, rel=0.01)
    assert re.search(r"on 200.\d kB of the validation text \(4\d.\d%\)", short.summary())


def test_a_wide_gap_on_varied_text_is_not_called_overfitting_while_more_steps_help():
    settings = {"texts": [demo_text()[:60_000]], "layers": 1, "width": 96, "vocab_size": 700, "device": "cpu"}
    short, long = (train(steps=steps, **settings).verdict() for steps in (220, 440))
    assert long.score.bits_per_byte < 0.99 * short.score.bits_per_byte
    assert (short.fit != "overfitting", "still learning" in short.findings["Fit"]) == (True, True)


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "excerpts.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"[]", lambda data: data[: len(data) // 2], lambda data: data[: data.find(b"\n") + 1]]
)
def test_a_damaged_record_is_named_before_any_work(name, damage, trained, tmp_path):
    shutil.copytree(trained.out, tmp_path / "run")
    (file := tmp_path / "run" / "_run" / name).write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=re.escape(str(file))):
        hf_tinygpt.verdict(tmp_path / "run", tmp_path / "missing.txt")


@given(
    st.lists(st.text("ab🙂", min_size=1, max_size=30), min_size=1, max_size=5),
    st.text("ab🙂", max_size=30),
    st.integers(2, 6),
)
def test_copies_are_found_as_a_plain_search_finds_them(training, text, run):
    expected = np.full(len(text), text in training)
    for start in range(len(text) - run + 1):
        expected[start : start + run] |= any(text[start : start + run] in document for document in training)
    assert CopyFinder(training, run).copied(text).tolist() == expected.tolist()


def test_the_passage_is_the_text_and_its_bits_are_the_models(trained):
    text = "The king sold Zoë"
    pieces = surprising_passage(trained.model, trained.tokenizer, Excerpts([], 1, [text]), context=32)
    score = hf_tinygpt.evaluate(trained.model, texts=[text], tokenizer=trained.tokenizer)
    assert "".join(piece for piece, _ in pieces) == text
    assert sum(bits for _, bits in pieces) == pytest.approx(score.bits_per_byte * score.bytes, rel=1e-4)
    assert max(pieces, key=lambda piece: piece[1])[0] == "ë"


def test_the_report_is_built_on_request_and_has_every_part(overtrained, assistant, tmp_path):
    assert not (overtrained.out / "_run" / "report.html").exists()
    page = Page(overtrained.report())
    parts = [
        "Overfitting",
        "Step 16",
        "Step 256",
        "What surprises it",
        "--weight-decay",
        overtrained.sample.strip()[:20],
    ]
    assert [part for part in parts if part not in page.text] == []
    assert [value[:19] for name, value in page.attributes if name in ("src", "href")] == ["data:image/svg+xml;"]
    assert "Assistant:" in Page(assistant.report(tmp_path / "chat.html")).text
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(InputError, match="not one of our reports"):
        assistant.report(tmp_path / "mine.html")


@pytest.fixture(scope="module")
def hostile_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    markup = '</div><script>document.title="ran"</script><img src=x onerror=alert(1)>{{ 7*7 }}\x1b[31m' + "x" * 200
    (file := folder / "&lt;b&gt;.txt").write_text("".join(f"{line}{markup}\n" for line in prose(3000).splitlines()))
    return train(file, out=folder / "run", steps=70, device="cpu").report()


def test_text_in_the_report_stays_text(hostile_report):
    page = Page(hostile_report)
    assert "script" not in page.tags
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    assert [text in page.text for text in ("<script>", "{{ 7*7 }}", "&lt;b&gt;.txt", "\\x1b", "\x1b")] == [True] * 4 + [
        False
    ]


@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser_the_report_fits_its_width_and_shows_its_curves(width, hostile_report):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    measure = (
        "const d = this.contentDocument, e = d.documentElement;"
        "document.title = [e.scrollWidth - e.clientWidth, d.images.length, d.images[0].naturalWidth > 0, d.title]"
    )
    frame = hostile_report.with_name("frame.html")
    frame.write_text(f'<iframe src="report.html" width={width} height=600 onload="{measure}"></iframe>')
    quiet = [
        "--no-sandbox",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags = ["--headless", *quiet, "--allow-file-access-from-files", f"--user-data-dir={frame.parent / 'profile'}"]
    page = subprocess.run(
        [browser, *flags, "--dump-dom", frame.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert re.search("<title>(.*)</title>", page)[1] == "0,1,true,run: training report"
