"""Chooses where a document is cut into windows.

Characters, as Python's "surrogateescape" reads them: a byte that is not UTF-8 is a character of its own.
"""

from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np

from hchunk.data.corpus import table as arrays
from hchunk.data.corpus.table import Buffer, Documents, Ints
from hchunk.support.text import decoded


def character_starts(text: bytes) -> Ints:
    """The offset of each character's first byte."""
    codes = np.frombuffer(decoded(text).encode("utf-32-le", "surrogatepass"), "<u4")
    sizes = np.where(codes >> 8 == 0xDC, 1, np.digitize(codes, [0, 0x80, 0x800, 0x10000]))
    return sizes.cumsum() - sizes


def character_front(text: Buffer, at: int) -> int:
    """Where the character that holds this byte begins."""
    return next((front for front in range(at, max(-1, at - 4), -1) if text[front] & 0xC0 != 0x80), at)


def cut(text: bytes, limit: int) -> list[int]:
    """The edges of pieces of at most `limit` bytes, from 0 to `len(text)`.

    A piece ends before whitespace where there is any in its last eighth, else between characters.
    """
    return [0, *_inner_edges(text, 0, len(text), limit), len(text)] if text else [0]


def pieces(text: bytes, limit: int) -> list[bytes]:
    return [text[start:end] for start, end in pairwise(cut(text, limit))]


def _inner_edges(text: Buffer, edge: int, stop: int, limit: int) -> Iterator[int]:
    eighth = limit // 8
    while (end := edge + limit) < stop:
        tail = text[end - eighth : end + 1]
        if (space := max(tail.rfind(32), tail.rfind(10), tail.rfind(9), tail.rfind(13))) >= 0:
            edge = end - eighth + space
        elif tail[-1] & 0xC0 != 0x80:
            edge = end
        else:
            edge = character_front(text, end)
        yield edge


def divide(documents: Documents, limit: int) -> Iterator[tuple[Ints, Ints, Ints]]:
    """`cut` for every document, a slab at a time: each piece's document, its offset in the whole text, and its size."""
    for rows in arrays.slabs(len(documents)):
        starts, sizes = documents.starts[rows], documents.sizes[rows]
        ends = starts + sizes
        long = zip(starts[sizes > limit].tolist(), ends[sizes > limit].tolist(), strict=True)
        edges = (edge for start, end in long for edge in _inner_edges(documents.text, start, end, limit))
        low = starts[0]
        while low < ends[-1]:
            some = np.fromiter(islice(edges, arrays.SLAB), np.int64)
            high = some[-1] if len(some) == arrays.SLAB else ends[-1]
            offsets = np.sort(np.concatenate([[low], starts[(low < starts) & (starts < high)], some[some < high]]))
            owners = starts.searchsorted(offsets, "right") - 1
            yield rows.start + owners, offsets, np.minimum(np.append(offsets[1:], high), ends[owners]) - offsets
            low = high
