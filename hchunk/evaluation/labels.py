"""Prepares text for `--by`: labels each byte with the part that it belongs to, and adds typos.

A span of several bytes takes the lowest of their labels, so a list of parts has words first, and whitespace last.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from random import Random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hchunk.data.corpus.windows import character_starts
from hchunk.support.text import decoded
from hchunk.tokenizers import Ids

# The number of words that count as frequent, as in Chung and Kim, arXiv 2508.15390.
FREQUENT_WORDS = 2500
TYPO_RATE = 0.05  # the share of the words, or of the spaces, that get a typo
# The least share of spaces in a text that has words. Tamil has about 4%, and Thai and Chinese 1% or less.
SPACE_SHARE = 0.02
SHORT_REPEAT, LONG_REPEAT = 6, 16

FREQUENCIES = ["frequent words", "other words", "outside words"]
LENGTHS = [*(f"words of {span} letters" for span in ("1 to 3", "4 to 6", "7 to 9", "over 9")), "outside words"]
KINDS = ["letters", "non-ASCII", "digits", "punctuation", "non-ASCII punctuation", "control bytes", "whitespace"]
REPEATS = [
    "new text",
    f"repeats of {SHORT_REPEAT} to {LONG_REPEAT - 1} bytes",
    "longer repeats",
]
WINDOW_PLACES = [f"bytes {span}" for span in ("1 to 16", "17 to 64", "65 to 256", "257 to 1,024", "after 1,024")]
CHUNK_PLACES = ["byte 1", "byte 2", "byte 3", "byte 4", "bytes 5 to 8", "later bytes"]
LETTER_PLACES = ["letter 1", "letter 2", "letter 3", "letter 4", "later letters", "just after a word", "elsewhere"]
TOKEN_PLACES = ["a word's first token", "its later tokens", "tokens outside words"]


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


def has_words(windows: Iterable[bytes]) -> bool:
    """Return True if spaces divide the text into words, as they do not in Chinese or DNA."""
    return sum(window.count(b" ") - SPACE_SHARE * len(window) for window in windows) >= 0


def _for_bytes(window: bytes, labels: Ids) -> Ids:
    """Repeat each character's label for each of its bytes."""
    return labels.repeat(np.diff(character_starts(window), append=len(window)))


@cache
def _kind(character: str) -> int:
    if not character.isascii():
        return KINDS.index("non-ASCII punctuation" if unicodedata.category(character)[0] == "P" else "non-ASCII")
    known = {"letters": string.ascii_letters, "digits": string.digits}
    known |= {"punctuation": string.punctuation, "whitespace": string.whitespace}
    return KINDS.index(next((kind for kind, members in known.items() if character in members), "control bytes"))


def by_kind(window: bytes) -> Ids:
    """Each byte's index in `KINDS`."""
    return _for_bytes(window, np.fromiter(map(_kind, decoded(window)), np.int64))


def _by_word(window: bytes, label: Callable[[str], int], outside: int) -> Ids:
    """Give each byte its word's label. A word includes the space before it, as its tokens do."""
    text = decoded(window)
    labels = np.full(len(text), outside)
    for start, end in word_spans(text):
        labels[start - text.endswith(" ", 0, start) : end] = label(text[start:end])
    return _for_bytes(window, labels)


def by_frequency(window: bytes, frequent: set[str]) -> Ids:
    """Each byte's index in `FREQUENCIES`."""
    return _by_word(window, lambda word: word.lower() not in frequent, outside=2)


def by_length(window: bytes) -> Ids:
    """Each byte's index in `LENGTHS`."""
    return _by_word(window, lambda word: min((len(word) - 1) // 3, 3), outside=4)


def by_repeat(window: bytes) -> Ids:
    """Each byte's index in `REPEATS`: whether it lies in a passage that has occurred earlier in the window."""
    data, labels = np.frombuffer(window, dtype=np.uint8), np.zeros(len(window), dtype=np.int64)
    for size in (SHORT_REPEAT, LONG_REPEAT):
        if len(window) > size:
            passages = sliding_window_view(data, size).copy().view(f"V{size}")
            is_repeat = np.ones(len(passages))
            is_repeat[np.unique(passages, return_index=True)[1]] = 0
            labels += np.convolve(is_repeat, np.ones(size)) > 0
    return labels


def by_window_place(window: bytes) -> Ids:
    """Each byte's index in `WINDOW_PLACES`."""
    return np.digitize(np.arange(len(window)), [16, 64, 256, 1024])


def by_chunk_place(starts: Ids, size: int) -> Ids:
    """Each byte's index in `CHUNK_PLACES`, in a window of `size` bytes whose chunks begin at `starts`."""
    return np.digitize(np.arange(size) - starts.repeat(np.diff(starts, append=size)), [1, 2, 3, 4, 8])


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
