"""What `inspect` returns, and how it shows itself in a terminal, a notebook and a page."""

import base64
import functools
import html
import os
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.errors import InputError
from ..runtime.terminal import format_size, say
from ..storage.atomic import writing_whole
from .page import is_page, render_page

LARGEST_PAGE, LARGEST_IN_NOTEBOOK = 50_000_000, 5_000_000  # bytes
MOST_SNAPSHOTS = 50  # on a page
LENS_SHOWN = 3  # of each layer's likeliest tokens
PREDICTION_BYTES = 24  # about what one takes on a page
BAR_WIDTH, EIGHTHS = 30, " ▏▎▍▌▋▊▉"


class Prediction(NamedTuple):
    token: str
    probability: float


@dataclass(frozen=True, repr=False, eq=False)
class Inspection:
    name: str  # of the model
    facts: str  # its sizes
    ids: list[int]
    tokens: list[str]  # they join to the text; a character of several goes with the last of them
    names: list[str]  # of the same tokens, each alone: part of a character is written as bytes
    is_special: list[bool]
    given: int  # how many tokens at the start are not predicted: the first, or a chat's whole prompt
    surprise: list[float]  # of each token, in bits; 0 for those that are given
    next_tokens: list[list[Prediction]]  # after each token, the likeliest first
    attention: Tensor  # (layers, heads, tokens, tokens); a row is how one token weighs those up to it
    lens: list[list[list[Prediction]]]  # `next_tokens` as each layer's output would give them
    _snapshots: Mapping[int, Callable[[], "Inspection"]]

    @functools.cached_property
    def snapshots(self) -> dict[int, "Inspection"]:
        """The same text in each model that the run kept, by step. They are loaded on first use."""
        return {step: inspect() for step, inspect in self._snapshots.items()}

    def summary(self) -> str:
        """The tokens with their surprise, and bars for what comes after the last."""
        shown = [_quoted(token or name) for token, name in zip(self.tokens, self.names, strict=True)]
        width = max(map(_columns, [*shown, "Token"]))
        lines = [f"{'Token':{width}}  Surprise   Likeliest next"]
        for at, (token, bits, (best, *_)) in enumerate(zip(shown, self.surprise, self.next_tokens, strict=True)):
            cost = "given" if at < self.given else f"{bits:.1f} bits"
            padding = " " * (width - _columns(token))
            lines.append(f"{token}{padding} {cost:>9}   {best.probability:6.1%} {_quoted(best.token)}")
        last = [(_quoted(token), probability) for token, probability in self.next_tokens[-1]]
        width = max(_columns(token) for token, _ in last)
        lines += ["", f"After {shown[-1]}:"]
        lines += [
            f"{token}{' ' * (width - _columns(token))} {share:6.1%} {_bar(share)}".rstrip() for token, share in last
        ]
        return "\n".join(lines)

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Write a page that needs no network. It replaces only an earlier page of this kind."""
        file = check_page_file(out)
        page = self._page(LARGEST_PAGE)
        file.parent.mkdir(parents=True, exist_ok=True)
        with writing_whole(file) as stream:
            stream.write(page.encode())
        return file

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        """The page, in a frame that keeps its styles and scripts apart from the notebook's."""
        if self._frame_bytes() > LARGEST_IN_NOTEBOOK:
            advice = 'This is too long to draw in a notebook. Shorten the text, or call .save("page.html").'
            return f"<p>{html.escape(advice)}</p><pre>{html.escape(self.summary())}</pre>"
        page, style = html.escape(self._page(LARGEST_IN_NOTEBOOK)), "width: 100%; height: 900px; border: 0"
        return f'<iframe title="Inside the model" style="{style}" srcdoc="{page}"></iframe>'

    def _frame_bytes(self) -> int:
        layers, heads, tokens, _ = self.attention.shape
        predictions = tokens * (layers * LENS_SHOWN + len(self.next_tokens[0]) + 3)
        return layers * heads * tokens * (tokens + 1) // 2 * 4 // 3 + predictions * PREDICTION_BYTES

    def _page(self, largest: int) -> str:
        if (size := self._frame_bytes()) > largest:
            raise InputError(
                f"A page of these {len(self.ids):,} tokens would take {format_size(size)}, and the limit is "
                f"{format_size(largest)}. Shorten the text."
            )
        steps = list(self._snapshots)
        if (room := min(MOST_SNAPSHOTS, largest // size - 1)) < len(steps):
            say(f"The page has room for {room} of the run's {len(steps)} snapshots.")
            steps = [steps[index] for index in torch.linspace(0, len(steps) - 1, room).round().long()]
        frames = []
        for step in steps:
            try:
                frames.append(self._snapshots[step]()._frame(f"Step {step:,}"))
            except InputError as error:
                say(f"Warning: the page leaves out step {step:,}. {error}")
        return render_page("inspect", self.name, self.facts, {"frames": [*frames, self._frame("Final model")]})

    def _frame(self, label: str) -> dict[str, Any]:
        """One model's part of the page's data."""

        def rounded(rows: list[list[Prediction]], count: int | None = None) -> list[list[tuple[str, float]]]:
            """Never to 0, which the page would show as impossible."""
            return [[(token, max(round(share, 5), 1e-5)) for token, share in row[:count]] for row in rows]

        layers, heads, tokens, _ = self.attention.shape
        queries, keys = torch.tril_indices(tokens, tokens)
        weights = self.attention[:, :, queries, keys].mul_(255).round_().byte()  # shown as whole percentages
        columns = zip(self.ids, self.tokens, self.names, self.is_special, self.surprise, strict=True)
        return {
            "label": label,
            "layers": layers,
            "heads": heads,
            "tokens": [
                {"id": token, "text": text, "name": name, "special": special}
                | ({"given": True} if at < self.given else {"bits": round(bits, 3)})
                for at, (token, text, name, special, bits) in enumerate(columns)
            ],
            "next": rounded(self.next_tokens),
            "lens": [rounded(layer, LENS_SHOWN) for layer in self.lens],
            "attention": base64.b64encode(weights.numpy().tobytes()).decode(),
        }


def check_page_file(out: str | os.PathLike[str]) -> Path:
    file = Path(os.path.expanduser(out))
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is {os.fspath(out)!r}; it must end in .html, so that a browser opens it.")
    if os.path.lexists(file) and not is_page(file, "inspect"):
        raise InputError(f"--out {file} exists, and is not a page that inspect wrote. Choose another name.")
    return file


def _quoted(token: str) -> str:
    """In quotes, so that its spaces show, and with whatever a terminal would hide or obey written as an escape."""
    return '"' + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in token) + '"'


def _columns(text: str) -> int:
    """Its width in a terminal."""
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text if not unicodedata.combining(each))


def _bar(share: float) -> str:
    whole, eighths = divmod(round(share * BAR_WIDTH * 8), 8)
    return "█" * whole + EIGHTHS[eighths]
