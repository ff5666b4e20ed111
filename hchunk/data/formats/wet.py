"""WET, the plain text that Common Crawl extracts from its pages. A record's payload is a document."""

import io
from collections.abc import Iterator
from itertools import count
from typing import Any

from hchunk.data.formats.base import Input, Part, look_up
from hchunk.data.streams import BLOCK
from hchunk.errors import HchunkError


def read_wet(given: Input) -> Iterator[Part]:
    """warcio's ArchiveIterator ends in silence where a file is cut short, so this drives its parser of records."""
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
            yield Part(record.rec_headers.get_header("WARC-Target-URI") or given.file.path, text, group)


def _payload(stream: io.BufferedReader, record: Any, place: str) -> bytes:
    if record.length is not None:
        text = b"".join(iter(lambda: record.raw_stream.read(BLOCK), b""))
        if len(text) == record.length and stream.readline(2) in (b"\r\n", b"\n"):
            return text
    raise HchunkError(f"{place}: is not as long as its header says. The file is cut short, or its line ends changed.")
