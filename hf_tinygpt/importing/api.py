"""Import a decoder that someone else's code defines."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..data.encoding import check_lossless, encode_documents
from ..data.read.sources import Data, Paths
from ..publishing.card import CardFacts, library_versions, literal, public_name
from ..runtime.bars import progress_bar
from ..runtime.errors import InputError
from ..storage.folder import OutputFolder
from ..storage.saving import tie_tokenizer
from .importer import Importer, shown_context
from .options import ImportOptions
from .read.contents import Contents
from .read.live import Forward, take_reference
from .read.reference import Reference, ReferenceSource, read_reference
from .read.sources import ModelSource, open_source
from .result import Finding, ImportResult
from .search.likelihood import LEARNED, WINDOW, sample_windows, unigram_loss, window_losses
from .search.switches import show
from .structure.anatomy import Anatomy, find_anatomy
from .vocabulary import (
    TokenizerSource,
    Vocabulary,
    find_vocabulary,
    fit_together,
    fits,
    is_rounded_up,
    read_training_text,
    tokenizer_advice,
)

SCORED_CHARACTERS = 300_000
CHECKED_TOKENS = 512


def import_model(
    source: ModelSource,
    *,
    reference: ReferenceSource | None = None,
    text: Paths | None = None,
    tokenizer: TokenizerSource | None = None,
    forward: Forward | None = None,
    **keywords: Any,
) -> ImportResult:
    """Turn a tutorial GPT into a Transformers model, or raise an `InputError` that says what stands in the way.

    `source` is a live module, a state dict, a checkpoint file, a folder or a Hub id. `reference` is a pair of input
    ids and the logits that the original code gives for them, or a file of those; a live module supplies its own,
    through `forward(input_ids)` if it has an unusual way of being called. `text` names the training text. The
    keywords are the flags of `tinygpt import`, such as `out`, `heads` and `context`.
    """
    options = ImportOptions.from_keywords(keywords)
    folder = None if options.out is None else OutputFolder(options.out)
    if folder is not None:
        folder.check_spares([reference], models=[source, tokenizer])
    with folder or contextlib.nullcontext():
        if folder is not None:
            folder.check_free(options.overwrite)
        data = None if text is None else read_training_text(text, options.encoding)
        if folder is not None and data is not None:
            folder.check_spares(data.files)
        with (
            progress_bar(desc="Importing", unit=" trials", delay=2, leave=False, disable=options.quiet) as bar,
            torch.no_grad(),
        ):
            result, source_name = _import(open_source(source), reference, data, tokenizer, forward, options, bar)
        tie_tokenizer(result.model, result.tokenizer)
        if folder is not None:
            _save(result, folder, source_name)
            result = dataclasses.replace(result, out=folder.path)
    return result


def _import(
    source: Contents,
    given_reference: ReferenceSource | None,
    data: Data | None,
    tokenizer: TokenizerSource | None,
    forward: Forward | None,
    options: ImportOptions,
    bar: tqdm,
) -> tuple[ImportResult, str | None]:
    if forward is not None and source.module is None:
        raise InputError("forward= calls a live module. For saved weights, pass reference=(input_ids, logits).")
    anatomy = find_anatomy(source)
    reference = _find_reference(source, anatomy, given_reference, forward, options)
    length, rows = (1, anatomy.vocabulary) if reference is None else reference.logits.shape[1:]
    anatomy = anatomy.with_vocabulary(rows, length)
    vocabulary = find_vocabulary(tokenizer, source, data, anatomy.vocabulary, options.encoding)
    if vocabulary is not None and not fits(vocabulary.tokens, anatomy.vocabulary):
        raise vocabulary.misfit(anatomy.vocabulary)
    ids = _text_ids(data, vocabulary) if data and vocabulary else None

    importer = Importer(source, anatomy, options, bar.update)
    if reference is not None:
        result = importer.by_logits(reference)
    elif ids is not None:
        try:
            result = importer.by_loss(ids)
        except InputError as refusal:
            if vocabulary is None or not vocabulary.is_guess:
                raise
            raise InputError(f"{vocabulary.misfit(anatomy.vocabulary)}\n{refusal}") from refusal
    else:
        result = importer.by_names()
    return _with_tokenizer(result, vocabulary, ids), source.name


def _find_reference(
    source: Contents, anatomy: Anatomy, given: ReferenceSource | None, forward: Forward | None, options: ImportOptions
) -> Reference | None:
    if given is None:
        if source.module is None:
            return None
        sizes = []
        for rows in anatomy.vocabularies():
            context = shown_context(anatomy, anatomy.with_vocabulary(rows).tables.options[0], source.settings, None)
            sizes.append((rows, context.value if context else options.context))
        return take_reference(source.module, forward, sizes)

    reference = read_reference(given)
    length, rows = reference.logits.shape[1:]
    if rows not in anatomy.vocabularies():
        raise InputError(
            f"The reference has {rows:,} logits at each position, but the checkpoint's embedding has "
            f"{anatomy.vocabulary:,} rows. Give the logits of this model, uncut."
        )
    if (stray := reference.ids[(reference.ids < 0) | (reference.ids >= rows)]).numel():
        raise InputError(f"The reference has the id {int(stray[0])}; the model's ids run from 0 to {rows - 1}.")
    if not anatomy.with_vocabulary(rows, length).tables.options:
        table = anatomy.with_vocabulary(rows).tables.options[0].positions
        raise InputError(f"The reference's rows have {length} tokens, more than the position table {table} holds.")
    return reference


def _text_ids(data: Data, vocabulary: Vocabulary) -> Tensor:
    sample = data.text.sample(SCORED_CHARACTERS)
    check_lossless(vocabulary.tokenizer, sample)
    stream = encode_documents(vocabulary.tokenizer, sample)
    return torch.from_numpy(stream.ids[stream.is_text].astype("int64"))


def _with_tokenizer(result: ImportResult, vocabulary: Vocabulary | None, ids: Tensor | None) -> ImportResult:
    model, notes = result.model, list(result.notes)
    rows = model.config.vocab_size
    if vocabulary is None:
        notes.append(
            f"There is no tokenizer, so the model takes ids. To add one, import again with {tokenizer_advice(rows)}."
        )
        return dataclasses.replace(result, notes=notes)

    tokens, loss, predicts_text = vocabulary.tokens, result.loss, False
    length = min(WINDOW, model.config.max_position_embeddings)
    if ids is not None and len(ids) > length:
        loss = loss or float(window_losses(model, sample_windows(ids, length, CHECKED_TOKENS)).mean())
        if not (predicts_text := loss < LEARNED * unigram_loss(ids)):
            notes.append(
                f"The loss on the text is {loss:.2f} nats, and token counts alone give {unigram_loss(ids):.2f}. "
                "If the model was trained, this is not its tokenizer."
            )
    # One character missing from the text would shift the ids of all later ones.
    if vocabulary.is_guess and not predicts_text and not is_rounded_up(tokens, rows):
        raise vocabulary.misfit(rows)
    if tokens < rows:
        notes.append(f"The embedding has {rows:,} rows for {tokens:,} tokens. The spare ones are never sampled.")
    fit_together(model, vocabulary.tokenizer)
    switches = result.switches | {"tokenizer": Finding(f"{tokens:,} tokens", vocabulary.origin)}
    return dataclasses.replace(result, tokenizer=vocabulary.tokenizer, switches=switches, notes=notes, loss=loss)


def _save(result: ImportResult, folder: OutputFolder, source: str | None) -> None:
    """Write the model's folder, with the status and the switches in its card and its record."""
    origin = "a model in memory" if source is None else literal(public_name(source))
    switches = [
        f"{name.replace('_', ' ')}: {literal(show(value))}" + (f", from {literal(reason)}" if reason else "")
        for name, (value, reason) in result.switches.items()
    ]
    facts = CardFacts(
        origin=f"It was imported from {origin}.",
        sections={"Import": [f"Status: **{result.status}**. {result.verdict}", *switches, *map(literal, result.notes)]},
    )
    record = {
        "job": "import",
        "source": source,
        "status": result.status,
        "max_error": result.max_error,
        "loss": result.loss,
        "switches": {name: finding._asdict() for name, finding in result.switches.items()},
        "versions": library_versions(),
    }
    folder.stage(result.model, result.tokenizer)
    facts.stage(folder, result.model, result.tokenizer)
    folder.commit(record, result.model)
