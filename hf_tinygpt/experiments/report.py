"""A comparison's report: one HTML file that loads nothing else."""

from pathlib import Path

from ..evaluation.pages import picture_address, write_page
from ..publishing.card import base_name
from ..runtime.options import write_value
from .plots import plots
from .results import Comparison


def write_report(file: Path, comparison: Comparison) -> None:
    headings, *rows = comparison.cells()
    write_page(
        file,
        "experiments/report.html",
        name=base_name(file.parent),
        headings=headings,
        rows=rows,
        findings=comparison.findings(),
        plots=[(title, note, picture_address(figure)) for title, note, figure in plots(comparison)],
        shared={name: write_value(value) for name, value in comparison.shared.items()},
        arms=comparison.arms,
    )
