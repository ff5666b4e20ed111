"""Train the tokenizers that come from merging pairs: BPE, SuperBPE and WordPiece.

The library's trainer usually learns the merges. But it keeps over 70 bytes for each byte of distinct words, which on 50
MB of DNA is 3.5 GiB. Where words hardly repeat, `learn` finds the same merges in a third of the memory.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import models, trainers

from hchunk.config import TokenizerConfig
from hchunk.support.progress import Meter
from hchunk.tokenizers.spec import ALPHABET, spec_of, to_piece
from hchunk.tokenizers.splitting import (
    DIGITS,
    TRAINING_CAP,
    byte_level,
    finished,
    readable,
    training_patterns,
    word_patterns,
    words,
)
from hchunk.tokenizers.subwords import Subwords

Integers = NDArray[Any]
Merges = list[tuple[str, str]]

NONE = -1  # between words, and inside tokens
LONG_WORD = 16  # Words of this many bytes on average are mostly distinct.
MUCH_TEXT = 10_000_000  # With fewer bytes of text, the library's memory does not matter.
MAX_WORDS = 4  # in one token of a SuperBPE
# A SuperBPE's second stage sees each token of the first as one character, from here up.
_FIRST_SYMBOL = 0x10000
# The longest match costs the square of a word's length. BERT's limit is the same.
_WORDPIECE_CHARACTERS = 100


def suits(size: int, words: Iterable[str]) -> bool:
    """True if `learn` should replace the library for `size` bytes that start with these words. Results are equal."""
    if size <= MUCH_TEXT:
        return False
    first = [len(word.encode()) for word in islice(words, 10_000)]
    return sum(first) > LONG_WORD * len(first)


@dataclass
class _PairGroup:
    """The pairs that have `token` on one side, sorted by the token on their other side."""

    token: int
    is_left: bool
    others: Integers
    bounds: Integers  # an upper bound on each pair's count
    edges: Integers  # pair i occurs at `places[edges[i] : edges[i + 1]]`
    places: Integers  # where each occurrence starts; later merges may have destroyed some


class _MergingWords:
    """All distinct words in one array, where a token's id stands at its first and its last byte.

    A pair arises only when the newer of its tokens is made, and from then on only gets rarer. So an old count is an
    upper bound, and a pair is counted again only when its bound is the highest.
    """

    def __init__(self, counts: Counter[bytes], size: int) -> None:
        self.names = sorted(ALPHABET)
        by_byte = np.argsort([to_piece(name)[0] for name in self.names]).astype(np.min_scalar_type(-size))
        spans = np.array([0, *map(len, counts)]) + 1
        self.ids = by_byte[np.frombuffer(b" ".join([b"", *counts, b""]), np.uint8)]
        self.ids[spans.cumsum() - 1] = NONE
        weights = [0, *counts.values()]
        self.weights = np.repeat(np.array(weights, np.min_scalar_type(max(weights))), spans)
        self.lengths = np.ones(size, np.int32)
        self.heap: list[tuple[int, int, int, int, _PairGroup]] = []  # The library breaks ties for the lowest ids too.
        for token in range(len(self.names)):
            places = np.flatnonzero(self.ids == token).astype(np.uint32)
            self._add(token, True, places, self.ids[places + 1])

    def _add(self, token: int, is_left: bool, places: Integers, others: Integers) -> None:
        """Record the new pairs of `token` with its neighbours `others`, which occur at `places`."""
        places, others = places[others != NONE], others[others != NONE]
        if len(places):
            order = others.argsort(kind="stable")
            places, others = places[order].astype(np.uint32), others[order]
            edges = np.flatnonzero(np.concatenate([[True], others[1:] != others[:-1], [True]])).astype(np.uint32)
            bounds = np.add.reduceat(self.weights[places], edges[:-1], dtype=np.uint32)
            self._offer(_PairGroup(token, is_left, others[edges[:-1]], bounds, edges, places))

    def _offer(self, pairs: _PairGroup) -> None:
        """Put the group's pair with the highest bound on the heap."""
        if bound := int(pairs.bounds[at := int(pairs.bounds.argmax())]):
            other = int(pairs.others[at])
            left, right = (pairs.token, other) if pairs.is_left else (other, pairs.token)
            heapq.heappush(self.heap, (-bound, left, right, at, pairs))

    def merge_commonest(self) -> tuple[str, str] | None:
        """Merge the commonest pair everywhere, and return its tokens' names, or None if no pair is left."""
        while self.heap:
            bound, left, right, at, pairs = heapq.heappop(self.heap)
            places = pairs.places[pairs.edges[at] : pairs.edges[at + 1]].astype(np.int64)
            places = places[self.ids[places] == left]
            places = places[self.ids[places + self.lengths[left]] == right]
            count = int(self.weights[places].sum())
            pairs.bounds[at] = 0 if count == -bound else count
            self._offer(pairs)
            if count == -bound:
                self._merge(left, right, places)
                return self.names[left], self.names[right]
        return None

    def _merge(self, left: int, right: int, places: Integers) -> None:
        new, step = len(self.names), self.lengths[left]
        self.names.append(self.names[left] + self.names[right])
        self.lengths[new] = length = step + self.lengths[right]
        if left == right:  # In a run such as "aaaa" the pairs overlap, so every other one merges.
            numbers = np.arange(len(places))
            firsts = np.maximum.accumulate(numbers * (np.diff(places, prepend=places[0]) != step))
            places = places[(numbers - firsts) % 2 == 0]
        self.ids[places + step - 1] = self.ids[places + step] = NONE
        self.ids[places] = self.ids[places + length - 1] = new
        self._add(new, True, places, self.ids[places + length])
        before = self.ids[places - 1]
        self._add(new, False, places - self.lengths[before], np.where(before == new, NONE, before))


