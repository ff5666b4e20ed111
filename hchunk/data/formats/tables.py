"""CSV and TSV. Every cell is text: `NA` and `007` stay as they are."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from itertools import islice

from hchunk.data.formats.base import Input, Part, spelling
from hchunk.errors import HchunkError

MOST_TITLES = 20
LONGEST_CELL = 2**28
# For a table of one column, whose cells may hold any separator without quotes. No decoded text holds this.
NO_SEPARATOR = "\udfff"


def read_csv(given: Input) -> Iterator[Part]:
    return _read(given, ",;\t|", quotes_optional=False)


def read_tsv(given: Input) -> Iterator[Part]:
    return _read(given, "\t,;|", quotes_optional=True)


def _read(given: Input, separators: str, *, quotes_optional: bool) -> Iterator[Part]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines = io.TextIOWrapper(given.stream, "utf-8-sig", newline="")
    if not (found := _header(given, lines, separators)):
        return
    number, separator, header = found
    quotes_optional = separator == "\t" or (quotes_optional and len(header) == 1)
    # Spaces after a separator are text, unless the header has them too.
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    header = [name.strip().strip('"') for name in header] if padded else header
    for start, row in _rows(given, lines, separator, number, quotes_optional, padded):
        if len(row) <= 1 and not "".join(row).strip() and (len(header) > 1 or not row):
            continue
        if any(row[len(header) :]):
            raise HchunkError(
                f"{given.at('line', start)}: has {len(row)} cells, and the header {len(header)}. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        if len(row) < len(header):
            given.notes.add("short rows", given.at("line", start))
        if row == header and len(header) > 1:  # Files were joined end to end.
            given.notes.add("headers", given.at("line", start))
            continue
        # Of two columns with one name, the first wins.
        cells = {
            name: cell or None for name, cell in reversed(list(zip(header, row + [""] * len(header), strict=False)))
        }
        yield given.part(cells, "line", start)


def _header(given: Input, lines: Iterator[str], separators: str) -> tuple[int, str, list[str]] | None:
    """Its line, its separator and its names. The separator is the one that makes the text's field a column."""
    titles: list[str] = []
    widest: list[str] = []
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip().strip(separators))
    for number, line in islice(filled, MOST_TITLES):
        splits = {separator: next(csv.reader([line], delimiter=separator)) for separator in separators}
        for separator, names in sorted(splits.items(), key=lambda each: -len(each[1])):
            if spelling(given.source.field, [name.strip('" ') for name in names] + names) is not None and (
                len(names) > 1 or not titles
            ):
                given.notes.add("titles", given.name, sum(not title.startswith("sep=") for title in titles))
                return number, separator if len(names) > 1 else NO_SEPARATOR, names
        names = [name for name in max(splits.values(), key=len) if name]
        widest = max(widest, names, key=len)
        if len(names) > 1 and not line.startswith("#"):
            break
        titles.append(line)
    if widest:
        raise given.no_field(given.name, widest)
    return None


def _rows(
    given: Input, lines: Iterator[str], separator: str, number: int, quotes_optional: bool, padded: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row behind the number of its first line. Many TSV files have no quoting, and some of their texts quote."""
    taken: list[str] = []
    again: deque[str] = deque()

    def next_line() -> str:
        taken.append(again.popleft() if again else next(lines, ""))
        return taken[-1]

    rows = csv.reader(iter(next_line, ""), delimiter=separator, strict=True, skipinitialspace=padded)
    while True:
        taken.clear()
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if not quotes_optional:
                raise HchunkError(
                    f"{given.at('line', number + 1)}: a quoted cell does not end properly ({error}). "
                    'The file is cut short, or a " inside the cell is not doubled.'
                ) from None
            again.extendleft(filter(None, reversed(taken[1:])))
            del taken[1:]
            row = taken[0].rstrip("\r\n").split(separator)
            rows = csv.reader(iter(next_line, ""), rows.dialect)
            given.notes.add("bare quotes", given.at("line", number + 1))
        yield number + 1, row
        number += len(taken)
