"""What every tokenizer offers, and the one that leaves bytes as they are."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class Tokenizer(ABC):
    """Lossless, and with no special tokens: the start symbol belongs to the model, so no text can spell it."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self.sizes: Ids = np.array([len(piece) for piece in pieces], dtype=np.int64)

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @abstractmethod
    def encode(self, texts: Sequence[bytes]) -> list[Ids]: ...

    def decode(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.pieces[each] for each in ids)

    def starts(self, ids: Ids) -> Ids:
        """The offset of each token's first byte."""
        return self.sizes[ids].cumsum() - self.sizes[ids]


class Bytes(Tokenizer):
    def __init__(self) -> None:
        super().__init__([bytes([value]) for value in range(256)])

    def encode(self, texts: Sequence[bytes]) -> list[Ids]:
        return [np.frombuffer(text, dtype=np.uint8).astype(np.int64) for text in texts]
