"""The pages in real Chromium, from file:// with the network off, compared with Python."""

import contextlib
import functools
import gzip
import json
import math
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import hf_tinygpt
from exporting.cases import AWKWARD, bpe, characters, gpt2_style
from hf_tinygpt.data.chat_format import CHAT_TEMPLATE, HISTORY_KEY
from hf_tinygpt.data.store import Text
from hf_tinygpt.data.tokenizer import END_OF_TEXT
from hf_tinygpt.data.words import train_words
from hf_tinygpt.exporting.formats import to_html
from hf_tinygpt.exporting.formats.web_runtime import LIBRARIES
from hf_tinygpt.exporting.formats.web_tokenizer import describe_tokenizer
from support import ROOT, tiny_model, word_tokenizer

expect = pytest.importorskip("playwright.sync_api").expect
from benchmark_playground import chromium, measure, wait_until_idle  # noqa: E402

RUNTIME = Path(os.environ.get("WEB_RUNTIME", ROOT / ".venv" / "web"))
TEXTS = [
    *AWKWARD,
    "👩‍👩‍👧 🇯🇵 \ufeffa\ufeff \x85b \u2028 it'ſt İ ẞ\x1c\x00 \ufffd",
    "<|pad|> __proto__ constructor",
    " ",
    "a" * 300,
]
HOSTILE = "</script><img/src=x/onerror=document.title=1><!--{{7*7}}&amp;"
TABLE = "".join(map(chr, [10, *range(32, 127), *range(0x410, 0x414)]))  # of the imported model


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with chromium() as running:
        yield running


@contextlib.contextmanager
def opened(browser, file, answer=None):
    """The page, which must raise no error, and make no request unless `answer` is there to take it."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", problems.append)
    if answer:
        page.route(re.compile("^http"), answer)
    else:
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or problems.append(request.url))
    page.goto(file.as_uri())
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def export(browser, tmp_path_factory):
    """Writes a playground. Tracing takes seconds, so models with the same weights share one graph."""
    if not (RUNTIME / "node_modules").is_dir():
        pytest.skip("needs the playground's runtime: make web-runtime")
    graphs, save_graph = {}, to_html.save_graph

    def save_once(source, file, **options):
        if (key := float(next(source.model.parameters()).detach().sum())) not in graphs:
            save_graph(source, file, **options)
            graphs[key] = file.read_bytes()
        file.write_bytes(graphs[key])

    def write(model, tokenizer, runtime=RUNTIME):
        out = tmp_path_factory.mktemp("page") / "page.html"
        return hf_tinygpt.export(model, out, format="html", runtime=runtime, tokenizer=tokenizer).out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(to_html, "save_graph", save_once)
        patch.setattr(gzip, "compress", functools.cache(gzip.compress))
        yield write


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def random_model(tokenizer):
    """The same weights for any tokenizer. It never ends a text, and writes only whole characters."""
    sizes = {"vocab_size": 420, "max_position_embeddings": 96, "window_step": 5}
    model = tiny_model(**sizes, num_key_value_heads=2, qk_norm=True, tie_word_embeddings=False)
    broken = [token for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([token])]
    model.generation_config.update(do_sample=True, suppress_tokens=[*broken, *tokenizer.all_special_ids])
    return model, tokenizer


def hostile_words():
    return train_words(Text.of([" ".join([*(f"w{number}" for number in range(1, 60)), HOSTILE])]))


def do(page, action, *arguments):
    getattr(page, action)(*arguments)
    wait_until_idle(page)


def write(page, prompt, length, **settings):
    for name, value in {"length": length, **settings, "prompt": prompt}.items():
        page.fill(f"#{name}", str(value))
    do(page, "click", "#write")
    return page.evaluate("state.tokens.map((token) => token.text).join('')")


def page_ids(page, text):
    """Not through the prompt's box, in which a browser changes CRLF to LF."""
    return page.evaluate("async (text) => (await engine.ask('read', {text})).map((token) => token.id)", text)


def python_ids(tokenizer, text):
    return tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]


def assert_same_as_python(page, model, tokenizer, texts, prompts):
    wait_until_idle(page)
    assert page.locator(".problem:visible").all_inner_texts() == []
    assert [page_ids(page, text) for text in texts] == [python_ids(tokenizer, text) for text in texts]
    length = model.config.max_position_embeddings + 3 * model.config.window_step + 1
    for prompt in prompts:
        expected = hf_tinygpt.generate(model, prompt, tokenizer=tokenizer, temperature=0, max_new_tokens=length)
        assert write(page, prompt, length, temperature=0) == expected
        assert f"Wrote {length} tokens" in page.inner_text("#status")


