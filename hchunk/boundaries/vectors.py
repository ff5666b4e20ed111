"""The vectors that a model computes for its chunks or its tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hchunk.boundaries.segmentation import route
from hchunk.boundaries.stitching import Window
from hchunk.data.formats.base import DocumentPart
from hchunk.evaluation.scoring import Floats, inference, span_frame
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import pack
from hchunk.report.display import as_html, view
from hchunk.tokenizers import Ids

if TYPE_CHECKING:
    import pandas

Vectors = NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Embeddings:
    """What `Model.embed` returns.

    `vectors[i]` belongs to the chunk `text[spans[i, 0] : spans[i, 1]]`. The spans cover the text, in order.
    """

    vectors: Vectors  # [chunks, width]
    spans: Ids  # [chunks, 2], in bytes
    text: bytes

    def __len__(self) -> int:
        return len(self.spans)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a data frame with a row for each chunk: its `start`, `end`, `text` and `vector`."""
        return span_frame(self.text, self.spans).assign(vector=list(self.vectors))

    def __repr__(self) -> str:
        return f"<Embeddings: {len(self):,} vectors of width {self.vectors.shape[1]}, for {len(self.text):,} bytes>"

    def _repr_html_(self) -> str | None:
        return as_html(view(self))


def embed(
    model: LanguageModel, texts: Sequence[bytes], stage: int, precision: str, shift: int | None
) -> Iterator[Embeddings]:
    """Yield each text's vectors. Where several steps share a chunk, it gets the vector of the last."""
    vectors: dict[int, Vectors] = {}

    def numbered(windows: list[Window], batch: list[Ids]) -> Iterator[Floats]:
        """Store each vector under a number that rises along the text. `route` carries these numbers, one per byte."""
        for window, (columns, own) in zip(windows, _embed(model, batch, stage, precision), strict=True):
            row = np.zeros(1 + len(window.text))
            row[columns] = numbers = window.number * (model.network.context + 1) + columns
            vectors.update(zip(numbers.tolist(), own, strict=True))
            yield row

    found = route(model, (DocumentPart("", text, None) for text in texts), precision, shift, math.inf, numbered)
    width = model.arm.width[stage + 1 if model.arm.layout.stages else 0]
    for text in texts:
        values = next(found).shifted if text else np.zeros((stage + 1, 0))
        edges = np.append(starts := np.flatnonzero(values[stage] > 0.5), len(text))
        own = np.array([vectors.pop(int(number)) for number in values[-1, starts]], np.float32).reshape(-1, width)
        yield Embeddings(own, np.stack([edges[:-1], edges[1:]], axis=1), text)


def _embed(model: LanguageModel, batch: list[Ids], stage: int, precision: str) -> Iterator[tuple[Ids, Vectors]]:
    """Yield, for each window, the columns where its chunks start, and their vectors."""
    with inference(model, precision):
        states, places = model.network.inner_states(pack(batch, read_last=True).to(model.device), stage)
    vectors, at, first = states.float().cpu().numpy(), places.cpu().numpy(), 0
    for ids in batch:  # The window's start symbol lies at `first`.
        if model.arm.layout.stages:
            own = slice(*at.searchsorted([first, first + 1 + len(ids)]))
            yield np.append(0, model.tokenizer.ends(ids))[at[own] - first], vectors[own]
        else:  # A unit that is spelled in several tokens has the vector of the last.
            firsts, _ = model.tokenizer.units(ids)
            lasts = first + np.append(firsts[1:], len(ids))
            # The start symbol's column gets the first token's vector too, in case a shift moves that token's start.
            yield np.append(0, 1 + model.tokenizer.starts(ids)), vectors[np.append(lasts[0], lasts)]
        first += 1 + len(ids)
