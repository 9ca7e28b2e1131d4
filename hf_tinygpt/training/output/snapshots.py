"""`--keep`: ordinary model folders from through a run, evenly spaced by the logarithm of the step."""

import shutil
from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...runtime.errors import InputError
from ...storage.atomic import PARTIAL, flush_to_disk
from ...storage.layout import snapshots_in
from ...storage.saving import save_model
from ..step.lora import merged


class Snapshots:
    """What is on disk is all of their state, so a resumed run takes the same ones."""

    def __init__(
        self, folder: Path, count: int, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, step: int
    ) -> None:
        """`step` is where training begins. Any later snapshot is from steps that were lost."""
        self.folder, self.count, self.model, self.tokenizer = folder, count, model, tokenizer
        self.kept = snapshots_in(folder)
        for later in [each for each in self.kept if each > step]:
            shutil.rmtree(self.kept.pop(later))
        if not self.kept:
            self._save(step)

    def save_if_due(self, step: int, end: int) -> None:
        """`end` is the last step, as the plan now stands. It always gets one."""
        last, left = max(self.kept), max(1, self.count - len(self.kept))
        due = round((last + 1) * ((end + 1) / (last + 1)) ** (1 / left)) - 1
        if step >= min(due, end):
            self._save(step)
        if len(self.kept) > self.count:  # a later round has added its own: drop the one that leaves the least gap
            steps = sorted(self.kept)
            spare = min(range(1, len(steps) - 1), key=lambda at: (steps[at + 1] + 1) / (steps[at - 1] + 1))
            shutil.rmtree(self.kept.pop(steps[spare]))

    def _save(self, step: int) -> None:
        partial = self.folder / PARTIAL
        shutil.rmtree(partial, ignore_errors=True)
        try:
            save_model(merged(self.model), self.tokenizer, partial)
        except SafetensorError as error:
            raise InputError(
                f"A snapshot could not be saved in {self.folder}: {error}. Free some disk space."
            ) from error
        flush_to_disk(partial / "model.safetensors")
        self.kept[step] = partial.replace(self.folder / f"step-{step}")