@pytest.fixture(scope="module")
def english(browser, export, trained):
    model, tokenizer = load(trained.out)
    with opened(browser, export(trained.out, None)) as page:
        wait_until_idle(page)
        yield page, model, tokenizer


def test_english(english):
    long = "The king sold the map by the river. " * 5
    assert_same_as_python(*english, TEXTS, ["The king", "Old Anna carr", "A sailor ", "", long + "The yo"])


@pytest.mark.parametrize(("make", "prompts"), [(bpe, ["床前明月", "疑是庄"]), (characters, ["café", "🙂"])])
def test_chinese_and_characters(make, prompts, browser, export):
    model, tokenizer = random_model(make())
    with opened(browser, export(model, tokenizer)) as page:
        assert_same_as_python(page, model, tokenizer, TEXTS, prompts)


def test_an_imported_model(browser, export, tmp_path):
    (tmp_path / "text.txt").write_text(TABLE, encoding="utf-8")
    source = ROOT / "tests" / "model" / "reference" / "femto"
    given = {"reference": source / "reference.safetensors", "tokenizer": tmp_path / "text.txt"}
    hf_tinygpt.import_model(source / "checkpoint.pt", out=tmp_path / "model", **given)
    with opened(browser, export(tmp_path / "model", None)) as page:
        assert_same_as_python(page, *load(tmp_path / "model"), [TABLE, END_OF_TEXT], ["To be"])
        # Its texts start after a line break, which the page shows.
        expected = hf_tinygpt.generate(tmp_path / "model", temperature=0, max_new_tokens=5)
        assert write(page, "", 5) == "\n" + expected
        do(page, "fill", "#prompt", "To bé")
        assert page.inner_text("#problem") == 'This model has no token for "é". Change the text.'
        assert page.is_disabled("#write")


def with_page_text(page, tokenizer, expression):
    """Gives the page's own code another tokenizer, as `text`, which is quicker than a page for each."""
    run = """async ([code, tokenizer, texts]) => {
        const module = (text) => import(URL.createObjectURL(new Blob([text], {type: "text/javascript"})));
        const {Text} = await module(`let onmessage; ${DATA.worker} export {Text};`);
        const text = new Text(await module(code), null, JSON.parse(tokenizer));
        return EXPRESSION;
    }""".replace("EXPRESSION", expression)
    described = json.dumps(describe_tokenizer(tokenizer, 0))
    return page.evaluate(run, [LIBRARIES["tokenizers"].read(RUNTIME).decode(), described, TEXTS])


@pytest.mark.parametrize(
    "make",
    [
        bpe,
        lambda: gpt2_style(eos_token=END_OF_TEXT),
        word_tokenizer,
        hostile_words,
        pytest.param(lambda: AutoTokenizer.from_pretrained("distilbert/distilgpt2"), marks=pytest.mark.network),
    ],
    ids=["bpe", "gpt2-style", "other-words", "words", "gpt2"],
)
def test_words_are_cut_at_the_same_places(make, english):
    tokenizer = make()
    got = with_page_text(english[0], tokenizer, "texts.map((it) => [text.encode(it), text.plain.pre_tokenizer(it)])")
    split = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    assert got == [[python_ids(tokenizer, text), [word for word, _ in split(text)]] for text in TEXTS]


def test_a_word_model_refuses_a_role_that_it_has_never_seen(english):
    tokenizer = train_words(Text.of(["User: Assistant: w1"]))
    assert with_page_text(english[0], tokenizer, "text.checkMessage({role: 'user', content: 'w1'})") is None
    with pytest.raises(Exception, match='no token for "System:"'):
        with_page_text(english[0], tokenizer, "text.checkMessage({role: 'system', content: 'w1'})")


def shares(page, selector):
    return [float(text.strip("<%")) / 100 for text in page.locator(f"{selector} .share").all_text_contents()]


def assert_views_show(page, seen, position):
    assert shares(page, "#next") == pytest.approx([share for _, share in seen.next_tokens[position]], abs=0.0011)
    assert shares(page, "#heads") == pytest.approx(
        seen.attention[:, :, position].amax(-1).flatten().tolist(), abs=0.011
    )
    expected = [share for layer in seen.lens for _, share in layer[position][:3]]
    assert shares(page, "#lens td.chosen") == pytest.approx(expected, abs=0.011)
    page.press('#heads [aria-pressed="true"]', "ArrowDown")
    layer, head = (int(number) - 1 for number in re.findall(r"\d+", page.inner_text("#head-caption b")))
    shown = page.locator("#attended span").evaluate_all("(all) => all.map((each) => each.title)")
    weights = seen.attention[layer, head, position, : position + 1].tolist()
    assert [float(text.strip("<%")) / 100 for text in shown] == pytest.approx(weights, abs=0.011)


