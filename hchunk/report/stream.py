"""Shows bytes as they come, in whole characters that are safe in a terminal."""

import codecs
from collections.abc import Iterable, Iterator

from hchunk.report.text import Piece, printable


def characters(new: Iterable[tuple[int, int]], *, marks: bool) -> Iterator[str]:
    """`new` is each byte with the stages that start a chunk there. A last character that is cut short is left out."""
    decoder, waiting = codecs.getincrementaldecoder("utf-8")("surrogateescape"), []
    for value, stages in new:
        waiting.append(stages)
        for character in decoder.decode(bytes([value])):
            size = len(character.encode("utf-8", "surrogateescape"))
            (first, *rest), waiting = waiting[:size], waiting[size:]
            piece = Piece(printable(character), max([first, *rest]), exact=first > 0, inside=any(rest))
            yield piece.marked() if marks else piece.text
