"""Unigram (Kudo, arXiv 1804.10959): start from too many tokens, and prune those that the likelihood misses least.

The library's trainer gives another vocabulary each time, which would break resuming, and a weaker one. This one takes
its candidates from a large BPE, and estimates their probabilities from the best segmentations.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np
import tokenizers
from tokenizers import models

from hchunk.config import TokenizerConfig
from hchunk.support.progress import Meter
from hchunk.tokenizers.bpe import learn_merges
from hchunk.tokenizers.spec import ALPHABET, to_name
from hchunk.tokenizers.splitting import finished, readable, training_patterns, word_patterns, words
from hchunk.tokenizers.subwords import Subwords

CANDIDATES = 4  # times the vocabulary
SHRINKING_FACTOR = 0.85
# Added to each count, so that an unused token keeps a finite score.
PRIOR_COUNT = 0.1
# A chunk of more bytes becomes no token, since encoding takes time in proportion to the longest token.
LONGEST_CHUNK = 256

LogProbabilities = dict[str, float]


def log_shares(counts: dict[str, float]) -> LogProbabilities:
    """Log probabilities from counts. They are rounded, so that they come back from JSON unchanged."""
    total = sum(counts.values()) + PRIOR_COUNT * len(counts)
    return {name: round(math.log((count + PRIOR_COUNT) / total), 4) for name, count in counts.items()}


def _model(counts: dict[str, float]) -> models.Model:
    return models.Unigram(list(log_shares(counts).items()), None, False)


def _uses(found: dict[str, int], model: models.Model, tokens: Sequence[str]) -> dict[str, float]:
    """Count how often the model uses each token to spell the words. `found` maps a word's name to its count."""
    names, weights = list(found), np.array(list(found.values()))
    backend, counts = tokenizers.Tokenizer(model), np.zeros(len(tokens))
    for at in range(0, len(names), 20_000):
        encoded = [encoding.ids for encoding in backend.encode_batch_fast(names[at : at + 20_000])]
        repeated = np.repeat(weights[at : at + 20_000], list(map(len, encoded)))
        counts += np.bincount(np.fromiter(chain.from_iterable(encoded), np.int64), repeated, len(tokens))
    return dict(zip(tokens, counts.tolist(), strict=True))


def from_chunks(chunks: Counter[bytes], settings: TokenizerConfig) -> Subwords:
    """Make a Unigram of the 256 bytes and the commonest chunks, with no pre-tokenizer.

    A token's score also counts its uses in spelling the chunks that did not become tokens.
    """
    found = {to_name(chunk): count for chunk, count in chunks.most_common()}
    longer = [name for name in found if 1 < len(name) <= LONGEST_CHUNK][: settings.vocab_size - len(ALPHABET)]
    counts: dict[str, float] = {name: found.get(name, 0) for name in [*ALPHABET, *longer]}
    for _ in range(2):
        counts = _uses(found, _model(counts), list(counts))
    return finished(_model(counts), [], settings)


def train_unigram(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    found = Counter(words(readable(texts, settings), training_patterns(settings)))
    used = partial(_uses, {to_name(word.encode()): count for word, count in found.items()})
    ids, merges = learn_merges(settings, texts, CANDIDATES * settings.vocab_size)
    counts = used(models.BPE(ids, merges), sorted(ids, key=ids.__getitem__))
    for left, right in reversed(merges):  # To begin with, a token counts wherever it was formed.
        counts[left] += counts[left + right]
        counts[right] += counts[left + right]
    sizes = [len(counts)]
    while sizes[-1] > settings.vocab_size:
        sizes.append(max(settings.vocab_size, int(SHRINKING_FACTOR * sizes[-1])))
    meter = Meter("pruning tokens", len(sizes), "rounds")
    for size in sizes:
        if size < len(counts):
            counts = _pruned(counts, size)
        counts = used(_model(counts), list(counts))
        meter.advance(1)
    meter.finish()
    return finished(_model(counts), word_patterns(settings), settings)


def _pruned(counts: dict[str, float], size: int) -> dict[str, float]:
    """Keep the bytes, and the tokens whose loss would cost most. The uses of the others pass to their parts."""
    scores, total = log_shares(counts), sum(counts.values())
    parts = {name: _best_split(name, scores) for name in counts if len(name) > 1}

    def cost(name: str) -> float:
        """The fall in log-likelihood, once the parts' probabilities have taken up the token's uses."""
        count, after = counts[name] + PRIOR_COUNT, total + 1 + counts[name] * (len(parts[name]) - 1)
        return count * (scores[name] - sum(math.log((counts[part] + count) / after) for part in parts[name]))

    dropped = sorted(parts, key=cost)[: len(counts) - size]
    counts = dict(counts)
    for name in sorted(dropped, key=len, reverse=True):
        count = counts.pop(name)
        for part in parts[name]:
            counts[part] += count
    return counts


def _best_split(name: str, scores: LogProbabilities) -> tuple[str, ...]:
    """The best segmentation of a token into others."""
    best: list[tuple[float, tuple[str, ...]]] = [(0, ())]
    for end in range(1, len(name) + 1):
        options = ((start, part) for start in range(end) if (part := name[start:end]) in scores and part != name)
        best.append(max((best[start][0] + scores[part], (*best[start][1], part)) for start, part in options))
    return best[-1][1]