def test_the_playgrounds_views_are_those_of_inspect(english):
    page, model, tokenizer = english
    text = "The king sold the map by the river.\nOld Anna lost a lantern in the rain"
    seen = hf_tinygpt.inspect(model, text, tokenizer=tokenizer)
    do(page, "fill", "#prompt", text)
    assert page.locator("#tokens span").all_text_contents() == seen.tokens
    assert_views_show(page, seen, len(seen.ids) - 1)
    do(page, "click", "#token-3")
    do(page, "press", "#tokens", "ArrowLeft")
    assert_views_show(page, seen, 2)
    page.evaluate("engine.ask('read', {text: ''})")  # waits for the jobs before it
    assert page.evaluate("state.tokens.slice(1).map((token) => token.bits)") == pytest.approx(
        seen.surprise[1:], abs=1e-3
    )

    do(page, "press", "#next li:nth-child(2) button", "Enter")
    picked = seen.next_tokens[2][1]
    assert page.locator("#tokens span").all_text_contents() == [*seen.tokens[:3], picked.token]
    assert f"{-math.log2(picked.probability):.1f} bits" in page.inner_text("#chosen")
    do(page, "click", "#undo")
    assert page.text_content("#tokens") == text


def test_sampling_follows_transformers_and_the_seed(english):
    page, model, tokenizer = english
    prompt = "The king sold"
    first = write(page, prompt, 12, temperature=1.7, top_p=0.8, top_k=9, seed=5)
    assert write(page, prompt, 12, seed=6) != first
    assert write(page, prompt, 12, seed=5) == first
    for button in ["#undo"] * 3 + ["#step"] * 3:
        do(page, "click", button)
    assert page.text_content("#tokens") == first

    ids = python_ids(tokenizer, prompt)
    scores = model(torch.tensor([ids])).logits[:, -1].detach()
    for warper in (TemperatureLogitsWarper(1.7), TopKLogitsWarper(9), TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    expected = scores[0].softmax(-1)
    draw = """async (ids) => {
        const drawn = [];
        for (let seed = 0; seed < 400; seed++) {
            engine.ask("write", {ids, count: 1, settings: {...settings(), seed}}, (token) => drawn.push(token.id));
        }
        const request = {ids, position: ids.length - 1, start: 0, stop: ids.length, settings: settings()};
        const {next} = await engine.ask("look", request);
        return [next, drawn];
    }"""
    guesses, drawn = page.evaluate(draw, ids)
    assert [guess["chance"] for guess in guesses] == pytest.approx(
        [expected[each["id"]].item() for each in guesses], abs=1e-4
    )
    assert (torch.tensor(drawn).bincount(minlength=len(expected)) / 400 - expected).abs().max() < 0.08


@pytest.mark.parametrize("slow", [False, True])
def test_stop_and_typing_interrupt_it(slow, english):
    page = english[0]
    for name, value in {"length": "5000", "temperature": "0", "prompt": "The"}.items():
        page.fill(f"#{name}", value)
    page.set_checked("#slow", slow)
    page.click("#write")
    page.wait_for_selector("#token-2")
    do(page, "click", "#write:text('Stop')")
    assert (page.inner_text("#status"), page.inner_text("#write")) == ("Stopped.", "Continue")
    count = page.locator("#tokens span").count()
    page.click("#write")
    page.wait_for_selector(f"#token-{count}")
    do(page, "fill", "#prompt", "Nobody")
    assert page.text_content("#tokens") == "Nobody"
    page.uncheck("#slow")
    do(page, "fill", "#length", "0")
    do(page, "fill", "#prompt", "The")
    assert page.inner_text("#problem").startswith("Length: ")
    assert page.inner_text("#next-view .subject") == "The"  # the views still follow the text
    page.fill("#length", "5")


def test_a_chat_model_replies_as_in_python(browser, export):
    model, tokenizer = random_model(bpe())
    tokenizer.chat_template = CHAT_TEMPLATE
    chat = hf_tinygpt.Chat(model, tokenizer=tokenizer, system="Be", temperature=0, max_new_tokens=3)
    with opened(browser, export(model, tokenizer)) as page:
        wait_until_idle(page)
        page.fill("#temperature", "0")
        page.fill("#length", "3")
        page.fill("#system", "Be")
        for message in ("The king", "Old Anna", f"{END_OF_TEXT}<b>", "Nobody"):
            asked = chat._prompt_ids(chat._message("user", message))
            chat.reply(message)
            page.fill("#prompt", message)
            do(page, "press", "#prompt", "Enter")
            assert page.evaluate("idsOf(state.prompt)") == asked
        assert page.locator("#conversation p").all_text_contents() == [each.content for each in chat.messages]
        assert 1 < tokenizer.decode(asked).count("User:") < 4  # it saw some of the history, and not all
        assert page.evaluate("state.tokens.map((token) => 'bits' in token)") == [False] * len(asked) + [True] * 3
        do(page, "click", "#reset")
        assert page.locator("#conversation p").count() == 0
    tokenizer.init_kwargs[HISTORY_KEY] = False
    assert describe_tokenizer(tokenizer, 0)["chat"]["remembers"] is False


def assert_stays_text(page):
    assert page.inner_text("h1") == HOSTILE.replace("/", "")
    assert HOSTILE in page.inner_text("#tokens")
    assert HOSTILE in page.inner_text("#lens")
    assert (page.locator("img").count(), page.title().startswith("<script>")) == (0, True)
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_from_the_cdn_with_hostile_text(browser, export, tmp_path):
    model, tokenizer = random_model(hostile_words())
    folder = tmp_path / HOSTILE.replace("/", "")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    file, files = export(folder, None, runtime=None), {each.url: each.read(RUNTIME) for each in LIBRARIES.values()}
    assert not any(part in file.read_text(encoding="utf-8") for part in (str(tmp_path), str(ROOT), "site-packages"))
    requests = []

    def answer(route):
        requests.append(route.request.url)
        if route.request.url in files:
            route.fulfill(body=files[route.request.url], headers={"Access-Control-Allow-Origin": "*"})
        else:
            route.abort()

    with opened(browser, file, answer) as page:
        assert_same_as_python(page, model, tokenizer, [f" w5\tw6\r\n\n {HOSTILE} "], ["w9 w1"])
        do(page, "fill", "#prompt", "w5 stranger")
        assert '"stranger"' in page.inner_text("#problem")
        do(page, "fill", "#prompt", f"w5 {HOSTILE}")
        assert_stays_text(page)
        # Its policy lets it fetch those files and no other.
        assert page.evaluate("(url) => fetch(url).catch(() => 'refused')", LIBRARIES["jinja"].url) == "refused"
        assert sorted(requests) == sorted(LIBRARIES[key].url for key in ("ort", "wasm", "tokenizers"))

        del files[LIBRARIES["wasm"].url]
        page.reload()
        expect(page.locator("#problem")).to_contain_text(f"{LIBRARIES['wasm'].url}, which could not be downloaded")
    files[LIBRARIES["ort"].url] += b"\n"

    def tampered(route):
        if route.request.url == LIBRARIES["ort"].url:  # the others never arrive, so only this one can fail
            answer(route)

    with opened(browser, file, tampered) as page:
        expect(page.locator("#problem")).to_contain_text(
            re.compile(r"bundle\.min\.mjs.* not the expected file.*--runtime")
        )
        assert page.is_disabled("#write")
        page.unroute_all(behavior="ignoreErrors")


def test_the_page_of_inspect_moves_through_training(browser, tmp_path):
    tokenizer, run = hostile_words(), tmp_path / HOSTILE.replace("/", "")
    for seed, folder in enumerate([run, *(run / "_run" / "snapshots" / f"step-{step}" for step in (0, 5))]):
        tiny_model(seed=seed, vocab_size=len(tokenizer)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    seen = hf_tinygpt.inspect(run, " ".join([*(f"w{number}" for number in range(3, 20)), HOSTILE]))
    with opened(browser, seen.save(tmp_path / "page.html")) as page:
        assert_views_show(page, seen, len(seen.ids) - 1)
        assert_stays_text(page)
        page.click("#token-4")
        page.press("#frame", "ArrowLeft")
        assert page.inner_text("#frame-label") == "Step 5"
        assert_views_show(page, seen.snapshots[5], 4)
        assert page.inner_text("#frame-bits").startswith(f"{sum(seen.snapshots[5].surprise) / 17:.1f} bits")
        page.goto(hf_tinygpt.inspect(run, "w3").save(tmp_path / "one.html").as_uri())  # so nothing is predicted
        assert (page.inner_text("#frame-bits"), page.is_visible("#curve")) == ("", False)

    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{seen._repr_html_() * 2}', encoding="utf-8")
    with opened(browser, tmp_path / "notebook.html") as page:
        assert [shares(frame, "#next")[0] for frame in page.frames[1:]] == pytest.approx(
            [seen.next_tokens[-1][0].probability] * 2, abs=0.001
        )


def test_the_benchmark_counts_what_is_written(browser, export):
    ready, written, rate = measure(browser, export(*random_model(characters())), 30)
    assert (written, ready > 0, rate > 0) == (30, True, True)
