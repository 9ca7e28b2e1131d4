"""The `tinygpt` command: parse, call one function, print.

Only options are imported up here, and they need neither PyTorch nor Transformers. Each command imports its own work.
"""

import contextlib
import dataclasses
import functools
import gc
import inspect
import io
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from . import __version__
from .evaluation.options import EvalOptions
from .experiments.options import CompareOptions, SweepOptions
from .exporting.options import ExportOptions
from .importing.options import ImportOptions
from .inference.options import GenerateOptions, SamplingOptions
from .inspecting.options import InspectOptions
from .runtime.command import IS_COMMAND
from .runtime.errors import InputError
from .runtime.options import Options, flag
from .runtime.terminal import json_line, printable, say
from .training.options import TrainOptions

START_UP_SHARE = 0.4  # the most of a budget that starting Python is charged, so that a very short run still trains

app = typer.Typer(
    help="Train tiny GPTs on your own text, as Hugging Face Transformers models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder or a Hub id.")]
DATA = typer.Argument(metavar="DATA", help="Files, folders, glob patterns, or hf://datasets/OWNER/NAME.")


@app.callback(invoke_without_command=True)
def _global_options(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    if version:
        print(f"hf-tinygpt {__version__}")
        raise typer.Exit


def _import_libraries() -> None:
    """Import PyTorch and Transformers, and register the model. This takes seconds, so arguments are checked first."""
    from . import registration  # noqa: F401
    from .runtime.bars import hide_library_bars_from_logs

    if IS_COMMAND:
        gc.freeze()  # collections, and the exit, would spend a second walking the libraries' objects
        hide_library_bars_from_logs()


def _with_options(options: type[Options]) -> Callable[[Any], Any]:
    """Give a command a flag for each of those options, in place of its `**keywords`, and check them before it runs."""
    fields = dataclasses.fields(options)

    def decorate(command: Any) -> Any:
        own = list(inspect.signature(command).parameters.values())[:-1]
        command.__signature__ = inspect.Signature([*own, *map(_as_parameter, fields)])

        @functools.wraps(command)
        def run(**given: Any) -> None:
            options.from_keywords({field.name: given[field.name] for field in fields})
            _import_libraries()
            command(**given)

        return run

    return decorate


def _as_parameter(option: dataclasses.Field[Any]) -> inspect.Parameter:
    facts = option.metadata
    kind = facts["kind"] | None
    declaration = typer.Option(
        flag(option.name),
        *facts["short"],
        help=facts["help"],
        metavar=facts["metavar"],
        rich_help_panel=facts["section"],
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.name in ("out", "format") else option.default,
        annotation=Annotated[kind, declaration],
    )


@app.command()
@_with_options(TrainOptions)
def train(data: Annotated[list[str] | None, DATA] = None, **keywords: Any) -> None:
    """Train a tokenizer and a model on text files, or fine-tune a model with --base."""
    from .training.api import run_training
    from .training.budget import Clock
    from .training.step.processes import is_first_process

    options = TrainOptions.from_keywords(keywords)
    if not data and not options.demo:
        raise InputError("Name the text files to train on, or try: tinygpt train --demo --out demo")
    # Starting is all computation. The process's age would also count what a shell did before becoming it.
    start_up = time.process_time() if IS_COMMAND else 0.0
    grace = max(0.0, start_up - START_UP_SHARE * (options.seconds or 0))
    clock = Clock(time.perf_counter() - start_up, options.seconds, grace)
    result = run_training(data, None, options, clock)
    if is_first_process():
        print(printable(result.summary()), flush=True)
        print(printable(str(result.verdict())), flush=True)
        print(printable("\n".join([f"Report:    {result.report()}", *result.next_step()])))


@app.command()
@_with_options(SweepOptions)
def sweep(data: Annotated[list[str] | None, DATA] = None, **keywords: Any) -> None:
    """Train a grid of settings with several seeds each, holding all else equal, and compare them."""
    from .experiments import sweep as sweeping

    print(comparison := sweeping.sweep(data, **keywords))
    if not any(arm.finished for arm in comparison.arms):
        raise typer.Exit(1)


@app.command()
@_with_options(CompareOptions)
def compare(runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Model folders.")], **keywords: Any) -> None:
    """Compare existing runs on one text, and name whatever makes that unfair."""
    from .experiments import compare as comparing

    print(comparing.compare(runs, **keywords))


@app.command()
@_with_options(GenerateOptions)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="Text to continue.", show_default=False)] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print each sample as a line of JSON.")] = False,
    **keywords: Any,
) -> None:
    """Continue a prompt, printing the text as it is made, or draw many samples."""
    from .inference import sampling

    streams = not (as_json or keywords["count"] or keywords["new"])
    on_text = _print_piece if streams else None
    samples = sampling.sample(model, _as_typed(prompt), on_text=on_text, **_with_typed_stops(keywords))
    if not samples:
        raise typer.Exit(1)
    if as_json:
        print("\n".join(json_line(vars(each)) for each in samples))
    else:
        between = "\n\n---\n\n" if any("\n" in each.text for each in samples) else "\n"
        print("" if streams else printable(between.join(each.text for each in samples)))


def _with_typed_stops(keywords: dict[str, Any]) -> dict[str, Any]:
    """A line break or a tab is hard to type in a shell, so `--stop` takes them as escapes."""
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    stops = [re.sub(r"\\([nt\\])", lambda found: escapes[found[1]], _as_typed(each)) for each in keywords["stop"] or ()]
    return keywords | {"stop": stops}


