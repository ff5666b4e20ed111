"""Writes the folder of `hchunk eval --report`."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hchunk.config import Reading
from hchunk.config.data import Source
from hchunk.evaluation.result_files import Evaluation
from hchunk.evaluation.results import Scaling
from hchunk.evaluation.scaling import Series
from hchunk.report.outputs import check_replaceable
from hchunk.report.pages import scaling_page
from hchunk.report.scaling_tables import TABLE_NAMES, UNITS, scaling_tables
from hchunk.report.table_files import latex, write_csv
from hchunk.support.files import RESULTS_VERSION, check_output_folder, holds_results, replacing, write_json, write_text
from hchunk.support.local_paths import shareable

REPORT_JSON = "report.json"
_TABLES = [f"{name}.{kind}" for name in TABLE_NAMES for kind in ("csv", "tex")]
_PLOTS = [f"{measure}{gap}.{kind}" for measure in UNITS for gap in ("", "-gap") for kind in ("svg", "pdf")]


class ReportFolder(NamedTuple):
    path: Path
    quote: bool  # whether its page may name the groups


def check_report_folder(out: Path, inputs: list[str], how: Reading, corpus: list[Source], *, overwrite: bool) -> None:
    """Raise `HchunkError` unless the report may be written. See `check_replaceable`."""
    check_output_folder(out, "--report", reusable=holds_results(out / REPORT_JSON), holding="earlier report")
    files = [out / name for name in (REPORT_JSON, "index.html", "documents.csv", *_TABLES, *_PLOTS)]
    check_replaceable(files, inputs, how, corpus, overwrite=overwrite, option="--report")


def write_report(
    folder: ReportFolder,
    results: Evaluation,
    scaling: Scaling,
    series: dict[str, list[Series]],
    documents: Iterable[Iterable[object]],
) -> None:
    """Write report.json, the tables, the plots and the page.

    `series` has the curves for each measure of compute, and `documents` the rows of documents.csv.
    """
    from hchunk.report.plots import pdf, scaling_plots, svg  # matplotlib is slow to import, and only a report needs it.

    (out := folder.path).mkdir(parents=True, exist_ok=True)
    write_json(out / REPORT_JSON, results, RESULTS_VERSION)  # First, since it marks the folder as a report's.
    for name in _TABLES + _PLOTS:  # One that this report does not replace would pass for its own.
        (out / name).unlink(missing_ok=True)
    write_csv(out / "documents.csv", documents)
    tables, images = shareable(scaling_tables(results, scaling)), {}
    for name, table in tables.items():
        write_csv(out / f"{name}.csv", table.values)
        write_text(out / f"{name}.tex", latex(table))
    for name, (title, figure) in scaling_plots(results, scaling, series).items():
        images[title] = svg(figure)
        write_text(out / f"{name}.svg", images[title].decode())
        with replacing(out / f"{name}.pdf") as scratch:
            scratch.write_bytes(pdf(figure))
    write_text(
        out / "index.html", scaling_page(out.resolve().name, results, tables.values(), images, quote=folder.quote)
    )
