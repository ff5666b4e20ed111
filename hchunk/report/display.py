"""Shows a result as text, in a terminal or a `repr`, and as HTML, in a notebook."""

from collections.abc import Iterable, Iterator
from functools import singledispatch
from typing import NamedTuple

from hchunk.report.table import Table
from hchunk.report.templates import templates
from hchunk.support.text import printable

WARNING = "Warning: "


class Span(NamedTuple):
    text: str
    style: str  # CSS
    tooltip: str = ""


class MarkedText(NamedTuple):
    """A text whose pieces a notebook shades or sets apart."""

    spans: list[Span]

    def text(self) -> str:
        return printable("".join(span.text for span in self.spans)) + "\n"


Part = str | Table | MarkedText
View = Iterable[Part]


@singledispatch
def view(result: object) -> View:
    """Return the lines and tables that show a result. Each public function's module registers its result's view."""
    return ()


def warned(warnings: Iterable[str]) -> Iterator[str]:
    """Yield each warning as a line that a notebook highlights."""
    return (WARNING + warning for warning in warnings)


def as_text(parts: View) -> str:
    return "".join(f"{printable(part)}\n" if isinstance(part, str) else part.text() for part in _not_empty(parts))


def as_html(parts: View) -> str | None:
    """Return HTML for a notebook. With nothing to show, return None, so that the notebook shows the `repr`."""
    shown = _not_empty(parts)
    return templates.get_template("notebook.html").render(parts=shown, WARNING=WARNING) if shown else None


def _not_empty(parts: View) -> list[Part]:
    return [part for part in parts if (part.rows if isinstance(part, Table) else part)]
