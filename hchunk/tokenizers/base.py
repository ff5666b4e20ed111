"""The interface of a codec, and the codec of a byte model."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hchunk.tokenizers.prefix import PrefixSpace

Ids = NDArray[np.int64]


class Codec(ABC):
    """Turns bytes into ids and back. `pieces` holds each token's bytes.

    No text encodes to a special token, and the start symbol belongs to the model and not to the codec.
    """

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self.sizes: Ids = np.array([len(piece) for piece in pieces], dtype=np.int64)
        self.longest = int(self.sizes.max())  # the bytes in the longest token
        self.ids = {piece: token for token, piece in enumerate(pieces)}
        self.special: set[int] = set()
        self.prefix = PrefixSpace()

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def identity(self) -> str:
        """A text that differs between any two codecs that could give other ids."""
        return repr(self.pieces)

    def encode(self, texts: Sequence[bytes]) -> list[Ids]:
        return self.spell([self.prefix.add(text) for text in texts])

    def decode(self, ids: Iterable[int]) -> bytes:
        return self.prefix.remove(self.join(ids))

    @abstractmethod
    def spell(self, texts: Sequence[bytes]) -> list[Ids]:
        """Encode parts of a text, with no prefix space added."""

    def join(self, ids: Iterable[int]) -> bytes:
        """The inverse of `spell`: the tokens' bytes, with any prefix space left in."""
        return b"".join(map(self.pieces.__getitem__, ids))

    @cached_property
    def mute(self) -> Ids:
        """The ids that stand for no text: special tokens, and gaps in the numbering."""
        return np.array(sorted(self.special.union(np.flatnonzero(self.sizes == 0).tolist())), dtype=np.int64)

    def covering(self, start: bytes) -> Ids:
        """Return the tokens that begin with these bytes, including any token that is exactly these bytes."""
        pieces, ids = self._alphabetical
        return ids[bisect_left(pieces, start) : bisect_right(pieces, start + b"\xff" * self.longest)]

    def extensions(self, start: bytes) -> tuple[Ids, Ids]:
        """Return the longer tokens that begin with these bytes, and the next byte of each."""
        tokens = self.covering(start)
        tokens = tokens[self.sizes[tokens] > len(start)]
        return tokens, np.array([self.pieces[token][len(start)] for token in tokens.tolist()], dtype=np.int64)

    @cached_property
    def _alphabetical(self) -> tuple[list[bytes], Ids]:
        ids = sorted(set(range(self.vocab_size)) - self.special, key=self.pieces.__getitem__)
        return [self.pieces[token] for token in ids], np.array(ids, dtype=np.int64)

    def most_tokens(self, size: int) -> int:
        """A bound on the tokens in a text of `size` bytes."""
        return size + 1 + size // 2 * self.prefix.lines

    def ends(self, ids: Ids) -> Ids:
        """The offset in the text after each token."""
        ends = self.sizes[ids].cumsum()
        if not self.prefix.start:
            return ends
        return ends - np.searchsorted(self.prefix.places(self.join(ids.tolist())), ends)

    def starts(self, ids: Ids) -> Ids:
        """Return the distinct byte offsets at which the tokens start."""
        return np.concatenate([[0], self.units(ids)[1]])[:-1]

    def units(self, ids: Ids) -> tuple[Ids, Ids]:
        """Return the index of each unit's first token, and the byte offset after the unit.

        A unit is one token, except that a token with no byte of the text, such as a prefix space, joins the next.
        """
        edges = np.concatenate([[0], self.ends(ids)])
        (last,) = (edges[1:] != edges[:-1]).nonzero()
        return np.concatenate([[0], last + 1])[:-1], edges[1:][last]


class Bytes(Codec):
    """Each byte is a token, and its id is its value."""

    def __init__(self) -> None:
        super().__init__([bytes([value]) for value in range(256)])

    def spell(self, texts: Sequence[bytes]) -> list[Ids]:
        return [np.frombuffer(text, dtype=np.uint8).astype(np.int64) for text in texts]
