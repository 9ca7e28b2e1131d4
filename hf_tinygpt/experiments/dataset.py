"""A sweep's text: read and split once, and tokenized once for each tokenizer."""

import dataclasses
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..data.read.sources import source_names
from ..storage.folder import OutputFolder
from ..training.options import TrainOptions
from ..training.plan.prepare import Tokenized, plan_run, starting_point
from ..training.plan.sizing import Plan
from ..training.run import Run
from ..training.tokens.prepare import tokenize
from ..training.tokens.source import read_source


class Dataset:
    def __init__(self, data: Any, texts: Iterable[Any] | None, run: Run) -> None:
        """`run` is only for planning. Its folder is for temporary files."""
        self.run, self.sources = run, source_names(data)
        source = read_source(self.sources or data, texts, run.options, run)
        self.description = source.describe()
        self.split, self.record = source.split()
        self._made: dict[tuple[Any, ...], tuple[Tokenized, Path]] = {}

    def plan(self, options: TrainOptions, switches: dict[str, Any]) -> tuple[Plan, Tokenized, Path]:
        """What a run with these options would do, its tokens, and a file that holds those for its worker."""
        tokenized, file = self._made.get(self._key(options)) or self._tokenize(options)
        start = tokenized.base or starting_point(options, self.run.clock, switches)
        return plan_run(tokenized.tokens, start, options, self.run), tokenized, file

    def _key(self, options: TrainOptions) -> tuple[Any, ...]:
        context = options.context if self.split.conversations or options.base else None  # which must fit in it
        return options.base, options.tokenizer, options.vocab_size, options.max_characters, context

    def _tokenize(self, options: TrainOptions) -> tuple[Tokenized, Path]:
        folder = self.run.folder.path / str(len(self._made))  # a token cache holds one stream
        start = starting_point(options, self.run.clock)
        tokens = tokenize(self.split, start, options, Run(options, self.run.clock, OutputFolder(folder)))
        tokenized = Tokenized.of(tokens, start, self.record, self.sources)
        folder.mkdir(exist_ok=True)
        with (file := folder / "tokens.pickle").open("wb") as stream:
            pickle.dump(tokenized, stream)
        for each in (options, dataclasses.replace(options, vocab_size=tokens.vocab_size)):
            self._made[self._key(each)] = tokenized, file
        return tokenized, file
