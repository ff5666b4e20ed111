"""Reads sources into the cache, as one text and a table of documents, and finds those documents' ids again."""

import json
import os
import shutil
import stat
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hchunk.config.data import Source
from hchunk.data.cache import Cache, Metadata
from hchunk.data.corpus.documents import check_source, files_reached, read_parts, source_warnings
from hchunk.data.corpus.table import (
    DOCUMENT,
    GROUP_NAMES,
    SLAB,
    TEXT,
    ColumnSlab,
    Documents,
    group_key,
    key_of,
    slabs,
    write_columns,
)
from hchunk.data.formats import FORMATS, format_of
from hchunk.data.formats.records import NOT_LINES
from hchunk.data.sources.find import list_sources
from hchunk.data.sources.listing import Listing, glob_warnings
from hchunk.data.sources.reading import Span
from hchunk.data.stats import ReadStats
from hchunk.data.streams import BLOCK, NO_CARD, SourceFile, compression_of, suffixes
from hchunk.errors import HchunkError
from hchunk.support import workers
from hchunk.support.hashing import Hasher
from hchunk.support.progress import Advance, Meter

JOB_BYTES = 2**25
# When work is shared out, a compressed byte counts as EXPANSION bytes, and opening a file as FILE_BYTES.
EXPANSION = 4
FILE_BYTES = 10_000
REPORTED_BYTES = 2**22
MAX_SKIPPED = 10**9
QUICK_BYTES = 200_000_000


@dataclass(frozen=True)
class Store:
    """Some sources as the cache holds them, with what reading them found out."""

    documents: Documents
    source_warnings: list[str]
    globs: list[tuple[str, bool]]  # see `Listing`
    names: list[str]  # of its sources, for their verdicts
    formats: set[str]  # that its files were read as

    @property
    def warnings(self) -> list[str]:
        return self.source_warnings + glob_warnings(self.globs)


class FileStamp(NamedTuple):
    """Tells whether a file has changed. A program can restore `size` and `modified`, but not `changed`."""

    path: str
    size: int = 0
    modified: int = 0
    changed: int = 0
    is_stream: bool = False  # such as a pipe, which only this process can read, and only once


def read_store(
    sources: Sequence[Source],
    cache: Cache,
    leave_out: Sequence[Path] = (),
    *,
    needs_group: bool = True,
    if_quick: bool = False,
) -> Store:
    """Read the sources into the cache, unless they are there already.

    `if_quick` refuses sources that are large and not in the cache.
    """
    listings = list_sources(sources, leave_out, partial(_cached_files_reached, cache))
    stamps = [_settled_stamps(listing.files) for listing in listings]
    inputs = list(map(_cache_inputs, listings, stamps))
    if if_quick and not cache.find("text", inputs) and not all(map(_is_quick, stamps)):
        raise HchunkError("It is large, and not in the cache: run hchunk prepare on the run's config.yaml.")
    build = partial(_build, listings, stamps, needs_group)
    entry = cache.get("text", inputs, build, ", ".join(source.path for source in sources))
    warnings = []
    for listing, cached in zip(listings, entry.facts["notes"], strict=True):
        listing.stats.merge(ReadStats(**cached))
        check_source(listing.source, listing.stats, needs_group=needs_group)
        warnings += source_warnings(listing.source, listing.stats)
    globs = [tried for listing in listings for tried in listing.globs]
    names = [listing.source.path + " (less earlier sources)" * bool(listing.stats["taken"]) for listing in listings]
    formats = {name for name in FORMATS for listing in listings if listing.stats[f"read as {name}"]}
    return Store(Documents.open(entry.folder, entry.folder), warnings, globs, names, formats)


def _cache_inputs(listing: Listing, stamps: list[FileStamp]) -> list[object]:
    return [
        listing.source.model_dump(exclude={"path", "weight"}),
        [(file.origin, file.relative) for file in listing.files] if listing.source.group else None,
        [asdict(file.card) for file in listing.files[:1]],
        [sorted(file.members) for file in listing.files if file.members],
        [uuid.uuid4().hex if stamp.is_stream else stamp for stamp in stamps],
    ]


def _cached_files_reached(cache: Cache, listing: Listing) -> int:
    inputs = _cache_inputs(listing, _settled_stamps(listing.files))
    return int(cache.get("reach", inputs, lambda folder: {"files": files_reached(listing)}).facts["files"])


