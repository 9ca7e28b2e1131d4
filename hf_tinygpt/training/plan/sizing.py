"""Choose the vocabulary, the model's size and the regularisation from the amount of text and the budget.

scripts/fit_sizing.py fits the step's costs and checks the thresholds; docs/benchmarks.md says on what.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...data.options import MIN_BPE_VOCABULARY
from ...data.store import Text
from ...model.configuration_tinygpt import TinyGPTConfig
from ..budget import Speed
from ..options import TrainOptions
from ..schedule import DEFAULT_LR
from .window import LONG


class Shape(NamedTuple):
    layers: int
    width: int
    context: int
    batch_size: int
    min_steps: int = 0  # with fewer steps, the shape before it learns more in the same time
    min_tokens: int = 0  # with less text, the shape before it generalises as well
    min_given_steps: int = 0  # the same for a run by steps, which loses no steps by being larger


SHAPES = (
    Shape(2, 64, 128, 6, min_steps=0, min_tokens=0, min_given_steps=0),
    Shape(2, 96, 256, 3, min_steps=220, min_tokens=0, min_given_steps=200),
    Shape(2, 128, 256, 4, min_steps=350, min_tokens=0, min_given_steps=250),
    Shape(2, 128, 1024, 1, min_steps=450, min_tokens=0, min_given_steps=600),
    Shape(3, 128, 1024, 1, min_steps=780, min_tokens=50_000, min_given_steps=1000),
    Shape(3, 192, 1024, 2, min_steps=1500, min_tokens=600_000, min_given_steps=1500),
    Shape(4, 256, 1024, 3, min_steps=1800, min_tokens=1_200_000, min_given_steps=2500),
    Shape(6, 384, 1024, 8, min_steps=2500, min_tokens=3_000_000, min_given_steps=3500),
    Shape(8, 512, 1024, 8, min_steps=5000, min_tokens=10_000_000, min_given_steps=10_000),
)
HEAD_SIZE = 64
SAMPLE_TEMPERATURE = 0.8
ADAMW_MAX_GRAD_NORM = 1.0  # for fine-tuning with AdamW alone

MAX_EPOCHS = 25  # in one round of a timed run; validation loss had stopped falling by then
TEACHER_EPOCHS, MIN_TEACHER_STEPS = 9, 400
SHORTEST_TEACHER = 0.7  # of that length
STUDENT_COST = 1.35  # of a plain step, since a teacher reads the batch too
MIN_PLANNED_STEPS = 200  # what even a few lines of text need
STEPS_PER_EPOCH = 40  # a short text gets smaller steps, to have at least this many
SMALLEST_CONTEXT, SMALLEST_BATCH = 32, 8
WINDOWS_PER_EPOCH = 100  # at least
MAX_SHRINK_PER_STEP = 0.1
# Tuned on Shakespeare, Russian and Python's library.
NOISY_LR, FULL_LR_STEPS, FULL_LR_EPOCHS = 0.014, 350, 5

ATTENTION_COST = 2.5  # for each token of context and each feature, in multiply-adds of a large matmul
STEP_COSTS = (0.0031, 1.4, 230.0, 7.4)  # seconds for each of `step_terms`

# For a first estimate, before there is a tokenizer.
TYPICAL_BYTES_PER_TOKEN, TYPICAL_VOCABULARY = 2.7, 1536
MERGES_PER_ROOT_BYTE, EPOCHS_POWER, MOST_COUNTED_EPOCHS, MAX_VOCABULARY = 2.3, 0.7, 9.0, 16_384
MERGES_PER_CHARACTER = 1.25  # one of three bytes shares its first merge with others; tuned on Chinese poems
WORD_LIKE_CHARACTERS = 16  # documents that are shorter on average


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that decides a run's weights, besides its tokens and a timed run's clock."""

    layers: int | None = None  # a base model brings its own sizes
    width: int | None = None
    heads: int | None = None
    context: int
    row_tokens: int  # on average; conversations do not fill the context
    batch_size: int  # over all processes
    lr: float
    weight_decay: float
    expected_steps: int
    max_steps: int  # of a run by steps, or of a timed run's first round
    keeps_weight_decay: bool = False  # in later rounds too
    precision: str = "f32"
    seed: int = 0
    eval_every: int | None = None  # steps; None leaves it to the monitor
    schedule: str | None = None  # a timed run makes its own as it goes
    optimizer: Literal["muon", "adamw"] = "muon"
    max_grad_norm: float = 0.3  # the first steps' large gradients would otherwise hold AdamW back for a hundred more
    config: TinyGPTConfig | None = None  # of a new model
    init: str | None = None  # how its weights start
    lora_rank: int | None = None
    first_new_token: int | None = None  # if any were added to a base model

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.row_tokens

    def pin(self, options: TrainOptions) -> TrainOptions:
        """The options that would choose this plan's sizes."""
        names = ("layers", "width", "heads", "context", "batch_size", "lr", "weight_decay", "precision", "init")
        pinned = {name: getattr(self, name) for name in names}
        return dataclasses.replace(options, optimizer=self.optimizer if options.base else None, **pinned)


