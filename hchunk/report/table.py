"""The one table type, and its formats: text, HTML, Markdown, LaTeX and CSV. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from posixpath import commonpath, dirname
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table

from hchunk.report.templates import templates
from hchunk.support.files import replacing
from hchunk.support.text import escape, printable

# What Markdown takes for markup inside a line, and what would turn an address into a link.
_MARKDOWN_MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+\-@]|[\t\n]")
# pdflatex sets only ASCII and most letters of Latin-1 without a package.
_UNKNOWN_TO_LATEX = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")
# pandas leaves these characters alone. At the start of a row, LaTeX would read "[" and "*" as part of the line break
# before it, and its default font has other glyphs in the places of the rest.
_MORE_LATEX_ESCAPES = str.maketrans(
    {"[": "{[}", "*": "{*}", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}'}
)
_LONGEST_LATEX_LINE = 30  # characters. A column with a longer cell wraps.
_LATEX_LIGATURE = re.compile(r"(?<=[-`'!?])(?=[-`'])")


class Column(NamedTuple):
    heading: str
    # For figures, which are aligned right: a format specification or a function. None for text, which is aligned left.
    form: str | Callable[[Any], str] | None = None
    key: str = ""  # the name that programs know the column by, in a CSV file or a result, if it is not the heading

    def cell(self, value: Any) -> str:
        """Format one value. None gives an empty cell."""
        if value is None:
            return ""
        return self.form(value) if callable(self.form) else format(value, self.form or "")


class Table(NamedTuple):
    """Unrounded values under their columns. A column that has only empty cells is left out, except in a CSV file."""

    columns: Sequence[Column]
    records: Sequence[Sequence[Any]]  # each has a value for each column
    title: str = ""  # shown only in a page
    note: str = ""  # shown under the table

    @classmethod
    def of_cells(cls, headings: Sequence[str], rows: list[list[str]], title: str = "", note: str = "") -> "Table":
        """Make a table from rows that each have a name, and then figures that are formatted already."""
        return cls([Column(headings[0]), *(Column(heading, str) for heading in headings[1:])], rows, title, note)

    @classmethod
    def side_by_side(cls, results: Mapping[str, Mapping[str, Any]], fields: Iterable[Column]) -> "Table":
        """Make a table with a column for each result, and a row for each of the `fields` that some result has."""
        rows = [[field.heading, *(field.cell(one.get(field.key)) for one in results.values())] for field in fields]
        return cls.of_cells(["", *results], [row for row in rows if any(row[1:])])

    def without(self, heading: str) -> "Table":
        """Return the table less the column that has this heading."""
        kept = [number for number, column in enumerate(self.columns) if column.heading != heading]
        records = [[record[number] for number in kept] for record in self.records]
        return self._replace(columns=[self.columns[number] for number in kept], records=records)

    @property
    def values(self) -> list[Sequence[Any]]:
        """The columns' keys and then the records, for `write_csv`."""
        return [[column.key or column.heading for column in self.columns], *self.records]

    @property
    def rows(self) -> list[list[str]]:
        """The headings and then the formatted cells. A table with no records has no rows."""
        return [list(row) for row in zip(*(cells for _, cells in self._shown_columns()), strict=True)]

    def _shown_columns(self) -> list[tuple[Column, list[str]]]:
        """Return each column that is not empty, with its heading and its formatted cells."""
        columns = [
            (column, [column.heading, *(column.cell(record[number]) for record in self.records)])
            for number, column in enumerate(self.columns)
        ]
        return [(column, cells) for column, cells in columns if any(cells[1:])]

    def _text_columns(self) -> list[bool]:
        """For each column that is shown, whether it holds text and not figures."""
        return [column.form is None for column, _ in self._shown_columns()]

    def text(self) -> str:
        """Return the table and its note, for a terminal."""
        return self._drawn(rich.box.SIMPLE_HEAD, printable) + (f"{printable(self.note)}\n" if self.note else "")

    def markdown(self) -> str:
        """Return the table in the Markdown of GitHub and the Hugging Face Hub."""
        return self._drawn(rich.box.MARKDOWN, markdown_text).strip()

    def _drawn(self, box: rich.box.Box, escaped: Callable[[str], str]) -> str:
        headings, *body = self.rows
        grid, stream = rich.table.Table(box=box), io.StringIO()
        for heading, is_text in zip(headings, self._text_columns(), strict=True):
            grid.add_column(escaped(heading), justify="left" if is_text else "right")
        for row in body:
            grid.add_row(*map(escaped, row))
        # The console is very wide, since squeezing the table would cut digits off.
        console = rich.console.Console(
            file=stream,
            width=10_000,
            markup=False,
            highlight=False,
            emoji=False,
            force_jupyter=False,
            force_terminal=False,
        )
        console.print(grid)
        return stream.getvalue()

    def html(self) -> str:
        """Return the table and its note, for a page or a notebook."""
        return templates.get_template("table.html").render(table=self, text_columns=self._text_columns())

    def latex(self) -> str:
        """Return a `tabular`, which needs the package booktabs."""
        import pandas

        headings, *body = ([_UNKNOWN_TO_LATEX.sub(escape, cell) for cell in row] for row in self.rows)
        styler = pandas.DataFrame(body, columns=headings).style.hide()
        styler.format(_latex_cell, escape="latex").format_index(_latex_cell, axis="columns", escape="latex")
        is_long = (max(map(len, cells)) > _LONGEST_LATEX_LINE for cells in zip(headings, *body, strict=True))
        kinds = zip(self._text_columns(), is_long, strict=True)
        sides = "".join("p{4cm}" if wraps else "l" if is_text else "r" for is_text, wraps in kinds)
        return styler.to_latex(column_format=sides, hrules=True)


def _latex_cell(cell: str) -> str:
    """Finish a cell that pandas has escaped. Powers of ten and signed numbers are set as mathematics."""
    if power := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)e\+?(-?[0-9]+)", cell):
        return rf"${power[1]} \times 10^{{{int(power[2])}}}$"
    if re.fullmatch(r"[+-][0-9.]+(\\%)?", cell):
        return f"${cell}$"
    return _LATEX_LIGATURE.sub("{}", cell.translate(_MORE_LATEX_ESCAPES))


def markdown_text(text: str) -> str:
    """Put text on one line, and escape everything that Markdown would take for markup."""
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split()))


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write rows with their numbers unrounded. Text that a spreadsheet would run gets an apostrophe in front."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _SPREADSHEET_FORMULA.match(text) else text


def amount(value: float) -> str:
    """Format a number to three significant figures, as in 4.25e12 or 1,250."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}" if rounded < 1e6 else f"{value:.3g}".replace("e+0", "e").replace("e+", "e")


def millions(count: int) -> str:
    return f"{count / 1e6:,.2f}M"


def short_names(names: list[str]) -> dict[str, str]:
    """Drop the folder that all the paths among the names share, unless two names would then be alike."""
    paths = [name for name in names if name.startswith("/")] or names
    folder = commonpath([dirname(name.rstrip("/")) for name in paths] or [""]) + "/"
    short = {name: name.removeprefix(folder) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}
