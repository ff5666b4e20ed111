"""The plots of `hchunk tokenizer inspect` and `compare`, as SVG."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from matplotlib.ticker import LogLocator

from hchunk.data.languages import language_labels
from hchunk.report.plots import colour, new_plot, plain_label, svg
from hchunk.report.tokenizer_tables import short_names
from hchunk.tokenizers.results import ComparedTokenizer, Efficiency, TokenizerComparison

MARKERS = "osD^vPX*"
MAX_PLOTS = 30  # texts or languages in a section
MIN_REACH = 0.05  # of an axis to either side of its middle, so that a flat curve looks flat
MEASURES: dict[str, Callable[[Efficiency], float | None]] = {
    "bytes per token": lambda text: text.bytes_per_token,
    "unigram bits per byte": lambda text: text.unigram_bits_per_byte,
}

# Under each label of the legend, the sizes of one tokenizer, smallest first.
Curves = dict[str, list[ComparedTokenizer]]


def _style(number: int) -> dict[str, Any]:
    return {"color": colour(number), "marker": MARKERS[number % len(MARKERS)], "markersize": 4}


def frequency_plot(curve: list[list[int]]) -> bytes:
    figure, axes = new_plot("rank of the token", "uses")
    axes.loglog([rank for rank, _ in curve], [max(count, 1) for _, count in curve], color=colour(0))
    return svg(figure)


def _curves(result: TokenizerComparison) -> Curves:
    by_curve = defaultdict(list)
    for tokenizer in sorted(result.tokenizers.values(), key=lambda tokenizer: tokenizer.vocab_size or 0):
        by_curve[tokenizer.curve].append(tokenizer)
    names = short_names(list(dict.fromkeys(tokenizer.curve for tokenizer in result.tokenizers.values())))
    return {plain_label(short): by_curve[name] for name, short in names.items()}


def size_plots(result: TokenizerComparison) -> dict[str, dict[str, bytes]]:
    """Return the plots against the vocabulary's size, by the title of their section, and then by their caption."""
    curves, sections = _curves(result), dict[str, dict[str, bytes]]()
    if all(len(sizes) == 1 for sizes in curves.values()):
        return {}
    if texts := list(short_names(list(next(iter(result.tokenizers.values())).texts)).items()):
        sections["Against vocabulary size"] = {
            f"{short}: {measure}": _by_size(curves, measure, text)
            for measure in MEASURES
            for text, short in texts[:MAX_PLOTS]
        }
    if languages := list(language_labels(result.highest_premiums).items()):
        sections["Each language against vocabulary size"] = {
            label: _by_size(curves, "bytes per token", language, is_language=True)
            for language, label in languages[:MAX_PLOTS]
        }
    return sections


def _by_size(curves: Curves, measure: str, name: str, *, is_language: bool = False) -> bytes:
    """Plot a measure on one text or language against the vocabulary's size."""
    columns = 2 if max(map(len, curves)) <= 20 else 1
    figure, axes = new_plot("vocabulary size", measure, (4, 3.1 + 0.2 * len(curves) / columns))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=5))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    for number, (label, tokenizers) in enumerate(curves.items()):
        points = []
        for tokenizer in tokenizers:
            text = tokenizer.languages[name] if is_language else tokenizer.texts[name]
            if text.is_meaningful and (value := MEASURES[measure](text)) is not None:
                points.append((tokenizer.vocab_size, value))
        if points and points[0][0] is None:  # An H-Net has no vocabulary.
            axes.axhline(points[0][1], label=label, color=colour(number), linestyle="--")
        elif points:
            axes.plot(*zip(*points, strict=True), label=label, **_style(number))
    low, high = axes.get_ylim()
    middle = (low + high) / 2
    axes.set_ylim(min(low, middle * (1 - MIN_REACH)), max(high, middle * (1 + MIN_REACH)))
    if axes.lines:
        figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
    return svg(figure)


def premium_plot(result: TokenizerComparison) -> bytes:
    """A row for each language, so that the plot is narrow enough for a phone. Each curve is at its largest size."""
    curves, labels = _curves(result), language_labels(result.highest_premiums)
    figure, axes = new_plot("token premium", "", (4.6, 0.9 + 0.22 * (len(labels) + len(curves))))
    axes.set_yticks(range(len(labels)), map(plain_label, labels.values()))
    axes.axvline(1, color="grey", linewidth=1)
    for number, (label, tokenizers) in enumerate(curves.items()):
        premiums = [tokenizers[-1].languages[language].premium or math.nan for language in labels]
        axes.plot(premiums, range(len(labels)), label=label, linestyle="", **_style(number))
    axes.set(xlim=(0, None), ylim=(len(labels) - 0.5, -0.5))
    figure.legend(loc="outside upper right", frameon=False, fontsize="small")
    return svg(figure)
