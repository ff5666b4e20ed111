"""Sample non-canonical tokenizations of a text, from a seed. The library's own dropout takes no seed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hchunk.tokenizers.base import Codec, Ids
from hchunk.tokenizers.subwords import Subwords

# A word ends only when all its merges are dropped at once, so over a whole line dropout would do next to nothing.
# In a word of more bytes than this, each canonical token is therefore treated as a word.
LONGEST_WORD = 32
_SLOTS_PER_MERGE = 32
_COLLISION = -1


class Dropout:
    """BPE-dropout (Provilkov et al., arXiv 1910.13267).

    At each step, each possible merge in a word is dropped with probability `rate`. The earliest that is left is made,
    and if none is left, the word is done.
    """

    def __init__(self, tokenizer: Subwords, rate: float) -> None:
        self.tokenizer, self.sampler = tokenizer, Sampler(tokenizer, rate)

    def encode(self, texts: Sequence[bytes], seed: int, first: int) -> list[Ids]:
        """Sample each text's ids. They depend only on `seed` and the text's number, which counts up from `first`."""
        marked = mark_words(self.tokenizer, texts)
        ids, ends = self.sampler.sample(np.concatenate(marked), np.cumsum(list(map(len, marked))), seed, first)
        return np.split(ids.astype(np.int64), ends[:-1])


def mark_words(tokenizer: Subwords, texts: Sequence[bytes]) -> list[Ids]:
    """Encode each text as twice its canonical ids, plus 1 where a word starts.

    This is the slow part of dropout. It takes no seed, so its result can be cached.
    """
    marked = []
    for ids, words in tokenizer.encode_words(texts):
        starts = np.repeat(np.add.reduceat(tokenizer.sizes[ids], words) > LONGEST_WORD, np.diff(words, append=len(ids)))
        starts[words] = True
        marked.append(2 * ids + starts)
    return marked


class Sampler:
    """The random part of dropout, for many words at once. It holds only arrays, so it is cheap to send to a worker."""

    def __init__(self, tokenizer: Subwords, rate: float) -> None:
        merges = tokenizer.merges
        self.ranks, self.made = _Ranks(merges, tokenizer.vocab_size), merges[:, 2].astype(np.int32)
        self.min_key = math.ceil(rate * 2**53) << 11  # A draw is a key's top 53 bits, as a share of 1.
        leaves = [[token] for token in range(tokenizer.vocab_size)]
        for left, right, made in merges[tokenizer.sizes[self.made].argsort(kind="stable")].tolist():
            leaves[made] = leaves[left] + leaves[right]
        self.leaves = np.concatenate(leaves).astype(np.int32)
        self.leaf_counts = np.array(list(map(len, leaves)))
        self.leaf_starts = self.leaf_counts.cumsum() - self.leaf_counts

    def sample(self, marked: NDArray[Any], ends: Ids, seed: int, first: int) -> tuple[NDArray[np.int32], Ids]:
        """Take texts from `mark_words`, concatenated, and where each ends. Return their new ids in the same form."""
        canonical = (marked >> 1).astype(np.int64)
        counts = self.leaf_counts[canonical]
        edges = np.append(0, counts.cumsum())
        symbols = self.leaves.take(np.repeat(self.leaf_starts[canonical] - edges[:-1], counts) + np.arange(edges[-1]))
        lengths = np.diff(edges[ends], prepend=0).tolist()
        keys = [np.random.PCG64([seed, number]).random_raw(length) for number, length in enumerate(lengths, first)]
        merged = self._merge(symbols, np.concatenate(keys), edges[np.flatnonzero(marked & 1 == 1)])
        places = np.flatnonzero(merged >= 0)
        return merged.take(places), places.searchsorted(edges[ends])

    def _merge(self, all_symbols: NDArray[np.int32], all_keys: NDArray[np.uint64], words: Ids) -> NDArray[np.int32]:
        """Merge each word's symbols. Return its tokens from the word's first place on, and -1 in the places left over.

        The words of one length are the columns of a matrix. A step makes each word a symbol shorter or ends it, and
        then the words of the next length join.
        """
        merged, lengths = np.full_like(all_symbols, -1), np.diff(words, append=len(all_symbols))
        longest, never = int(lengths.max(initial=1)), self.ranks.never
        starts, symbols, keys = words[:0], np.zeros((longest, 0), np.int32), np.zeros((longest - 1, 0), np.uint64)
        for length in range(longest, 0, -1):
            rows, joining = np.arange(length, dtype=np.int32)[:, None], words.compress(lengths == length)
            starts, places = np.append(starts, joining), joining + rows
            symbols = np.hstack([symbols, all_symbols.take(places)])
            # Each pair of neighbours has a generator of its own (Knuth's MMIX), so no word's draws depend on another's.
            keys = np.hstack([keys, all_keys.take(places[:-1])])
            keys *= np.uint64(6364136223846793005)
            keys += np.uint64(1442695040888963407)
            ranks = np.maximum(self.ranks(symbols[:-1], symbols[1:]), (keys < self.min_key) * never)
            rank, at = np.divmod((ranks * np.int64(length) + rows[:-1]).min(0, initial=int(never) * length), length)

            done, going = np.flatnonzero(rank == never), np.flatnonzero(rank < never)
            merged[starts[done] + rows] = symbols.take(done, 1)
            starts, at = starts[going], at[going]
            stays = rows[:-1] <= at
            symbols, keys = _close_up(symbols.take(going, 1), stays), _close_up(keys.take(going, 1), stays[:-1])
            symbols[at, np.arange(len(at))] = self.made[rank[going]]
        return merged


def _close_up(matrix: NDArray[Any], stays: NDArray[np.bool_]) -> NDArray[Any]:
    """Compute `np.where(stays, matrix[:-1], matrix[1:])` by arithmetic, which is faster than its branches."""
    return (matrix[:-1] - matrix[1:]) * stays + matrix[1:]


class _Ranks:
    """A hash table from two tokens to their merge's rank, or to `never` if they have none."""

    def __init__(self, merges: Ids, vocab_size: int) -> None:
        self.vocab_size, self.bits = vocab_size, (_SLOTS_PER_MERGE * len(merges)).bit_length()
        self.never = np.int32(len(merges))
        self.pairs = np.append(merges[:, 0] * vocab_size + merges[:, 1], vocab_size**2)
        self.by_pair = self.pairs.argsort(kind="stable")
        slots = self._slots(self.pairs[:-1])
        self.table = np.full(2**self.bits, self.never)
        self.table[slots] = np.where(np.bincount(slots)[slots] == 1, np.arange(len(merges)), _COLLISION)

    def __call__(self, left: NDArray[np.int32], right: NDArray[np.int32]) -> NDArray[np.int32]:
        pairs = (left * np.int64(self.vocab_size) + right).ravel()
        ranks = self.table.take(self._slots(pairs))
        unsure = np.flatnonzero(ranks == _COLLISION)
        ranks[unsure] = self.by_pair[self.pairs.searchsorted(pairs[unsure], sorter=self.by_pair)]
        return np.maximum(ranks, (self.pairs.take(ranks) != pairs) * self.never).reshape(left.shape)

    def _slots(self, pairs: Ids) -> Ids:
        """Fibonacci hashing."""
        return (pairs.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> 64 - self.bits).view(np.int64)


def split_in_two(codec: Codec, ids: Ids, share: float, random: np.random.Generator) -> Ids:
    """Replace about `share` of the tokens by a random pair with the same bytes. This needs no merges."""
    result: list[int] = []
    for token, (chance, choice) in zip(ids.tolist(), random.random((len(ids), 2)).tolist(), strict=True):
        piece = codec.pieces[token] if chance < share else b""
        cuts = [at for at in range(1, len(piece)) if piece[:at] in codec.ids and piece[at:] in codec.ids]
        if cuts:
            at = cuts[int(choice * len(cuts))]
            result += [codec.ids[piece[:at]], codec.ids[piece[at:]]]
        else:
            result.append(token)
    return np.array(result, dtype=np.int64)
