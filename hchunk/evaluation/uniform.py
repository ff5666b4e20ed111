"""The score of a uniform guess, which any model that has learned something beats."""

import math
from typing import NamedTuple

from hchunk.data.alphabet import alphabet
from hchunk.data.arrays import Ints
from hchunk.data.windows import Windows
from hchunk.evaluation.results import beats_uniform
from hchunk.evaluation.scored_models import ScoredModels

LEAST_CHARGED = 0.9  # of a text's tokens


class Guess(NamedTuple):
    bits_per_byte: float
    among: str

    def __str__(self) -> str:
        return f"{self.bits_per_byte:.3f} for a uniform guess among {self.among}"


class Failure(NamedTuple):
    """A model's score, and the guess that it does not beat."""

    bits_per_byte: float
    guess: Guess

    def __str__(self) -> str:
        return f"{self.bits_per_byte:.3f} bits per byte against {self.guess}"


def byte_guess(windows: Windows, which: Ints | slice) -> Guess:
    """A guess among the byte values that the windows `which` use. On DNA, that is 2 bits a byte."""
    if (values := len(alphabet(windows.take(which)) or range(256))) == 256:
        return Guess(8, "all 256 byte values")
    return Guess(math.log2(values), f"the {values} byte values")


def best_guess(over_bytes: Guess, vocabulary: int | None, tokens: Ints, size: int) -> Guess:
    """The better of `over_bytes` and a guess among a model's tokens. A model that reads bytes has no `vocabulary`.

    `tokens` has the number in each window of a text of `size` bytes. Many tokens can cover a window's end, so the last
    is not charged for, unless the windows are very short.
    """
    if vocabulary is None:
        return over_bytes
    charged = max(tokens.sum() - len(tokens), LEAST_CHARGED * tokens.sum())
    return min(over_bytes, Guess(float(math.log2(vocabulary) * charged / size), f"its {vocabulary:,} tokens"))


def failures(scored: ScoredModels, which: Ints) -> dict[str, Failure]:
    """The models that fail to beat uniform on the windows `which`."""
    size, over_bytes, failed = scored.windows.sizes[which].sum(), byte_guess(scored.windows, which), {}
    for model, tally in scored.tallies.items():
        guess = best_guess(over_bytes, scored.vocabularies.get(model), tally.units[which], size)
        if not beats_uniform(score := tally.bits[which].sum() / size, guess.bits_per_byte):
            failed[model] = Failure(float(score), guess)
    return failed
