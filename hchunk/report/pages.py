"""The HTML pages of a run and of a scaling report. Each is one file that needs no network."""

from collections.abc import Iterable, Mapping

from hchunk.boundaries.marks import split
from hchunk.boundaries.segmentation import Segmented
from hchunk.data.languages import shown_names
from hchunk.evaluation.result_files import Evaluation, RunResults
from hchunk.report.answer import answer, at_top_budget, findings
from hchunk.report.standings import Whole, about_curves, caveats, opening, standings, worse_first
from hchunk.report.tables import TextTable, breakdowns, by_pool, mixture_table, table, verdicts
from hchunk.report.templates import templates
from hchunk.report.views import loss_tables
from hchunk.support.local_paths import shareable

# A card on a phone shows each heading alone with its value, so these of the CSV files are spelled out.
HEADINGS = {
    "a": "arm a",
    "b": "arm b",
    "behind": "trailing arm",
    "ahead": "leading arm",
    "in": "measured in",
    "at": "crossing at",
    "low": "interval from",
    "high": "interval to",
    "covers": "interval covers",
    "better": "better arm",
}


def report_page(
    title: str,
    results: RunResults,
    metrics: Mapping[str, list[dict[str, float]]],
    samples: dict[str, Segmented],
    curve_bytes: int,
) -> str:
    """A run's report.html. `metrics` has the rows of each arm's metrics.csv, whose curves score `curve_bytes`.

    Without `samples`, it quotes nothing from the corpus.
    """
    from hchunk.report.plots import plots  # matplotlib is slow to import, and only a run's end needs it.

    results = worse_first(shareable(results if samples else _numbered_groups(results)))
    ends = {name: rows[-1]["validation_bits_per_byte"] for name, rows in metrics.items()}
    return templates.get_template("report.html").render(
        title=title,
        results=results,
        opening=opening(results),
        standings=standings(results, f"the {results.split} split"),
        caveats=caveats(results),
        verdicts=verdicts(results),
        about_curves=about_curves(results, ends, curve_bytes, results.split),
        table=table(results.arms),
        breakdowns=list(breakdowns(results)),
        mixture=mixture_table(results.mixture or []),
        images=plots(metrics, results.arms),
        samples={name: split(sample) for name, sample in samples.items()},
    )


def scaling_page(
    title: str, results: Evaluation, tables: Iterable[TextTable], images: dict[str, bytes], *, quote: bool
) -> str:
    """A scaling report's index.html. `images` has each plot's SVG under its title."""
    results, (ladder, *others) = shareable((results if quote else _numbered_groups(results), list(tables)))
    assert results.scaling
    pooled = worse_first(at_top_budget(by_pool(results), results.scaling))
    return templates.get_template("scaling.html").render(
        title=title,
        results=results,
        opening=answer(results, results.scaling),
        ladder=ladder,
        caveats=caveats(results),
        findings=findings(results),
        images=images,
        tables=[*map(_spelled_out, others), *breakdowns(pooled), *loss_tables(pooled)],
    )


def _numbered_groups(results: Whole) -> Whole:
    return results.replace(groups={shown: results.groups[name] for name, shown in shown_names(results.groups).items()})


def _spelled_out(table: TextTable) -> TextTable:
    return table._replace(rows=[[HEADINGS.get(heading, heading) for heading in table.rows[0]], *table.rows[1:]])