def _as_typed(text: str) -> str:
    """Under an ASCII locale, Python hands over the other bytes of an argument or a line as surrogates."""
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _print_piece(text: str) -> None:
    print(printable(text), end="", flush=True)


@app.command()
@_with_options(SamplingOptions)
def chat(
    model: Model,
    system: Annotated[str, typer.Option(metavar="TEXT", help="A system message.", show_default=False)] = "",
    **keywords: Any,
) -> None:
    """Talk to a model that was trained on conversations: one message a line."""
    from .inference.chatting import Chat

    if sys.stdin is None:
        raise InputError("Standard input is closed, and `tinygpt chat` reads its messages from there.")
    conversation = Chat(model, system=_as_typed(system), **_with_typed_stops(keywords))
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing
        memory = "/new forgets the conversation" if conversation.remembers else "Each is answered on its own"
        end = "Ctrl-Z then Enter" if sys.platform == "win32" else "Ctrl-D"
        say(f"Type a message. {memory}, and {end} ends.")
    elif isinstance(sys.stdin, io.TextIOWrapper):  # Windows would read a pipe or a file in its code page
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    with contextlib.suppress(EOFError):
        for line in itertools.count(1):
            message = _as_typed(input("> " if interactive else "")).lstrip("\ufeff").strip()
            if not interactive and re.search("[\udc80-\udcff]", message):
                raise InputError(f"Line {line} of the input is not UTF-8. Save or pipe the messages as UTF-8.")
            if message == "/new":
                conversation.messages.clear()
            elif message:
                try:
                    conversation.reply(message, on_text=_print_piece)
                    print(flush=True)
                except InputError as error:
                    if not interactive:
                        raise
                    say(f"Error: {error}")
    if interactive:
        print()


@app.command()
def push(
    model: Model,
    repo: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The repo on the Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone see it. Default: private.")] = False,
) -> None:
    """Upload a model and its card to the Hub, and nothing else from its folder."""
    _import_libraries()
    from .publishing import hub

    print(printable(hub.push(model, repo, public=public)))


@app.command("eval")
@_with_options(EvalOptions)
def evaluate_command(
    model: Model,
    data: Annotated[list[str], DATA],
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
    per_document: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a row for each document, as .csv or .jsonl.")
    ] = None,
    **keywords: Any,
) -> None:
    """Score any causal language model on all of a text, in bits per byte, and say what that means."""
    from .evaluation.documents import verdict_with_table
    from .evaluation.verdict import verdict

    if per_document is None:
        judged = verdict(model, data, **keywords)
    else:
        judged = verdict_with_table(model, data, per_document, **keywords)
    score = judged.score
    if as_json:
        print(json.dumps(dataclasses.asdict(score) | {"verdict": judged.figures()}))
    else:
        matched = "" if score.exact_match is None else f"{score.exact_match:.2%} exact match, and "
        print(
            f"{matched}{score.bits_per_byte:.4f} bits per byte over {score.bytes:,} bytes "
            f"({score.tokens:,} tokens, loss {score.loss:.4f}, context {score.context})\n{judged}"
        )


@app.command("inspect")
@_with_options(InspectOptions)
def inspect_command(
    model: Model,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to look at.")],
    out: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Also write a page, with attention and the logit lens.")
    ] = None,
    **keywords: Any,
) -> None:
    """Show how a model reads a text: its tokens, how surprising each is, and what it expects next."""
    from .inspecting import api as inspecting
    from .inspecting.result import check_page_file

    if out is not None:
        check_page_file(out)
    inspection = inspecting.inspect(model, _as_typed(prompt), **keywords)
    print(inspection.summary(), flush=True)
    if out is not None:
        say(f"\nWrote {inspection.save(out)}. Open it in a browser.")


@app.command("import")
@_with_options(ImportOptions)
def import_command(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A checkpoint file, a folder or a Hub id.")],
    reference: Annotated[
        str | None, typer.Option(metavar="FILE", help="input_ids, and the logits that your own code gives for them.")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="The training text: gives the characters, and a loss.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="FILE|NAME", help="A tokenizer.json, meta.pkl, text file, folder or Hub id.")
    ] = None,
    **keywords: Any,
) -> None:
    """Turn a tutorial GPT's checkpoint into a model folder, and check that it is the same model."""
    from .importing.api import import_model

    print(import_model(checkpoint, reference=reference, text=text or None, tokenizer=tokenizer, **keywords).summary())


@app.command()
@_with_options(ExportOptions)
def export(model: Model, **keywords: Any) -> None:
    """Write a model that runs, or is served, without this package: a stock class, GGUF, ONNX or a web page."""
    from .exporting import api as exporting

    print(printable(exporting.export(model, **keywords).summary()))


@app.command(hidden=True, add_help_option=False, context_settings={"ignore_unknown_options": True})
def serve(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    raise InputError(
        "tinygpt has no server of its own. Export the model, and serve that:\n"
        "  tinygpt export MODEL --format transformers --out stock\n  transformers serve stock\n"
        "or:\n  tinygpt export MODEL --format gguf --out model.gguf\n  llama-server -m model.gguf"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would otherwise hold one code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        # On Windows, Typer would expand patterns and variables in every argument, prompts included.
        app(arguments, prog_name="tinygpt", windows_expand_args=False)
    except (InputError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
