"""A table of documents, each a range of one text. The text and the columns are memory-mapped files.

Columns are written and processed a slab of SLAB rows at a time, so a large corpus takes little memory.
"""

import json
import mmap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hchunk.data.formats.base import to_bytes
from hchunk.support.hashing import Hasher
from hchunk.support.progress import Advance

SLAB = 2**18  # rows
MAX_IDLE_FETCHES = 16
TEXT = "text"
GROUP_NAMES = "group-names.jsonl"
DOCUMENT = np.dtype([("starts", "<i8"), ("sizes", "<i8"), ("keys", "<u8"), ("groups", "<u8"), ("sources", "<i8")])
HASHED_AT_ONCE = 2**24

Buffer = bytes | mmap.mmap
Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]
ColumnSlab = NDArray[Any]  # with named fields


def slabs(count: int) -> Iterator[slice]:
    return (slice(start, min(start + SLAB, count)) for start in range(0, count, SLAB))


def mapped(path: Path) -> Buffer:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


def load(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    return np.frombuffer(mapped(path), dtype)


def write_columns(folder: Path, dtype: np.dtype[Any], rows: Iterable[ColumnSlab]) -> None:
    """Append the rows to the folder, which has one file for each field."""
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("ab")) for name in dtype.names or ()}
        for slab in rows:
            for name, file in files.items():
                file.write(slab[name].tobytes())


def read_columns(folder: Path, dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
    return {name: load(folder / name, dtype[name]) for name in dtype.names or ()}


class Prefetcher:
    """Asks the system to read ranges of a mapped file in the background, but only while the disk is being read.

    Asking for a range that is already in memory would double the stream's cost for each window.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.disk_reads, self.idle_calls = buffer, 0, 0

    def fetch(self, starts: Ints, ends: Ints) -> None:
        if not (isinstance(self.buffer, mmap.mmap) and hasattr(self.buffer, "madvise")):
            return
        before, self.disk_reads = self.disk_reads, disk_reads()
        self.idle_calls = self.idle_calls + 1 if self.disk_reads == before else 0
        if self.idle_calls < MAX_IDLE_FETCHES:
            pages = starts - starts % mmap.PAGESIZE
            for page, size in zip(pages.tolist(), (ends - pages).tolist(), strict=True):
                self.buffer.madvise(mmap.MADV_WILLNEED, page, size)


def disk_reads() -> int:
    """Return a count that grows whenever this process waits for a page, or has one fetched."""
    import resource  # Windows has none, nor any madvise.

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock


def key_of(digest: bytes) -> int:
    """Return a digest's first 64 bits, which sort as whole digests do."""
    return int.from_bytes(digest[:8], "big")


@lru_cache(2**12)
def group_key(name: str | None) -> int:
    return 0 if name is None else key_of(Hasher(to_bytes(name)).digest())


@dataclass(frozen=True, eq=False)
class Documents:
    """A column for each property of the documents, which are in the text's order. No document is empty."""

    text: Buffer
    starts: Ints
    sizes: Ints
    keys: Keys  # `key_of` each document's text, which is not updated when a document is split
    groups: Keys  # each document's `group_key`
    sources: Ints  # each document's place in the list of sources
    store: Path  # the folder of the text and the groups' names
    folder: Path  # of the columns
    first: int = 0  # the row there of the first document

    @classmethod
    def open(cls, store: Path, folder: Path, rows: slice = slice(0, None)) -> "Documents":
        columns = read_columns(folder, DOCUMENT)
        return cls(mapped(store / TEXT), **columns, store=store, folder=folder)[rows]  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the paths, so that a worker maps the files again."""
        return Documents.open, (self.store, self.folder, slice(self.first, self.first + len(self)))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: slice) -> "Documents":
        columns = {name: getattr(self, name)[rows] for name in DOCUMENT.names or ()}
        return replace(self, **columns, first=self.first + rows.start)

    def __iter__(self) -> Iterator[bytes]:
        return (self.text[start:end] for start, end in self.ranges())

    @property
    def total_bytes(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def originals(self) -> Ints:
        """For each document, the number of the first one with the same text. `keys` cannot tell, after a split."""
        originals, first, text = np.arange(len(self)), dict[bytes, int](), memoryview(self.text)
        _, size_ranks, counts = np.unique(self.sizes, return_inverse=True, return_counts=True)
        alike = np.flatnonzero(counts[size_ranks] > 1)
        for number, start, size in zip(map(int, alike), self.starts[alike], self.sizes[alike], strict=True):
            originals[number] = first.setdefault(Hasher(text[start : start + size]).digest(), number)
        return originals

    def ranges(self) -> Iterator[tuple[int, int]]:
        for rows in slabs(len(self)):
            yield from zip(self.starts[rows].tolist(), (self.starts[rows] + self.sizes[rows]).tolist(), strict=True)

    def rows(self, which: slice | Ints) -> ColumnSlab:
        return np.rec.fromarrays([getattr(self, name)[which] for name in DOCUMENT.names or ()], DOCUMENT)

    def of_source(self, source: int) -> "Documents":
        return self[slice(*self.sources.searchsorted([source, source + 1]).tolist())]

    def group_names(self, keys: Iterable[int]) -> dict[int, str]:
        wanted = set(keys)
        with (self.store / GROUP_NAMES).open() as lines:
            return {key: name for name in map(json.loads, lines) if (key := group_key(name)) in wanted}

    def digest(self, advance: Advance) -> str:
        """Hash the documents' lengths and texts, in order. Their ids and files play no part."""
        digest, text, unreported = Hasher(), memoryview(self.text), 0
        for start, end in self.ranges():
            digest.update((end - start).to_bytes(8, "little"))
            for at in range(start, end, HASHED_AT_ONCE):
                digest.update(block := text[at : min(at + HASHED_AT_ONCE, end)])
                if (unreported := unreported + len(block)) >= HASHED_AT_ONCE:
                    advance(unreported)
                    unreported = 0
        advance(unreported)
        return digest.hexdigest()
