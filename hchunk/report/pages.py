"""The HTML pages of a run and of a scaling report. Each is one file that needs no network."""

from collections.abc import Iterable, Mapping

from hchunk.boundaries.marks import split
from hchunk.boundaries.segmentation import Segmented
from hchunk.evaluation.result_files import Evaluation, RunResults
from hchunk.local_paths import shareable
from hchunk.pages import templates
from hchunk.report.answer import findings
from hchunk.report.loss_tables import loss_tables
from hchunk.report.standings import about_curves, headline, standings, worse_first
from hchunk.report.tables import TextTable, breakdowns, by_pool, mixture_table, table, verdicts


def report_page(
    title: str,
    results: RunResults,
    metrics: Mapping[str, list[dict[str, float]]],
    samples: dict[str, Segmented],
    curve_bytes: int,
) -> str:
    """A run's report.html. `metrics` has the rows of each arm's metrics.csv, whose curves score `curve_bytes`."""
    from hchunk.report.plots import plots  # matplotlib is slow to import, and only a run's end needs it.

    results = worse_first(shareable(results))
    ends = {name: rows[-1]["validation_bits_per_byte"] for name, rows in metrics.items()}
    return templates.get_template("report.html").render(
        title=title,
        results=results,
        headline=headline(results),
        standings=standings(results),
        verdicts=verdicts(results),
        about_curves=about_curves(results, ends, curve_bytes, results.split),
        table=table(results.arms),
        breakdowns=list(breakdowns(results)),
        mixture=mixture_table(results.mixture or []),
        images=plots(metrics, results.arms),
        samples={name: split(sample) for name, sample in samples.items()},
    )


def scaling_page(title: str, results: Evaluation, tables: Iterable[TextTable], images: dict[str, bytes]) -> str:
    """A scaling report's index.html. `images` has each plot's SVG under its title."""
    results, tables = shareable((results, list(tables)))
    pooled = worse_first(by_pool(results))
    return templates.get_template("scaling.html").render(
        title=title,
        results=results,
        findings=findings(results),
        images=images,
        tables=[*tables, *breakdowns(pooled), *loss_tables(pooled)],
        size=next(iter(results.arms.values())).bytes_scored,
    )
