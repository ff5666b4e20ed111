"""Hashes of a text's passages, whatever their spacing or case."""

import re

import numpy as np

from hchunk.data.arrays import Keys
from hchunk.text import decoded, encoded

PASSAGE = 64  # Fewer bytes than this are often the same by chance.
WORD = 8

_LOWER, _SPACES = bytes(range(256)).lower(), b" \t\n\r\v\f"
_WIDE_SPACE = re.compile("[\x85\xa0\u2000-\u200b\u2028\u2029\u202f\u3000\ufeff]")
_ODD = list(map(np.uint64, (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0xA24BAED4963EE407, 0x9FB21C651E98DF25)))


def folded(text: bytes) -> bytes:
    """The text in lower case, with no whitespace."""
    text = text.translate(_LOWER, _SPACES)
    return text if text.isascii() else encoded(_WIDE_SPACE.sub("", decoded(text).casefold()))


def hashes(text: bytes, length: int, start: int = 0) -> Keys:
    """The hashes of the `length` bytes at `start`, at `start + WORD`, and so on. `length` is 16, 32 or 64."""
    if len(text) - start < length:
        return np.zeros(0, np.uint64)
    found, words = np.frombuffer(text, np.uint64, (len(text) - start) // WORD, start), 1
    while WORD * words < length:
        mixed = found * _ODD[words.bit_length() - 1]
        mixed ^= mixed >> np.uint64(32)
        mixed *= _ODD[-1]
        found, words = mixed[:-words] + found[words:], 2 * words
    return found * _ODD[0]


def hashes_everywhere(text: bytes, length: int) -> Keys:
    """The hashes of the `length` bytes at each offset where they fit."""
    found = np.zeros(max(0, len(text) - length + 1), np.uint64)
    for phase in range(WORD):
        found[phase::WORD] = hashes(text, length, phase)
    return found
