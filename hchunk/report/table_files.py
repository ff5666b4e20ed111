"""Writes tables as CSV and as LaTeX."""

import csv
import math
import re
import string
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from hchunk.report.tables import TextTable
from hchunk.support.files import replacing
from hchunk.support.text import escape, printable

COLUMN_POINTS = 225  # A column of LaTeX's two-column article has 229.5.
GAP_POINTS = 6
MAX_CELL_POINTS = 68
MAX_ROWS = 50  # A tabular cannot go on in the next column.
INTERVAL = ("low", "high")  # These columns stay beside their estimate.

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\n]")
_POWER = re.compile(r"([0-9]+(?:\.[0-9]+)?)e\+?(-?[0-9]+)")
_SIGNED = re.compile(r"[+-][0-9.]+%?")
_LIGATURE = re.compile(r"(?<=[-`'!?])(?=[-`'])")
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # At a row's start, the line break before would take these for its own.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',  # The roman font has only curly ones.
    "\n": " ",
    "\t": " ",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030b\u030c", "`'^~=u.\"Hv", strict=True))
# Widths in 8-point Computer Modern, rounded up. Times is narrower.
_POINTS = {
    sign: points
    for points, signs in {
        2.4: "il.,:;'`![]|",
        3.4: " fjrst()-I",
        4.3: '0123456789acegoz/$*?_{}\\~^"',
        4.8: "bdhknpquvxyJS",
        6.7: "ABCDEFGHKLNOPQRTUVXYZw+<>=&@",
        7.1: "m%#",
        8.8: "MW",
    }.items()
    for sign in signs
}
_TIMES_TEN_POINTS = 19


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Numbers are not rounded. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _FORMULA.match(text) else text


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: tuple[str, ...]
    is_text: bool

    @property
    def points(self) -> float:
        """Its width, with the heading on two lines where that makes it narrower."""
        return max(map(_points, [*_halves(self.heading), *self.cells]))

    @property
    def latex_heading(self) -> str:
        if _points(self.heading) <= self.points:
            return _latex_cell(self.heading)
        lines = r"\\".join(map(_latex_cell, _halves(self.heading)))
        return rf"\begin{{tabular}}[b]{{@{{}}{self.side}@{{}}}}{lines}\end{{tabular}}"

    @property
    def side(self) -> str:
        return "l" if self.is_text else "r"


def latex(table: TextTable) -> str:
    """The table in 8-point type, to `\\input` into one column of a paper. It needs only the package booktabs.

    A table that is too wide gives up its constant columns to a note, then its long cells. If it is still too wide, it
    is split into tabulars that repeat the first columns.
    """
    of_text = {name for name, *values in zip(*table.values, strict=True) if str in map(type, values)}
    columns = [_Column(name, tuple(cells), name in of_text) for name, *cells in zip(*table.rows, strict=True)]
    notes: list[str] = []
    for narrow in (_without_constants, _without_long_cells):
        if _width(columns) > COLUMN_POINTS:
            columns = narrow(columns, notes)
    pages = (slice(row, row + MAX_ROWS) for row in range(0, len(table.rows) - 1, MAX_ROWS))
    lines = [
        r"\par\smallskip\begingroup",
        r"\fontsize{8}{9.5}\selectfont",
        rf"\setlength{{\tabcolsep}}{{{GAP_POINTS / 2:g}pt}}",
    ]
    lines += [r"\centering", *(_tabular(part, rows) for rows in pages for part in _split(columns)), r"\raggedright"]
    return "\n".join([*lines, *(rf"{_latex_note(note)}\par" for note in notes), r"\endgroup", ""])


def _without_constants(columns: list[_Column], notes: list[str]) -> list[_Column]:
    constant = [column for column in columns if len(set(column.cells)) == 1]
    if len(constant) in (0, len(columns)):
        return columns
    notes.append(f"In every row, {'; '.join(f'{column.heading}: {column.cells[0]}' for column in constant)}.")
    return [column for column in columns if column not in constant]


