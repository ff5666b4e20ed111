"""The codec of an H-Net that takes one step for each common character, and one for each byte of the others."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from hchunk.errors import HchunkError
from hchunk.support.text import decoded
from hchunk.tokenizers.base import Bytes, Codec, Ids

MIN_USES = 4  # in the sample. A rarer character's rows would hardly be trained.
FIRST_OF_LONGER = 0x80, 0x800, 0x10000  # the first code points that take two, three and four bytes


class Characters(Codec):
    """The first 256 ids are the bytes, and the others are characters of several bytes. Nothing joins two characters."""

    def __init__(self, characters: str) -> None:
        super().__init__([*Bytes().pieces, *map(str.encode, characters)])
        points = _code_points(characters)
        self._of_point = np.zeros(points.max(initial=0) + 2, dtype=np.int64)  # The last entry stands for all above it.
        self._of_point[points] = np.arange(256, self.vocab_size)

    @classmethod
    def commonest(cls, texts: Iterable[bytes], vocab_size: int) -> "Characters":
        """Take the texts' commonest characters, up to `vocab_size` ids with the bytes."""
        counts = Counter("".join(text.decode(errors="ignore") for text in texts))
        ranked = [one for one, uses in counts.most_common() if uses >= MIN_USES and not one.isascii()]
        return cls("".join(ranked[: max(0, vocab_size - 256)]))

    @classmethod
    def of(cls, pieces: list[bytes]) -> "Characters":
        """Return the codec that has these `pieces`. Raises `HchunkError` if there is none."""
        characters = dict.fromkeys(b"".join(pieces[256:]).decode(errors="ignore"))
        if (found := cls("".join(one for one in characters if not one.isascii()))).pieces != pieces:
            raise HchunkError("should list the 256 bytes, and then distinct characters of several bytes.")
        return found

    def spell(self, texts: Sequence[bytes]) -> list[Ids]:
        return list(map(self._spell, texts))

    def _spell(self, text: bytes) -> Ids:
        points, ids = _code_points(decoded(text)), np.frombuffer(text, dtype=np.uint8).astype(np.int64)
        is_invalid_byte = (points >= 0xD800) & (points < 0xE000)
        sizes = np.where(is_invalid_byte, 1, 1 + np.digitize(points, FIRST_OF_LONGER))
        own = self._of_point.take(points, mode="clip")
        fronts, kept = (sizes.cumsum() - sizes)[own > 0], (own == 0).repeat(sizes)
        ids[fronts], kept[fronts] = own[own > 0], True
        return ids[kept]


def _code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4").astype(np.int64)
