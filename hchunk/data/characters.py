"""Characters, as Python's "surrogateescape" reads them: a byte that is not UTF-8 is a character of its own."""

import numpy as np

from hchunk.data.arrays import Buffer, Ints
from hchunk.text import decoded


def character_starts(text: bytes) -> Ints:
    """The offset of each character's first byte."""
    codes = np.frombuffer(decoded(text).encode("utf-32-le", "surrogatepass"), "<u4")
    sizes = np.where(codes >> 8 == 0xDC, 1, np.digitize(codes, [0, 0x80, 0x800, 0x10000]))
    return sizes.cumsum() - sizes


def character_front(text: Buffer, at: int) -> int:
    """Where the character that holds this byte begins."""
    return next((front for front in range(at, max(-1, at - 4), -1) if text[front] & 0xC0 != 0x80), at)
