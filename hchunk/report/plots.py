"""The three plots of a run's report, and the style that all plots share."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hchunk.evaluation.result_files import TrainedArm
from hchunk.text import printable

Metrics = Mapping[str, list[dict[str, float]]]  # for each arm, the rows of its metrics.csv

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MAX_POINTS = 100  # Beyond this, neighbouring steps are averaged.
LABELS = {
    "flops": "training FLOPs",
    "seconds": "training seconds",
    "validation_bits_per_byte": "held-out bits per byte",
    "bytes_per_unit": "bytes per chunk or token",
}


def plots(metrics: Metrics, arms: Mapping[str, TrainedArm]) -> dict[str, bytes]:
    """Each plot as SVG, under its title."""
    rates = _curves(metrics, "flops", "bytes_per_unit")
    axes = rates.axes[0]
    for number, arm in enumerate(arms.values()):
        if arm.target_bytes_per_unit:
            axes.axhline(arm.target_bytes_per_unit, color=colour(number), linestyle="--", linewidth=1)
    # A router swings widely in its first steps, which would flatten the rest.
    axes.set_ylim(0, 2 * max(max(arm.bytes_per_unit, arm.target_bytes_per_unit or 0) for arm in arms.values()))
    figures = {
        "Bits per byte against FLOPs": _curves(metrics, "flops", "validation_bits_per_byte", marker="o"),
        "Bits per byte against seconds": _curves(metrics, "seconds", "validation_bits_per_byte", marker="o"),
        "Bytes per chunk over training": rates,
    }
    return {title: svg(figure) for title, figure in figures.items()}


def _curves(metrics: Metrics, x: str, y: str, **style: Any) -> Figure:
    figure, axes = new_plot(LABELS[x], LABELS[y])
    for number, (name, rows) in enumerate(metrics.items()):
        points = np.array([(row[x], row[y]) for row in rows if y in row])
        points = np.array([part.mean(0) for part in np.array_split(points, min(len(points), MAX_POINTS))])
        axes.plot(*points.T, label=name, color=colour(number), markersize=3, **style)
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    return figure


def new_plot(x_label: str, y_label: str, size: tuple[float, float] = (4, 3.1)) -> tuple[Figure, Axes]:
    """An empty plot, with its size in inches."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.ticklabel_format(useOffset=False)  # Else values near 1 are labelled by their distance from it.
    return figure, axes


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def plain_label(name: str) -> str:
    """`name`, safe to draw. matplotlib reads a formula between dollar signs, and hides a label that starts with "_"."""
    return " " * name.startswith("_") + printable(name).replace("$", r"\$")


def svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()


def pdf(figure: Figure) -> bytes:
    stream = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # TrueType, since publishers refuse the default Type 3.
        figure.savefig(stream, format="pdf", metadata={"CreationDate": None})
    return stream.getvalue()
