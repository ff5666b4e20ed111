"""Names a verdict's winner, or the causes for which it has none. `train`, `eval`, `sweep` and `study` all ask here.

The score of a uniform guess, which any model that has learned something beats.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from hchunk.config.data import SCORED
from hchunk.data.corpus.corpus import alphabet, is_small
from hchunk.data.corpus.table import Ints
from hchunk.data.corpus.windows import SAMPLE_BYTES, Windows
from hchunk.evaluation.fairness import (
    Entrant,
    Trials,
    about_encoding,
    about_interval,
    bytes_contend,
    has_rival,
    kind_of,
    mixes_units,
    unfair,
)
from hchunk.evaluation.results import Verdict, beats_uniform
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


# If this share of a model's loss is for doing worse than uniform on some parts of the text, those decide the gap.
TELLING_EXCESS = 0.01
# The best of this many times another arm's trials has had more care.
MORE_TRIALS = 2
MAX_NAMED = 3

Subsets = dict[str, Ints]  # for each source or group, the numbers of its windows


class Conditions(NamedTuple):
    """What a verdict depends on, beside the models and their scores."""

    split: str  # "validation", "test", or "scored" for a text that the user gave
    causes: Sequence[str] = ()  # that withhold it from every arm
    training: Sequence[Windows] = ()  # the training texts that are at hand
    # By arm and budget, if the models are the best of their settings. The verdict is then about the largest budget.
    trials: Mapping[tuple[str, float], Trials] = {}


class Judge:
    def __init__(self, scored: ScoredModels, conditions: Conditions) -> None:
        self.scored = scored
        self.split, self.given, self.training, self.trials = conditions
        self.by_budget: dict[float, list[str]] = {}
        for name, pool in sorted(scored.pools.items(), key=lambda item: item[1].budget) if self.trials else ():
            self.by_budget.setdefault(pool.budget, []).append(name)
        contests = [names for names in self.by_budget.values() if len(names) > 1]
        self.contenders = contests[-1] if contests else scored.entries
        self.caveats: list[str] = []

    def label(self, name: str) -> str:
        """A name with settings in it is too long for a sentence, where its arm's name will do."""
        pools = self.scored.pools
        arms = [pools[other].arm for other in self.contenders if other in pools]
        is_plain = name in pools and (self.trials or "=" in name) and arms.count(pools[name].arm) == 1
        return pools[name].arm if is_plain else name

    def decide_whole(self, verdict: Verdict, parts: Mapping[str, Subsets]) -> None:
        """Fill in the verdict on the whole text. `parts` has its "sources" and its "groups"."""
        windows, deciding = self.scored.windows, verdict.deciding(self.contenders)
        failed, more = failures(self.scored, np.arange(len(windows))), list[str]()
        for kind, subsets in parts.items():
            for name, excess, sentence in self._failing_parts(kind, subsets, failed):
                is_telling = name in deciding and excess >= TELLING_EXCESS * verdict.arms[name].bits_per_byte
                (more if is_telling else self.caveats).append(sentence)
        self.caveats += self._untrained([name for name in self.scored.entries if name not in deciding], failed)
        if len(self.contenders) > 1:
            more += about_interval(self.split, windows)
        causes = self._decide(verdict, np.arange(len(windows)), failed, more)
        # With one arm there is no verdict to withhold, but its score is no better for that.
        self.caveats += causes
        if not causes and self._lacks_rival(verdict, alphabet(windows)):
            self.caveats.append("Unigram, which often beats BPE, was not tried. To try it, train with rival=true.")
        for budget, names in self.by_budget.items():
            if names != self.contenders:
                self.caveats += [f"At {budget:.3g} FLOPs: {cause}" for cause in self._unfit(names)]
        self.caveats += (fault for name in self.scored.entries for fault in self._faults(name) if not self.trials)

    def decide_part(self, verdict: Verdict, which: Ints) -> None:
        """Fill in the verdict on a source or a group, whose windows are `which`."""
        self._decide(verdict, which, failures(self.scored, which), [])

    def _decide(self, verdict: Verdict, which: Ints, failed: Mapping[str, Failure], more: list[str]) -> list[str]:
        best, *others = self._ranked(verdict)
        causes = [*self._shared_causes, *self._untrained(verdict.deciding(self.contenders), failed), *more]
        if is_small(letters := alphabet(self.scored.windows.take(which))) and self._lacks_rival(verdict, letters):
            causes.append("On so small an alphabet, k-mers are the baseline to beat. Train with rival=true.")
        causes += self._unequal_care(best, others)
        verdict.withheld = causes if others else []
        is_clear = bool(others) and all(verdict.is_ahead(best, other) for other in others)
        verdict.winner = best if is_clear and not causes else None
        for pair in verdict.comparisons:
            models = [model for name in (pair.a, pair.b) for model in self.scored.models_of(name)]
            is_contest = causes and {pair.a, pair.b} <= self._contending_names
            is_unfit = self.given or is_contest or any(model in failed for model in models)
            pair.withheld = bool(is_unfit or self._pair_is_unfit(pair.a, pair.b)) or None
        return causes

    @cached_property
    def _shared_causes(self) -> list[str]:
        """Those that hold for every part of the text."""
        texts = {"training": self.training, self.split: [self.scored.windows]}
        samples = {
            split: [window for text in own for window in text.sample(SAMPLE_BYTES)] for split, own in texts.items()
        }
        arms = (entrant.arm for entrant in self._entrants(self.contenders).values())
        encoding = about_encoding(samples) if mixes_units(arms) else ()
        return [*self.given, *encoding, *self._unfit(self.contenders)]

    @cached_property
    def _contending_names(self) -> set[str]:
        return {*self.contenders, *(model for name in self.contenders for model in self.scored.models_of(name))}

    @cached_property
    def _pair_is_unfit(self) -> Callable[[str, str], bool]:
        """Remembered, since every source and group has the same pairs."""
        return cache(lambda a, b: bool(self._unfit([a, b])))

    def _unfit(self, names: Sequence[str]) -> list[str]:
        return [*(fault for name in names for fault in self._faults(name)[:1]), *unfair(self._entrants(names))]

    def _faults(self, name: str) -> list[str]:
        return [self.scored.faults[model] for model in self.scored.models_of(name) if model in self.scored.faults]

    def _entrants(self, names: Sequence[str]) -> dict[str, Entrant]:
        """Of those that hchunk trained, by their labels. The seeds of a pool were trained alike."""
        entrants, labels = {}, list(map(self.label, names))
        for name, label in zip(names, labels if len(set(labels)) == len(names) else names, strict=True):
            if entrant := self.scored.entrants.get(first := self.scored.models_of(name)[0]):
                pool = next(pool for pool in self.scored.pools.values() if first in pool.all_models)
                entrants[label] = replace(entrant, trials=self.trials.get((pool.arm, pool.budget), Trials()))
        return entrants

    def _ranked(self, verdict: Verdict) -> list[str]:
        return sorted(self.contenders, key=lambda name: verdict.arms[name].bits_per_byte)

    def _untrained(self, names: Sequence[str], failed: Mapping[str, Failure]) -> Iterator[str]:
        for name in names:
            if figures := next((failed[model] for model in self.scored.models_of(name) if model in failed), None):
                other = ", or score text like its training text" * (self.split == SCORED)
                yield f"{self.label(name)} is no better than uniform, with {figures}. Raise flops{other}."

    def _failing_parts(
        self, kind: str, parts: Subsets, failed: Mapping[str, Failure]
    ) -> Iterator[tuple[str, float, str]]:
        """Each arm that beats uniform on the whole text but not on some parts, what that costs it, and a sentence."""
        windows = self.scored.windows
        by_part = {part: failures(self.scored, which) for part, which in parts.items()}
        for name in self.scored.entries:
            models = self.scored.models_of(name)
            own = {part: found[model] for part, found in by_part.items() for model in models if model in found}
            if own and failed.keys().isdisjoint(models):
                named = "; ".join([f"{part}, with {figures}" for part, figures in own.items()][:MAX_NAMED])
                sentence = (
                    f"{self.label(name)} is no better than uniform on {len(own):,} of {len(parts):,} {kind}"
                    f"{', such as' if len(own) > MAX_NAMED else ':'} {named}. Raise flops, or train on such text."
                )
                sizes = [windows.sizes[parts[part]].sum() / windows.total_bytes for part in own]
                excess = [failure.bits_per_byte - failure.guess.bits_per_byte for failure in own.values()]
                yield name, float(np.dot(sizes, excess)), sentence

    def _lacks_rival(self, verdict: Verdict, letters: bytes | None) -> bool:
        entrants = self._entrants(self.contenders).values()
        kinds = [kind_of(entrant.arm.tokenizer) for entrant in entrants if entrant.arm.tokenizer]
        kinds += (kind for entrant in entrants for kind in entrant.trials.tokenizers)
        return bool(kinds) and bytes_contend(verdict, self.contenders) and not has_rival(kinds, letters)

    def _unequal_care(self, best: str, others: list[str]) -> Iterator[str]:
        counts = {label: entrant.trials.settings for label, entrant in self._entrants([best, *others]).items()}
        if self.trials and (most := counts.get(self.label(best), 1)) >= MORE_TRIALS * (fewest := min(counts.values())):
            other = min(counts, key=counts.__getitem__)
            yield f"{self.label(best)} is the best of {most} trials, and {other} of {fewest}. Give every arm as many."
