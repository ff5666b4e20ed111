"""A source's file, and how to open it as a stream of plain bytes: fetched, decompressed and converted to UTF-8."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import IO, Any

from hchunk.errors import HchunkError
from hchunk.support.hub import open_url
from hchunk.support.progress import Advance

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = "-"

BLOCK = 2**20
HEAD = 2**16  # The bytes that `peek` gives at a stream's start, if it is that long.
MAX_WINDOW_LOG = 31  # As `zstd --long=31` makes. The library's own limit is 27.
_PADDING = b"\0 \r\n"
# zstd's second kind of start is a frame to skip, as pzstd writes.
_SIGNATURES = {
    ".gz": re.compile(rb"\x1f\x8b\x08"),
    ".xz": re.compile(rb"\xfd7zXZ\x00"),
    ".bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    ".zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}

Stream = io.BufferedReader


@dataclass(frozen=True)
class CardSettings:
    """The reader settings of a data set's card, named as in `datasets`. The defaults read as if there were no card."""

    encoding: str = ""
    sample_by: str = "document"  # what makes one document of a text file
    keep_linebreaks: bool = False
    field: str = ""  # the key of a JSON file that its records lie under
    sep: str = ""  # of a table's cells
    filters: str = ""  # of a Parquet file's rows, as JSON


NO_CARD = CardSettings()


@dataclass(frozen=True, slots=True)
class SourceFile:
    """One file of a source: on disk, on the Hub, in an archive, or standard input."""

    path: str  # or an address on the Hub, or STDIN, or an archive's path and then its member's
    relative: str  # to its source's folder
    origin: str = ""  # a prefix for its group's name, which tells its source's folder from those of other sources
    card: CardSettings = NO_CARD  # of the data set that it belongs to
    members: frozenset[str] | None = None  # the members to read, if this is an archive that has splits
    size: int | None = None  # of an archive's member
    checksum: str = ""  # of a file on the Hub, which stays the same through commits that change other files
    download: bool = False  # whether such a file is fetched whole and kept, and not streamed

    @property
    def name(self) -> str:
        """The file's name in messages."""
        return "standard input" if self.is_stdin else self.path

    @property
    def is_stdin(self) -> bool:
        return is_stdin(self.path)

    @property
    def is_remote(self) -> bool:
        return "://" in self.path  # A Path never keeps two slashes in a row.


def is_stdin(source: str) -> bool:
    return source == STDIN and not os.path.exists(source)


def _zstd() -> zstd.ZstdDecompressor:
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG})


def _read_concatenated(start: Callable[[], Any], stream: IO[bytes]) -> Stream:
    """Decompress concatenated streams. The libraries' `open` stops silently at padding or at a damaged start."""

    def blocks() -> Iterator[bytes]:
        data = stream.read(HEAD)
        while True:
            current = start()
            while not current.eof:
                if current.needs_input and not (data := data or stream.read(HEAD)):
                    raise EOFError("it ends inside a stream")
                yield current.decompress(data, BLOCK)
                data = b""
            data = current.unused_data
            while not (data := data.lstrip(_PADDING)):
                if not (data := stream.read(HEAD)):
                    return

    filled = filter(None, blocks())
    return buffered(lambda count: next(filled, b""))


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".xz": partial(_read_concatenated, lzma.LZMADecompressor),
    ".bz2": partial(_read_concatenated, bz2.BZ2Decompressor),
    ".zst": partial(_read_concatenated, _zstd),
    ".zstd": partial(_read_concatenated, _zstd),
}


def suffixes(file: SourceFile) -> tuple[str, str]:
    """Return the suffixes of a file's format and of its compression. Either may be empty."""
    path = PurePath(file.path)
    if (outer := path.suffix.lower()) in DECOMPRESSORS:
        return PurePath(path.stem).suffix.lower(), outer
    return outer, ""


def compression_of(head: bytes) -> str:
    """Return the suffix of the compression whose signature starts `head`, or "" if there is none."""
    return next((suffix for suffix, signature in _SIGNATURES.items() if signature.match(head)), "")


class _FunctionStream(io.RawIOBase):
    """A stream over a function that returns about as many bytes as it is asked for, and none at the end."""

    def __init__(self, pull: Callable[[int], bytes]) -> None:
        self.pull, self.left, self.ended = pull, memoryview(b""), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and not self.ended:
            self.left = self.left or memoryview(self.pull(len(buffer) - filled))
            count, self.ended = min(len(buffer) - filled, len(self.left)), not self.left
            buffer[filled : filled + count], self.left = self.left[:count], self.left[count:]
            filled += count
        return filled


def buffered(pull: Callable[[int], bytes]) -> Stream:
    return io.BufferedReader(_FunctionStream(pull), HEAD)


@contextmanager
def open_raw(file: SourceFile) -> Iterator[IO[bytes]]:
    if file.is_stdin:
        yield sys.stdin.buffer
    elif file.is_remote:
        with open_url(file.path, download=file.download) as stream:
            yield stream
    else:
        with open(file.path, "rb") as stream:
            yield stream


def metered(raw: IO[bytes], advance: Advance, limit: int) -> Stream:
    """Return a stream of the next `limit` bytes, which tells `advance` how many are read."""

    def pull(count: int) -> bytes:
        nonlocal limit
        block = raw.read(min(count, limit))
        limit -= len(block)
        advance(len(block))
        return block

    return buffered(pull)


def decompressed(stream: Stream, suffix: str, name: str, stack: ExitStack) -> Stream:
    """Return the decompressed stream, which `stack` closes. Its errors call the file `name`."""
    unpacked = stack.enter_context(DECOMPRESSORS[suffix](stream))

    def pull(count: int) -> bytes:
        try:
            return unpacked.read(count)
        except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.errno is not None:  # The file is not at fault.
                raise
            raise HchunkError(f"{name}: cannot be decompressed: it is truncated or damaged ({error}).") from error

    return buffered(pull)


def in_utf8(stream: Stream, encoding: str) -> Stream:
    """Convert a stream from `encoding` to UTF-8. Line ends stay as they are."""
    text = io.TextIOWrapper(stream, encoding, newline="")
    return buffered(lambda count: text.read(count).encode("utf-8", "surrogatepass"))