def _stamp(file: SourceFile) -> FileStamp:
    if file.is_stdin or file.is_remote:
        path = f"hf://{file.checksum}/{file.relative}" if file.checksum else file.path
        return FileStamp(path, is_stream=file.is_stdin)
    try:
        found = os.stat(file.path)
    except OSError as error:
        raise HchunkError(f"{file.path}: cannot be read ({error}).") from error
    if not stat.S_ISREG(found.st_mode) or file.path.startswith("/dev/fd/") or file.path == "/dev/stdin":
        return FileStamp(file.path, is_stream=True)
    return FileStamp(os.path.abspath(file.path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _settled_stamps(files: list[SourceFile]) -> list[FileStamp]:
    """Stamp the files, and wait for the file system's clock to tick, so that any later write changes a stamp."""
    stamps = list(map(_stamp, files))
    newest = max((stamp.changed for stamp in stamps), default=0)
    tick = 0.02 if newest % 10**9 else 2
    time.sleep(min(max(newest / 1e9 + tick - time.time(), 0), tick))
    return stamps


def _is_quick(stamps: list[FileStamp]) -> bool:
    return sum(stamp.size for stamp in stamps) < QUICK_BYTES and all(stamp.changed for stamp in stamps)


def _build(listings: list[Listing], stamps: list[list[FileStamp]], needs_group: bool, folder: Path) -> Metadata:
    jobs = [(number, spans) for number, listing in enumerate(listings) for spans in _jobs(listing, stamps[number])]
    calls = (
        partial(_write_shard, spans, listings[number].source, folder / f"shard-{at}")
        for at, (number, spans) in enumerate(jobs)
    )
    all_stamps = list(chain.from_iterable(stamps))
    work = sum(_cost(SourceFile(stamp.path, ""), stamp.size) for stamp in all_stamps)
    apart = len(jobs) > 1 and work > workers.PARALLEL_BYTES and not any(stamp.is_stream for stamp in all_stamps)
    meter = Meter("reading", sum(stamp.size for stamp in all_stamps))
    stats = [ReadStats() for _ in listings]
    with closing(workers.run(calls, meter, parallel=apart)) as results:
        for at, found in enumerate(results):
            number, _ = jobs[at]
            _append(folder, folder / f"shard-{at}", number)
            stats[number].merge(found)
            is_last = at + 1 == len(jobs) or jobs[at + 1][0] != number
            if stats[number]["kept"] or is_last:
                so_far = ReadStats()
                so_far.merge(listings[number].stats)
                so_far.merge(stats[number])
                # A later record may yet have the group's field.
                check_source(listings[number].source, so_far, needs_group=needs_group and is_last)
    for file, stamp in zip((file for listing in listings for file in listing.files), all_stamps, strict=True):
        if _stamp(file) != stamp:
            raise HchunkError(f"{file.path}: changed while it was read. Try again when it is complete.")
    return {"notes": list(map(asdict, stats))}


def _cost(file: SourceFile, size: int) -> int:
    return JOB_BYTES if file.is_remote else FILE_BYTES + size * (EXPANSION if suffixes(file)[1] else 1)


def _jobs(listing: Listing, stamps: list[FileStamp]) -> Iterator[list[Span]]:
    """Divide a source into jobs. One with `max_bytes` is a single job, so that nothing past the limit is read."""
    job: list[Span] = []
    work = 0
    for file, stamp in zip(listing.files, stamps, strict=True):
        for span in _spans(file, stamp.size, listing.source):
            if work >= JOB_BYTES and not listing.source.max_bytes:
                yield job
                job, work = [], 0
            job.append(span)
            work += _cost(file, min(span.size, stamp.size))
    yield job


def _spans(file: SourceFile, size: int, source: Source) -> Iterator[Span]:
    """Divide a large, plain JSON Lines file between its lines. Any other file is one span."""
    kind = "text" if source.max_bytes else format_of(file, source)
    if (
        size <= JOB_BYTES
        or kind not in ("json", "jsonl")
        or source.encoding
        or suffixes(file)[1]
        or file.card != NO_CARD
    ):
        yield Span(file)
        return
    if not os.access(file.path, os.R_OK):
        raise HchunkError(f"{file.path}: cannot be read (permission denied).")
    with open(file.path, "rb") as stream:
        if NOT_LINES.match(stream.peek()) or compression_of(stream.peek()):
            yield Span(file)
            return
        start = 0
        while start < size:
            stream.seek(start + JOB_BYTES)
            while (line := stream.readline(BLOCK)) and not line.endswith(b"\n"):
                pass
            yield Span(file, start, stream.tell() - start)
            start = stream.tell()


def _write_shard(spans: list[Span], source: Source, folder: Path, advance: Advance) -> ReadStats:
    stats, unreported = ReadStats(), 0

    def report(count: int) -> None:
        nonlocal unreported
        if (unreported := unreported + count) > REPORTED_BYTES:
            advance(unreported)
            unreported = 0

    def rows() -> Iterator[ColumnSlab]:
        slab: list[tuple[int, int, int, int, int]] = []
        named: set[str | None] = {None}
        digest, start, end, group = Hasher(), 0, 0, None
        for part in read_parts(spans, source, stats, report):
            if not part.continues:
                if end:
                    slab.append((start, end - start, key_of(digest.digest()), group_key(group), 0))
                if len(slab) == SLAB:
                    yield np.array(slab, DOCUMENT)
                    slab, named = [], {None}
                digest, start, group = Hasher(), end, part.group
                if group not in named:
                    named.add(group)
                    names.write(f"{json.dumps(group)}\n")
            digest.update(part.text)
            end += text.write(part.text)
        yield np.array(
            [*slab, (start, end - start, key_of(digest.digest()), group_key(group), 0)] if end else [], DOCUMENT
        )

    folder.mkdir()
    with (folder / TEXT).open("wb", BLOCK) as text, (folder / GROUP_NAMES).open("w") as names:
        write_columns(folder, DOCUMENT, rows())
    advance(unreported)
    return stats


def _append(store: Path, shard: Path, source: int) -> None:
    documents = Documents.open(shard, shard)
    offset = (store / TEXT).stat().st_size if (store / TEXT).exists() else 0

    def moved(which: slice) -> ColumnSlab:
        rows = documents.rows(which)
        rows["starts"] += offset
        rows["sources"] = source
        return rows

    write_columns(store, DOCUMENT, map(moved, slabs(len(documents))))
    for name in (TEXT, GROUP_NAMES):
        if (store / name).exists():
            with (shard / name).open("rb") as part, (store / name).open("ab") as whole:
                shutil.copyfileobj(part, whole, BLOCK)
        else:
            (shard / name).rename(store / name)
    shutil.rmtree(shard, ignore_errors=True)


def find_ids(documents: Documents, sources: Sequence[Source], leave_out: Sequence[Path]) -> list[tuple[str | int, int]]:
    """For each stored document, return the id of the source's document that holds it, and its offset there.

    The cache keeps no ids, so the sources are read again.
    """
    if documents.starts[-1] - documents.total_bytes > MAX_SKIPPED:
        raise HchunkError(f"It lies among over {MAX_SKIPPED / 1e9:g} GB of training text.")
    found: list[tuple[str | int, int]] = []
    starts = documents.starts.tolist()
    for name, start, end in _document_ranges(documents, sources, leave_out):
        while len(found) < len(starts) and starts[len(found)] < end:
            found.append((name, starts[len(found)] - start))
        if len(found) == len(starts):
            return found
    raise HchunkError("It has changed.")


def _document_ranges(
    documents: Documents, sources: Sequence[Source], leave_out: Sequence[Path]
) -> Iterator[tuple[str | int, int, int]]:
    """For each part read, yield its document's id, that document's start in the stored text, and the part's end."""
    name: str | int = ""
    start = end = 0
    for listing in list_sources(sources, leave_out, files_reached):
        if any(file.is_stdin or not (file.is_remote or os.path.isfile(file.path)) for file in listing.files):
            raise HchunkError("A pipe can be read only once.")
        for part in read_parts(map(Span, listing.files), listing.source, listing.stats, wants_ids=True):
            if not part.continues:
                name, start = part.id, end
            if documents.text[end : end + len(part.text)] != part.text:
                raise HchunkError("It has changed.")
            end += len(part.text)
            yield name, start, end
