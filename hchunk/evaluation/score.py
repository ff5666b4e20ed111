"""What `Model.score` returns."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hchunk.data.characters import character_starts
from hchunk.display import MAX_SHOWN_BYTES, marked_html
from hchunk.text import decoded
from hchunk.tokenizers import Ids

if TYPE_CHECKING:
    import pandas

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """`bits[i]` is the cost of the unit `text[ends[i - 1] : ends[i]]`: a byte, or a token. The first starts at 0."""

    bits: Floats
    ends: Ids
    text: bytes = b""

    @property
    def bits_per_byte(self) -> float:
        """It is NaN for an empty text."""
        return float(self.bits.sum() / self.ends[-1]) if len(self.ends) else math.nan

    def to_pandas(self) -> "pandas.DataFrame":
        """One row a unit: its `start`, `end`, `text` and `bits`."""
        return span_frame(self.text, np.stack([np.append(0, self.ends)[:-1], self.ends], axis=1)).assign(bits=self.bits)

    def __repr__(self) -> str:
        return f"<Score: {self._summary()}>"

    def _summary(self) -> str:
        size = int(self.ends[-1]) if len(self.ends) else 0
        tokens = f" in {len(self.ends):,} tokens" * (len(self.ends) < size)
        return f"{self.bits_per_byte:.4f} bits a byte, over {size:,} bytes{tokens}"

    def _repr_html_(self) -> str:
        """Units that share a character are shown together."""
        text = shown_part(self.text)
        edges = np.intersect1d(np.append(0, self.ends), np.append(character_starts(text), len(text)))
        bits = np.diff(np.append(0, self.bits.cumsum())[self.ends.searchsorted(edges, "right")])
        most = (bits / np.diff(edges)).max(initial=1)
        pieces = (
            (decoded(text[a:b]), f"background: rgba(213, 94, 0, {0.7 * cost / (b - a) / most:.2f})", f"{cost:.2f} bits")
            for (a, b), cost in zip(pairwise(edges), bits, strict=True)
        )
        return marked_html(pieces, f"{self._summary()}. The deepest colour is {most:.1f} bits a byte.", len(self.text))


def shown_part(text: bytes) -> bytes:
    """As much of a text as a notebook shows, in whole characters."""
    if len(text) <= MAX_SHOWN_BYTES:
        return text
    starts = character_starts(text[: MAX_SHOWN_BYTES + 4])
    return text[: starts[starts <= MAX_SHOWN_BYTES][-1]]


def span_frame(text: bytes, spans: Ids) -> "pandas.DataFrame":
    r"""A row for each `[start, end]`. In its `text`, a byte that is no whole character is written as \xNN."""
    import pandas

    parts = [text[start:end].decode(errors="backslashreplace") for start, end in spans.tolist()]
    return pandas.DataFrame({"start": spans[:, 0], "end": spans[:, 1], "text": parts})
