"""Show any bytes as printable text, with a mark at each boundary.

What `Model.boundaries` returns.
"""

import codecs
import copy
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import yaml

from hchunk.boundaries.segmentation import Segmented
from hchunk.data.corpus.documents import Document
from hchunk.evaluation.scoring import shown_part, span_frame
from hchunk.report.display import marked_html
from hchunk.support.readable import INSIDE
from hchunk.support.text import decoded, encoded, escape, printable

if TYPE_CHECKING:
    from hchunk.boundaries.segmentation import Segmented

# A start of the outermost stage alone, and a start of an inner stage too. INSIDE stands before its character.
OUTER, INNER = "¦", "‖"

_MARKS = re.compile(f"[{OUTER}{INNER}{INSIDE}]")


class Piece(NamedTuple):
    text: str
    stages: int  # how many stages start a chunk here
    exact: bool  # whether a start lies right in front of the first character
    inside: bool  # whether one lies inside it

    def marked(self) -> str:
        """The text behind its mark. A mark that the text itself holds is escaped."""
        mark = INNER if self.stages > 1 else OUTER
        return mark * self.exact + INSIDE * self.inside + _MARKS.sub(escape, self.text)


def split(segmented: "Segmented") -> list[Piece]:
    """Cut the text into a piece for each chunk. A start inside a character moves to the character's front."""
    text = segmented.document.text

    def fronts(starts: list[int]) -> list[int]:
        return segmented.characters[segmented.in_characters(starts)].tolist()

    stages = {front: stage for stage, starts in enumerate(segmented.starts, 1) for front in fronts(starts)}
    exact = set(segmented.starts[0])
    inside = set(fronts(list(exact - set(stages))))
    return [
        Piece(printable(decoded(text[at:end])), stages[at], at in exact, at in inside)
        for at, end in pairwise([*sorted(stages), len(text)])
    ]


def marked(segmented: "Segmented") -> str:
    """The text with a mark at each start, except at the document's first byte."""
    return "".join(piece.marked() for piece in split(segmented))[0 if segmented.document.offset else 1 :]


def predicted(new: Iterable[tuple[int, int]], prompt: list[list[int]], size: int) -> Iterator[tuple[int, int]]:
    """Move a router's starts to the first byte that they predict. `prompt` has the starts up to and at its `size`."""
    before = sum(size in starts for starts in prompt) if size else 0
    for value, stages in new:
        yield value, before
        before = stages


def stream_characters(new: Iterable[tuple[int, int]], *, marks: bool) -> Iterator[str]:
    """Yield each character as soon as it is whole. An incomplete last character is left out.

    `new` gives each byte with the number of stages that start a chunk there.
    """
    decoder, waiting = codecs.getincrementaldecoder("utf-8")("surrogateescape"), []
    for value, stages in new:
        waiting.append(stages)
        for character in decoder.decode(bytes([value])):
            size = len(encoded(character))
            most, waiting = max(waiting[:size]), waiting[size:]
            piece = Piece(printable(character), most, exact=most > 0, inside=False)
            yield piece.marked() if marks else piece.text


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