@dataclass(frozen=True)
class Compute:
    """What a timed run has to spend."""

    seconds: float
    speed: Speed

    def steps(self, shape: Shape, vocab_size: int) -> int:
        terms = step_terms(shape, vocab_size, self.speed)
        return max(1, int(self.seconds / sum(cost * term for cost, term in zip(STEP_COSTS, terms, strict=True))))


def step_terms(shape: Shape, vocab_size: int, speed: Speed) -> tuple[float, ...]:
    """What a step's time is made of: Python, matmuls, and elementwise work on activations and logits."""
    tokens = shape.batch_size * shape.context
    flops = speed.flops_at(tokens, shape.width)
    matmuls = (
        6 * tokens * shape.width * (shape.layers * (12 * shape.width + ATTENTION_COST * shape.context) + vocab_size)
    )
    activations, logits = tokens * shape.layers * shape.width, tokens * vocab_size
    return 1 + shape.layers, matmuls / flops, activations / speed.elements, logits / speed.elements


def make_plan(
    options: TrainOptions, tokens: int, vocab_size: int, compute: Compute | None, longest: float = math.inf
) -> Plan:
    shape = largest_shape(SHAPES, options, tokens, vocab_size, compute, longest)
    return plan_for(shape, options, tokens, vocab_size, compute, longest)


def largest_shape(
    shapes: Sequence[Shape],
    options: TrainOptions,
    tokens: int,
    vocab_size: int,
    compute: Compute | None,
    longest: float = math.inf,
) -> Shape:
    """The largest that both the budget and the text can fill. A run by steps does not depend on the machine."""
    for shape in reversed(shapes):
        steps = _affordable_steps(adapt_shape(shape, options, tokens, longest), options, vocab_size, compute)
        if tokens >= shape.min_tokens and steps >= (shape.min_steps if compute else shape.min_given_steps):
            break
    return shape


def _affordable_steps(shape: Shape, options: TrainOptions, vocab_size: int, compute: Compute | None) -> int:
    return compute.steps(shape, vocab_size) if compute else options.steps or 1


def plan_for(
    shape: Shape,
    options: TrainOptions,
    tokens: int,
    vocab_size: int,
    compute: Compute | None,
    longest: float = math.inf,
) -> Plan:
    """The steps, learning rate and weight decay for a new model of this shape. `longest` limits the context."""
    shape = adapt_shape(shape, options, tokens, longest)
    epoch = tokens / (shape.batch_size * shape.context)  # in steps
    steps = _affordable_steps(shape, options, vocab_size, compute)
    alone = max(MIN_PLANNED_STEPS, MAX_EPOCHS * epoch)  # the most steps, for a model without teachers
    max_steps = options.steps or math.ceil(teacher_steps(epoch) if has_time_for_teachers(steps, epoch) else alone)
    steps = min(steps, max_steps)
    lr = options.lr or _learning_rate(steps, epoch, shape)
    return Plan(
        layers=shape.layers,
        width=shape.width,
        heads=options.heads or choose_heads(shape.width),
        context=shape.context,
        row_tokens=shape.context,
        batch_size=shape.batch_size,
        lr=lr,
        weight_decay=weight_decay(steps, epoch, lr) if options.weight_decay is None else options.weight_decay,
        expected_steps=steps,
        max_steps=max_steps,
    )


