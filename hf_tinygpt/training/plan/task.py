"""What a new model gets for a task: short prompts, each with a short right answer, such as sums.

Such a model learns next to nothing for hundreds of steps, and then finds the rule. So it needs many steps more than it
needs size, and many epochs. All was tuned on sums of two and three digits, and on reversing and sorting.
"""

import math
import re
from collections import Counter
from typing import Any

from ..options import TrainOptions
from .sizing import Compute, Plan, Shape, adapt_shape, choose_heads, largest_shape

SHAPES = (
    Shape(2, 64, 16, 64),
    Shape(3, 96, 16, 64, min_steps=3000, min_given_steps=5000),
    Shape(4, 128, 16, 128, min_steps=5000, min_given_steps=20_000),
)
HEAD_SIZE = 8  # with half as many heads, one seed in four never learnt sums with a one-digit number
# Its answers are in fixed places, which fast rotation and biases let a head find. Nothing is gained by copying.
SWITCHES: dict[str, Any] = {
    "attention_bias": True,
    "rope_theta": 100.0,
    "attention_scale": 0.5,  # above the usual, so that attention sharpens hundreds of steps sooner
    "embedding_scale": 1.0,
    "tie_word_embeddings": False,
}
LR, WEIGHT_DECAY = 0.012, 0.1
MOST_EPOCHS, FEWEST_STEPS = 100, 1000  # of a timed run's first round
COMMON_WORD = 5  # occurrences
_WORD = re.compile(r"[^\W\d_]+")


def without_rare_words(documents: list[str]) -> list[str]:
    """The text to learn merges from. A word that seldom recurs is likely what the task works on, letter by letter."""
    counts = Counter(word for document in documents for word in _WORD.findall(document))
    return [_WORD.sub(lambda word: word[0] * (counts[word[0]] >= COMMON_WORD), document) for document in documents]


def make_task_plan(options: TrainOptions, tokens: int, vocab_size: int, compute: Compute | None) -> Plan:
    """`options.context` is the mean length of a record."""
    shapes = [each._replace(context=options.context or each.context) for each in SHAPES]
    shape = adapt_shape(largest_shape(shapes, options, tokens, vocab_size, compute), options, tokens, math.inf)
    steps = options.steps or max(FEWEST_STEPS, math.ceil(MOST_EPOCHS * tokens / (shape.batch_size * shape.context)))
    return Plan(
        layers=shape.layers,
        width=shape.width,
        heads=options.heads or choose_heads(shape.width, HEAD_SIZE),
        context=shape.context,
        row_tokens=shape.context,
        batch_size=shape.batch_size,
        lr=options.lr or LR,
        weight_decay=WEIGHT_DECAY if options.weight_decay is None else options.weight_decay,
        expected_steps=min(steps, compute.steps(shape, vocab_size)) if compute else steps,
        max_steps=steps,
    )
