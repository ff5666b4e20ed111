"""HTML pages: each is one file that needs no network."""

import base64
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
templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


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
