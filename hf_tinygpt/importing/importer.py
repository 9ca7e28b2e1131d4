"""Find a checkpoint's switches and build its model: from logits, from text, or from names and settings alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from ..model.modeling_tinygpt import TinyGPTForCausalLM
from ..runtime.errors import InputError
from ..runtime.options import flag
from .options import MAX_CONTEXT, ImportOptions
from .read.contents import Contents
from .read.reference import Reference
from .result import INFERRED, VERIFIED, Finding, ImportResult
from .search.assembly import assemble, take_ownership
from .search.choice import Choice
from .search.descent import Search
from .search.likelihood import LossSearch, unigram_loss
from .search.matching import Matcher
from .search.switches import ROLES, SETTINGS, find_switches, first_choice
from .structure.anatomy import Anatomy
from .structure.layouts import check_complete, find_layout
from .structure.parts import listed
from .structure.roles import Tables

UNPROVED = "No logits were compared; --reference would prove it."


@dataclass
class Importer:
    contents: Contents
    anatomy: Anatomy
    options: ImportOptions
    on_trial: Callable[[], object]

    def __post_init__(self) -> None:
        self.layout = find_layout(self.contents, self.anatomy)
        self.switches = find_switches(self.anatomy, self.contents.settings, self.layout, self.options)

    def by_logits(self, reference: Reference) -> ImportResult:
        rows, length = reference.ids.shape

        def context_of(choice: Choice) -> Finding:
            shown = self._context(choice.tables)
            if shown is None or (shown.value < length and not self.options.context):
                return Finding(length, "the length of the reference; --context sets it")
            return shown

        if self.options.context and self.options.context < length:
            reference, length = reference.part(slice(None), self.options.context), self.options.context
        matcher = Matcher(self.anatomy, self.switches, reference, self.on_trial, self._causes_of_mismatch())
        choice = matcher.find(lambda choice: context_of(choice).value)
        result = self._build(choice, context_of(choice), {})
        error = matcher.verify(result.model)
        unused = f"{rows - rows // 2} of those rows" if rows > 1 else "the second half of the row"
        verdict = (
            f"It reproduces the reference logits ({rows} x {length} tokens) with a largest error of {error:.1e}. "
            f"The search did not use {unused}."
        )
        return replace(result, status=VERIFIED, verdict=verdict, max_error=error)

    def by_loss(self, ids: Tensor) -> ImportResult:
        check_complete(self.contents, self.anatomy)
        context = self._context(self.anatomy.tables.options[0])
        search = LossSearch(self.anatomy, self.switches, ids, context and context.value, self.on_trial)
        choice, reasons = search.find()
        if (context := self._context(choice.tables)) is None:
            longest = search.useful_context(choice)
            context = Finding(longest, "the longest window that does not raise the loss; --context sets it")
            if longest // 2 > search.length:  # longer windows show more, and half of the guess is surely inside
                search = LossSearch(self.anatomy, self.switches, ids, longest // 2, self.on_trial)
                choice, reasons = search.find()
        loss = search.loss(choice)
        verdict = (
            f"Its loss on the text is {loss:.3f} nats a token, where token counts alone give {unigram_loss(ids):.3f}. "
            + UNPROVED
        )
        return replace(self._build(choice, context, reasons), verdict=verdict, loss=loss)

    def by_names(self) -> ImportResult:
        check_complete(self.contents, self.anatomy)
        choice = first_choice(self.switches)
        context = self._context(choice.tables)
        search = Search(self.switches, lambda choice: 0.0)  # only to list the other models; none is run
        unknown = [
            name
            for name, switch in self.switches.items()
            if (switch.reason is None or getattr(choice, name) != switch.options[0]) and search.changes(choice, (name,))
        ]
        if unknown or context is None:
            unknown += ["context"] * (context is None)
            has_flags = not set(unknown) & set(ROLES)
            raise InputError(
                f"The checkpoint does not show these switches: {', '.join(unknown).replace('_', ' ')}. Give "
                "--reference (logits from your own code, which prove the import) or --text (the training text)"
                + (f", or set {', '.join(map(flag, unknown))}." if has_flags else ".")
            )
        return self._build(choice, context, {name: switch.reason or "" for name, switch in self.switches.items()})

    def _context(self, tables: Tables) -> Finding | None:
        return shown_context(self.anatomy, tables, self.contents.settings, self.options.context)

    def _causes_of_mismatch(self) -> str:
        if (dtype := self.contents.rounded_to) is not None:
            return f"The weights are {dtype}: the logits must come from those rounded weights, run in float32."
        causes = (
            "Either the model has a part that ours lacks, or the logits are not from these weights in eval() mode and "
            "float32, as (rows, length, vocabulary)."
        )
        if not self.anatomy.qk_norms:
            return causes
        return (
            "Its QK norm must be on each head, come before any rotation, and be an RMS norm unless its other norms "
            f"are layer norms. {causes}"
        )

    def _build(self, choice: Choice, context: Finding, reasons: dict[str, str]) -> ImportResult:
        """The finished model, with the status of an import that nothing was compared with."""
        if isinstance(size := self.options.rotary_size, int) and size > choice.head_size:
            raise InputError(f"--rotary-size is {size}, but a head has only {choice.head_size} features. Lower it.")
        layout, dropout = self.layout, Finding(0.0, "none was saved")
        if "dropout" in self.contents.settings:
            dropout = Finding(self.contents.settings["dropout"], SETTINGS)
        elif layout is not None and layout.dropout:
            dropout = Finding(layout.dropout, f"the known {layout.name} layout")
        rates: dict[str, Any] = {"attention_dropout": dropout.value, "residual_dropout": dropout.value}
        if layout is not None and layout.embedding_dropout:
            rates["embedding_dropout"] = dropout.value

        model = assemble(self.anatomy, choice, context.value, **rates)
        take_ownership(model, borrowed=self.contents.name is None or self.contents.module is not None)
        model.generation_config = GenerationConfig(do_sample=True, temperature=1.0, top_k=0)
        findings = {}
        for name, value in choice.in_effect().items():
            switch = self.switches[name]
            reason = reasons.get(name) or (len(switch.options) == 1 and switch.reason) or ""
            findings[name] = Finding(str(value) if name in ROLES else value, reason)
        findings |= {"context": context, "dropout": dropout}
        verdict = f"The switches come from names, settings and flags alone. {UNPROVED}"
        return ImportResult(model, None, INFERRED, verdict, findings, self._notes(model, choice))

    def _notes(self, model: TinyGPTForCausalLM, choice: Choice) -> list[str]:
        notes = []
        if added := [name for name, parameter in model.named_parameters() if not parameter.requires_grad]:
            notes.append(
                f"The source has no counterpart of {listed(added, 2)}. They are set to have no effect, and are frozen "
                "until the model is loaded again."
            )
        if choice.mixes_norms:
            notes.append(
                "The source has RMS norms on queries and keys, and layer norms elsewhere. Our model has one kind, and "
                f"gives the same logits with heads of twice the size, {model.config.head_dim}."
            )
        if self.anatomy.unused:
            notes.append(f"Left out as a spare copy of a block: {listed((p.name for p in self.anatomy.unused), 2)}.")
        first, last = (
            block[choice.wiring.down or choice.wiring.out or choice.wiring.qkv[0]].weight
            for block in (self.anatomy.blocks[0], self.anatomy.blocks[-1])
        )
        if len(self.anatomy.blocks) > 1 and first.data_ptr() == last.data_ptr():
            notes.append("The source's blocks share their weights. Here each has its own copy, which trains apart.")
        return notes


def shown_context(anatomy: Anatomy, tables: Tables, settings: dict[str, Any], given: int | None) -> Finding | None:
    """The context length that the user or the checkpoint gives, if either does."""
    table, constants = tables.positions, anatomy.constants
    rows = MAX_CONTEXT if table is None else len(table.weight)
    if given is not None:
        if given > rows:
            raise InputError(f"--context is {given}, but the position table {table} has only {rows} rows. Lower it.")
        return Finding(given, "--context")
    if table is not None and table.name not in constants.sinusoids:
        return Finding(rows, "rows of the position table")
    lengths = {
        "size of the saved mask": constants.mask_length,
        "saved settings": settings.get("context"),
        "rows of the saved sinusoids; --context sets it": table and min(rows, MAX_CONTEXT),
        "rows of the saved rotary cache; --context sets it": constants.rotary_length,
    }
    return next((Finding(length, origin) for origin, length in lengths.items() if length and length <= rows), None)
