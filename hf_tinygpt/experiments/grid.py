"""A sweep's runs: every combination of the varied values, with all other choices made once and held."""

import difflib
import itertools
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeVar

from more_itertools import all_equal, map_reduce

from ..model.configuration_tinygpt import TinyGPTConfig
from ..runtime.errors import InputError
from ..training.options import INITS, TrainOptions
from ..training.output.best import AVERAGE_EVERY
from ..training.plan.copying_start import DECIDING_FIELDS
from ..training.plan.model_config import FIELD_OF_OPTION, read_config_file, read_switches
from ..training.plan.sizing import Plan, choose_heads
from ..training.tokens.prepare import Tokens
from .options import TRAIN_OPTIONS, SweepOptions, normal_value

Setting = dict[str, Any]  # a value for each varied name
Value = TypeVar("Value")
Held = dict[str, Any]  # options of `train`

CURVE_POINTS = 10
MOST_SHRINK = 0.5  # of a weight in one step, at the grid's highest learning rate
_OPTION_OF_FIELD = {field: option for option, field in FIELD_OF_OPTION.items()}
# If one of these names is varied, some of its values would not suit a later way of starting.
_LAST_INIT_FOR = {
    "random": {"preset", "position_embedding_type", "config"},
    "embeddings": {"norm_placement"},
    "residuals": {"layers", "width", "heads", *DECIDING_FIELDS},
}


class Grid:
    def __init__(self, options: SweepOptions) -> None:
        """Refuses a name or a value that no run could take."""
        self.fixed, self.seeds = options.fixed(), range(options.seed, options.seed + options.seeds)
        self.vary = {
            name: [normal_value(name, each) for each in values] for name, values in (options.vary or {}).items()
        }
        # A size has two names, such as width and hidden_size.
        self._values = {_OPTION_OF_FIELD.get(name, name): values for name, values in self.vary.items()}
        if len(self._values) < len(self.vary):
            raise InputError(f"Two of {', '.join(self.vary)} are the same size. Vary one of them.")
        given = {_OPTION_OF_FIELD.get(name, name) for name in (*self.fixed, *self.fixed.get("set", ()))}
        if both := given & self._values.keys() & FIELD_OF_OPTION.keys():
            raise InputError(f"{min(both)} is both given and varied. Leave one of them out.")
        self._check_fields(may_have_heads=bool({"heads", "config"} & {*given, *self._values}))
        in_files = (
            name for file in self.vary.get("config", ()) for name in read_config_file(TrainOptions(config=file))
        )
        self.changing = {*self._values, *(_OPTION_OF_FIELD.get(name, name) for name in in_files)}  # between its runs
        self.settings = [dict(zip(self.vary, each, strict=True)) for each in itertools.product(*self.vary.values())]

    def _check_fields(self, may_have_heads: bool) -> None:
        fields = {*TinyGPTConfig.__annotations__, "rope_theta"}
        for name in (name for name in self.vary if name not in TRAIN_OPTIONS):
            if name not in fields:
                nearest = difflib.get_close_matches(name, [*TRAIN_OPTIONS, *fields], n=1, cutoff=0)[0]
                raise InputError(f"--vary {name} is no option of train, and no config field. The nearest is {nearest}.")
            heads = 1 if name == "num_key_value_heads" and may_have_heads else None
            try:
                for value in self.vary[name]:
                    read_switches(TrainOptions(heads=heads, set={name: value}))
            except InputError as error:
                raise InputError(str(error).replace("--set", "--vary")) from error

    def options_of(self, setting: Setting, held: Held) -> tuple[TrainOptions, dict[str, Any]]:
        """One run's options, and its other config fields. `held` fills in what is still open."""
        keywords = self.fixed | {name: value for name, value in setting.items() if name in TRAIN_OPTIONS}
        fields = self.fixed.get("set", {}) | {
            name: value for name, value in setting.items() if name not in TRAIN_OPTIONS
        }
        # These apply to only some of the varied values, and the other runs do without.
        if setting.get("tokenizer", "bpe") != "bpe":
            keywords.pop("vocab_size", None)
        if setting.get("lora") is False:
            keywords.pop("lora_rank", None)
        options, switches = read_switches(TrainOptions.from_keywords(keywords | {"set": fields}))
        unused = () if options.tokenizer == "bpe" else ("vocab_size",)
        chosen = {name: value for name, value in held.items() if name not in unused}
        return TrainOptions.from_keywords(chosen | options.given()), switches

    def first_possible(self, attempt: Callable[[Setting], Value]) -> Value:
        """What `attempt` makes of the run that the choices are made for.

        That has the largest budget, and leaves open what `train` can choose. If it is refused, any other will do.
        """
        is_new = "base" not in self.fixed | self.vary  # for a base, giving a learning rate chooses the optimizer
        left_open = ("layers", "width", "heads", "context", "batch_size", "weight_decay", "init", *["lr"] * is_new)
        largest = ("steps", "time", "lora", "vocab_size", "max_characters")
        reference = {
            name: max(values) if name in largest else "bpe" if "bpe" in values else values[0]
            for name, values in self.vary.items()
            if name in TRAIN_OPTIONS and name not in left_open
        }
        errors = []
        for setting in (reference, *self.settings):
            try:
                return attempt(setting)
            except InputError as error:
                errors.append(error)
        raise errors[-1]

    def hold(self, plan: Plan, tokens: Tokens, reference: TrainOptions, earlier: Held) -> Held:
        """The reference's choices, made to suit every run. Those that an earlier command made stay."""
        pinned = plan.pin(reference)
        names = ("layers", "width", "heads", "batch_size", "lr", "weight_decay", "precision", "optimizer")
        held = {name: getattr(pinned, name) for name in names} | {"vocab_size": tokens.vocab_size}
        if tokens.stream is not None:  # conversations get room for the longest, whatever the tokenizer
            held["context"] = plan.context
        steps = min(self._values.get("steps", [plan.expected_steps]))
        held["eval_every"] = AVERAGE_EVERY * math.ceil(steps / CURVE_POINTS / AVERAGE_EVERY)
        held["weight_decay"] = min(
            plan.weight_decay, float(f"{MOST_SHRINK / max(self._values.get('lr', [plan.lr])):.2g}")
        )
        if plan.width:
            held |= self._sizes_for_all(plan.width, plan.heads or 1)
        held = {name: value for name, value in held.items() if value is not None} | earlier
        if plan.init:
            lowered = [init for init, names in _LAST_INIT_FOR.items() if names & self._values.keys()]
            held["init"] = min([held.get("init", plan.init), *lowered], key=INITS.index)
        return held

    def _sizes_for_all(self, width: int, heads: int) -> Held:
        """A width that each varied number of heads divides, or heads that divide each varied width."""
        multiple = 2 * math.lcm(*self._values.get("heads", [1]))
        if widths := self._values.get("width"):
            return {
                "heads": heads if all(each % (2 * heads) == 0 for each in widths) else choose_heads(math.gcd(*widths))
            }
        return {"width": multiple * math.ceil(width / multiple)} if multiple <= 2 * width else {}

    def shared(self, runs: list[TrainOptions]) -> Held:
        """What these runs have in common, given or chosen."""
        private = ("out", "overwrite", "quiet", "report_to", "license", "seed", "set", *self._values)
        values = map_reduce((each for run in runs for each in run.given().items()), itemgetter(0), itemgetter(1))
        shared = {name: each[0] for name, each in values.items() if name not in private and all_equal(each)}
        return shared | self.fixed.get("set", {})
