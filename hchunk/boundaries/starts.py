"""What `Model.boundaries` returns."""

import copy
from typing import TYPE_CHECKING

import numpy as np
import yaml

from hchunk.boundaries.marks import split
from hchunk.boundaries.segmentation import Segmented
from hchunk.data.documents import Document
from hchunk.display import marked_html
from hchunk.evaluation.score import shown_part, span_frame

if TYPE_CHECKING:
    import pandas

_OUTER, _INNER, _INSIDE = "1px solid #808a94", "3px solid #d55e00", "2px dotted #c0489a"


class Boundaries(list[list[int]]):
    """A list of byte offsets for each stage, outermost first. It keeps its `text`, which a notebook shows as chunks."""

    text = b""

    @classmethod
    def of(cls, segmented: Segmented) -> "Boundaries":
        boundaries = cls(segmented.starts)
        boundaries.text = segmented.document.text
        return boundaries

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each chunk of each stage: its `stage`, `start`, `end` and `text`."""
        edges = [np.array([*starts, len(self.text)]) for starts in self]
        frame = span_frame(self.text, np.concatenate([np.stack([own[:-1], own[1:]], axis=1) for own in edges]))
        frame.insert(0, "stage", np.repeat(range(len(self)), list(map(len, self))))
        return frame

    def _repr_html_(self) -> str:
        text = shown_part(self.text)
        shown = Segmented(Document("", text), [[at for at in starts if at < len(text)] for starts in self], [])
        found = split(shown) if text else []
        pieces = (
            (
                piece.text,
                f"border-inline-start: {_INSIDE if piece.inside else _INNER if piece.stages > 1 else _OUTER};"
                + " background: #0072b226" * (number % 2),
                "",
            )
            for number, piece in enumerate(found)
        )
        counts = ", and then ".join(f"{len(starts):,}" for starts in self)
        caption = f"{len(self.text):,} bytes make {counts} chunks."
        caption += " A thick line also starts a chunk of an inner stage." * (len(self) > 1)
        caption += " A dotted line is a start inside the next character." * any(piece.inside for piece in found)
        return marked_html(pieces, caption, len(self.text))

    def copy(self) -> "Boundaries":
        return copy.copy(self)


for dumper in (yaml.Dumper, yaml.SafeDumper):
    dumper.add_representer(Boundaries, dumper.represent_list)
