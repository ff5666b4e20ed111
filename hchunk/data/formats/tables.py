"""CSV and TSV. Every cell is text: `NA` and `007` stay as they are."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any

from hchunk.data.formats.base import DocumentPart, OpenFile, matching_field
from hchunk.errors import HchunkError

MAX_TITLES = 20
LONGEST_CELL = 2**28
# Characters, from the first quote on, that decide whether a table with tabs is quoted.
SAMPLE_SIZE = 2**22
BOM = "\ufeff"
_OPEN_CELL = re.compile(r'(^|[,;\t|]) ?"[^"]*$')
# For a table of one column, whose cells may hold any separator without quotes. No decoded text holds this.
NO_SEPARATOR = "\udfff"


def read_csv(given: OpenFile) -> Iterator[DocumentPart]:
    return _read(given, ",;\t|", is_tsv=False)


def read_tsv(given: OpenFile) -> Iterator[DocumentPart]:
    return _read(given, "\t,;|", is_tsv=True)


def _read(given: OpenFile, separators: str, *, is_tsv: bool) -> Iterator[DocumentPart]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    stream = io.TextIOWrapper(given.stream, "utf-8-sig", newline="")
    top = list(islice(stream, 2 * MAX_TITLES))
    lines = chain(top, stream)
    if not (found := _find_header(given, lines, given.file.card.sep or separators, top)):
        return
    number, separator, header = found
    may_be_unquoted = separator == "\t" or (is_tsv and len(header) == 1)
    # Spaces after a separator are text, unless the header has them too.
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    header = [name.strip().strip('"') for name in header] if padded else header
    for start, row in _rows(given, lines, separator, number, len(header), may_be_unquoted, padded):
        if len(row) <= 1 and not "".join(row).strip() and (len(header) > 1 or not row):
            continue
        if any(row[len(header) :]):
            raise HchunkError(
                f"{given.at('line', start)}: has {len(row)} cells, and the header {len(header)}. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        if len(row) < len(header):
            given.stats.add("short rows", given.at("line", start))
        if _repeats_header(row, header):
            given.stats.add("headers", given.at("line", start))
            continue
        # Of two columns with one name, the first wins.
        cells = {
            name: cell or None for name, cell in reversed(list(zip(header, row + [""] * len(header), strict=False)))
        }
        yield given.part(cells, "line", start)


def _repeats_header(row: list[str], header: list[str]) -> bool:
    """True if a row repeats the header, as in concatenated files. With one column, only a byte-order mark shows it."""
    if row[0].startswith(BOM):
        return [row[0].removeprefix(BOM).strip('"'), *row[1:]] == header
    return row == header and len(header) > 1


def _find_header(
    given: OpenFile, lines: Iterator[str], separators: str, top: list[str]
) -> tuple[int, str, list[str]] | None:
    """Skip any title lines, and return the header's last line number, its separator and its names.

    The separator is the one that makes the text's field a column. `top` is a copy of the first of the `lines`.
    """
    titles: list[str] = []
    fields: list[str] = []
    lone_header = 0  # the number of a line below the first that has only the field's name
    for number, own in islice(_header_candidates(given, lines, separators), MAX_TITLES):
        splits = sorted(
            ((mark, next(csv.reader(own, delimiter=mark))) for mark in separators), key=lambda split: -len(split[1])
        )
        is_alone = sum(map(bool, splits[0][1])) == 1
        if is_alone and _has_wider_header(given.source.field, top[number:], separators):
            titles.append(own[0])
            continue
        for separator, names in splits:
            if matching_field(given.source.field, [name.strip('" ') for name in names] + names) is None:
                continue
            skipped = sum(not title.startswith("sep=") for title in titles)
            if len(names) > 1 or not skipped:
                given.stats.add("titles", given.name, skipped)
                return number, separator if len(names) > 1 else NO_SEPARATOR, names
            lone_header = lone_header or number
        separator, cells = splits[0]
        names = [name for name in cells if name]
        if len(names) > 1 and not own[0].startswith("#"):
            # Below a single name, this is a header only if the rows after it are as wide. Else it is that name's text.
            below = islice(filter(None, csv.reader(lines, delimiter=separator)), MAX_TITLES)
            fields = names if not fields or set(map(len, below)) == {len(cells)} else fields
            break
        if not own[0].startswith(("#", "sep=")):
            fields = fields or names
        titles.append(own[0])
    if lone_header:
        raise HchunkError(
            f'{given.at("line", lone_header)}: has only "{given.source.field}". In a table of one column, the header '
            "must come first. Delete the lines above it, or set data.field or --field to the first line's name."
        )
    if fields or titles:
        raise given.no_field(given.name, fields or [titles[0].strip()])
    return None


def _has_wider_header(field: str, lines: list[str], separators: str) -> bool:
    """True if `lines` have a header of several names, with the field among them and rows as wide below it.

    A lone name above such a header is a title, even if it is the field's name.
    """
    for separator in separators:
        rows = [row for row in csv.reader(lines, delimiter=separator) if any(row)]
        at = next((at for at, row in enumerate(rows) if sum(map(bool, row)) > 1), len(rows))
        header, *below = rows[at:] or [[]]
        below = below[:-1] or below  # The last row may go on past these lines.
        has_field = matching_field(field, [name for name in header if name[:1] != " "]) is not None  # Prose has spaces.
        if has_field and below and 2 * sum(len(row) == len(header) for row in below) > len(below):
            return True
    return False


def _header_candidates(given: OpenFile, lines: Iterator[str], separators: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each possible header: its last line number, and its lines, of which a quoted name can make several."""
    number = 0
    for line in lines:
        own = [line]
        while not line.startswith("#") and _OPEN_CELL.search(line) and "".join(own).count('"') % 2:
            own.append(next(lines, ""))
            if len(own) > MAX_TITLES:
                raise HchunkError(f"{given.at('line', number + 1)}: a quoted name in the header does not end.")
        number += len(own)
        if line.strip().strip(separators):
            yield number, own


