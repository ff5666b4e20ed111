"""Slips of the kinds that people make. Each takes a text, and gives it back changed, with the number of slips."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from random import Random

from hchunk.evaluation.labels import word_spans

# Of the words, or of the spaces.
RATE = 0.05

Spans = Iterable[tuple[int, int]]


def _typo(word: str, chance: Random) -> str:
    """A letter is dropped, doubled, or swapped with the next."""
    at = chance.randrange(len(word))
    head, letter, tail = word[:at], word[at], word[at + 1 :]
    return chance.choice([head + tail, head + 2 * letter + tail, head + tail[:1] + letter + tail[1:]])


def _case(word: str, chance: Random) -> str:
    """The first letter, or all of them, in the other case."""
    return chance.choice([word[0].swapcase() + word[1:], word.swapcase()])


def _spaces(text: str) -> Spans:
    return (match.span() for match in re.finditer(" ", text))


def _slip(
    find: Callable[[str], Spans], change: Callable[[str, Random], str], text: str, chance: Random
) -> tuple[str, int]:
    parts, done = list[str](), 0
    for start, end in find(text):
        if chance.random() < RATE and (changed := change(text[start:end], chance)) != text[start:end]:
            parts += [text[done:start], changed]
            done = end
    return "".join(parts) + text[done:], len(parts) // 2


NOISES: dict[str, Callable[[str, Random], tuple[str, int]]] = {
    "typos": partial(_slip, word_spans, _typo),
    "case": partial(_slip, word_spans, _case),
    "dropped spaces": partial(_slip, _spaces, lambda space, chance: ""),
    "doubled spaces": partial(_slip, _spaces, lambda space, chance: "  "),
}
