"""How a result shows itself: as text, in a terminal or a `repr`, and as HTML, in a notebook."""

import html
import io
from collections.abc import Iterable, Iterator
from functools import singledispatch
from typing import Literal

from hchunk.support.text import printable

Rows = list[list[str]]  # The first is the header. A table with no rows is left out.
View = Iterable[str | Rows]  # lines and tables

WARNING = "Warning: "
TEXT_COLUMNS = ("setting", "stacks", "arm", "reads", "verdict")
MAX_SHOWN_BYTES = 4000  # of a marked text

# A notebook's theme may be dark, so colours are translucent, and text keeps its own.
_WARNING_STYLE = "border-left: 4px solid #b36b00; padding-left: .6em"
_TEXT_STYLE = "font-family: monospace; line-height: 1.8; white-space: pre-wrap; overflow-wrap: anywhere"


@singledispatch
def view(result: object) -> View:
    """What there is to show of a result. The module of each public function registers its result's own."""
    return ()


def warned(warnings: Iterable[str]) -> Iterator[str]:
    return (WARNING + warning for warning in warnings)


def as_text(parts: View) -> str:
    return "".join(f"{printable(part)}\n" if isinstance(part, str) else _text_table(part) for part in parts)


def _text_table(rows: Rows) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    if not rows:
        return ""
    grid, text = Table(box=box.SIMPLE_HEAD), io.StringIO()
    for number, title in enumerate(rows[0]):
        grid.add_column(printable(title), justify=_side(number, title))
    for row in rows[1:]:
        grid.add_row(*map(printable, row))
    plain = {"markup": False, "highlight": False, "emoji": False, "force_jupyter": False, "force_terminal": False}
    Console(file=text, width=10_000, **plain).print(grid)  # type: ignore[arg-type]  # Squeezing would cut digits off.
    return text.getvalue()


def _side(column: int, title: str) -> Literal["left", "right"]:
    return "right" if column and title not in TEXT_COLUMNS else "left"


def as_html(parts: View) -> str:
    return _box("".join(_paragraph(part) if isinstance(part, str) else _html_table(part) for part in parts if part))


def _paragraph(line: str) -> str:
    return f'<p style="{_WARNING_STYLE if line.startswith(WARNING) else ""}">{escaped(line.strip())}</p>'


def _html_table(rows: Rows) -> str:
    styles = [f"text-align: {_side(number, title)}" for number, title in enumerate(rows[0])]

    def row(cells: list[str], tag: str) -> str:
        shown = (f'<{tag} style="{style}">{escaped(cell)}</{tag}>' for cell, style in zip(cells, styles, strict=False))
        return f"<tr>{''.join(shown)}</tr>"

    body = "".join(row(cells, "td") for cells in rows[1:])
    return f"<table><thead>{row(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def marked_html(pieces: Iterable[tuple[str, str, str]], caption: str, size: int) -> str:
    """The start of a text of `size` bytes. Each piece is some text, its CSS and its tooltip."""
    spans = (f'<span style="{style}" title="{escaped(tip)}">{escaped(text)}</span>' for text, style, tip in pieces)
    cut = f" These are the first {MAX_SHOWN_BYTES:,} bytes." * (size > MAX_SHOWN_BYTES)
    return _box(f'<div dir="auto" style="{_TEXT_STYLE}">{"".join(spans)}</div>{_paragraph(caption + cut)}')


def _box(content: str) -> str:
    """Jupyter would else typeset what lies between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def escaped(text: str) -> str:
    return html.escape(printable(text))
