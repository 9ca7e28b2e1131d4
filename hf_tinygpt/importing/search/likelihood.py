"""Find the switches with the lowest loss on the user's text, where there are no logits to match."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...evaluation.scoring import token_losses
from ...model.modeling_tinygpt import TinyGPTForCausalLM
from ...runtime.errors import InputError
from ...runtime.options import flag
from ..structure.anatomy import Anatomy
from ..structure.roles import Switch
from .assembly import assemble
from .choice import Choice
from .descent import ATTENTION_AXES, FIRST_TOKEN_AXES, Search, clamp
from .suspects import NO_MASK
from .switches import ROLES, SLIGHT, Switches, describe, first_choice, show

# Loss cannot tell near-identical options apart, and each rare option is one more that could win by luck.
COMMON_OPTIONS = {
    "activation": ("gelu", "relu", "silu", "relu2"),
    "norm_type": ("layer", "rms", "rms-plus-one", "none"),
    "attention_scale": ("head", "width", "none"),
    "theta": (1e4, 1e3, 1e5, 1e6, 100.0),
    "rotary_size": ("all", "half", "quarter"),
}
WINDOW = 64
SHORT_WINDOW = 16  # where the context is not known; past it, a wrong theta can beat the right one
LONGEST_GUESSED_CONTEXT = 256
MIN_TOKENS = 500
ROUND_WORK, ROUND_TOKENS = 1.4e9, (64, 512)  # parameters x tokens of a first comparison; a close call gets more
MOST_WORK, MOST_TOKENS = 6e10, (1024, 32768)
SEARCH_WORK, TRIALS = 1e11, (40, 600)  # parameters x tokens x trials
SIGNIFICANT = 3.5  # standard errors; a search makes some fifty comparisons
MATERIAL = 0.05  # root mean square change of a token's loss, in nats: a divergence of about 0.001 nats
CLEAR = 0.03  # nats
FAIR_SHARE = 0.3  # on small models of Shakespeare, true choices gave 0.35 or more, and false ones 0.17
DOUBTS_FOLLOWED, ROTATIONS_FOLLOWED = 6, 4
LEARNED = 0.9  # the most that a working model's loss can be, as a share of the unigram loss
CHEATS = 0.5  # a model that was trained without a mask falls below this share, by reading its targets


@dataclass(frozen=True)
class Gap:
    """How much higher a rival's loss is, token by token."""

    mean: float
    spread: float
    tokens: int

    @property
    def is_significant(self) -> bool:
        return abs(self.mean) * math.sqrt(self.tokens) > SIGNIFICANT * self.spread

    @property
    def is_material(self) -> bool:
        return math.hypot(self.mean, self.spread) > MATERIAL

    @property
    def rules_out_rival(self) -> bool:
        """Whether the rival loses by as much as it would against the true model.

        That is their KL divergence, about half the variance of the gap. Far below it, neither choice is right.
        """
        return self.is_significant and self.mean > min(CLEAR, FAIR_SHARE * self.spread**2 / 2)


def _gap(rival: Tensor, ours: Tensor) -> Gap:
    differences = (rival - ours).nan_to_num(nan=100.0)
    return Gap(float(differences.mean()), float(differences.std()), differences.numel())


def unigram_loss(ids: Tensor) -> float:
    return float(torch.special.entr(ids.bincount() / len(ids)).sum())


