"""Reads one file: unpacks it, converts its encoding, finds its format, and gives it to that format's reader."""

import codecs
import csv
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

from hchunk.config.data import Source
from hchunk.data import streams
from hchunk.data.cache import check_texts, holds_texts
from hchunk.data.file import File
from hchunk.data.formats import AS_IT_IS, FORMATS, detection, format_of
from hchunk.data.formats.base import DocumentPart, Input
from hchunk.data.sources import archives
from hchunk.data.stats import ReadStats
from hchunk.errors import HchunkError
from hchunk.support.workers import Advance

MAX_NESTING = 6  # of compressions and archives

_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(.*\n)*?oid sha256:")


@dataclass(frozen=True, slots=True)
class Span:
    """A file, or some whole lines of it."""

    file: File
    start: int = 0
    size: int = sys.maxsize


def read_span(
    span: Span, source: Source, stats: ReadStats, advance: Advance, wants_ids: bool
) -> Generator[DocumentPart, None, None]:
    file = span.file
    try:
        if holds_texts(file.path):
            check_texts(file.path)
        with streams.open_raw(file) as raw:
            if span.start:
                raw.seek(span.start)
            stream, seekable = streams.metered(raw, advance, span.size), not file.is_stdin and raw.seekable()
            before = cache(partial(_lines_before, span))
            given = Input(stream, raw if seekable else None, file, source, stats, advance, before, wants_ids)
            yield from _read(given, 0, is_whole=span.size == sys.maxsize)
    except OSError as error:
        raise HchunkError(f"{file.name}: cannot be read ({error}).") from error


def _read(given: Input, depth: int, *, is_whole: bool = True) -> Iterator[DocumentPart]:
    """Name a file that gives no text, and the file in which a fault lies."""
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


def _parts(given: Input, depth: int, stack: ExitStack) -> Iterator[DocumentPart]:
    source, kind = given.source, format_of(given.file, given.source)
    _, compression = streams.suffixes(given.file)
    looks_inside = source.detect and source.format != "text"
    if _LFS_POINTER.match(given.stream.peek()[:1024]):
        could_be_text = kind == "text" and not compression
        _suspect(given, 'is a Git LFS pointer, not the file itself. Run "git lfs pull"', could_be_text)
        return FORMATS[kind].read(given)
    while compression := (looks_inside and streams.compression_of(given.stream.peek())) or compression:
        unpacked = streams.decompressed(given.stream, compression, given.name, stack)
        given, compression, depth = replace(given, stream=unpacked, seekable=None), "", _deeper(given, depth)
    if not (head := given.stream.peek()):
        return iter(())
    if looks_inside and (detection.is_tar(head) or streams.suffixes(given.file)[0] == ".tar"):
        return _members(given, _deeper(given, depth))
    if kind == "text" and looks_inside and (binary := detection.other_than_text(head, given.file, source)):
        given.stats.add_each("binary", [f"{given.name} ({binary})"])
        return iter(())
    if not (FORMATS[kind].binary or (source.detect and detection.is_columnar(head))):
        given = _in_utf8(given, kind)
    found = _by_content(given) if kind == "text" else kind
    given.stats.add(f"read as {found}")
    if source.format == "auto" and not (found == "text" and given.file.card.sample_by != "document"):
        given.stats.add_each("plain" if found == "text" else "of records", [given.name])
    return FORMATS[kind].read(given) if found == kind else _guessed(given, found)


def _guessed(given: Input, kind: str) -> Iterator[DocumentPart]:
    try:
        yield from FORMATS[kind].read(given)
    except HchunkError as error:
        raise HchunkError(f"{error} It starts as {kind.upper()} does. If it is plain text, {AS_IT_IS}.") from error


def _deeper(given: Input, depth: int) -> int:
    if depth == MAX_NESTING:
        raise HchunkError(f"{given.name}: is compressed or archived over {MAX_NESTING} times. Unpack it.")
    return depth + 1


def _members(given: Input, depth: int) -> Iterator[DocumentPart]:
    for file, stream in archives.members(given.stream, given.file, given.source, given.stats):
        yield from _read(replace(given, stream=stream, seekable=None, file=file, advance=lambda count: None), depth)


def _in_utf8(given: Input, kind: str) -> Input:
    head = given.stream.peek()
    if encoding := given.source.encoding or given.file.card.encoding:
        if given.source.detect and (marked := streams.marked_encoding(head, encoding)):
            given.stats.add("marked", f"{given.name}, which is {marked.removesuffix('-sig').upper()}")
            encoding = marked
        return replace(given, stream=streams.in_utf8(given.stream, encoding))
    if wide := streams.wide_encoding(head[:4096]):
        _suspect(given, f"is {wide.upper()}. Set data.encoding={wide} or --encoding {wide}", kind == "text")
    return given


def _suspect(given: Input, cause: str, could_be_text: bool) -> None:
    """Refuse a file that seems not to be what it should, unless its bytes are asked for as they are."""
    if not could_be_text:
        raise HchunkError(f"{given.name}: {cause}.")
    if given.source.detect and given.source.format != "text":
        raise HchunkError(f"{given.name}: {cause}, or {AS_IT_IS}.")
    given.stats.add("doubtful", f"{given.name}: {cause}.")


def _by_content(given: Input) -> str:
    """The format of a file whose suffix names none. One that is taken as text, and seems not to be, gets a warning."""
    source, stats, head = given.source, given.stats, given.stream.peek()
    kind = detection.resembled_format(head)
    if kind and source.format == "auto" and source.detect and detection.is_meant(kind, head, given.file, source):
        return kind
    if streams.compression_of(head) or detection.is_tar(head):
        stats.add("not text", f"{given.name} is compressed, or an archive.")
    elif kind and (source.format == "auto" or kind != "json"):
        stats.add("not text", f"{given.name} may be {kind.upper()}: set data.format or --data-format to {kind}.")
    elif binary := detection.binary_kind(head):
        stats.add("not text", f"{given.name} is {binary}.")
    elif detection.is_noise(head) and not streams.wide_encoding(head[:4096]):
        stats.add("not text", f"{given.name} is full of control characters: leave it out with data.exclude.")
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not streams.wide_encoding(head[:4096]):
        stats.add("not text", f"{given.name} may be UTF-16: set data.encoding or --encoding to utf-16.")
    elif source.format == "auto" and source.field != "text" and streams.suffixes(given.file)[0] not in (".txt", ".md"):
        stats.add("no fields", given.name)
    return "text"


def _lines_before(span: Span) -> int:
    if not span.start:
        return 0
    with streams.open_raw(span.file) as raw:
        return sum(1 for _ in streams.metered(raw, lambda count: None, span.start))
