"""The strongest stock tokenizer for a corpus, which an H-Net has to meet before it is called ahead or level."""

import math
from collections.abc import Iterable

from hchunk.config import ArmConfig, TokenizerConfig
from hchunk.config.tokenizer import KEYS
from hchunk.data.alphabet import is_small
from hchunk.evaluation.results import Verdict

# k is the least that gives this many k-mers. On DNA that is 3, a codon.
KMERS = 64


def rival_kinds(letters: bytes | None) -> tuple[str, ...]:
    """The kinds of tokenizer that suit a text of this alphabet. The first is the one to try."""
    return ("kmer", "char") if is_small(letters) else ("unigram",)


def kind_of(tokenizer: TokenizerConfig) -> str:
    return "source" if tokenizer.source else tokenizer.kind


def has_rival(kinds: Iterable[str], letters: bytes | None) -> bool:
    return not set(kinds).isdisjoint(rival_kinds(letters))


def rival_of(arm: ArmConfig, vocab_size: int, letters: bytes | None) -> ArmConfig:
    """A token arm whose tokenizer has `vocab_size` tokens, with the rival's tokenizer and as many parameters."""
    assert arm.tokenizer
    kind, size = rival_kinds(letters)[0], vocab_size
    keys = {key: value for key, value in arm.tokenizer.model_dump().items() if key in KEYS[kind]}
    if letters and kind == "kmer":
        sizes = {k: 256 + sum(len(letters) ** length for length in range(2, k + 1)) for k in range(1, 7)}
        wanted = math.ceil(math.log(KMERS, len(letters)) - 1e-9)
        keys["k"] = max(k for k in sizes if k == 1 or (k <= wanted and sizes[k] <= vocab_size))
        size = sizes[keys["k"]]
    elif keys.get("pretokenizer") == "none":
        del keys["pretokenizer"]
    tokenizer = TokenizerConfig.model_validate(keys | {"kind": kind, "vocab_size": size})
    # A token has a row in the embedding and one in the head, which the table of n-grams takes over.
    rows = arm.ngram_rows + 2 * (vocab_size - size)
    return arm.model_copy(update={"tokenizer": tokenizer, "ngram_rows": rows})


def bytes_contend(verdict: Verdict, names: Iterable[str]) -> bool:
    """Whether some of these arms read tokens, and the best of those is not clearly ahead of all that read bytes."""
    ranked = sorted(names, key=lambda name: verdict.arms[name].bits_per_byte)
    best = next((name for name in ranked if verdict.arms[name].reads_tokens), None)
    others = (name for name in ranked if not verdict.arms[name].reads_tokens)
    return best is not None and not all(verdict.is_ahead(best, other) for other in others)