def _without_long_cells(columns: list[_Column], notes: list[str]) -> list[_Column]:
    marks: dict[str, str] = {}

    def short(text: str, lines: Iterable[str]) -> str:
        is_long = max(map(_points, lines)) > MAX_CELL_POINTS
        return marks.setdefault(text, f"({len(marks) + 1})") if is_long else text

    columns = [
        _Column(
            short(column.heading, _halves(column.heading)),
            tuple(short(cell, [cell]) for cell in column.cells),
            column.is_text,
        )
        for column in columns
    ]
    notes += [f"{mark} {text}" for text, mark in marks.items()]
    return columns


def _split(columns: list[_Column]) -> list[list[_Column]]:
    """As few parts as fit. Each starts with the columns that tell the rows apart, as far as there is room for them."""
    keys, rest = columns[:1], columns[1:]
    while (
        rest
        and len(set(zip(*(key.cells for key in keys), strict=True))) < len(keys[0].cells)
        and _width([*keys, rest[0]]) + GAP_POINTS + MAX_CELL_POINTS <= COLUMN_POINTS
    ):
        keys.append(rest.pop(0))
    groups: list[list[_Column]] = []
    for column in rest:
        if groups and column.heading in INTERVAL and _width([*keys, *groups[-1], column]) <= COLUMN_POINTS:
            groups[-1].append(column)
        else:
            groups.append([column])
    for count in range(1, len(groups)):
        edges = [math.ceil(part * len(groups) / count) for part in range(count + 1)]
        parts = [list(chain(keys, *groups[start:end])) for start, end in pairwise(edges)]
        if max(map(_width, parts)) <= COLUMN_POINTS:
            return parts
    return [keys + group for group in groups] or [keys]


def _tabular(columns: list[_Column], rows: slice) -> str:
    header = [column.latex_heading for column in columns]
    body = zip(*(map(_latex_cell, column.cells[rows]) for column in columns), strict=True)
    lines = [" & ".join(row) + r" \\" for row in (header, *body)]
    start = rf"\begin{{tabular}}{{@{{}}{''.join(column.side for column in columns)}@{{}}}}"
    return "\n".join(
        [start, r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule", r"\end{tabular}\par\medskip"]
    )


def _halves(heading: str) -> list[str]:
    """The heading as one line or two, whichever way is narrowest."""
    ways = [[heading], *([heading[:at], heading[at + 1 :]] for at, sign in enumerate(heading) if sign == " ")]
    return min(ways, key=lambda lines: max(map(_points, lines)))


def _width(columns: list[_Column]) -> float:
    return sum(column.points for column in columns) + GAP_POINTS * (len(columns) - 1)


def _points(cell: str) -> float:
    """An upper bound on the width of a cell as it is typeset."""
    if power := _POWER.fullmatch(cell):
        return _points(power[1] + power[2]) + _TIMES_TEN_POINTS
    shown = _shown(cell.replace("-", "+") if _SIGNED.fullmatch(cell) else cell)  # A minus is as wide as a plus.
    return sum(_POINTS.get(unicodedata.normalize("NFD", sign)[0], max(_POINTS.values())) for sign in shown)


def _shown(text: str) -> str:
    r"""The text with \uNNNN for each character that pdflatex has no glyph for without a package."""
    return re.sub(r"[^\0-~]", lambda match: match[0] if _accented(match[0]) else escape(match), printable(text))


def _accented(sign: str) -> str | None:
    decomposed = unicodedata.normalize("NFD", sign)
    letter, accent = decomposed[0], _ACCENTS.get(decomposed[1:])
    return rf"\{accent}{{{letter}}}" if accent and letter in string.ascii_letters else None


def _latex_cell(cell: str) -> str:
    if power := _POWER.fullmatch(cell):
        return rf"${power[1]} \times 10^{{{int(power[2])}}}$"
    if _SIGNED.fullmatch(cell):
        return f"${cell}$".replace("%", r"\%")
    return _latex_text(_shown(cell))


def _latex_note(note: str) -> str:
    """A word that is wider than the column may be broken anywhere."""
    words = _shown(note).split(" ")
    parts = (word if _points(word) > COLUMN_POINTS else [word] for word in words)
    return " ".join(r"\allowbreak{}".join(map(_latex_text, word)) for word in parts)


def _latex_text(shown: str) -> str:
    return _LIGATURE.sub("{}", "".join(_LATEX.get(sign) or _accented(sign) or sign for sign in shown))
