"""Other tokenizations of the same bytes than the canonical one. The library's own dropout takes no seed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hchunk.tokenizers.base import Ids, Tokenizer
from hchunk.tokenizers.subwords import Subwords

# A word ends only when all its merges are dropped at once, so over a whole line dropout would do next to nothing.
# In a word of more bytes than this, it works on each canonical token.
LONGEST_WORD = 32
_NEVER = np.iinfo(np.int64).max


class Dropout:
    """BPE-dropout (Provilkov et al., arXiv 1910.13267), for all the words of a batch at once.

    At each step, each possible merge in a word is dropped with probability `rate`. The earliest that is left is made,
    and if none is left, the word is done.
    """

    def __init__(self, tokenizer: Subwords, rate: float) -> None:
        merges = tokenizer.merges
        self.tokenizer, self.rate, self.made = tokenizer, rate, merges[:, 2]
        self.pairs, self.ranks = np.unique(merges[:, 0] * tokenizer.vocab_size + merges[:, 1], return_index=True)
        leaves = [[each] for each in range(tokenizer.vocab_size)]
        for left, right, made in merges[tokenizer.sizes[self.made].argsort(kind="stable")].tolist():
            leaves[made] = leaves[left] + leaves[right]
        self.leaves = np.concatenate(leaves)
        self.leaf_counts = np.array(list(map(len, leaves)))
        self.leaf_starts = self.leaf_counts.cumsum() - self.leaf_counts

    def encode(self, texts: Sequence[bytes], seed: int, first: int) -> list[Ids]:
        """The result for a text depends on `seed` and on its number alone. Numbers count up from `first`."""
        unmerged = [self._unmerged(ids, words) for ids, words in self.tokenizer.encode_words(texts)]
        symbols, starts = (np.concatenate(each) for each in zip(*unmerged, strict=True))
        lengths = [len(each) for each, _ in unmerged]
        generators = (np.random.default_rng([seed, number]) for number in range(first, first + len(texts)))
        keys = np.concatenate([each.bit_generator.random_raw(n) for each, n in zip(generators, lengths, strict=True)])
        self._merge(symbols, starts.cumsum(), keys)
        return [each[each >= 0] for each in np.split(symbols, np.cumsum(lengths)[:-1])]

    def _unmerged(self, ids: Ids, words: Ids) -> tuple[Ids, NDArray[np.bool_]]:
        """The symbols that the tokens were merged from, and which of them start a word."""
        counts = self.leaf_counts[ids]
        at = counts.cumsum() - counts
        symbols = self.leaves[np.repeat(self.leaf_starts[ids] - at, counts) + np.arange(counts.sum())]
        long = np.add.reduceat(self.tokenizer.sizes[ids], words) > LONGEST_WORD
        starts = np.zeros(len(symbols), dtype=bool)
        starts[at[words]] = starts[at[np.repeat(long, np.diff(words, append=len(ids)))]] = True
        return symbols, starts

    def _merge(self, symbols: Ids, words: Ids, keys: NDArray[np.uint64]) -> None:
        """In place: a merge leaves its token on the left, and -1 on the right."""
        live = np.arange(len(symbols))
        while True:
            left, right = live[:-1], live[1:]
            pairs = symbols[left] * self.tokenizer.vocab_size + symbols[right]
            found = np.searchsorted(self.pairs, pairs).clip(max=len(self.pairs) - 1)
            # Each place has a generator of its own (Knuth's MMIX), so no word's draws depend on another's.
            keys[left] = keys[left] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            allowed = (
                (self.pairs[found] == pairs) & (words[left] == words[right]) & ((keys[left] >> 11) / 2**53 >= self.rate)
            )
            if not allowed.any():
                return
            order = np.append(np.where(allowed, self.ranks[found] * len(live) + np.arange(len(left)), _NEVER), _NEVER)
            firsts = np.flatnonzero(np.diff(words[live], prepend=-1))
            best = np.minimum.reduceat(order, firsts)
            rank, at = np.divmod(best[best < _NEVER], len(live))
            symbols[left[at]], symbols[right[at]] = self.made[rank], -1
            live = live[np.repeat(best < _NEVER, np.diff(firsts, append=len(live))) & (symbols[live] >= 0)]


def split_in_two(tokenizer: Tokenizer, ids: Ids, share: float, random: np.random.Generator) -> Ids:
    """For any kind of tokenizer: about `share` of the tokens give way to a random pair that spells the same."""
    result: list[int] = []
    for each, (chance, choice) in zip(ids.tolist(), random.random((len(ids), 2)).tolist(), strict=True):
        piece = tokenizer.pieces[each] if chance < share else b""
        cuts = [at for at in range(1, len(piece)) if piece[:at] in tokenizer.ids and piece[at:] in tokenizer.ids]
        if cuts:
            at = cuts[int(choice * len(cuts))]
            result += [tokenizer.ids[piece[:at]], tokenizer.ids[piece[at:]]]
        else:
            result.append(each)
    return np.array(result, dtype=np.int64)