def sample_windows(ids: Tensor, length: int, tokens: int) -> Tensor:
    """Rows of `length` + 1 ids that share no target, from all over the text."""
    rows = ids.unfold(0, length + 1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: max(1, tokens // length)]]


def window_losses(model: TinyGPTForCausalLM, windows: Tensor) -> Tensor:
    """Each target's loss, as (rows, length)."""
    batches = windows.split(max(1, ROUND_TOKENS[1] // windows.shape[1]))
    return torch.cat([token_losses(model(rows[:, :-1], use_cache=False).logits, rows[:, 1:]) for rows in batches])


class LossSearch:
    """Compares choices by their paired per-token losses, and refuses a close call that matters."""

    def __init__(
        self, anatomy: Anatomy, switches: Switches, ids: Tensor, context: int | None, on_trial: Callable[[], object]
    ) -> None:
        if len(ids) < MIN_TOKENS:
            raise InputError(f"--text has {len(ids)} tokens; at least {MIN_TOKENS} are needed. Give the training text.")
        self.anatomy, self.ids, self.on_trial = anatomy, ids, on_trial
        self.length = min(context, WINDOW) if context else SHORT_WINDOW
        self.switches = {name: _worth_comparing(name, switch, self.length) for name, switch in switches.items()}
        parameters = anatomy.block_parameters + anatomy.vocabulary * anatomy.width
        self.windows = sample_windows(ids, self.length, clamp(MOST_WORK / parameters, MOST_TOKENS))
        self.first_rows = max(1, clamp(ROUND_WORK / parameters, ROUND_TOKENS) // self.length)
        self.trials = clamp(SEARCH_WORK / (parameters * self.first_rows * self.length), TRIALS)
        self._losses: dict[Hashable, Tensor] = {}
        self.search = Search(self.switches, lambda choice: float(self.losses(choice, self.first_rows).mean()))

    def losses(self, choice: Choice, rows: int) -> Tensor:
        known = self._losses.get(choice.identity(), torch.empty(0, self.length))
        if len(known) < min(rows, len(self.windows)):
            self.on_trial()
            model = assemble(self.anatomy, choice, self.length)
            known = torch.cat([known, window_losses(model, self.windows[len(known) : rows])])
            self._losses[choice.identity()] = known
        return known[:rows]

    def compare(self, rival: Choice, choice: Choice) -> Gap:
        """Compare two choices, on more and more text until one clearly wins or the two hardly differ."""
        rows = self.first_rows
        while True:
            gap = _gap(self.losses(rival, rows), self.losses(choice, rows))
            if gap.is_significant or not gap.is_material or rows >= len(self.windows):
                return gap
            rows *= 2

    def find(self) -> tuple[Choice, dict[str, str]]:
        """The best choice, and the reason for each switch's value."""
        choice = self.search.climb(first_choice(self.switches), self._beats)
        for _ in range(4):  # two switches can hide each other's effect
            better = next((other for other in self._leaps(choice) if self._beats(other, choice)), None)
            if better is None:
                break
            choice = self.search.climb(better, self._beats)
        self._check_learned(choice)
        self._check_rotation(choice)
        return choice, {name: found for name in self.switches if (found := self._reason(name, choice))}

    def _check_rotation(self, choice: Choice) -> None:
        """Refuse an unusual theta if the usual one does as well on another share of each head."""
        usual = choice.but(theta=self.switches["theta"].options[0])
        for rival in self.search.rivals(usual, "rotary_size") if usual.theta != choice.theta else []:
            gap = self.compare(rival, choice)
            if gap.is_material and not gap.rules_out_rival:
                raise InputError(
                    f"The text cannot decide between rotating {choice.rotated} features of each head with theta "
                    f"{show(choice.theta)}, and {rival.rotated} with theta {show(rival.theta)}, but their predictions "
                    "differ. Give --reference, --rotary-size or --theta."
                )

    def _refuse_if_unmasked(self, choice: Choice) -> None:
        """Blame the mask if a model that fails with it does very well without.

        Only then: the induction heads of a causal model also read the next token when they can.
        """
        windows = self.windows[: self.first_rows]

        def loss(choice: Choice) -> float:
            self.on_trial()
            logits = NO_MASK.run(assemble(self.anatomy, choice, self.length), windows[:, :-1], 0)
            return float(token_losses(logits, windows[:, 1:]).mean())

        search, unigram = Search(self.switches, loss), unigram_loss(self.ids)
        start = min(choice, first_choice(self.switches), key=search.score)
        best = search.descend(start, [*FIRST_TOKEN_AXES, *ATTENTION_AXES], self.trials // 2, 0.97, CHEATS * unigram)
        if (unmasked := search.score(best)) <= CHEATS * unigram and (masked := self.loss(best)) > LEARNED * unigram:
            raise NO_MASK.refusal(
                0, f"Its loss on the text is {unmasked:.2f} nats without a mask, and {masked:.2f} with."
            )

    def _leaps(self, choice: Choice) -> Iterator[Choice]:
        """Candidates that differ in several switches at once, which `climb` cannot reach."""
        yield self.search.descend(choice, [*FIRST_TOKEN_AXES, *ATTENTION_AXES], self.trials, gain=0.97)
        # Rotating fewer features is much like rotating the last ones slowly, with a larger theta.
        rotations = (choice.but(**change) for change in self.search.changes(choice, ("rotary_size", "theta")))
        yield from sorted(rotations, key=self.search.score)[:ROTATIONS_FOLLOWED]
        doubts = ((name, rival) for name in self.switches for rival in self._doubts(name, choice))
        for name, rival in itertools.islice(doubts, DOUBTS_FOLLOWED):
            yield self.search.climb(rival, self._beats, held=name)

    def _doubts(self, name: str, choice: Choice) -> list[Choice]:
        """The rivals that predict otherwise, and that the text does not rule out."""
        gaps = ((rival, self.compare(rival, choice)) for rival in self.search.rivals(choice, name))
        return [rival for rival, gap in gaps if gap.is_material and not gap.rules_out_rival]

    def _beats(self, rival: Choice, choice: Choice) -> bool:
        gap = self.compare(rival, choice)
        return gap.mean < 0 and gap.is_significant and gap.is_material

    def _reason(self, name: str, choice: Choice) -> str | None:
        switch, value = self.switches[name], getattr(choice, name)
        prior = switch.reason if value == switch.options[0] else None
        gaps = [(self.compare(rival, choice), getattr(rival, name)) for rival in self.search.rivals(choice, name)]
        if not gaps:
            return prior
        if prior is None and (doubts := self._doubts(name, choice)):
            gap, other = self.compare(doubts[0], choice), getattr(doubts[0], name)
            raise InputError(
                f"The text cannot decide between {describe(name, value)} and {describe(name, other)}: their losses "
                f"differ by only {abs(gap.mean):.4f} nats over {gap.tokens:,} tokens, but their predictions differ. "
                f"Give --reference{'' if name in ROLES else f', or {flag(name)}'}."
            )
        gap, other = min(gaps, key=lambda pair: pair[0].mean)
        rival = "the next best" if name in ROLES else show(other)
        if gap.rules_out_rival:
            found = f"lowest loss, by {gap.mean:.3f} nats over {rival}"
        else:
            found = (
                f"the text does not tell it from {rival}" if gap.is_material else f"{rival} predicts almost the same"
            )
        return f"{prior}; {found}" if prior else found

    def loss(self, choice: Choice) -> float:
        return float(self.losses(choice, 8 * self.first_rows).mean())

    def _check_learned(self, choice: Choice) -> None:
        loss, unigram = self.loss(choice), unigram_loss(self.ids)
        if not loss < LEARNED * unigram:
            self._refuse_if_unmasked(choice)
            raise InputError(
                f"No choice of switches predicts the text: the lowest loss is {loss:.2f} nats, and token counts alone "
                f"give {unigram:.2f}. The model is barely trained, this is not its text or tokenizer, or it has a part "
                "that ours lacks. Give --reference. To take only the characters from a text, give it as --tokenizer."
            )
        # A first token ignores queries, keys and rotations, so it is predicted rightly even where those are wrong.
        rows = 4 * self.first_rows
        pairs = self.windows[:rows].unfold(1, 2, 1).flatten(0, 1)
        alone = window_losses(assemble(self.anatomy, choice, 1), pairs).view(-1, self.length)
        gap = _gap(self.losses(choice, rows), alone)
        if gap.mean > 0 and gap.is_significant:
            self._refuse_if_unmasked(choice)
            raise InputError(
                f"With the best switches, earlier tokens make the loss {gap.mean:.2f} nats worse, so the model's "
                "attention or positions are not among those tried. Give --reference, or a shorter --context."
            )

    def useful_context(self, choice: Choice) -> int:
        """The longest window, in powers of two, whose end is predicted no worse than with half of it."""
        model = assemble(self.anatomy, choice, LONGEST_GUESSED_CONTEXT)
        context = SHORT_WINDOW // 2
        while context < LONGEST_GUESSED_CONTEXT:
            self.on_trial()
            windows, end = sample_windows(self.ids, 2 * context, self.windows.numel() // 3), context // 2
            gap = _gap(window_losses(model, windows)[:, -end:], window_losses(model, windows[:, context:])[:, -end:])
            if gap.mean > CLEAR and gap.is_significant:
                break
            context *= 2
        if context < SHORT_WINDOW:
            raise InputError(
                f"The checkpoint does not show its context, and windows of {SHORT_WINDOW} tokens are already too long "
                "for it. Give --context."
            )
        return context


def _worth_comparing(name: str, switch: Switch, length: int) -> Switch:
    """The switch with only those options that a loss can tell apart, in windows of that length."""
    first, *others = switch.options
    if name in SLIGHT:
        others = []
    elif name == "tables":
        others = [tables for tables in others if tables.hold(length)]
    elif name in COMMON_OPTIONS:
        twin = "gelu" if first == "gelu_pytorch_tanh" else None
        others = [option for option in others if option in COMMON_OPTIONS[name] and option != twin]
    return Switch([first, *others], switch.reason)
