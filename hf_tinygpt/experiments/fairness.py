"""What can make a sweep or a comparison unfair, whichever way its runs were made."""

from collections.abc import Iterable

from .trials import Trial

UNEQUAL = 1.1  # times the steps, or the tokens


def unequal(trials: list[Trial], metric: str, ratio: float = UNEQUAL) -> str | None:
    """The metric's range over the runs, if the highest is over `ratio` times the lowest."""
    amounts = [trial.metrics[metric] for trial in trials if metric in trial.metrics]
    return f"from {min(amounts):,} to {max(amounts):,}" if amounts and max(amounts) > ratio * min(amounts) else None


def other_records(trials: list[Trial]) -> list[str]:
    if not (sizes := unequal(trials, "bytes", ratio=1)):
        return []
    return [
        f"They were scored on different parts of the text, {sizes} bytes, so their scores cannot be compared. A short "
        "context skips long records, and a large base is scored on less."
    ]


def word_against_others(tokenizers: Iterable[str | None]) -> list[str]:
    if len({name == "word" for name in tokenizers if name}) < 2:
        return []
    return [
        "Bits per byte can flatter the word tokenizer. The others pay to spell a symbol that only the held-out text "
        "has, and for runs of spaces."
    ]
