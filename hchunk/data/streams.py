"""Opens a file as a stream of plain bytes: fetched, decompressed, and converted to UTF-8 where that is asked for."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import PurePath
from typing import IO, Any

from hchunk.data.file import ON_THE_HUB, File
from hchunk.errors import HchunkError
from hchunk.support.hub import cause, patiently
from hchunk.support.workers import Advance

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 2**20
HEAD = 2**16  # What `peek` gives at a stream's start, if it has that much.
MAX_WINDOW_LOG = 31  # As `zstd --long=31` makes. The library's own limit is 27.
_PADDING = b"\0 \r\n"
# zstd's second kind of start is a frame to skip, as pzstd writes.
_SIGNATURES = {
    ".gz": re.compile(rb"\x1f\x8b\x08"),
    ".xz": re.compile(rb"\xfd7zXZ\x00"),
    ".bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    ".zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A byte-order mark alone proves little, as any bytes may start so: some ASCII character has to follow it.
_UTF_16 = re.compile(
    rb"\xff\xfe(?:..)*?[\t-~]\0|\xfe\xff(?:..)*?\0[\t-~]|(?:[\t-~]\0){8}|(?:\0[\t-~]){8}|\0\0\xfe\xff", re.DOTALL
)

Stream = io.BufferedReader


def _zstd() -> zstd.ZstdDecompressor:
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG})


def _end_to_end(start: Callable[[], Any], stream: IO[bytes]) -> Stream:
    """Read concatenated streams. The libraries' `open` stops silently at padding or at a damaged start."""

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
    ".xz": partial(_end_to_end, lzma.LZMADecompressor),
    ".bz2": partial(_end_to_end, bz2.BZ2Decompressor),
    ".zst": partial(_end_to_end, _zstd),
    ".zstd": partial(_end_to_end, _zstd),
}


def suffixes(file: File) -> tuple[str, str]:
    """The suffix of the format and that of the compression, either of which may be empty."""
    path = PurePath(file.path)
    if (outer := path.suffix.lower()) in DECOMPRESSORS:
        return PurePath(path.stem).suffix.lower(), outer
    return outer, ""


def compression_of(head: bytes) -> str:
    """The suffix that a file with this start should have, if it is compressed."""
    return next((suffix for suffix, signature in _SIGNATURES.items() if signature.match(head)), "")


class _Pulled(io.RawIOBase):
    """A stream over a function that gives about as many bytes as it is asked for."""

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
    return io.BufferedReader(_Pulled(pull), HEAD)


@contextmanager
def open_raw(file: File) -> Iterator[IO[bytes]]:
    if file.is_stdin:
        yield sys.stdin.buffer
    elif file.is_remote:
        try:
            with _open_remote(file) as stream:
                yield stream
        except (HchunkError, UnicodeError):
            raise
        except Exception as error:  # The HTTP libraries have kinds of their own.
            raise HchunkError(f"{file.path}: cannot be fetched or read ({cause(error)}).") from error
    else:
        with open(file.path, "rb") as stream:
            yield stream


def _open_remote(file: File) -> IO[bytes]:
    import fsspec
    from huggingface_hub import hf_hub_download

    if file.download and (at := ON_THE_HUB.fullmatch(file.path)):
        download = partial(hf_hub_download, at["name"], at["path"], repo_type="dataset", revision=at["commit"])
        return open(patiently(download, file.path), "rb")
    system, path = fsspec.url_to_fs(file.path)
    stream = patiently(partial(system.open, path, "rb"), file.path)
    read = stream.read  # A read that fails leaves the stream where it was.
    stream.read = lambda count=-1: patiently(partial(read, count), file.path)
    return stream


def metered(raw: IO[bytes], advance: Advance, limit: int) -> Stream:
    """A stream of the next `limit` bytes, which tells `advance` how many are read."""

    def pull(count: int) -> bytes:
        nonlocal limit
        block = raw.read(min(count, limit))
        limit -= len(block)
        advance(len(block))
        return block

    return buffered(pull)


def decompressed(stream: Stream, suffix: str, name: str, stack: ExitStack) -> Stream:
    unpacked = stack.enter_context(DECOMPRESSORS[suffix](stream))

    def pull(count: int) -> bytes:
        try:
            return unpacked.read(count)
        except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.errno is not None:  # The system's, and no fault of the file.
                raise
            raise HchunkError(f"{name}: cannot be decompressed: it is truncated or damaged ({error}).") from error

    return buffered(pull)


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file seems to be in one of them."""
    if not _UTF_16.match(head):
        return None
    return _marked(head) or ("utf-16-le" if head[0] else "utf-16-be")


def marked_encoding(head: bytes, named: str) -> str | None:
    """The encoding that a file's byte-order mark names, if that is not the one that the user named."""
    marked = _marked(head)
    return marked if marked and codecs.lookup(named).name not in (marked, marked.removesuffix("-sig")) else None


def _marked(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None)


def in_utf8(stream: Stream, encoding: str) -> Stream:
    text = io.TextIOWrapper(stream, encoding, newline="")
    return buffered(lambda count: text.read(count).encode("utf-8", "surrogatepass"))
