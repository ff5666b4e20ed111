"""Shows any bytes as text that is safe in a terminal or a page, with their boundaries marked."""

import re
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hchunk.evaluation.boundaries import Segmented

OUTER, INNER, INSIDE = "¦", "‖", "┆"

# Control characters other than tab and newline, direction overrides, and bytes that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKS = re.compile(f"[{OUTER}{INNER}{INSIDE}]")


class Piece(NamedTuple):
    text: str
    stages: int  # how many stages start a chunk here
    exact: bool  # whether a start lies right in front of the first character
    inside: bool  # whether one lies inside it

    def marked(self) -> str:
        """Marks that the text itself holds are escaped."""
        mark = INNER if self.stages > 1 else OUTER
        return mark * self.exact + INSIDE * self.inside + _MARKS.sub(_escape, self.text)


def printable(text: str) -> str:
    return _UNSAFE.sub(_escape, text)


def token_text(piece: bytes) -> str:
    """On one line, with the bytes of a partial character escaped, and so a backslash too."""
    text = piece.decode("utf-8", "surrogateescape")
    return printable(text.replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t"))


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if code < 0x80 or 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"


def split(segmented: "Segmented") -> list[Piece]:
    """One piece a chunk, but characters are kept whole: a start inside one is drawn in front of it."""
    text = segmented.document.text

    def fronts(starts: list[int]) -> list[int]:
        return segmented.characters[segmented.in_characters(starts)].tolist()

    stages = {front: stage for stage, starts in enumerate(segmented.starts, 1) for front in fronts(starts)}
    exact = set(segmented.starts[0])
    inside = set(fronts(list(exact - set(stages))))
    return [
        Piece(printable(text[at:end].decode("utf-8", "surrogateescape")), stages[at], at in exact, at in inside)
        for at, end in pairwise([*sorted(stages), len(text)])
    ]


def marked(segmented: "Segmented") -> str:
    """A document's first byte gets no mark."""
    return "".join(piece.marked() for piece in split(segmented))[0 if segmented.document.offset else 1 :]
