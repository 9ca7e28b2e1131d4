"""A comparison's plots: its curves through training, and its score against each varied name."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from ..evaluation.pages import new_plot
from ..runtime.options import write_value
from ..runtime.terminal import printable
from .results import Comparison
from .trials import Arm

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
DASHES, MARKERS = ("-", "--", ":"), "os^Dv<>"
MOST_LINES, MOST_VALUES = 12, 12
LOGARITHMIC_FROM = 4  # the ratio of the highest value to the lowest
AXIS_LABELS = {"bits_per_byte": "Held-out bits per byte", "exact_match": "Held-out exact match"}


def plots(comparison: Comparison) -> Iterator[tuple[str, str, Figure]]:
    """Each with its title and a sentence on how to read it."""
    shown = [arm for arm in comparison.arms if any(trial.curve for trial in arm.finished)]
    best = f" These are the best {MOST_LINES} settings." if len(shown) > MOST_LINES else ""
    if shown := shown[:MOST_LINES]:
        note = "A line is a setting's mean on a few batches of held-out text, and its band spans the seeds."
        yield "Loss", f"Lower is better. {note}{best}", curves(shown, "bits_per_byte")
        if comparison.has_matches and all(
            "exact_match" in row for arm in shown for each in arm.finished for row in each.curve
        ):
            yield "Exact match", f"Higher is better. {note}{best}", curves(shown, "exact_match")
    finished = [arm for arm in comparison.arms if arm.finished]
    for name in comparison.varied:
        if len({write_value(arm.setting[name]) for arm in finished}) > 1:
            note = "A large mark is a setting's mean, and a small one is a seed."
            if len({_without(arm, name) for arm in finished}) > MOST_LINES:
                note += f" These are the best {MOST_LINES} lines."
            yield f"Against {name}", note, against(finished, name, comparison.metric)


def curves(arms: list[Arm], metric: str) -> Figure:
    figure, axes = new_plot(6.4, 4.2)
    ends = []
    for index, arm in enumerate(arms):
        runs = [np.array([(row["step"], row[metric]) for row in each.curve]).T for each in arm.finished if each.curve]
        steps = min(runs, key=lambda run: run[0, -1])[0]  # timed runs differ in length
        values, style = np.array([np.interp(steps, *run) for run in runs]), _style(index)
        axes.plot(steps, values.mean(0), label=_plain(arm.label), markersize=3, **style)
        axes.fill_between(steps, values.min(0), values.max(0), color=style["color"], alpha=0.15, linewidth=0)
        ends += list(values[:, len(steps) // 4 :].flat)
    if metric == "bits_per_byte":  # the first steps' losses would flatten all the rest
        margin = 0.08 * np.ptp(ends) or 0.1
        axes.set_ylim(min(ends) - margin, max(ends) + margin)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _finish(figure, axes, "Step", metric)


def against(arms: list[Arm], name: str, metric: str) -> Figure:
    """A line for each setting of the other names."""
    figure, axes = new_plot(6.4, 4.2)
    values = list({write_value(arm.setting[name]): arm.setting[name] for arm in arms}.values())
    is_number = all(isinstance(each, int | float) and not isinstance(each, bool) for each in values)
    values.sort(key=None if is_number else write_value)
    places = values if is_number else list(range(len(values)))
    lines: dict[str, list[tuple[Any, Arm]]] = {}
    for arm in arms:
        lines.setdefault(_without(arm, name), []).append((places[values.index(arm.setting[name])], arm))
    for index, (label, points) in enumerate(itertools.islice(lines.items(), MOST_LINES)):
        points.sort(key=lambda point: point[0])
        style = _style(index)
        axes.plot([at for at, _ in points], [arm.mean(metric) for _, arm in points], label=_plain(label), **style)
        seeds = np.array([(at, value) for at, arm in points for value in arm.values(metric)])
        axes.scatter(seeds[:, 0], seeds[:, 1], s=9, color=style["color"], alpha=0.5, linewidths=0)
    if is_number and values[-1] >= LOGARITHMIC_FROM * values[0] > 0:
        axes.set_xscale("log")
    if len(values) <= MOST_VALUES or not is_number:
        axes.set_xticks(places, [_plain(write_value(each)[-24:]) for each in values])
        axes.xaxis.set_minor_locator(NullLocator())
    return _finish(figure, axes, name, metric)


def _without(arm: Arm, name: str) -> str:
    return Arm({key: value for key, value in arm.setting.items() if key != name}, []).label


def _style(index: int) -> dict[str, Any]:
    """Lines differ in their marks too, so that colour is not needed to tell them apart."""
    turn, place = divmod(index, len(COLOURS))
    return {"color": COLOURS[place], "marker": MARKERS[place], "linestyle": DASHES[turn], "linewidth": 1.4}


def _finish(figure: Figure, axes: Axes, across: str, metric: str) -> Figure:
    axes.set(xlabel=_plain(across), ylabel=AXIS_LABELS[metric])
    if metric == "exact_match":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(lines := axes.get_lines()) > 1:
        labels = [str(line.get_label()) for line in lines]
        columns = max(1, min(4, 80 // (8 + max(map(len, labels)))))
        figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
    return figure


def _plain(text: str) -> str:
    """Matplotlib reads what is between dollar signs as mathematics."""
    return printable(text[:90]).encode(errors="replace").decode().replace("$", r"\$")
