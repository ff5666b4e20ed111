"""HTML pages: each is one file that needs no network and runs no script."""

import base64
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hchunk.report.tables import breakdowns, mixture_table, size, table, verdicts
from hchunk.report.text import printable, split

if TYPE_CHECKING:
    from hchunk.evaluation.boundaries import Segmented

templates = Environment(
    loader=PackageLoader("hchunk.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters.update(split=split, printable=lambda value: printable(str(value)), size=size)


def report_page(
    title: str, results: dict[str, Any], metrics: dict[str, list[dict[str, float]]], samples: dict[str, "Segmented"]
) -> str:
    from hchunk.report.plots import plots  # matplotlib is slow to import, and only a run's end needs it.

    images = {name: base64.b64encode(svg).decode() for name, svg in plots(metrics, results["arms"]).items()}
    return templates.get_template("report.html").render(
        title=title,
        results=results,
        verdicts=verdicts(results),
        table=table(results["arms"]),
        breakdowns=list(breakdowns(results)),
        mixture=mixture_table(results),
        images=images,
        samples=samples,
    )


def boundaries_page(documents: Iterable[dict[str, "Segmented"]]) -> Iterator[str]:
    """Each document comes as one or more labelled columns."""
    return templates.get_template("boundaries.html").generate(title="Boundaries", documents=documents)
