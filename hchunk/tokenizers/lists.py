"""The tokenizers that are a list of the commonest words, characters or k-mers."""

from collections import Counter
from collections.abc import Sequence

from tokenizers import models

from hchunk.config import TokenizerConfig
from hchunk.tokenizers.spec import ALPHABET, to_name
from hchunk.tokenizers.splitting import finished, readable, word_patterns, words
from hchunk.tokenizers.subwords import Subwords

UNKNOWN = "[UNK]"


def train_words(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    return _commonest(settings, texts, word_patterns(settings))


def train_characters(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    return _commonest(settings, texts, [r"[\s\S]"])


def train_kmers(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    """They do not overlap, and are counted off from the start of the text."""
    return _commonest(settings, texts, [rf"[\s\S]{{1,{settings.k}}}"])


def _commonest(settings: TokenizerConfig, texts: Sequence[bytes], patterns: list[str]) -> Subwords:
    counts = Counter(words(readable(texts, settings), patterns))
    falls_back = settings.byte_fallback is not False
    names = dict.fromkeys(
        [
            *(ALPHABET if falls_back else [UNKNOWN]),
            *(to_name(word.encode()) for word, _ in counts.most_common(settings.vocab_size)),
        ]
    )
    ids = dict(zip(names, range(settings.vocab_size), strict=False))
    # A BPE with no merges takes a whole word where it has it, and else the word's bytes.
    model = models.BPE(ids, [], ignore_merges=True) if falls_back else models.WordLevel(ids, UNKNOWN)
    return finished(model, patterns, settings)
