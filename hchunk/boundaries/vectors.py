"""The vectors that a model computes for its chunks or its tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hchunk.data.windows import cut, pieces
from hchunk.display import as_html
from hchunk.evaluation.score import span_frame
from hchunk.evaluation.scoring import encoded_batches, inference
from hchunk.model.folder import LanguageModel
from hchunk.model.sequences import pack
from hchunk.readable import about_signs, in_context
from hchunk.tokenizers import Ids

if TYPE_CHECKING:
    import pandas

Vectors = NDArray[np.float32]

MAX_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Embeddings:
    """`vectors[i]` belongs to the chunk `text[spans[i, 0] : spans[i, 1]]`. The spans cover the text, in order."""

    vectors: Vectors  # [chunks, width]
    spans: Ids  # [chunks, 2], in bytes
    text: bytes

    def __len__(self) -> int:
        return len(self.spans)

    def to_pandas(self) -> "pandas.DataFrame":
        """One row a chunk: its `start`, `end`, `text` and `vector`."""
        return span_frame(self.text, self.spans).assign(vector=list(self.vectors))

    def __repr__(self) -> str:
        return f"<Embeddings: {len(self):,} vectors of width {self.vectors.shape[1]}, for {len(self.text):,} bytes>"

    def _repr_html_(self) -> str:
        rows = [
            [
                f"[{in_context(self.text, start, end)}]",
                f"{start} to {end}",
                " ".join(map("{:+.3f}".format, vector[:4])) + " ...",
            ]
            for (start, end), vector in zip(self.spans[:MAX_SHOWN].tolist(), self.vectors, strict=False)
        ]
        signs = about_signs(row[0] for row in rows)
        return as_html([[["chunk", "bytes", "vector"], *rows], repr(self)[1:-1] + ".", signs])


def embed(model: LanguageModel, texts: Sequence[bytes], stage: int, precision: str) -> Iterator[Embeddings]:
    """Yield each text's vectors. A batch of windows can span several texts."""
    context = model.network.context
    batches = encoded_batches(model, (window for text in texts for window in pieces(text, context) if text))
    found = (window for batch in batches for window in _embed(model, batch, stage, precision))
    width = model.arm.width[stage + 1 if model.arm.layout.stages else 0]
    for text in texts:
        starts, vectors = [np.zeros(0, np.int64)], [np.zeros((0, width), np.float32)]
        windows = cut(text, context)[:-1] if text else []
        for at, (own_starts, own_vectors) in zip(windows, islice(found, len(windows)), strict=True):
            starts.append(at + own_starts)
            vectors.append(own_vectors)
        edges = np.append(np.concatenate(starts), len(text))
        yield Embeddings(np.concatenate(vectors), np.stack([edges[:-1], edges[1:]], axis=1), text)


def _embed(model: LanguageModel, batch: list[Ids], stage: int, precision: str) -> Iterator[tuple[Ids, Vectors]]:
    """For each window, where its chunks start, and their vectors."""
    with inference(model, precision):
        states, places = model.network.inner_states(pack(batch, read_last=True).to(model.device), stage)
    vectors, at, first = states.float().cpu().numpy(), places.cpu().numpy(), 0
    for ids in batch:  # Its start symbol lies at `first`.
        if model.arm.layout.stages:
            own = at[slice(*at.searchsorted([first + 2, first + 1 + len(ids)]))]
            starts = np.append(0, own - first - 1)  # The first byte has its own chunk, or else the start symbol's.
            reading = starts
        else:  # A unit that is spelled in several tokens has the vector of the last.
            firsts, _ = model.tokenizer.units(ids)
            starts, reading = model.tokenizer.starts(ids), np.append(firsts[1:], len(ids)) - 1
        yield starts, vectors[at.searchsorted(first + 1 + reading, "right") - 1]
        first += 1 + len(ids)
