"""Columns of numbers in files: written a slab at a time and memory-mapped, so that their size costs no memory."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

SLAB = 2**18  # rows

Buffer = bytes | mmap.mmap
Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]
Rows = NDArray[Any]  # with named fields


def slabs(count: int) -> Iterator[slice]:
    return (slice(start, min(start + SLAB, count)) for start in range(0, count, SLAB))


def mapped(path: Path) -> Buffer:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


def load(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    return np.frombuffer(mapped(path), dtype)


def write_columns(folder: Path, dtype: np.dtype[Any], rows: Iterable[Rows]) -> None:
    """Appends to one file a field."""
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("ab")) for name in dtype.names or ()}
        for slab in rows:
            for name, file in files.items():
                file.write(slab[name].tobytes())


def read_columns(folder: Path, dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
    return {name: load(folder / name, dtype[name]) for name in dtype.names or ()}


def rows_of(dtype: np.dtype[Any], **columns: Any) -> Rows:
    rows = np.zeros(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        rows[name] = column
    return rows


def fetch_soon(buffer: Buffer, starts: Iterable[int], ends: Iterable[int]) -> None:
    """Has the system read these ranges from disk in the background."""
    if isinstance(buffer, mmap.mmap) and hasattr(buffer, "madvise"):
        for start, end in zip(starts, ends, strict=True):
            page = start - start % mmap.PAGESIZE
            buffer.madvise(mmap.MADV_WILLNEED, page, end - page)
