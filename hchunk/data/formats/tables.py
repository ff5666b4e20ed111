"""CSV and TSV. Every cell is text: `NA` and `007` stay as they are."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any

from hchunk.data.formats.base import DocumentPart, Input, spelling
from hchunk.errors import HchunkError

MAX_TITLES = 20
LONGEST_CELL = 2**28
# Characters, from the first quote on, that decide whether a table with tabs is quoted.
SAMPLE_SIZE = 2**22
BOM = "\ufeff"
_OPEN_CELL = re.compile(r'(^|[,;\t|]) ?"[^"]*$')
# For a table of one column, whose cells may hold any separator without quotes. No decoded text holds this.
NO_SEPARATOR = "\udfff"


def read_csv(given: Input) -> Iterator[DocumentPart]:
    return _read(given, ",;\t|", quotes_optional=False)


def read_tsv(given: Input) -> Iterator[DocumentPart]:
    return _read(given, "\t,;|", quotes_optional=True)


def _read(given: Input, separators: str, *, quotes_optional: bool) -> Iterator[DocumentPart]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    stream = io.TextIOWrapper(given.stream, "utf-8-sig", newline="")
    top = list(islice(stream, 2 * MAX_TITLES))
    lines = chain(top, stream)
    if not (found := _header(given, lines, given.file.card.sep or separators, top)):
        return
    number, separator, header = found
    quotes_optional = separator == "\t" or (quotes_optional and len(header) == 1)
    # Spaces after a separator are text, unless the header has them too.
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    header = [name.strip().strip('"') for name in header] if padded else header
    for start, row in _rows(given, lines, separator, number, len(header), quotes_optional, padded):
        if len(row) <= 1 and not "".join(row).strip() and (len(header) > 1 or not row):
            continue
        if any(row[len(header) :]):
            raise HchunkError(
                f"{given.at('line', start)}: has {len(row)} cells, and the header {len(header)}. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        if len(row) < len(header):
            given.stats.add("short rows", given.at("line", start))
        if _repeats(row, header):
            given.stats.add("headers", given.at("line", start))
            continue
        # Of two columns with one name, the first wins.
        cells = {
            name: cell or None for name, cell in reversed(list(zip(header, row + [""] * len(header), strict=False)))
        }
        yield given.part(cells, "line", start)


def _repeats(row: list[str], header: list[str]) -> bool:
    """Whether a row repeats the header, as in concatenated files. With one column, only a byte-order mark shows it."""
    if row[0].startswith(BOM):
        return [row[0].removeprefix(BOM).strip('"'), *row[1:]] == header
    return row == header and len(header) > 1


def _header(given: Input, lines: Iterator[str], separators: str, top: list[str]) -> tuple[int, str, list[str]] | None:
    """Find the header's last line number, separator and names. The separator must make the text's field a column.

    `top` has the first of the `lines` once more.
    """
    titles: list[str] = []
    fields: list[str] = []
    for number, own in islice(_candidates(given, lines, separators), MAX_TITLES):
        splits = sorted(
            ((mark, next(csv.reader(own, delimiter=mark))) for mark in separators), key=lambda split: -len(split[1])
        )
        is_alone = sum(map(bool, splits[0][1])) == 1
        if is_alone and given.source.detect and _wider_header(given.source.field, top[number:], separators):
            titles.append(own[0])
            continue
        for separator, names in splits:
            if spelling(given.source.field, [name.strip('" ') for name in names] + names) is not None and (
                len(names) > 1 or not titles
            ):
                given.stats.add("titles", given.name, sum(not title.startswith("sep=") for title in titles))
                return number, separator if len(names) > 1 else NO_SEPARATOR, names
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
    if fields or titles:
        raise given.no_field(given.name, fields or [titles[0].strip()])
    return None


def _wider_header(field: str, lines: list[str], separators: str) -> bool:
    """Whether a row of several names has the field, with rows as wide below it. Then one lone name above is a title."""
    for separator in separators:
        rows = [row for row in csv.reader(lines, delimiter=separator) if any(row)]
        at = next((at for at, row in enumerate(rows) if sum(map(bool, row)) > 1), len(rows))
        header, *below = rows[at:] or [[]]
        below = below[:-1] or below  # The last row may go on past these lines.
        has_field = spelling(field, [name for name in header if name[:1] != " "]) is not None  # Else it is prose.
        if has_field and below and 2 * sum(len(row) == len(header) for row in below) > len(below):
            return True
    return False


def _candidates(given: Input, lines: Iterator[str], separators: str) -> Iterator[tuple[int, list[str]]]:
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
    given: Input, lines: Iterator[str], separator: str, number: int, width: int, quotes_optional: bool, padded: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells. In many TSV files, a quote is just text."""
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True, "skipinitialspace": padded}
    votes = 1
    if quotes_optional:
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
        elif quotes_optional and len(own) > 1 and (width > 1 or not votes) and _like_rows(own, separator, width):
            given.stats.add("joined", given.at("line", number + 1))
        yield number + 1, row
        number += len(own)


def _records(lines: Iterator[str], **dialect: Any) -> Iterator[tuple[list[str], list[str] | csv.Error]]:
    """Each row's lines, and its cells or what is wrong with it."""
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
            is_cut = "end of data" in str(row) and not (whole and _like_rows(own, separator, width))
            votes += 1 if is_cut else -1
        elif len(own) > 1 < width:
            votes += 1 if len(row) == width and not _like_rows(own, separator, width) else -1
        elif not text.startswith(BOM) and (special := [cell for cell in row if '"' in cell or "\t" in cell]):
            doubled = all('"' + cell.replace('"', '""') + '"' in text for cell in special)
            votes += 1 if doubled and len(row) == width else -1 if '"' in text else 0
        if (size := size + len(text)) > SAMPLE_SIZE:
            break
    return votes


def _like_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether each line could be a row by itself. One that starts with a tab is more likely indented text."""
    return all(line.count(separator) == width - 1 and line[0] != separator for line in lines if line.strip())
