"""Reads one file: decompresses it, unpacks a tar archive, converts its encoding, and calls its format's reader."""

import codecs
import csv
import os
import re
import sys
import tarfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import IO

from hchunk.config.data import Source
from hchunk.data.cache import Cache, Metadata, holds_texts, open_entry
from hchunk.data.formats import FORMATS, RAW_BYTES_HINT, detection, format_of
from hchunk.data.formats.base import DocumentPart, OpenFile
from hchunk.data.sources.layouts import is_genome_companion, is_metadata, note_mixed, split_of
from hchunk.data.sources.listing import exclusion
from hchunk.data.stats import ReadStats
from hchunk.data.streams import (
    BLOCK,
    SourceFile,
    Stream,
    buffered,
    compression_of,
    decompressed,
    in_utf8,
    metered,
    open_raw,
    suffixes,
)
from hchunk.errors import HchunkError
from hchunk.support.progress import Advance

MAX_NESTING = 6  # of compressions and archives

_BYTE_ORDER_MARK = re.compile(rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff")
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(.*\n)*?oid sha256:")


@dataclass(frozen=True, slots=True)
class Span:
    """A file, or some whole lines of it."""

    file: SourceFile
    start: int = 0
    size: int = sys.maxsize


def read_span(
    span: Span, source: Source, stats: ReadStats, advance: Advance, wants_ids: bool
) -> Generator[DocumentPart, None, None]:
    """Yield the documents of a file, or of some of its lines, in parts."""
    file, path = span.file, Path(span.file.path)
    if holds_texts(file.path) and path.parent.name == path.stem and not open_entry(path.parent):
        raise HchunkError(f"{path}: held texts from Python, and is damaged. Pass them again.")
    try:
        with open_raw(file) as raw:
            if span.start:
                raw.seek(span.start)
            stream, seekable = metered(raw, advance, span.size), not file.is_stdin and raw.seekable()
            before = cache(partial(_lines_before, span))
            given = OpenFile(stream, raw if seekable else None, file, source, stats, advance, before, wants_ids)
            yield from _read(given, 0, is_whole=span.size == sys.maxsize)
    except OSError as error:
        raise HchunkError(f"{file.name}: cannot be read ({error}).") from error


def _read(given: OpenFile, depth: int, *, is_whole: bool = True) -> Iterator[DocumentPart]:
    """Yield the parts of a file or a member. Decoding errors get its name, and it is noted if it has no text."""
    stats, source, has_text = given.stats, given.source, False
    named = stats["binary"] + stats["empty files"]
    try:
        with ExitStack() as stack:
            for part in _parts(given, depth, stack) if given.stream.peek() else ():
                has_text = has_text or bool(part.text)
                yield part
    except UnicodeError as error:
        raise HchunkError(
            f"{given.name}: not {source.encoding or given.file.card.encoding or 'UTF-8'} "
            f"({getattr(error, 'reason', error)}). Name its encoding with data.encoding or --encoding."
        ) from None
    except csv.Error as error:
        raise HchunkError(f"{given.name}: not a table ({error}).") from None
    if is_whole and not has_text and named == stats["binary"] + stats["empty files"] and not given.file.card.filters:
        stats.add_each("empty files", [given.name])


def _parts(given: OpenFile, depth: int, stack: ExitStack) -> Iterator[DocumentPart]:
    """Undo a file's compression and encoding, choose its format, and return that reader's output."""
    source, kind = given.source, format_of(given.file, given.source)
    _, compression = suffixes(given.file)
    looks_inside = source.format != "text"
    if _LFS_POINTER.match(given.stream.peek()[:1024]):
        could_be_text = kind == "text" and not compression
        _refuse_unless_raw(given, 'is a Git LFS pointer, not the file itself. Run "git lfs pull"', could_be_text)
        return FORMATS[kind].read(given)
    while compression := (looks_inside and compression_of(given.stream.peek())) or compression:
        unpacked = decompressed(given.stream, compression, given.name, stack)
        given, compression, depth = replace(given, stream=unpacked, seekable=None), "", _next_depth(given, depth)
    if not (head := given.stream.peek()):
        return iter(())
    if looks_inside and (detection.is_tar(head) or suffixes(given.file)[0] == ".tar"):
        return _read_archive(given, _next_depth(given, depth))
    if kind == "text" and looks_inside and (binary := detection.non_text_kind(head, given.file, source)):
        given.stats.add_each("binary", [f"{given.name} ({binary})"])
        return iter(())
    if not (FORMATS[kind].binary or detection.is_columnar(head)):
        given = _decoded(given, kind)
    found = _format_by_content(given) if kind == "text" else kind
    given.stats.add(f"read as {found}")
    if source.format == "auto" and not (found == "text" and given.file.card.sample_by != "document"):
        given.stats.add_each("plain" if found == "text" else "of records", [given.name])
    return FORMATS[kind].read(given) if found == kind else _read_guessed(given, found)


def _read_guessed(given: OpenFile, kind: str) -> Iterator[DocumentPart]:
    try:
        yield from FORMATS[kind].read(given)
    except HchunkError as error:
        raise HchunkError(
            f"{error} It starts as {kind.upper()} does. If it is plain text, {RAW_BYTES_HINT}."
        ) from error


def _next_depth(given: OpenFile, depth: int) -> int:
    if depth == MAX_NESTING:
        raise HchunkError(f"{given.name}: is compressed or archived over {MAX_NESTING} times. Unpack it.")
    return depth + 1


def _read_archive(given: OpenFile, depth: int) -> Iterator[DocumentPart]:
    for file, stream in _archive_members(given.stream, given.file, given.source, given.stats):
        yield from _read(replace(given, stream=stream, seekable=None, file=file, advance=lambda count: None), depth)


def _decoded(given: OpenFile, kind: str) -> OpenFile:
    """Convert a file from the encoding that the user or its card gives, if any. Refuse text that cannot be right."""
    if encoding := given.source.encoding or given.file.card.encoding:
        mark = found[0] if (found := _BYTE_ORDER_MARK.match(given.stream.peek())) else b""
        if (as_text := mark.decode(encoding, "ignore")) == "\ufeff":
            given.stream.read(len(mark))  # An encoding such as utf-16-le would keep its own mark as text.
        elif as_text and mark == codecs.BOM_UTF8:
            raise HchunkError(
                f"{given.name}: is not {encoding} text, since it starts with UTF-8's byte-order mark. "
                "Make it a source with its own data.encoding, or save it without the mark."
            )
        elif as_text:
            given.stats.add("marked", given.name)
        given = replace(given, stream=in_utf8(given.stream, encoding))
    if detection.is_misread(given.stream.peek()):
        advice = "Set data.encoding or --encoding to its encoding, such as utf-16 or utf-16-le"
        _refuse_unless_raw(given, f"is not {encoding or 'UTF-8'} text. {advice}", kind == "text")
    return given


def _refuse_unless_raw(given: OpenFile, cause: str, could_be_text: bool) -> None:
    """Raise an error that gives `cause`, or only warn if data.format=text asks for the file's exact bytes."""
    if not could_be_text:
        raise HchunkError(f"{given.name}: {cause}.")
    if given.source.format != "text":
        raise HchunkError(f"{given.name}: {cause}, or {RAW_BYTES_HINT}.")
    given.stats.add("doubtful", f"{given.name}: {cause}.")


def _format_by_content(given: OpenFile) -> str:
    """Return the format of a file whose suffix names none. Warn if it is read as text but looks like something else."""
    source, stats, head = given.source, given.stats, given.stream.peek()
    kind = detection.resembled_format(head)
    if kind and source.format == "auto" and detection.should_read_as(kind, head, given.file, source):
        return kind
    if compression_of(head) or detection.is_tar(head):
        stats.add("not text", f"{given.name} is compressed, or an archive.")
    elif kind and (source.format == "auto" or kind != "json"):
        stats.add("not text", f"{given.name} may be {kind.upper()}: set data.format or --data-format to {kind}.")
    elif binary := detection.binary_kind(head):
        stats.add("not text", f"{given.name} is {binary}.")
    elif detection.has_many_controls(head) and not detection.is_misread(head):
        advice = "set data.encoding, or leave it out with data.exclude"
        stats.add("not text", f"{given.name} is full of control characters: {advice}.")
    elif source.format == "auto" and source.field != "text" and suffixes(given.file)[0] not in (".txt", ".md"):
        stats.add("no fields", given.name)
    return "text"


def _lines_before(span: Span) -> int:
    if not span.start:
        return 0
    with open_raw(span.file) as raw:
        return sum(1 for _ in metered(raw, lambda count: None, span.start))


def _archive_members(
    stream: Stream, archive: SourceFile, source: Source, stats: ReadStats
) -> Iterator[tuple[SourceFile, Stream]]:
    """Yield a tar archive's files in one pass, less hidden entries, links, excluded files and metadata."""
    globs = {glob: exclusion(glob, Path(archive.path)) for glob in source.exclude or ()}
    named: dict[str | None, str] = {}
    with _naming_tar_errors(archive), tarfile.open(fileobj=stream, mode="r|") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # Else it would keep every header.
            name = str(PurePosixPath(member.name)).lstrip("/")
            path, relative = f"{archive.path}/{name}", f"{archive.relative}/{name}"
            file = replace(archive, path=path, relative=relative, members=None, size=member.size)
            if member.isdir():
                continue
            if not member.isfile() or "/." in f"/{name}".replace("/../", "/"):
                stats.add("hidden", file.path)
            elif matched := [glob for glob, matcher in globs.items() if matcher.match_file(name)]:
                stats.add("excluded", file.path)
                for glob in matched:
                    stats.add(f"matched {glob}")
            elif is_metadata(file) or is_genome_companion(file):
                stats.add_each("about", [file.path])
            elif (archive.members is None or name in archive.members) and (content := tar.extractfile(member)):
                named.setdefault(split_of(name), name)
                yield file, buffered(partial(_read_member, content, archive))
        _check_end(tar)
    if archive.members is None:
        note_mixed(named.values(), source, stats)


def member_sizes(archive: SourceFile, source: Source) -> dict[str, int]:
    """Return the size of each member of a local archive, if any is named for a split. The answer is cached."""

    def build(folder: Path) -> Metadata:
        found = _archive_members(stream, archive, source, ReadStats())
        sizes = {file.path.removeprefix(f"{archive.path}/"): file.size for file, _ in found}
        return {"sizes": sizes if any(map(split_of, sizes)) else {}}

    with suppress(OSError), ExitStack() as stack:  # Reading the file will name the fault.
        stream = metered(stack.enter_context(open_raw(archive)), lambda count: None, sys.maxsize)
        if compression := compression_of(stream.peek()):
            stream = decompressed(stream, compression, archive.name, stack)
        if detection.is_tar(stream.peek()):
            found = os.stat(archive.path)
            stamp = [os.path.abspath(archive.path), found.st_size, found.st_mtime_ns, found.st_ctime_ns, source.exclude]
            return dict(Cache.shared().get("members", stamp, build).facts["sizes"])
    return {}


@contextmanager
def _naming_tar_errors(archive: SourceFile) -> Iterator[None]:
    try:
        yield
    except tarfile.TarError as error:
        raise HchunkError(f"{archive.name}: this tar archive is cut short or damaged ({error}).") from error


def _read_member(content: IO[bytes], archive: SourceFile, count: int) -> bytes:
    with _naming_tar_errors(archive):
        return content.read(count)


def _check_end(tar: tarfile.TarFile) -> None:
    """Raise unless the archive ends in blocks of zeros. tarfile takes a missing or damaged header for the end."""
    assert tar.fileobj
    if not (rest := tar.fileobj.read(BLOCK)):
        raise tarfile.ReadError("it lacks its end")
    while rest:
        if rest.strip(b"\0"):
            raise tarfile.ReadError("a header cannot be read, or more follows its end")
        rest = tar.fileobj.read(BLOCK)