def adapt_shape(shape: Shape, options: TrainOptions, tokens: int, longest: float) -> Shape:
    """The shape under the user's own choices, with smaller steps for a short text, and no context above `longest`."""
    step_tokens = min(shape.batch_size * shape.context, tokens // STEPS_PER_EPOCH)
    useful = min(tokens / WINDOWS_PER_EPOCH, longest)
    context = options.context or min(tokens, shape.context, 2 ** int(math.log2(max(SMALLEST_CONTEXT, useful))))
    even_heads = 2 * (options.heads or 1)  # rotary positions need an even head size
    return shape._replace(
        layers=options.layers or shape.layers,
        width=options.width or even_heads * math.ceil(shape.width / even_heads),
        context=context,
        batch_size=options.batch_size or max(1, max(step_tokens, SMALLEST_BATCH * SMALLEST_CONTEXT) // context),
    )


def choose_heads(width: int, head_size: int = HEAD_SIZE) -> int:
    counts = [heads for heads in range(1, width // 2 + 1) if width % (2 * heads) == 0] or [1]
    wanted = min(head_size, max(8, width / 2))  # copying needs two heads
    return min(counts, key=lambda heads: abs(math.log(width / heads / wanted)))


def _learning_rate(steps: int, epoch: float, shape: Shape) -> float:
    """Lower for a batch of one long passage, whose gradient is noisy, unless the text will be learnt by heart."""
    is_noisy = shape.batch_size == 1 and shape.context >= LONG and FULL_LR_STEPS < steps <= FULL_LR_EPOCHS * epoch
    return NOISY_LR if is_noisy else DEFAULT_LR


def teacher_steps(epoch: float) -> float:
    return max(MIN_TEACHER_STEPS, TEACHER_EPOCHS * epoch)


def has_time_for_teachers(steps: float, epoch: float) -> bool:
    """For two and their student, which is the least that beats one model."""
    return steps >= (2 + STUDENT_COST) * SHORTEST_TEACHER * teacher_steps(epoch)


def weight_decay(steps: float, epoch: float, lr: float) -> float:
    """Forgetting within about one epoch beat dropout at every size tried."""
    strength = min(2.0, max(0.7, math.sqrt(steps / epoch / 8)))
    return min(10.0, float(f"{min(MAX_SHRINK_PER_STEP, strength / min(epoch, max(steps, 1000))) / lr:.2g}"))


def expected_bytes(options: TrainOptions, text_bytes: int, compute: Compute | None) -> int:
    """Roughly how much text the run will get through, counting every epoch."""
    bytes_per_token = 1 if options.tokenizer == "char" else TYPICAL_BYTES_PER_TOKEN
    tokens = math.ceil(text_bytes / bytes_per_token)
    plan = make_plan(options, tokens, TYPICAL_VOCABULARY, compute)
    return int(plan.expected_steps * plan.step_tokens * bytes_per_token)


def choose_vocab_size(text: Text, text_bytes: int, bytes_to_read: int) -> int:
    """Longer tokens get through more text in the time, but rare ones overfit once the text is read many times."""
    counts = Counter(sample := "".join(text.passages(min(200_000, max(1000, bytes_to_read // 3)))))
    # Outside ASCII, a common character takes a merge of its own before it is even one token.
    characters = sum(not character.isascii() and count >= 8 for character, count in counts.items())
    # A letter of two bytes, as in Russian or Greek, says no more than one of ASCII.
    second_bytes = sum(count for character, count in counts.items() if len(character.encode()) == 2)
    size = text_bytes * (1 - second_bytes / len(sample.encode()))
    epochs = min(MOST_COUNTED_EPOCHS, max(1.0, bytes_to_read / size))
    merges = MERGES_PER_ROOT_BYTE * math.sqrt(min(size, bytes_to_read)) / epochs**EPOCHS_POWER
    if text.length < WORD_LIKE_CHARACTERS * text.count:
        return MIN_BPE_VOCABULARY + characters  # new names and words are made letter by letter
    return min(MAX_VOCABULARY, 64 * math.ceil((MIN_BPE_VOCABULARY + merges + MERGES_PER_CHARACTER * characters) / 64))
