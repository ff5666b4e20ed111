"""Reads sources as documents, whatever their format."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import length_hint

from hchunk.config.data import PYTHON, Reading, Source
from hchunk.data.formats import RAW_BYTES_HINT
from hchunk.data.formats.base import DocumentPart
from hchunk.data.sources.find import list_sources
from hchunk.data.sources.listing import Listing, glob_warnings
from hchunk.data.sources.reading import Span, read_span
from hchunk.data.stats import ReadStats
from hchunk.errors import HchunkError
from hchunk.support.progress import Advance
from hchunk.support.warnings import warn


@dataclass(frozen=True)
class Document:
    id: str | int
    text: bytes
    group: str | None = None
    offset: int = 0  # where the text starts, if it is a section of a longer document


def read_documents(sources: Sequence[str], reading: Reading) -> Iterator[Document]:
    """Yield every document that has text, with no cache. What is skipped gets a warning."""
    run: list[DocumentPart] = []
    for part in read_sources(sources, reading):
        if run and not part.continues:
            yield _joined(run)
            run = []
        run.append(part)
    if run:
        yield _joined(run)


def _joined(parts: list[DocumentPart]) -> Document:
    return Document(parts[0].id, b"".join(part.text for part in parts), parts[0].group)


def read_sources(sources: Sequence[str], reading: Reading) -> Iterator[DocumentPart]:
    """Do as `read_documents` does, but yield a long document in parts."""
    listings = list_sources([Source.of(source, reading) for source in sources], reach=files_reached)
    for listing in listings:
        source, stats = listing.source, listing.stats
        yield from read_parts(map(Span, listing.files), source, stats, wants_ids=True)
        check_source(source, stats)
        warn(*source_warnings(source, stats))
    warn(*glob_warnings(tried for listing in listings for tried in listing.globs))


def files_reached(listing: Listing) -> int:
    """Count the files that a source takes text from before its `max_bytes`."""
    files = iter(listing.files)
    left = len(listing.files)
    for _ in read_parts(map(Span, files), listing.source, ReadStats()):
        left = length_hint(files)
    return len(listing.files) - left


def check_source(source: Source, stats: ReadStats, *, needs_group: bool = True) -> None:
    """Refuse a source that gave no text, or in which no document has the field to group by."""
    if not stats["kept"] and not stats["repeated"] and not stats["taken"]:
        if stats["binary"]:
            raise HchunkError(
                f"{source.path}: is not text: {stats.listed('binary')}. "
                f"Convert it, set data.encoding, or {RAW_BYTES_HINT}."
            )
        files = stats.listed("empty files") if stats["empty files"] else source.path
        where = "it holds no text" if files == source.path else f"there is no text in {files}"
        raise HchunkError(f"{source.path}: is empty: {where}.")
    if stats["ungrouped"] and not stats["grouped"] and needs_group:
        raise HchunkError(
            f'{source.path}: no field "{source.group}" to group by {stats.examples["ungrouped"][0]}. '
            'Set data.group or --group to a field, or to "file" or "folder".'
        )


def source_warnings(source: Source, stats: ReadStats) -> list[str]:
    if source.path == PYTHON:  # The user can do nothing about its empty files, or the links among them.
        stats = ReadStats(stats.counts | {"empty files": 0, "repeated": 0}, stats.examples)
    return list(stats.warnings(source.path))


def read_parts(
    spans: Iterable[Span],
    source: Source,
    stats: ReadStats,
    advance: Advance = lambda count: None,
    *,
    wants_ids: bool = False,
) -> Iterator[DocumentPart]:
    """Yield the parts that have text, up to the source's `max_bytes`."""
    room, with_text, started, begun = source.max_bytes or sys.maxsize, 0, 0, False
    for part in (part for span in spans for part in read_span(span, source, stats, advance, wants_ids)):
        if not part.continues:
            started, begun = started + 1, False
        end = len(part.text)
        if full := end > room:
            end = next((at for at in range(room, max(room - 4, -1), -1) if part.text[at] & 0xC0 != 0x80), room)
        if end:
            yield DocumentPart(part.id, part.text[:end], part.group, begun) if full or part.continues else part
            with_text, room, begun = with_text + (not begun), room - end, True
        if full:
            stats.add("cut", f"{(source.max_bytes or 0) - room:,}")
            started -= not begun
            break
    stats.add("kept", count=with_text)
    stats.add("empty", count=started - with_text)
