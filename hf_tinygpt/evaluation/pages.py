"""What the reports share: one HTML file that loads nothing else, with its plots inside it."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..runtime.terminal import printable
from ..storage.atomic import writing_whole


def write_page(file: Path, template: str, **values: Any) -> None:
    """Every value is escaped, and has its control characters spelt out."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("hf_tinygpt", "."),
        autoescape=True,
        finalize=lambda value: printable(str(value)),
        undefined=jinja2.StrictUndefined,
    )
    page = templates.get_template(template).render(**values)
    with writing_whole(file) as stream:
        stream.write(page.encode(errors="backslashreplace"))


def new_plot(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e5e5")
    return figure, axes


def picture_address(figure: Figure) -> str:
    """The figure as SVG, in a data URL."""
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a name in another script; the table has it
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
