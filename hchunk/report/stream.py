"""Shows bytes as they come, in whole characters that are safe in a terminal."""

import codecs
from collections.abc import Iterable, Iterator

from hchunk.report.text import INNER, INSIDE, OUTER, printable

_OWN_MARKS = {ord(mark): f"\\u{ord(mark):04x}" for mark in (OUTER, INNER, INSIDE)}


def characters(new: Iterable[tuple[int, int]], *, marks: bool) -> Iterator[str]:
    """`new` is each byte with the stages that start a chunk there. A last character that is cut short is left out."""
    decoder, waiting = codecs.getincrementaldecoder("utf-8")("surrogateescape"), []
    for value, stages in new:
        waiting.append(stages)
        for character in decoder.decode(bytes([value])):
            size = len(character.encode("utf-8", "surrogateescape"))
            (first, *rest), waiting = waiting[:size], waiting[size:]
            mark = (INNER if max([first, *rest]) > 1 else OUTER) * (first > 0) + INSIDE * any(rest)
            yield mark + printable(character).translate(_OWN_MARKS) if marks else printable(character)
