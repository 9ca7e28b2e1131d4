"""`tinygpt eval --per-document`: a file with each document's own score."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.chat_format import ChatFormat
from ..data.conversations import as_text
from ..data.read.sources import Data
from ..data.store import Text
from ..inference.loading import open_model
from ..runtime.errors import InputError
from ..runtime.terminal import json_line, say, spreadsheet_text
from ..storage.atomic import replacing
from .evaluate import checked_context, read_scored_data
from .logprobs import Nats, group_nats, score_texts, total_bits
from .options import EvalOptions
from .record import RunRecord
from .scoring import collator_for
from .verdict import Verdict, judge_data

# The text is first: a spreadsheet that splits at semicolons respects only a quote that opens the line.
COLUMNS = ("text", "document", "bits_per_byte", "bits", "tokens", "bytes")


def verdict_with_table(source: str, data: list[str], name: str, **keywords: Any) -> Verdict:
    """`verdict`, after writing a row for each document to the file of that name."""
    options, file = EvalOptions.from_keywords(keywords), Path(name).expanduser()
    _check_target(file)
    run, scored = RunRecord.load(source), read_scored_data(data, None, options, quiet=False)
    if file.exists() and any(Path(each).exists() and file.samefile(each) for each in scored.files):
        raise InputError(f"--per-document {file} is also part of the data. Choose another file.")
    model, tokenizer = open_model(source, None, options.device)
    _write_table(file, model, tokenizer, scored, checked_context(model, tokenizer, scored.text, options.context))
    return judge_data(model, tokenizer, scored, options.context, run, progress=True)


def _write_table(
    file: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, scored: Data, context: int
) -> None:
    is_csv, rows = file.suffix.lower() == ".csv", 0
    # Without a byte-order mark, Excel reads a CSV file in the system's code page.
    with replacing(file) as partial, partial.open("w", encoding="utf-8-sig" if is_csv else "utf-8", newline="") as out:
        table = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
        if is_csv:
            table.writerow(COLUMNS)
        for number, text, size, nats in _scores(model, tokenizer, scored, context):
            bits, rows = total_bits(nats), rows + 1
            figures = [number, round(bits / max(1, size), 6), round(bits, 4), len(nats), size]
            if is_csv:
                table.writerow([spreadsheet_text(text), *figures])
            else:
                out.write(json_line(dict(zip(COLUMNS, [text, *figures], strict=True))) + "\n")
    hint = " For a row for each line, add --separator line." if rows == 1 and not scored.conversations else ""
    say(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {file}.{hint}")


def _check_target(file: Path) -> None:
    if file.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"--per-document is {str(file)!r}; it must be a file name that ends in .csv or .jsonl.")
    if not file.parent.is_dir():
        raise InputError(f"--per-document {file} cannot be written: there is no folder {file.parent}.")
    if file.exists():
        with file.open("rb") as earlier:
            first = earlier.readline()
        if not all(f'"{column}"'.encode() in first for column in COLUMNS):
            raise InputError(f"--per-document {file} exists, and is not a table of scores. Choose another file.")


def _scores(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, data: Data, context: int
) -> Iterator[tuple[int, str, int, Nats]]:
    """Each document's number, text, scored bytes and losses. A conversation that does not fit has no row."""
    if not data.conversations:
        scores = score_texts(model, tokenizer, _documents(data.text), context, data.text.count)
        yield from ((number, text, len(text.encode()), nats) for number, (text, _, nats) in enumerate(scores, 1))
        return
    examples = ChatFormat(tokenizer).examples(data.conversations, context)
    groups = [[example] if example else [] for example in examples]
    losses = group_nats(model, groups, bar_tokens=sum(map(len, filter(None, examples))), collate=collator_for(model))
    for index, example in enumerate(examples):
        if example:
            yield index + 1, as_text(data.conversations[index]), example.reply_bytes, losses[index]


def _documents(text: Text) -> Iterator[str]:
    return (text.read(start, size).decode() for _, start, size in text.fingerprints())
