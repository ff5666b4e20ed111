"""The score of a uniform guess, which any model that has learned something beats."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hchunk.data.arrays import Ints
from hchunk.data.windows import SAMPLE_BYTES, Windows, batched
from hchunk.evaluation.results import beats_uniform
from hchunk.evaluation.scored_models import ScoredModels

# A text's alphabet leaves out its rarest byte values, up to this share of it, such as a genome's few Ns.
RARE = 0.001
# A text with fewer bytes than this for each value is too short to show its alphabet.
MIN_USES = 100
MAX_NAMED = 3


class Guess(NamedTuple):
    bits_per_byte: float
    among: str

    def __str__(self) -> str:
        return f"{self.bits_per_byte:.3f} for a uniform guess among {self.among}"


def byte_guess(windows: Windows, which: Ints | slice) -> Guess:
    """A guess among the byte values that the windows `which` use. On DNA, that is 2 bits a byte."""
    batches = (np.frombuffer(b"".join(batch), np.uint8) for batch in batched(windows.take(which), SAMPLE_BYTES))
    covered = np.sort(np.sum([np.bincount(batch, minlength=256) for batch in batches], axis=0))[::-1].cumsum()
    # No model reaches the 0 bits of an alphabet of one.
    values = max(2, int(covered.searchsorted((1 - RARE) * covered[-1])) + 1)
    if values == 256 or covered[-1] < MIN_USES * values:
        return Guess(8, "all 256 byte values")
    return Guess(math.log2(values), f"the {values} byte values that the text is made of")


def best_guess(over_bytes: Guess, vocabulary: int | None, bytes_per_token: float) -> Guess:
    """The better of `over_bytes` and a guess among a model's tokens. A model that reads bytes has no `vocabulary`."""
    if vocabulary is None:
        return over_bytes
    return min(over_bytes, Guess(math.log2(vocabulary) / bytes_per_token, f"its {vocabulary:,} tokens"))


def about_uniform(scored: ScoredModels, subsets: Mapping[str, Mapping[str, Ints]]) -> Iterator[str]:
    """Warn of each model that fails to beat uniform: on the whole text, or else on some sources or groups."""
    whole = _failures(scored, np.arange(len(scored.windows)))
    for model, figures in whole.items():
        yield (
            f"{model}: is no better than uniform, with {figures}. "
            "It is barely trained, has diverged, or was trained on another kind of text."
        )
    for kind, parts in subsets.items():
        by_part = {part: _failures(scored, which) for part, which in parts.items()}
        for model in (model for model in scored.tallies if model not in whole):
            if failed := [f"{part}, with {found[model]}" for part, found in by_part.items() if model in found]:
                yield (
                    f"{model}: is no better than uniform on {len(failed):,} of {len(parts):,} {kind}"
                    f"{', such as' if len(failed) > MAX_NAMED else ':'} {'; '.join(failed[:MAX_NAMED])}."
                )


def _failures(scored: ScoredModels, which: Ints) -> dict[str, str]:
    """The models that fail to beat uniform on the windows `which`, each with its score and the guess's."""
    size, over_bytes, failures = scored.windows.sizes[which].sum(), byte_guess(scored.windows, which), {}
    for model, tally in scored.tallies.items():
        guess = best_guess(over_bytes, scored.vocabularies.get(model), size / tally.units[which].sum())
        if not beats_uniform(score := tally.bits[which].sum() / size, guess.bits_per_byte):
            failures[model] = f"{score:.3f} bits a byte against {guess}"
    return failures
