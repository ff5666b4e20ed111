"""The readable form of a unit, which is a token or a chunk. JSON holds the exact form, from `text.token_text`."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Self

from hchunk.support.results import Result
from hchunk.support.text import decoded, encoded, token_text

# A cut inside a character.
INSIDE = "┆"
MAX_CUT_UNITS = 100_000
MAX_CHARACTER_BYTES = 4

_BLANKS = {"\n": "↵", "\t": "⇥", "\x7f": "␡"} | {chr(code): chr(0x2400 + code) for code in {*range(32)} - {9, 10}}
_SIGNS = {*_BLANKS.values(), *"␣◌⟨⟩", INSIDE}
_STRAY_BYTES = re.compile("[\udc80-\udcff]+")
# The end of a character that began before the unit, and the start of one that goes on after it.
_OPEN_FRONT = re.compile(rb"[\x80-\xbf]")
_OPEN_END = re.compile(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")


def readable(unit: bytes) -> str:
    """Show a unit on one line. Bytes that make no whole character are in hexadecimal, as in 学⟨e5 ad⟩┆."""
    return INSIDE * bool(_OPEN_FRONT.match(unit)) + _visible(unit) + INSIDE * bool(_OPEN_END.search(unit))


def in_context(text: bytes, start: int, end: int) -> str:
    """Show the unit `text[start:end]`, in whole characters. ┆学生┆ begins inside 学, and ends inside 生."""
    front, back = _character_around(text, start)[0], _character_around(text, end)[1]
    return INSIDE * (front < start) + _visible(text[front:back]) + INSIDE * (end < back)


def about_signs(shown: Iterable[str]) -> str:
    """Explain the signs ┆ and ⟨ ⟩, if the shown units have them."""
    text = "".join(shown)
    meanings = {
        INSIDE: f"{INSIDE} marks a cut inside the character beside it. Where several characters fit, one is shown.",
        "⟨": "⟨ ⟩ holds bytes that are no whole character, or the code of a character that cannot be shown.",
    }
    return " ".join(meaning for sign, meaning in meanings.items() if sign in text)


class Contexts:
    """Shows a unit that cuts a character by the whole characters that it is most often part of in some text.

    A unit that the text does not use is looked for inside the longer tokens of `vocabulary`.
    """

    def __init__(self, vocabulary: Iterable[bytes] = ()) -> None:
        self._vocabulary = b"\0".join(token for token in vocabulary if not _STRAY_BYTES.search(decoded(token)))
        self._shown: dict[bytes, Counter[str]] = defaultdict(Counter)
        self._room = MAX_CUT_UNITS

    def add(self, text: bytes, starts: list[int]) -> None:
        """Count the characters around each unit of `text` that cuts one. The units begin at `starts`."""
        if self._room <= 0 or text.isascii():
            return
        for start, end in pairwise([*starts, len(text)]):
            if self._room > 0 and (_OPEN_FRONT.match(text, start) or _OPEN_FRONT.match(text, end)):
                self._shown[text[start:end]][in_context(text, start, end)] += 1
                self._room -= 1

    def readable(self, unit: bytes) -> str:
        if unit in self._shown:
            return self._shown[unit].most_common(1)[0][0]
        at = self._vocabulary.find(unit)
        return readable(unit) if at < 0 else in_context(self._vocabulary, at, at + len(unit))


class Quoting(Result):
    """A result whose fields quote units in their exact form. It keeps their readable form too, but not in its JSON."""

    def quoting(self, units: Iterable[bytes], contexts: Contexts) -> Self:
        """Keep the readable form of each of `units`, and return the result."""
        self._readable = {token_text(unit): contexts.readable(unit) for unit in units}
        return self

    def shown(self, exact: str) -> str:
        """Return a quoted unit's readable form, or its exact form if the result was read from JSON."""
        return getattr(self, "_readable", {}).get(exact, exact)


def _character_around(text: bytes, at: int) -> tuple[int, int]:
    """Return the edges of the character that `at` lies inside. If it lies inside none, both are `at`."""
    for front in range(at - 1, max(at - MAX_CHARACTER_BYTES, -1), -1):
        back = front + len(encoded(decoded(text[front : front + MAX_CHARACTER_BYTES])[0]))
        if back > at:
            return front, back
    return at, at


def _visible(data: bytes) -> str:
    text = "".join(map(_visible_character, decoded(data)))
    text = _STRAY_BYTES.sub(lambda run: f"⟨{encoded(run[0]).hex(' ')}⟩", text)
    text = re.sub(r"  +|\A \Z", lambda run: "␣" * len(run[0]), text)
    # A combining mark would otherwise sit on the bracket in front of it.
    return "◌" * (bool(text) and unicodedata.category(text[0]).startswith("M")) + text


def _visible_character(character: str) -> str:
    if character in _BLANKS:
        return _BLANKS[character]
    is_hidden = character != " " and unicodedata.category(character) in ("Cc", "Cf", "Zs", "Zl", "Zp")
    return f"⟨U+{ord(character):04X}⟩" if is_hidden or character in _SIGNS else character
