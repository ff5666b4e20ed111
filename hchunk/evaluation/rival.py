"""The strongest stock tokenizer for a corpus, which an H-Net has to meet before it is called ahead or level."""

from collections.abc import Iterable
from itertools import count

from hchunk.config import ArmConfig, TokenizerConfig
from hchunk.config.tokenizer import KEYS
from hchunk.data.alphabet import is_small
from hchunk.evaluation.results import Verdict

# k is the least that gives this many k-mers. On DNA that is 3, a codon.
KMERS = 64


def rival_tokenizer(letters: bytes | None) -> TokenizerConfig:
    """For a text of this alphabet. The vocabulary of k-mers has room for the shorter ones that end a text."""
    if not (letters and is_small(letters)):
        return TokenizerConfig(kind="unigram")
    k = next(k for k in count(1) if len(letters) ** k >= KMERS)
    return TokenizerConfig(kind="kmer", k=k, vocab_size=256 + sum(len(letters) ** size for size in range(2, k + 1)))


def kind_of(tokenizer: TokenizerConfig) -> str:
    """k-mers of another length are another kind, since most lengths suit neither the text nor the vocabulary."""
    return "source" if tokenizer.source else f"{tokenizer.k}-mer" if tokenizer.kind == "kmer" else tokenizer.kind


def has_rival(kinds: Iterable[str], letters: bytes | None) -> bool:
    return kind_of(rival_tokenizer(letters)) in kinds


def rival_of(arm: ArmConfig, vocab_size: int, letters: bytes | None) -> ArmConfig:
    """A token arm whose tokenizer has `vocab_size` tokens, with the rival's tokenizer and about as many parameters."""
    assert arm.tokenizer
    rival = rival_tokenizer(letters)
    own = {key: value for key, value in arm.tokenizer.model_dump().items() if key in KEYS[rival.kind]}
    if own.get("pretokenizer") == "none":
        del own["pretokenizer"]
    # k-mers keep their whole vocabulary, even if it is the larger: with some missing, they are spelled in bytes.
    size = rival.vocab_size if rival.kind == "kmer" else vocab_size
    tokenizer = TokenizerConfig.model_validate(own | rival.model_dump(exclude_unset=True) | {"vocab_size": size})
    # A token has a row in the embedding and one in the head, which the table of n-grams takes over.
    rows = max(1, arm.ngram_rows + 2 * (vocab_size - size))
    return arm.model_copy(update={"tokenizer": tokenizer, "ngram_rows": rows})


def bytes_contend(verdict: Verdict, names: Iterable[str]) -> bool:
    """Whether some of these arms read tokens, and the best of those is not clearly ahead of all that read bytes."""
    ranked = sorted(names, key=lambda name: verdict.arms[name].bits_per_byte)
    best = next((name for name in ranked if verdict.arms[name].reads_tokens), None)
    others = (name for name in ranked if not verdict.arms[name].reads_tokens)
    return best is not None and not all(verdict.is_ahead(best, other) for other in others)