def _rows(
    given: OpenFile, lines: Iterator[str], separator: str, number: int, width: int, may_be_unquoted: bool, padded: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells.

    Many programs write TSV with no quoting, so that a quote is just text. The rows tell which way `csv` must read them.
    """
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True, "skipinitialspace": padded}
    votes = 1
    if may_be_unquoted:
        for line in lines:
            if '"' in line:
                ahead, lines = tee(chain([line], lines))
                votes = _votes_for_quoting(_records(ahead, **dialect), separator, width)
                del ahead  # Else it would keep every line.
                break
            number += 1
            yield number, next(csv.reader([line], **dialect))
    for own, row in _records(lines, quoting=csv.QUOTE_NONE if votes < 0 else csv.QUOTE_MINIMAL, **dialect):
        if isinstance(row, csv.Error):
            raise HchunkError(
                f"{given.at('line', number + 1)}: a quoted cell does not end properly ({row}). "
                'The file is cut short, or a " inside the cell is not doubled.'
            )
        if votes < 0 and any(cell.startswith('"') for cell in row):
            given.stats.add("bare quotes", given.at("line", number + 1))
        elif may_be_unquoted and len(own) > 1 and (width > 1 or not votes) and _could_be_rows(own, separator, width):
            given.stats.add("joined", given.at("line", number + 1))
        yield number + 1, row
        number += len(own)


def _records(lines: Iterator[str], **dialect: Any) -> Iterator[tuple[list[str], list[str] | csv.Error]]:
    """Yield each row's lines, and its cells or what is wrong with it."""
    own: list[str] = []

    def taken() -> Iterator[str]:
        for line in lines:
            own.append(line)
            yield line

    rows = csv.reader(taken(), **dialect)
    while True:
        own = []
        try:
            yield own, next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield own, error


def _votes_for_quoting(records: Iterator[tuple[list[str], list[str] | csv.Error]], separator: str, width: int) -> int:
    """The number of rows that show the table to be quoted, minus the number that show it not to be."""
    votes = size = 0
    for own, row in records:
        text = "".join(own)
        if isinstance(row, csv.Error):
            whole = text.endswith(("\n", "\r")) or len(own) > 1 < width
            is_cut = "end of data" in str(row) and not (whole and _could_be_rows(own, separator, width))
            votes += 1 if is_cut else -1
        elif len(own) > 1 < width:
            votes += 1 if len(row) == width and not _could_be_rows(own, separator, width) else -1
        elif not text.startswith(BOM) and (special := [cell for cell in row if '"' in cell or "\t" in cell]):
            doubled = all('"' + cell.replace('"', '""') + '"' in text for cell in special)
            votes += 1 if doubled and len(row) == width else -1 if '"' in text else 0
        if (size := size + len(text)) > SAMPLE_SIZE:
            break
    return votes


def _could_be_rows(lines: list[str], separator: str, width: int) -> bool:
    """True if each line could be a row by itself. A line that starts with a tab is more likely indented text."""
    return all(line.count(separator) == width - 1 and line[0] != separator for line in lines if line.strip())
