"""The chunkers that have no weights: one chunk a word, and chunks of even length."""

from torch import Tensor

from hchunk.model.chunkers.base import Chunker, Rule
from hchunk.model.sequences import Sequences


class Space(Rule):
    """Starts a chunk at the first byte after a word, as SpaceByte does (Slagle, arXiv 2404.14408).

    Inner stages join chunks in pairs.
    """

    looks_one_back = True

    def starts(self, sequences: Sequences) -> Tensor:
        if self.level > 0:
            return sequences.position % 2 == 0
        byte, lower = sequences.ids, sequences.ids | 0x20
        letter = (lower >= ord("a")) & (lower <= ord("z"))
        digit = (byte >= ord("0")) & (byte <= ord("9"))
        continuation = (byte >= 0x80) & (byte < 0xC0)
        word = letter | digit | continuation
        # An id above the bytes is a whole character, which begins with a leading byte and ends in a continuation.
        return (sequences.position == 0) | (~word & (word | (byte > 0xFF)).roll(1))


class Stride(Chunker):
    """Evenly spaced starts. A fractional rate mixes the two nearest lengths."""

    looks_one_back = True

    def forward(self, h: Tensor, sequences: Sequences) -> Tensor:
        return self.expected_starts(sequences)
