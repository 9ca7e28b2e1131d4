"""Time the playground in Chromium, from file:// with no network: seconds until it is ready, and tokens a second.

It needs Playwright, Chromium on the PATH, and the folder that `make web-runtime` fills.
"""

import argparse
import contextlib
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from playwright.sync_api import Browser, Page, expect, sync_playwright

from benchmark_export import byte_pair_tokenizer
from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from hf_tinygpt.exporting.api import export
from hf_tinygpt.runtime.terminal import format_size

# As `train` makes them. With no end token, it writes as many tokens as are asked for.
SIZES = {"vocab_size": 1664, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2}
WINDOW = {"max_position_embeddings": 512, "window_step": 128}
# The page's own clock starts when the browser begins to open it.
NOTE_TIMES = """
window.times = [];
new MutationObserver(() => times.push(performance.now()))
    .observe(document, {subtree: true, attributeFilter: ["aria-busy"]});
"""


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic"])


def wait_until_idle(page: Page) -> None:
    expect(page.locator("body")).to_have_attribute("aria-busy", "false", timeout=300_000)


def measure(browser: Browser, file: Path, tokens: int) -> tuple[float, int, float]:
    """In a new profile: seconds until all four views show, the tokens that it writes, and their rate."""
    with browser.new_page(offline=True) as page:
        page.add_init_script(NOTE_TIMES)
        page.goto(file.as_uri())
        wait_until_idle(page)
        ready = page.evaluate("times.at(-1)") / 1000
        page.fill("#length", str(tokens))
        wait_until_idle(page)
        before = page.locator("#tokens span").count()
        page.click("#write")
        wait_until_idle(page)
        began, ended = page.evaluate("times.slice(-2)")  # from the click until the views show the last token
        written = page.locator("#tokens span").count() - before
    return ready, written, 1000 * written / (ended - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: a 1M model with random weights")
    parser.add_argument("--runtime", default=".venv/web")
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = options.model or TinyGPTForCausalLM(TinyGPTConfig.from_preset("modern", **SIZES, **WINDOW))
    tokenizer = None if options.model else byte_pair_tokenizer(SIZES["vocab_size"], end_token=False)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        result = export(model, Path(folder, "page.html"), format="html", runtime=options.runtime, tokenizer=tokenizer)
        runs = [measure(browser, result.out, options.tokens) for _ in range(options.repeats)]
    ready, written, rate = map(statistics.median, zip(*runs, strict=True))
    name = options.model or f"{model.num_parameters():,} parameters"
    print("| Model | Page | Ready after | Tokens | Tokens a second |\n|---|---|---|---|---|")
    print(f"| {name} | {format_size(result.bytes)} | {ready:.1f} s | {written:,.0f} | {rate:,.0f} |")


if __name__ == "__main__":
    main()
