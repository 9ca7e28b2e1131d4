"""The `tinygpt` command: parse, call one function, print."""

import dataclasses
import gc
import inspect
import io
import json
import sys
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from . import __version__, sampling
from .devices import DEVICE_HELP
from .errors import InputError
from .evaluation import evaluate
from .terminal import printable, say
from .training.budget import Clock
from .training.options import TrainOptions, flag
from .training.run import run_training

START_UP_SHARE = 0.4  # the most of a budget that starting Python is charged, so that a very short run still trains

app = typer.Typer(
    help="Train tiny GPTs on your own text, as Hugging Face Transformers models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder or a Hub id.")]
Device = Annotated[str | None, typer.Option(metavar="D", help=DEVICE_HELP)]
DATA = typer.Argument(metavar="DATA", help="Text files, or glob patterns. Each file is one document.")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hf-tinygpt {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def train(invocation: typer.Context, data: Annotated[list[str] | None, DATA] = None, **keywords: Any) -> None:
    """Train a tokenizer and a model on text files."""
    options = TrainOptions.from_keywords(keywords)
    if not data and not options.demo:
        raise InputError("Name the text files to train on, or try: tinygpt train --demo --out demo")
    start_up = invocation.obj or 0.0
    grace = max(0.0, start_up - START_UP_SHARE * (options.seconds or 0))
    clock = Clock(time.perf_counter() - start_up, options.seconds, grace)
    print(printable(run_training(data, None, options, clock).summary()))


def _as_parameter(option: dataclasses.Field[Any]) -> inspect.Parameter:
    facts = option.metadata
    kind = facts["kind"] | None
    declaration = typer.Option(
        flag(option.name), help=facts["help"], metavar=facts["metavar"], rich_help_panel=facts["section"]
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.name == "out" else option.default,
        annotation=Annotated[kind, declaration],
    )


train.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*list(inspect.signature(train).parameters.values())[:-1], *map(_as_parameter, dataclasses.fields(TrainOptions))]
)
app.command()(train)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="Text to continue.", show_default=False)] = "",
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="Most tokens to add.")] = sampling.DEFAULT_NEW_TOKENS,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy; higher is wilder. Default: the model's own.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the sample repeatable.")] = None,
    device: Device = None,
) -> None:
    """Continue a prompt, printing the text as it is made."""
    sampling.generate(
        model,
        # Under an ASCII locale, Python hands over the other bytes of an argument as surrogates.
        prompt.encode(errors="surrogateescape").decode(errors="surrogateescape"),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        device=device,
        on_text=lambda text: print(printable(text), end="", flush=True),
    )
    print()


@app.command("eval")
def evaluate_command(
    model: Model,
    data: Annotated[list[str], DATA],
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
    context: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens in each window. Default: the model's, up to 2,048.")
    ] = None,
    device: Device = None,
) -> None:
    """Score any causal language model on all of a text, in bits per byte."""
    score = evaluate.evaluate(model, data, context=context, device=device)
    if as_json:
        print(json.dumps(dataclasses.asdict(score)))
    else:
        print(
            f"{score.bits_per_byte:.4f} bits per byte over {score.bytes:,} bytes "
            f"({score.tokens:,} tokens, loss {score.loss:.4f}, context {score.context})"
        )


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would otherwise hold one code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    start_up = 0.0
    if arguments is None:  # this process is the command
        gc.freeze()  # collections, and the exit, would spend a second walking the libraries' objects
        # Starting is all computation. The process's age would also count what a shell did before becoming it.
        start_up = time.process_time()
    try:
        # On Windows, Typer would expand patterns and variables in every argument, prompts included.
        app(arguments, prog_name="tinygpt", obj=start_up, windows_expand_args=False)
    except (InputError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
