"""The three plots of a run's report, and the style that all plots share.

The scaling report's plots: each arm's score against compute, and its gap to the first arm.
"""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from hchunk.evaluation.result_files import TrainedArm
from hchunk.evaluation.results import Scaling, Verdict
from hchunk.evaluation.scaling import Series, gap
from hchunk.evaluation.scoring import Floats
from hchunk.report.scaling_tables import UNITS, fair_pairs
from hchunk.report.tables import amount
from hchunk.support.local_paths import shareable
from hchunk.support.text import printable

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


GREY = "#555e68"


def scaling_plots(results: Verdict, scaling: Scaling, series: dict[str, list[Series]]) -> dict[str, tuple[str, Figure]]:
    """Each plot's title and figure, under the name of its files. `series` has the curves for each measure."""
    plots = {}
    for measure, curves in series.items():
        plots[measure] = f"Bits per byte against {UNITS[measure]}", _scores(results, scaling, measure, curves)
    for measure, curves in series.items():
        if len(curves) > 1:
            plots[f"{measure}-gap"] = f"The gap at equal {UNITS[measure]}", _gaps(results, scaling, measure, curves)
    return plots


def _label(scaling: Scaling, arm: str) -> str:
    """An arm's name can hold a path, as in a sweep over tokenizers."""
    arms = list(scaling.points)
    return plain_label(shareable(arms)[arms.index(arm)])


def _scores(results: Verdict, scaling: Scaling, measure: str, curves: list[Series]) -> Figure:
    plot, pools = _Plot(scaling, measure, curves, LABELS["validation_bits_per_byte"]), results.pools
    for arm, points in scaling.points.items():
        x, y = [point[measure] for point in points], [point.bits_per_byte for point in points]
        plot.axes.plot(x, y, "o", markersize=4.5, color=plot.colours[arm], label=_label(scaling, arm))
        for point in points:
            if pool := pools.get(point.name):
                seeds = [results.arms[model].bits_per_byte for model in pool.models]
                plot.axes.plot([point[measure]] * len(seeds), seeds, "_", ms=9, color=plot.colours[arm], alpha=0.6)
    for series in curves:
        grid = plot.grid()
        plot.draw(grid, np.array(list(map(series.curve, grid))), series.arm, [series])
    return plot.finish()


def _gaps(results: Verdict, scaling: Scaling, measure: str, curves: list[Series]) -> Figure:
    first, *others = curves
    plot = _Plot(scaling, measure, curves, f"gap to {_label(scaling, first.arm)}, % of its bits per byte")
    axes, x, visible = plot.axes, plot.grid(), [0.0]
    axes.axhline(0, color=plot.colours[first.arm], linewidth=1, label=_label(scaling, first.arm))
    for series in others:
        value, half = np.array([gap(series, first, at)[:2] for at in x]).T
        middle, low, high = (100 * np.expm1((value + side * half.clip(max=1)).clip(-9, 9)) for side in (0, -1, 1))
        plot.draw(x, middle, series.arm, [first, series], _label(scaling, series.arm))
        measured = np.array([first.spans(at) and series.spans(at) for at in x]) & np.isfinite(half)
        axes.fill_between(
            x, low, high, where=measured.tolist(), color=plot.colours[series.arm], alpha=0.15, linewidth=0
        )
        visible += [middle.min(), middle.max(), *low[measured], *high[measured]]
    # Only at equal FLOPs is a gap measured.
    for pair in fair_pairs(results, scaling) if measure == "flops" else ():
        if (found := pair.comparison).b == first.arm:
            share = 100 * found.difference / pair.baseline
            error = None if found.high is None else 100 * found.high / pair.baseline - share
            axes.errorbar(pair.budget, share, error, fmt="o", markersize=4.5, capsize=3, color=plot.colours[found.a])
            visible += [share - (error or 0), share + (error or 0)]
    room = (max(visible) - min(visible)) * 0.08 or 1
    axes.set_ylim(min(visible) - room, max(visible) + room)
    return plot.finish()


class _Plot:
    """Axes of one measure of compute, which mark where the first arm's curve crosses the others."""

    def __init__(self, scaling: Scaling, measure: str, curves: list[Series], y_label: str) -> None:
        self.figure, self.axes = new_plot(LABELS[measure], y_label, (5.2, 4.1))
        self.scaling, self.curves = scaling, curves
        self.colours = {arm: colour(number) for number, arm in enumerate(scaling.points)}
        self.crossovers = [
            (pair.a, pair.crossover.at, pair.crossover)
            for pair in scaling.pairs
            if pair.against == measure and pair.b == curves[0].arm and pair.crossover.at
            if not pair.crossover.extrapolated
        ]

    def grid(self) -> Floats:
        """The amounts of compute at which the curves are drawn. Past the points, they would suggest a crossing."""
        measured = np.concatenate([series.x for series in self.curves])
        return np.unique(np.concatenate([np.geomspace(measured.min(), measured.max(), 60), measured]))

    def draw(self, x: Floats, y: Floats, arm: str, fitted_to: list[Series], label: str | None = None) -> None:
        """Draw a curve: solid among the points that it was `fitted_to`, and dashed where it is extrapolated."""
        inside = np.array([all(series.spans(at) for series in fitted_to) for at in x])
        self.axes.plot(x, y, "--", color=self.colours[arm], linewidth=1)
        self.axes.plot(x[inside], y[inside], color=self.colours[arm], linewidth=1.5, label=label)

    def finish(self) -> Figure:
        """Add the crossovers, the ticks and the legend."""
        axes = self.axes
        axes.set_xscale("log")
        left, right = axes.get_xlim()
        for arm, at, crossover in self.crossovers:
            whose = f" of {_label(self.scaling, arm)}" if len(self.curves) > 2 else ""
            label = f"crossover{whose}: {amount(at)}"
            axes.axvline(at, color=GREY, linestyle=":", linewidth=1.2, label=label)
            if len(self.crossovers) == 1 and (low := crossover.low) and (high := crossover.high) and high <= right:
                axes.axvspan(low, high, color=GREY, alpha=0.08, linewidth=0, label="its 95% interval")
        axes.set_xlim(left, right)
        decades = np.log10(right / left)
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if decades > 3 else (1, 3) if decades > 1.8 else (1, 2, 5)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: amount(value)))
        axes.xaxis.set_minor_formatter(NullFormatter())
        columns = 2 if self.crossovers else 4
        self.figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
        return self.figure
