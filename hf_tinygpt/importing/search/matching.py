"""Find the switches that reproduce reference logits, and verify the result on rows that the search did not use."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...model.modeling_tinygpt import TinyGPTForCausalLM
from ...runtime.errors import InputError
from ...runtime.options import flag
from ..read.reference import Reference, tolerance_for
from ..structure.anatomy import Anatomy
from .assembly import assemble
from .choice import Choice
from .descent import ATTENTION_AXES, FIRST_TOKEN_AXES, Axis, Search, clamp
from .suspects import ALIBI, CAP, NO_MASK, PARALLEL, WINDOW, Suspect
from .switches import ROLES, SLIGHT, Switches, describe, first_choice, pinned

# Switches with a slight effect. Under a norm the embedding's scale acts through epsilon, so the two vary together.
SLIGHT_AXES: list[Axis] = [("norm_eps", "embedding_scale"), ("activation",), ("norm_type",), ("qk_norm_eps",)]

PROBE_VOCABULARY = 256  # the head of a 124M model is a third of it, and a few logits are enough to compare
PROBE_WORK = 1e9  # parameters x tokens in one trial
PROBE_TOKENS = (24, 128)
SEARCH_WORK = 1.5e10  # parameters x trials, before a model is refused
TRIALS = (200, 3200)
ROUND = 50  # trials before the slight switches are tried and numbers are fitted
GAIN = 0.9  # a smaller fall in the error is as likely to be chance
POLISH_GAIN = 0.7  # once the logits nearly match
FIT_STEP, FIT_GAIN = 0.05, 0.8
NEAR = 0.1  # an error, as a share of the logits' spread, that a slight switch could explain
MATERIAL = 100  # times the tolerance
EXPLAINED = 0.02  # a feature is named if adding it leaves at most this share of the error
# Where a mismatch lies, and the switches worth showing for it.
FIRST_TOKEN_FAULT = (
    "They differ at the first token already, so look at the embedding, the norms, the residual connections, the MLP, "
    "the head and the mask.",
    ("norm_placement", "norm_type", "activation"),
)
ATTENTION_FAULT = (
    "They agree at the first token only, so look at the attention's scores and at positions: a relative bias, "
    "scaled rotary positions or a cap on the scores would do that.",
    ("heads", "positions", "attention_scale"),
)


class Probe:
    """Runs candidate models on some reference rows, with a vocabulary cut down to little more than their tokens."""

    def __init__(self, anatomy: Anatomy, reference: Reference, on_trial: Callable[[], object]) -> None:
        self.anatomy, self.on_trial = anatomy, on_trial
        spread_out = torch.linspace(0, anatomy.vocabulary - 1, PROBE_VOCABULARY).long()
        self.tokens = torch.cat([reference.ids.flatten(), spread_out]).unique()
        self.ids = torch.searchsorted(self.tokens, reference.ids.contiguous())
        self.expected = _centred(reference.logits[..., self.tokens])

    def residual(self, choice: Choice, suspect: Suspect | None = None, size: int = 0) -> Tensor:
        self.on_trial()
        model = assemble(self.anatomy, choice, self.ids.shape[1], self.tokens)
        logits = model(self.ids, use_cache=False).logits if suspect is None else suspect.run(model, self.ids, size)
        return _centred(logits) - self.expected

    def error(self, choice: Choice, suspect: Suspect | None = None, size: int = 0) -> float:
        return _root_mean_square(self.residual(choice, suspect, size))


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=-1, keepdim=True)


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def searched_part(reference: Reference) -> Reference:
    """The part of the reference that the search may use: half of the rows, or half of a single row."""
    rows, length = reference.ids.shape
    return reference.part(slice(rows // 2)) if rows > 1 else reference.part(slice(1), (length + 1) // 2)


@dataclass
class Matcher:
    """Matches the first token, which ignores attention scores, and then whole rows."""

    anatomy: Anatomy
    switches: Switches
    reference: Reference
    on_trial: Callable[[], object]
    advice: str  # what else could explain a near miss

    def __post_init__(self) -> None:
        self.tolerance = tolerance_for(self.reference.logits)
        self.goal = self.tolerance / 8  # the search ranks by root mean square, which lies well under the largest error

    def find(self, context_of: Callable[[Choice], int]) -> Choice:
        searched = searched_part(self.reference)
        tokens = clamp(PROBE_WORK / self.anatomy.block_parameters, PROBE_TOKENS)  # in one trial
        choice, fits_first_token = self._match_first_token(searched, tokens)

        length = min(searched.ids.shape[1], tokens)
        probe = Probe(self.anatomy, searched.part(slice(tokens // length), length), self.on_trial)
        search, choice = self._match_rows(probe, choice, fits_first_token)
        return self._break_ties(search, choice, searched, context_of(choice))

    def _match_first_token(self, searched: Reference, tokens: int) -> tuple[Choice, Callable[[Choice], bool]]:
        """A choice that matches each row's first token, and a test of whether another one nearly does."""
        first = Probe(self.anatomy, searched.part(slice(tokens), 1), self.on_trial)
        near = NEAR * _root_mean_square(first.expected)
        by_first = Search(self.switches, first.error, Choice.first_token_identity)
        start = first_choice(self.switches)

        def explain_first_token(best: Choice, trials: int) -> None:
            row = Probe(self.anatomy, self.reference.part(slice(1)), self.on_trial)  # unmasked, all of a row counts
            affordable = min(trials, trials * tokens // row.ids.shape[1])
            self._refuse_if(NO_MASK, row, [start, best], [*FIRST_TOKEN_AXES, *ATTENTION_AXES], affordable)
            for suspect in (PARALLEL, CAP):
                self._refuse_if(suspect, first, [best, start], FIRST_TOKEN_AXES, trials // 4)

        choice = self._solve(by_first, first, start, FIRST_TOKEN_AXES, ("embedding_scale",), near, explain_first_token)
        self._require_match(first, choice, FIRST_TOKEN_FAULT)
        return choice, lambda choice: by_first.score(choice) <= near

    def _match_rows(self, probe: Probe, choice: Choice, allows: Callable[[Choice], bool]) -> tuple[Search, Choice]:
        """Go on from `choice` to one that matches whole rows. Also returns the search, which holds the scores."""
        agreed: dict[Choice, int] = {}  # how many first tokens each matches

        def measure(choice: Choice) -> float:
            residual = probe.residual(choice)
            agreed[choice] = self._first_fault(residual)
            return _root_mean_square(residual)

        def explain_attention(best: Choice, trials: int) -> None:
            self._refuse_if(ALIBI, probe, [best], ATTENTION_AXES, trials // 2)
            longest = max(agreed, key=agreed.__getitem__)  # it can be right inside a window, and not the best overall
            window = replace(WINDOW, sizes=sorted({2, 4, 8, max(2, agreed[longest])}))
            self._refuse_if(window, probe, [longest, best], ATTENTION_AXES, trials // 4)

        search = Search(self.switches, measure, allows=allows)
        nearly_matches = MATERIAL * self.goal / 10  # the slight switches are nearly right by now
        numbers = ("attention_scale", "theta", "qk_norm_eps")
        choice = self._solve(search, probe, choice, ATTENTION_AXES, numbers, nearly_matches, explain_attention)
        if search.score(choice) < nearly_matches:  # the wrong GELU or epsilon can pass the tolerance
            choice = search.climb(choice, lambda rival, best: search.score(rival) < POLISH_GAIN * search.score(best))
        self._require_match(probe, choice, ATTENTION_FAULT)
        return search, choice

    def _solve(
        self,
        search: Search,
        probe: Probe,
        choice: Choice,
        axes: list[Axis],
        numbers: tuple[str, ...],
        near: float,
        explain: Callable[[Choice, int], None],
    ) -> Choice:
        """Search in rounds that double. After each, fit the `numbers`, and if `near` try the slight switches.

        From the second round on, `explain` can end the search with a refusal that names a feature.
        """
        budget = clamp(SEARCH_WORK / self.anatomy.block_parameters, TRIALS)
        if axes is ATTENTION_AXES and self.anatomy.has_full_width_qk_norm:  # little is left to search
            budget = TRIALS[0]
        trials, goal = ROUND, max(near / 10, self.goal)  # once that close, a slight switch is the likeliest fault
        best = choice
        while True:
            # Each round goes on from the unrefined choice: an epsilon tuned to another fault would hide that fault.
            choice = refined = search.descend(choice, axes, trials, GAIN, goal)
            for slight_axes in (SLIGHT_AXES, [("final_norm_eps", "norm_eps"), *SLIGHT_AXES]):
                if search.score(refined) < near:
                    refined = search.descend(refined, slight_axes, trials // 2, GAIN, self.goal)
            best = min(best, self._fit_numbers(search, probe, refined, numbers), key=search.score)
            if search.score(best) > self.goal and trials > ROUND:
                explain(best, trials)
            if search.score(best) <= self.goal or 2 * trials > budget:
                return best
            trials, goal = 2 * trials, self.goal

    def _refuse_if(self, suspect: Suspect, probe: Probe, starts: list[Choice], axes: list[Axis], trials: int) -> None:
        """Search again with a feature that our model lacks, and name it if that removes the error."""
        errors = {(start, size): probe.error(start, suspect, size) for start in starts for size in suspect.sizes}
        choice, size = min(errors, key=errors.__getitem__)
        search = Search(self.switches, lambda choice: probe.error(choice, suspect, size))
        choice = search.descend(choice, [*axes, *SLIGHT_AXES], trials, GAIN, self.goal)
        size = min(suspect.sizes, key=lambda size: probe.error(choice, suspect, size))
        error, without = probe.error(choice, suspect, size), min(map(probe.error, [choice, *starts]))
        if error < EXPLAINED * without and without > self.tolerance:
            proof = f"With the same change, our error on the reference falls from {without:.1e} to {error:.1e}."
            raise suspect.refusal(size, proof)

    def _first_fault(self, residual: Tensor) -> int:
        """The first position at which some row does not match."""
        return int((residual.abs().amax(dim=(0, 2)) <= 2 * self.tolerance).int().argmin())

    def _fit_numbers(self, search: Search, probe: Probe, choice: Choice, numbers: tuple[str, ...]) -> Choice:
        free = [name for name in (*numbers, "norm_eps") if len(self.switches[name].options) > 1]
        # Together first, since two can be off at once; then alone, since one may have too little effect to solve for.
        for names in (free, *([name] for name in free)):
            if search.score(choice) > self.goal:
                choice = self._fit(search, probe, choice, [name for name in names if name in choice.in_effect()])
        return choice

    def _fit(self, search: Search, probe: Probe, choice: Choice, names: list[str]) -> Choice:
        """Solve for numbers that no list holds, by Gauss-Newton steps on their logarithms. Keep only a match."""

        def scaled(start: Choice, steps: dict[str, float]) -> Choice:
            return start.but(**{name: start.in_effect()[name] * math.exp(step) for name, step in steps.items()})

        fitted, error = choice, math.inf
        while names:
            residual = probe.residual(fitted).flatten()
            earlier, error = error, _root_mean_square(residual)
            if not error < FIT_GAIN * earlier:
                break
            moved = [probe.residual(scaled(fitted, {name: FIT_STEP})).flatten() for name in names]
            slopes = (torch.stack(moved, dim=1) - residual[:, None]).nan_to_num() / FIT_STEP
            steps = torch.linalg.lstsq(slopes, -residual[:, None]).solution.flatten().nan_to_num().clamp(-1.5, 1.5)
            fitted = scaled(fitted, dict(zip(names, steps.tolist(), strict=True)))
        if not error <= self.goal:
            return choice
        for name in names:
            value = getattr(fitted, name)
            roundings = (fitted.but(**{name: float(f"{value:.{digits}g}")}) for digits in range(1, 8))
            fitted = next((rounded for rounded in roundings if search.score(rounded) <= 1.5 * error), fitted)
        return fitted

    def _break_ties(self, search: Search, choice: Choice, searched: Reference, context: int) -> Choice:
        """Refuse if the reference also fits a model that predicts otherwise, as rows of one repeated token do."""
        changed = (
            (name, other) for name in self.switches if name not in SLIGHT for other in search.rivals(choice, name)
        )
        rivals = [(name, other) for name, other in changed if search.score(other) <= self.goal]
        if not rivals:
            return choice
        ids = torch.randint(self.anatomy.vocabulary, (2, min(context, 128)), generator=torch.Generator().manual_seed(0))
        no_logits = torch.zeros(()).expand(*ids.shape, self.anatomy.vocabulary)
        fresh = Probe(self.anatomy, Reference(ids, no_logits), self.on_trial)
        whole, outputs = Probe(self.anatomy, searched, self.on_trial), fresh.residual(choice)
        for name, other in rivals:
            differs = (fresh.residual(other) - outputs).abs().max() > MATERIAL * self.tolerance
            if differs and whole.error(other) <= self.goal:
                if whole.error(choice) > self.goal:
                    return other
                raise InputError(
                    f"The reference fits both {describe(name, getattr(choice, name))} and "
                    f"{describe(name, getattr(other, name))}, which predict differently. Give a reference with several "
                    f"full rows of random ids{'' if name in ROLES else f', or {flag(name)}'}."
                )
        return choice

    def _require_match(self, probe: Probe, choice: Choice, fault: tuple[str, tuple[str, ...]]) -> None:
        residual = probe.residual(choice)
        error = float(residual.abs().max())
        if not error <= 2 * self.tolerance:  # centring can double an error; `verify` applies the exact limit
            where, names = fault
            if fault is ATTENTION_FAULT and self.anatomy.has_full_width_qk_norm:
                where = "This model seems to have a full-width QK norm, which ours holds only if there is one head."
            if (agreed := self._first_fault(residual)) > 2:
                where = f"They agree on the first {agreed} tokens only, as with a sliding window in some layers."
            closest = ", ".join(describe(name, getattr(choice, name)) for name in names)
            raise self._mismatch(error, f"{where} The closest had {closest}.")

    def verify(self, model: TinyGPTForCausalLM) -> float:
        """Return the finished model's largest error over the whole reference, or refuse one above the tolerance."""
        are_log_probabilities = self.reference.logits[0, :8].logsumexp(-1).abs().max() < 1e-3
        largest = 0.0
        for row, (ids, expected) in enumerate(zip(self.reference.ids, self.reference.logits, strict=True)):
            self.on_trial()
            logits = model(ids[None], use_cache=False).logits[0]
            if are_log_probabilities:
                logits = logits.log_softmax(dim=-1)
            errors = logits.sub_(expected).abs_().amax(dim=-1)
            if not errors.max() <= self.tolerance:
                position = int((errors <= self.tolerance).int().argmin())
                where = f"The best match fails in row {row}, from position {position} (counting from 0)."
                raise self._mismatch(float(errors.max()), f"{where} Padding or a sliding window would do that.")
            largest = max(largest, float(errors.max()))
        return largest

    def _mismatch(self, error: float, detail: str) -> InputError:
        flags = f" Try without {', '.join(given)}." if (given := pinned(self.switches)) else ""
        return InputError(
            f"No choice of switches reproduces the reference logits: the error is {error:.1e}, and float32 noise is "
            f"under {self.tolerance:.1e}. {detail}{flags} {self.advice}"
        )
