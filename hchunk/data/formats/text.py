"""Plain text, and WET, which is the plain text that Common Crawl extracts from its pages."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from hchunk.data.formats.base import MISSING, DocumentPart, OpenFile, look_up
from hchunk.data.streams import BLOCK, Stream
from hchunk.errors import HchunkError
from hchunk.support.text import encoded

_END = rb"(?:\r\n|\n|\r(?!\n))"
# What divides a file, for each value of a card's `sample_by`.
_DIVIDERS = {"line": re.compile(_END), "paragraph": re.compile(_END + rb"{2}")}
MAX_PADDING = 16  # spaces after a separator on its line
# A marker at a line's end or before the next start, or GPT's anywhere but between quotes, where a program has it.
_MARKER = re.compile(
    rb"""(<(?:/s|eos|EOS|eod|EOD)>(?= ?[\r\n]|<s>|\Z)|<(?<!["'`]<)\|end_?of_?text\|>|<\|end_?of_?text\|>(?!["'`]))"""
    rb"( ?[\r\n])?"
)


def read_text(given: OpenFile) -> Iterator[DocumentPart]:
    """Read a file as one document, byte for byte, unless a separator or a data set's card divides it."""
    card = given.file.card
    if separator := given.source.separator:
        return _divided(given, _separator(encoded(separator)))
    if card.sample_by in _DIVIDERS:
        return _divided(given, _DIVIDERS[card.sample_by], keep=card.keep_linebreaks and card.sample_by == "line")
    return _whole(given)


def read_lines(given: OpenFile) -> Iterator[DocumentPart]:
    """Read each line as a document, without its line end."""
    return _divided(given, _DIVIDERS["line"])


def _whole(given: OpenFile) -> Iterator[DocumentPart]:
    group, continues, markers = given.group(MISSING), False, list[tuple[bytes, bytes]]()
    while block := given.stream.read(BLOCK):
        markers += [] if len(markers) > 1 else _MARKER.findall(block)
        yield DocumentPart(given.file.path, block, group, continues)
        continues = True
    if len(markers) > 1 or any(ending for _, ending in markers):
        given.stats.add("markers", f"{markers[0][0].decode()} in {given.name}")


def _separator(mark: bytes) -> re.Pattern[bytes]:
    """Return a pattern for a line that holds only `mark`. A mark in angle brackets also matches inside a line."""
    line = rb"(?<![^\r\n])%s[ \t]{0,%d}(?:%s|\Z)" % (re.escape(mark), MAX_PADDING, _END)
    return re.compile(line + b"|" + re.escape(mark) if mark[:1] + mark[-1:] == b"<>" else line)


def _divided(given: OpenFile, divider: re.Pattern[bytes], *, keep: bool = False) -> Iterator[DocumentPart]:
    if given.stream.peek().startswith(codecs.BOM_UTF8):
        given.stream.read(len(codecs.BOM_UTF8))
    reach = len(encoded(given.source.separator or "")) + MAX_PADDING + 4
    group, continues, count = None, False, 0
    for text, ends in _pieces(given.stream, divider, reach, keep):
        if text:
            group = group if continues else given.group(MISSING)
            yield DocumentPart(given.file.path, text, group, continues)
        continues, count = (continues or bool(text)) and not ends, count + ends
    if given.source.separator:
        given.stats.add("separated" if count else "unseparated", given.name)


def _pieces(stream: Stream, divider: re.Pattern[bytes], reach: int, keep: bool) -> Iterator[tuple[bytes, bool]]:
    """Yield pieces of text, each with whether a divider ends it. `reach` is the longest that a divider can be."""
    text, at, more = b"", 0, True
    while more:
        more = bool(block := stream.read(BLOCK))
        behind = min(at, 1)  # A divider may look at the byte before it.
        text, at = text[at - behind :] + block, behind
        settled = len(text) - reach * more
        for found in divider.finditer(text, at):
            if found.start() >= settled:
                break
            yield text[at : found.end() if keep else found.start()], True
            at = found.end()
        if settled > at:
            yield text[at:settled], False
            at = settled


def read_wet(given: OpenFile) -> Iterator[DocumentPart]:
    """Read each record's payload as a document.

    This drives warcio's parser of records itself, since its ArchiveIterator ends silently where a file is cut short.
    """
    from warcio.exceptions import ArchiveLoadFailed
    from warcio.recordloader import ArcWarcRecordLoader

    loader, lines = ArcWarcRecordLoader(), iter(lambda: given.stream.readline(BLOCK), b"")
    for number in count(1):
        if not (first := next(filter(bytes.strip, lines), None)):
            return
        place = given.at("record", number)
        try:
            record = loader.parse_record_stream(given.stream, first, "warc", no_record_parse=True)
        except ArchiveLoadFailed:
            raise HchunkError(f'{place}: does not start with "WARC/". The file is damaged, or not WET.') from None
        if record.rec_type in ("response", "request", "revisit", "metadata"):
            raise HchunkError(
                f"{place}: is a {record.rec_type} record, not extracted text. Of a crawl, take the WET files."
            )
        text = _payload(given.stream, record, place)
        if record.rec_type != "warcinfo":
            headers = dict(record.rec_headers.headers)
            group = given.group(look_up(headers, given.source.group), headers) if given.source.group and text else None
            yield DocumentPart(record.rec_headers.get_header("WARC-Target-URI") or given.file.path, text, group)


def _payload(stream: io.BufferedReader, record: Any, place: str) -> bytes:
    if record.length is not None:
        text = b"".join(iter(lambda: record.raw_stream.read(BLOCK), b""))
        if len(text) == record.length and stream.readline(2) in (b"\r\n", b"\n"):
            return text
    raise HchunkError(f"{place}: is not as long as its header says. The file is cut short, or its line ends changed.")
