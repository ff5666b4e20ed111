"""The results of `hchunk tokenizer compare` and `inspect`, and the entropy that both compute."""

from dataclasses import dataclass

import numpy as np

from hchunk.support.readable import Quoting
from hchunk.support.results import Result, Versioned
from hchunk.tokenizers import Ids

# Above this unknown rate, a few tokens stand for any amount of text, so their count means nothing.
MAX_UNKNOWN = 0.05
# With fewer uses than this for each distinct token, a text is too short to measure their frequencies.
MIN_USES = 10


class Efficiency(Result):
    """One tokenizer on one text."""

    bytes: int
    tokens: int
    bytes_per_token: float | None
    unigram_bits_per_byte: float | None  # None if the tokenizer lost some of the text
    unknown_rate: float

    @property
    def is_meaningful(self) -> bool:
        return self.tokens > 0 and self.unknown_rate <= MAX_UNKNOWN


class TextEfficiency(Efficiency):
    domain_cost: float | None  # tokens per byte, over those on the first text


class LanguageEfficiency(Efficiency):
    premium: float | None  # tokens, over those in the reference language


class ComparedTokenizer(Result):
    """One tokenizer on every text and language."""

    vocab_size: int | None  # None for an H-Net
    loses: str | None  # why decoding does not give some of these texts back
    curve: str  # the name that the sizes of one tokenizer share in the plots
    texts: dict[str, TextEfficiency]
    languages: dict[str, LanguageEfficiency]


class TokenizerComparison(Versioned):
    """What `hchunk.compare_tokenizers` returns."""

    tokenizers: dict[str, ComparedTokenizer]
    reference: str | None  # the language whose premium is 1
    warnings: list[str]

    @property
    def text_names(self) -> list[str]:
        return list(next(iter(self.tokenizers.values())).texts)

    @property
    def highest_premiums(self) -> dict[str, tuple[float, str]]:
        """Each language's highest premium, and the tokenizer that has it, from the highest premium down.

        A language that has no premium gets 0.
        """
        found: dict[str, tuple[float, str]] = {}
        for name, tokenizer in self.tokenizers.items():
            for language, text in tokenizer.languages.items():
                if language not in found or (text.premium or 0) > found[language][0]:
                    found[language] = text.premium or 0, name
        return dict(sorted(found.items(), key=lambda item: -item[1][0]))


class Similarity(Result):
    """Cosines between the embeddings of tokens and of their near copies."""

    pairs: float  # the mean over the true pairs
    random_pairs: float | None  # the mean over all other pairings of the same tokens, which are just as common
    heat_map: list[list[float]]  # of each example's plain token with each example's variant


class Usage(Result):
    """How a text uses the vocabulary."""

    bytes: int
    tokens: int
    unknown_rate: float
    unused: int
    unused_examples: list[str]
    residues: int  # unused tokens that the merges pass through on the way to a used one
    residue_examples: list[str]
    commonest: list[str]
    top_percent_share: float
    gini: float
    entropy_bits: float
    curve: list[list[int]]  # pairs of a token's rank and its count


@dataclass(frozen=True)
class NearCopies:
    """An `Inspection`'s fields for one kind of pair."""

    difference: str
    count: int
    share: float
    examples: list[list[str]]
    similarity: Similarity | None


class Inspection(Quoting, Versioned):
    """One tokenizer's vocabulary. A pair is a plain token and a variant, which has a leading space or capitals."""

    name: str
    vocab_size: int
    loses: str | None
    space_pairs: int
    space_share: float
    space_examples: list[list[str]]
    case_pairs: int
    case_share: float
    case_examples: list[list[str]]
    embeddings: dict[str, Similarity] | None  # by "space" and "case", for a token model's folder
    usage: Usage | None
    warnings: list[str]

    _quoted = ("space_examples", "case_examples", "usage")

    @property
    def near_copies(self) -> list[NearCopies]:
        cosines = self.embeddings or {}
        return [
            NearCopies(
                "a leading space", self.space_pairs, self.space_share, self.space_examples, cosines.get("space")
            ),
            NearCopies("case", self.case_pairs, self.case_share, self.case_examples, cosines.get("case")),
        ]


def unigram_bits(counts: Ids) -> float:
    """Return the bits that all the tokens take together, if each is coded by its own frequency."""
    used = counts[counts > 0]
    return float((used * np.log2(used.sum() / used)).sum())
