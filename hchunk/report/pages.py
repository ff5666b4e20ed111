"""A run's report.html, and the folder that `hchunk eval --report` writes."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from hchunk.boundaries.marks import split
from hchunk.boundaries.segmentation import Segmented
from hchunk.config import Reading
from hchunk.config.data import Source
from hchunk.data.languages import shown_names
from hchunk.evaluation.result_files import Evaluation, RunResults
from hchunk.evaluation.results import Scaling
from hchunk.evaluation.scaling import Series
from hchunk.report.breakdowns import breakdowns, loss_tables, mixture_table
from hchunk.report.outputs import check_replaceable
from hchunk.report.scaling import COMPUTE_NAMES, TABLE_NAMES, answer, at_top_budget, findings, scaling_tables
from hchunk.report.table import Table, write_csv
from hchunk.report.templates import templates
from hchunk.report.verdict import (
    ARM_FIELDS,
    AnyVerdicts,
    about_curves,
    by_pool,
    caveats,
    opening,
    pair_sentences,
    standings,
    worse_first,
)
from hchunk.report.why import explained_pair, gap_parts
from hchunk.support.files import RESULTS_VERSION, check_output_folder, holds_results, replacing, write_json, write_text
from hchunk.support.local_paths import shareable

REPORT_JSON = "report.json"
_TABLE_FILES = [f"{name}.{kind}" for name in TABLE_NAMES for kind in ("csv", "tex")]
_PLOT_FILES = [f"{measure}{gap}.{kind}" for measure in COMPUTE_NAMES for gap in ("", "-gap") for kind in ("svg", "pdf")]
_PLOT_FILES += ["why.svg", "why.pdf"]


def report_page(
    title: str,
    results: RunResults,
    metrics: Mapping[str, list[dict[str, float]]],
    samples: dict[str, Segmented],
    curve_bytes: int,
) -> str:
    """Render a run's report.html. Without `samples`, the page quotes nothing from the corpus.

    `metrics` has the rows of each arm's metrics.csv, whose curves were scored on `curve_bytes` of text.
    """
    from hchunk.report import plots  # matplotlib is slow to import.

    results = worse_first(shareable(results if samples else _numbered_groups(results)))
    ends = {name: rows[-1]["validation_bits_per_byte"] for name, rows in metrics.items()}
    return templates.get_template("report.html").render(
        title=title,
        results=results,
        opening=opening(results),
        standings=standings(results, f"the {results.split} split"),
        caveats=caveats(results),
        pairs=pair_sentences(results),
        about_curves=about_curves(results, ends, curve_bytes, results.split),
        arms=Table.side_by_side(results.arms, ARM_FIELDS)._replace(title="Arms"),
        breakdowns=breakdowns(results),
        mixture=mixture_table(results.mixture),
        images=plots.training_plots(metrics, results.arms),
        samples={name: split(sample) for name, sample in samples.items()},
    )


def _numbered_groups(results: AnyVerdicts) -> AnyVerdicts:
    """Replace each group's name by a number, unless the groups are languages."""
    return results.replace(groups={shown: results.groups[name] for name, shown in shown_names(results.groups).items()})


class ReportFolder(NamedTuple):
    """Where to write a scaling report."""

    path: Path
    quote: bool  # whether its page may name the groups


def check_report_folder(out: Path, inputs: list[str], how: Reading, corpus: list[Source], *, overwrite: bool) -> None:
    """Raise `HchunkError` unless a scaling report may be written to `out`. See `check_replaceable`."""
    check_output_folder(out, "--report", reusable=holds_results(out / REPORT_JSON), holding="earlier report")
    files = [out / name for name in (REPORT_JSON, "index.html", "documents.csv", *_TABLE_FILES, *_PLOT_FILES)]
    check_replaceable(files, inputs, how, corpus, overwrite=overwrite, option="--report")


def write_report(
    folder: ReportFolder,
    results: Evaluation,
    scaling: Scaling,
    series: dict[str, list[Series]],
    documents: Iterable[Iterable[object]],
) -> None:
    """Write a scaling report: report.json, the tables, the plots and the page.

    `series` has the curves for each measure of compute, and `documents` the rows of documents.csv.
    """
    from hchunk.report import plots  # matplotlib is slow to import.

    (out := folder.path).mkdir(parents=True, exist_ok=True)
    write_json(out / REPORT_JSON, results, RESULTS_VERSION)  # First, since it marks the folder as a report's.
    for name in _TABLE_FILES + _PLOT_FILES:  # An earlier report's file would otherwise pass for one of this report.
        (out / name).unlink(missing_ok=True)
    write_csv(out / "documents.csv", documents)
    tables, images = shareable(scaling_tables(results, scaling)), {}
    for name, table in tables.items():
        write_csv(out / f"{name}.csv", table.values)
        write_text(out / f"{name}.tex", table.latex())
    figures = plots.scaling_plots(results, scaling, series)
    if results.why and (pair := explained_pair(at_top_budget(by_pool(results), scaling))) and any(gap_parts(pair)):
        figures = {"why": ("Where the gap lies", plots.why_plot(pair))} | figures
    for name, (title, figure) in figures.items():
        images[title] = plots.svg(figure)
        write_text(out / f"{name}.svg", images[title].decode())
        with replacing(out / f"{name}.pdf") as scratch:
            scratch.write_bytes(plots.pdf(figure))
    shown = results if folder.quote else _numbered_groups(results)
    write_text(out / "index.html", _scaling_page(out.resolve().name, shown, list(tables.values()), images))


def _scaling_page(title: str, results: Evaluation, tables: list[Table], images: dict[str, bytes]) -> str:
    """Render a scaling report's index.html. The first table is the ladder. `images` has each SVG under its title."""
    results, (ladder, *others) = shareable((results, tables))
    assert results.scaling
    pooled = worse_first(at_top_budget(by_pool(results), results.scaling))
    return templates.get_template("scaling.html").render(
        title=title,
        results=results,
        opening=answer(results, results.scaling),
        ladder=ladder,
        caveats=caveats(results),
        findings=findings(results, results.scaling),
        images=images,
        tables=[*others, *breakdowns(pooled), *loss_tables(pooled)],
    )
