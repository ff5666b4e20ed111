"""Parquet and Arrow. Only the columns that are asked for are converted."""

import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from hchunk.data.formats.base import CONVERSATION_FIELDS, DocumentPart, OpenFile, matching_field
from hchunk.data.streams import BLOCK
from hchunk.errors import HchunkError
from hchunk.support.progress import Advance

BATCH_BYTES = 2**23
MAX_ROWS = 1024
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_parquet(given: OpenFile) -> Iterator[DocumentPart]:
    import pyarrow.parquet

    with _opened(given, "Parquet") as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False)
        names = file.schema_arrow.names
        row_bytes = stream.seek(0, os.SEEK_END) / max(file.metadata.num_rows, 1)
        read = partial(_parquet_batches, file, lambda rows: given.advance(round(rows * row_bytes)))
        columns = _wanted_columns(given, names)
        batches = _filtered(given, names, read, columns) if given.file.card.filters else read(columns)
        yield from _parts(given, names, batches)


def _parquet_batches(file: Any, advance: Advance, columns: list[str]) -> Iterator[Any]:
    """Yield batches of about BATCH_BYTES. No column's metadata is read, since Arrow aborts if that is damaged."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        rows = max(1, min(MAX_ROWS, BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))
        for batch in file.iter_batches(rows, [number], columns, use_threads=False):
            advance(len(batch))
            yield batch


def _filtered(
    given: OpenFile, names: list[str], read: Callable[[list[str]], Iterator[Any]], columns: list[str]
) -> Iterator[Any]:
    import pyarrow

    keep, needed = row_filter(given.file.card.filters)
    if missing := needed - set(names):
        raise HchunkError(f'{given.name}: has no column "{min(missing)}", which the "filters" of its card name.')
    for batch in read(sorted({*columns, *needed})):
        try:
            yield from pyarrow.table(batch).filter(keep).select(columns).to_batches()
        except pyarrow.ArrowException as error:
            raise HchunkError(f'{given.name}: the "filters" of its card do not fit its columns ({error}).') from None


def read_arrow(given: OpenFile) -> Iterator[DocumentPart]:
    import pyarrow

    with _opened(given, "Arrow") as stream:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - len(_END_OF_STREAM)))
        if not is_file and stream.read() != _END_OF_STREAM:
            given.stats.add_each("unended", [given.name])
        stream.seek(0)
        # Mapped, since one batch may hold the whole table.
        is_fetched = given.file.is_remote and given.seekable
        source = stream if is_fetched else pyarrow.py_buffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        reader = pyarrow.ipc.open_file(source) if is_file else pyarrow.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        names = reader.schema.names
        yield from _parts(given, names, _slices(given, batches, _wanted_columns(given, names)))


def _slices(given: OpenFile, batches: Iterable[Any], columns: list[str]) -> Iterator[Any]:
    for batch in filter(len, batches):
        batch.validate()
        row_bytes = max(1, batch.nbytes // len(batch))
        rows = max(1, min(MAX_ROWS, BATCH_BYTES // row_bytes))
        for start in range(0, len(batch), rows):
            given.advance(row_bytes * min(rows, len(batch) - start))
            yield batch.select(list(map(batch.schema.names.index, columns))).slice(start, rows)


@contextmanager
def _opened(given: OpenFile, kind: str) -> Iterator[IO[bytes]]:
    """Yield a seekable stream, which both formats need. A compressed or piped file is first copied."""
    import pyarrow

    try:
        if given.seekable:
            given.seekable.seek(0)
            yield given.seekable
        else:
            with tempfile.NamedTemporaryFile(prefix="hchunk-") as copy:
                shutil.copyfileobj(given.stream, copy)
                copy.seek(0)
                yield copy
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise HchunkError(f"{given.name}: is cut short, damaged or not {kind} ({error}).") from error


def _wanted_columns(given: OpenFile, names: list[str]) -> list[str]:
    def column(field: str) -> str | None:
        return matching_field(field, names) or matching_field(field.partition(".")[0], names)

    choices = (given.source.field, *(CONVERSATION_FIELDS if given.source.field == "text" else ()))
    if (text := next(filter(column, choices), None)) is None:
        raise given.no_field(given.name, names)
    fields = filter(None, (text, given.source.group, "id" if given.wants_ids else None))
    return sorted(set(filter(None, map(column, fields))))


def _parts(given: OpenFile, names: list[str], batches: Iterable[Any]) -> Iterator[DocumentPart]:
    import pyarrow

    number, others = 0, dict.fromkeys(names)  # So that a message can list every column.
    for batch in batches:
        columns = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if name in columns:  # Of two columns with one name, the first wins.
                continue
            # As bytes: that saves decoding and encoding them, and keeps those that are not UTF-8.
            is_text = column.type in (pyarrow.string(), pyarrow.large_string())
            try:
                values = column.cast(pyarrow.large_binary()) if is_text else column
                values.validate(full=True)  # Arrow would follow a damaged offset out of its memory.
                columns[name] = values.to_pylist()
            except (OverflowError, ValueError) as error:
                raise HchunkError(
                    f'{given.name}: the column "{name}" holds a {column.type} that cannot be read ({error}).'
                ) from None
        for row in zip(*columns.values(), strict=True):
            number += 1
            yield given.part(others | dict(zip(columns, row, strict=True)), "row", number)


def row_filter(filters: str) -> tuple[Any, set[str]]:
    """Return Arrow's expression for `CardSettings.filters`, and the columns that it uses."""
    from pyarrow.parquet import filters_to_expression

    clauses = json.loads(filters)
    clauses = [clauses] if isinstance(clauses[0][0], str) else clauses
    return filters_to_expression(clauses), {column for clause in clauses for column, _, _ in clause}