def learn(words: Iterable[str], size: int) -> tuple[dict[str, int], Merges]:
    """Train a BPE of `size` tokens in little memory. Return its vocabulary and merges, in the byte-level alphabet."""
    state, merges = _MergingWords(Counter(word.encode() for word in words), size), []
    meter = Meter("merging pairs", size - len(state.names), "merges")
    while len(state.names) < size and (merge := state.merge_commonest()):
        merges.append(merge)
        meter.advance(1)
    meter.finish()
    return {name: at for at, name in enumerate(state.names)}, merges


def _learn_with_library(
    backend: tokenizers.Tokenizer, texts: Iterable[str], size: int, alphabet: list[str]
) -> tuple[dict[str, int], Merges]:
    """Return a BPE's vocabulary and merges. It has fewer than `size` tokens if the texts run out of pairs."""
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    model = spec_of(backend)["model"]
    return model["vocab"], [(left, right) for left, right in model["merges"]]


def learn_merges(settings: TokenizerConfig, texts: Sequence[bytes], size: int) -> tuple[dict[str, int], Merges]:
    """Return the vocabulary and merges of a byte-level BPE, from whichever trainer suits the texts."""
    if suits(sum(map(len, texts)), words(readable(texts, settings), training_patterns(settings))):
        return learn(words(readable(texts, settings), training_patterns(settings)), size)
    return _learn_with_library(
        byte_level(models.BPE(), training_patterns(settings)), readable(texts, settings), size, ALPHABET
    )


def train_bpe(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    return finished(models.BPE(*learn_merges(settings, texts, settings.vocab_size)), word_patterns(settings), settings)


def train_wordpiece(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    """Train a WordPiece: merges choose the vocabulary, as in the library, and the longest match encodes.

    A leading space marks a word's start, in place of `##` on the other pieces, so that no whitespace is lost.
    """
    ids, _ = learn_merges(settings, texts, settings.vocab_size)
    model = models.WordPiece(ids, continuing_subword_prefix="", max_input_chars_per_word=4 * _WORDPIECE_CHARACTERS)
    return finished(model, [*word_patterns(settings), rf"[\s\S]{{1,{_WORDPIECE_CHARACTERS}}}"], settings)


def train_superbpe(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    """Train a SuperBPE (Liu et al., arXiv 2503.13423): merges inside words first, and then across words."""
    ids, merges = learn_merges(settings, texts, settings.first_stage)
    digits = DIGITS[settings.digits or "left"]
    lines = list(_as_symbols(models.BPE(ids, merges), words(readable(texts, settings), [digits, TRAINING_CAP])))
    names = {_FIRST_SYMBOL + token: name for name, token in ids.items()}
    # The trainer cannot be told to skip a merge, so it learns spare ones.
    size = settings.vocab_size + (settings.vocab_size - len(ids)) // 4 + 16
    while True:
        reached, learned = _learn_with_library(tokenizers.Tokenizer(models.BPE()), lines, size, list(map(chr, names)))
        pairs = [(left.translate(names), right.translate(names)) for left, right in learned]
        all_ids, all_merges = _appended(ids, merges, pairs, settings.vocab_size)
        if len(all_ids) == settings.vocab_size or len(reached) < size:
            return finished(models.BPE(all_ids, all_merges), [digits], settings)
        size += size - len(ids)


def _as_symbols(model: models.Model, parts: Iterator[str]) -> Iterator[str]:
    """Encode each part with the first stage's model, and yield it with one character for each token."""
    backend = byte_level(model, [])
    while batch := list(islice(parts, 4096)):
        for encoding in backend.encode_batch_fast(batch):
            yield "".join([chr(_FIRST_SYMBOL + token) for token in encoding.ids])


def _appended(ids: dict[str, int], merges: Merges, pairs: Merges, size: int) -> tuple[dict[str, int], Merges]:
    """Add the merges in `pairs` that span at most MAX_WORDS words, until there are `size` tokens."""
    ids, ranked = dict(ids), dict.fromkeys(merges)
    for left, right in pairs:
        if len(ids) == size:
            break
        if left in ids and right in ids and len(to_piece(left + right).decode(errors="replace").split()) <= MAX_WORDS:
            ranked[left, right] = None
            ids.setdefault(left + right, len(ids))
    return ids, list(ranked)
