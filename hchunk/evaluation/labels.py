"""Prepares text for `--by`: labels each byte with the part that it belongs to, and adds typos."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from random import Random

import numpy as np

from hchunk.data.corpus.windows import character_starts
from hchunk.support.text import decoded
from hchunk.tokenizers import Ids

# The number of words that count as frequent, as in Chung and Kim, arXiv 2508.15390.
FREQUENT_WORDS = 2500
TYPO_RATE = 0.05  # the share of the words, or of the spaces, that get a typo

FREQUENCIES = ["frequent words", "other words", "outside words"]
KINDS = ["letters", "digits", "punctuation", "whitespace", "non-ASCII", "control bytes"]
LETTER_PLACES = ["letter 1", "letter 2", "letter 3", "letter 4", "later letters", "just after a word", "elsewhere"]
TOKEN_PLACES = ["a word's first token", "its later tokens", "tokens outside words"]

# The members of each of `KINDS` but the last, which takes the rest.
_MEMBERS = [
    string.ascii_letters,
    string.digits,
    string.punctuation,
    string.whitespace,
    "".join(map(chr, range(128, 256))),
]
_KIND_OF_BYTE = np.array(
    [next((n for n, members in enumerate(_MEMBERS) if chr(value) in members), len(_MEMBERS)) for value in range(256)]
)


class _WordCharacters(dict[int, str]):
    """A table for `str.translate`: "w" for a character of a word, as the default pre-tokenizer has it, else "."."""

    def __missing__(self, code: int) -> str:
        self[code] = "w" if unicodedata.category(chr(code))[0] in "LM" or code in (0x200C, 0x200D) else "."
        return self[code]


_WORD_CHARACTERS = _WordCharacters()


def word_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each word, which is a run of letters and marks."""
    return (match.span() for match in re.finditer("w+", text.translate(_WORD_CHARACTERS)))


def frequent_words(windows: Iterable[bytes]) -> set[str]:
    counts = Counter(text[start:end].lower() for text in map(decoded, windows) for start, end in word_spans(text))
    return {word for word, _ in counts.most_common(FREQUENT_WORDS)}


def _for_bytes(window: bytes, labels: Ids) -> Ids:
    """Repeat each character's label for each of its bytes."""
    return labels.repeat(np.diff(character_starts(window), append=len(window)))


def by_kind(window: bytes) -> Ids:
    """Each byte's index in `KINDS`."""
    return _KIND_OF_BYTE[np.frombuffer(window, dtype=np.uint8)]


def by_frequency(window: bytes, frequent: set[str]) -> Ids:
    """Each byte's index in `FREQUENCIES`. A word includes the space before it, as its tokens do."""
    text = decoded(window)
    labels = np.full(len(text), 2)
    for start, end in word_spans(text):
        labels[start - text.endswith(" ", 0, start) : end] = text[start:end].lower() not in frequent
    return _for_bytes(window, labels)


def by_letter(window: bytes) -> Ids:
    """Each byte's index in `LETTER_PLACES`."""
    text = decoded(window)
    labels = np.full(len(text), 6)
    for start, end in word_spans(text):
        labels[start:end], labels[end : end + 1] = np.arange(end - start).clip(max=4), 5
    return _for_bytes(window, labels)


def by_token(window: bytes, ends: Ids) -> Ids:
    """For each byte, its token's index in `TOKEN_PLACES`. A token that starts any word counts as a first token."""
    places = by_letter(window)
    first = (places == 0) & (np.diff(places, prepend=-1) != 0)
    sizes = np.diff(ends, prepend=0)
    return np.minimum.reduceat(np.where(first, 0, np.where(places < 5, 1, 2)), ends - sizes).repeat(sizes)


Spans = Iterable[tuple[int, int]]


def _misspell(word: str, random: Random) -> str:
    """Drop a letter, double it, or swap it with the next."""
    at = random.randrange(len(word))
    head, letter, tail = word[:at], word[at], word[at + 1 :]
    return random.choice([head + tail, head + 2 * letter + tail, head + tail[:1] + letter + tail[1:]])


def _swap_case(word: str, random: Random) -> str:
    """Put the first letter, or all of them, in the other case."""
    return random.choice([word[0].swapcase() + word[1:], word.swapcase()])


def _spaces(text: str) -> Spans:
    return (match.span() for match in re.finditer(" ", text))


def _add_typos(
    find: Callable[[str], Spans], change: Callable[[str, Random], str], text: str, random: Random
) -> tuple[str, int]:
    parts, done = list[str](), 0
    for start, end in find(text):
        if random.random() < TYPO_RATE and (changed := change(text[start:end], random)) != text[start:end]:
            parts += [text[done:start], changed]
            done = end
    return "".join(parts) + text[done:], len(parts) // 2


# Each function returns the changed text and the number of typos in it.
NOISES: dict[str, Callable[[str, Random], tuple[str, int]]] = {
    "typos": partial(_add_typos, word_spans, _misspell),
    "case": partial(_add_typos, word_spans, _swap_case),
    "dropped spaces": partial(_add_typos, _spaces, lambda space, random: ""),
    "doubled spaces": partial(_add_typos, _spaces, lambda space, random: "  "),
}
