"""Names a verdict's winner, or the causes that withhold it. `train`, `eval`, `sweep` and `study` all decide here.

An arm wins if its interval against every other contender excludes zero, and no rule of fairness.py is broken.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from hchunk.data.corpus.corpus import alphabet, is_small
from hchunk.data.corpus.table import Ints
from hchunk.data.corpus.windows import SAMPLE_BYTES, Windows
from hchunk.evaluation import fairness
from hchunk.evaluation.fairness import ArmTraining, SettingsTried, Unlearned
from hchunk.evaluation.results import Verdict, beats_uniform, top_budget
from hchunk.evaluation.scored_models import ScoredModels
from hchunk.evaluation.warnings import UNIGRAM_NOT_TRIED

# A model may do worse than a uniform guess on some sources or groups. If that excess is this share of its whole loss,
# those parts could decide the comparison, so the verdict is withheld.
DECISIVE_EXCESS = 0.01

Subsets = dict[str, Ints]  # for each source or group, the numbers of its windows


class Conditions(NamedTuple):
    """What a verdict depends on, besides the models and their scores."""

    split: str  # "validation", "test", or "scored" for a text that the user gave
    causes: Sequence[str] = ()  # those that the caller has found; they withhold every comparison
    training: Sequence[Windows] = ()  # the training texts that can be read
    # By arm and budget, if the models are best settings. The verdict is then about the largest budget that arms share.
    trials: Mapping[tuple[str, float], SettingsTried] = {}


class Judge:
    """Fills in the `winner` and `withheld` of verdicts, and gathers the `warnings` that it meets on the way."""

    def __init__(self, scored: ScoredModels, conditions: Conditions) -> None:
        self.scored = scored
        self.split, self.given_causes, self.training_texts, self.trials = conditions
        self.by_budget: dict[float, list[str]] = {}
        for name, pool in sorted(scored.pools.items(), key=lambda item: item[1].budget) if self.trials else ():
            self.by_budget.setdefault(pool.budget, []).append(name)
        budget = top_budget(pool.budget for pool in scored.pools.values()) if self.trials else None
        self.contenders = scored.entries if budget is None else self.by_budget[budget]  # the names that can win
        self.warnings: list[str] = []

    def label(self, name: str) -> str:
        """Shorten a name that has settings in it to its arm's name, unless another contender has the same arm."""
        pools = self.scored.pools
        arms = [pools[other].arm for other in self.contenders if other in pools]
        is_plain = name in pools and (self.trials or "=" in name) and arms.count(pools[name].arm) == 1
        return pools[name].arm if is_plain else name

    def decide_whole(self, verdict: Verdict, parts: Mapping[str, Subsets]) -> None:
        """Fill in the verdict on the whole text. `parts` has its "sources" and its "groups"."""
        windows, deciding = self.scored.windows, verdict.deciding(self.contenders)
        unlearned, text_causes = self._unlearned(np.arange(len(windows))), list[str]()
        for kind, subsets in parts.items():
            for name, excess, sentence in self._unlearned_parts(kind, subsets, unlearned):
                is_decisive = name in deciding and excess >= DECISIVE_EXCESS * verdict.arms[name].bits_per_byte
                (text_causes if is_decisive else self.warnings).append(sentence)
        self.warnings += self._uniform_causes([name for name in self.scored.entries if name not in deciding], unlearned)
        if len(self.contenders) > 1:
            text_causes += fairness.interval_causes(self.split, windows)
        causes = self._decide(verdict, np.arange(len(windows)), unlearned, text_causes)
        # A single arm has no verdict to withhold, so this is the only place where its causes show.
        self.warnings += causes
        if not causes and self._lacks_rival(verdict, alphabet(windows)):
            self.warnings.append(UNIGRAM_NOT_TRIED)
        for budget, names in self.by_budget.items():
            if names != self.contenders:
                self.warnings += [f"At {budget:.3g} FLOPs: {cause}" for cause in self._causes_among(names)]
        if not self.trials:
            self.warnings += (cause for name in self.scored.entries for cause in self._model_causes(name))

    def decide_part(self, verdict: Verdict, which: Ints) -> None:
        """Fill in the verdict on a source or a group, whose windows are `which`."""
        self._decide(verdict, which, self._unlearned(which), [])

    def _decide(
        self, verdict: Verdict, which: Ints, unlearned: Mapping[str, Unlearned], text_causes: list[str]
    ) -> list[str]:
        """Set the winner, mark each pair that cannot be compared fairly, and return the causes."""
        best, *others = sorted(self.contenders, key=lambda name: verdict.arms[name].bits_per_byte)
        deciding = verdict.deciding(self.contenders)
        causes = [*self._shared_causes, *self._uniform_causes(deciding, unlearned), *text_causes]
        byte_values = alphabet(self.scored.windows.take(which))
        if is_small(byte_values) and self._lacks_rival(verdict, byte_values):
            causes.append(fairness.KMERS_NOT_TRIED)
        if self.trials:
            causes += fairness.tuning_causes(self.label(best), self._trainings([best, *others]))
        verdict.withheld = causes if others else []
        is_clear = bool(others) and all(verdict.is_ahead(best, other) for other in others)
        verdict.winner = best if is_clear and not causes else None
        for pair in verdict.comparisons:
            models = [model for name in (pair.a, pair.b) for model in self.scored.models_of(name)]
            shares_causes = causes and {pair.a, pair.b} <= self._contenders_and_members
            is_withheld = self.given_causes or shares_causes or any(model in unlearned for model in models)
            pair.withheld = bool(is_withheld or self._is_unfair_pair(pair.a, pair.b)) or None
        return causes

    @cached_property
    def _shared_causes(self) -> list[str]:
        """The causes that hold for the whole text and for every part of it."""
        texts = {"training": self.training_texts, self.split: [self.scored.windows]}
        samples = {
            split: [window for text in own for window in text.sample(SAMPLE_BYTES)] for split, own in texts.items()
        }
        arms = (training.arm for training in self._trainings(self.contenders).values())
        encoding = fairness.encoding_causes(samples) if fairness.mixes_units(arms) else ()
        return [*self.given_causes, *encoding, *self._causes_among(self.contenders)]

    @cached_property
    def _contenders_and_members(self) -> set[str]:
        return {*self.contenders, *(model for name in self.contenders for model in self.scored.models_of(name))}

    @cached_property
    def _is_unfair_pair(self) -> Callable[[str, str], bool]:
        """A cached test of two names, since every source and group has the same pairs."""
        return cache(lambda a, b: bool(self._causes_among([a, b])))

    def _causes_among(self, names: Sequence[str]) -> list[str]:
        """Return the causes that lie in these models or pools themselves, or in how they were trained."""
        own = (cause for name in names for cause in self._model_causes(name)[:1])
        return [*own, *fairness.training_causes(self._trainings(names))]

    def _model_causes(self, name: str) -> list[str]:
        return [self.scored.causes[model] for model in self.scored.models_of(name) if model in self.scored.causes]

    def _trainings(self, names: Sequence[str]) -> dict[str, ArmTraining]:
        """Return, by label, how each name was trained, if hchunk trained it. A pool's first model stands for all."""
        trainings, labels = {}, list(map(self.label, names))
        for name, label in zip(names, labels if len(set(labels)) == len(names) else names, strict=True):
            if training := self.scored.trainings.get(first := self.scored.models_of(name)[0]):
                pool = next(pool for pool in self.scored.pools.values() if first in pool.all_models)
                trainings[label] = replace(training, tried=self.trials.get((pool.arm, pool.budget), SettingsTried()))
        return trainings

    def _unlearned(self, which: Ints) -> dict[str, Unlearned]:
        """Find the models that do not beat a uniform guess on the windows `which`."""
        scored, found = self.scored, {}
        size, over_bytes = scored.windows.sizes[which].sum(), fairness.byte_guess(scored.windows, which)
        for model, tally in scored.tallies.items():
            guess = fairness.best_guess(over_bytes, scored.vocabularies.get(model), tally.units[which], size)
            if not beats_uniform(score := tally.bits[which].sum() / size, guess.bits_per_byte):
                found[model] = Unlearned(float(score), guess)
        return found

    def _uniform_causes(self, names: Sequence[str], unlearned: Mapping[str, Unlearned]) -> Iterator[str]:
        for name in names:
            if figures := next((unlearned[model] for model in self.scored.models_of(name) if model in unlearned), None):
                yield figures.cause(self.label(name), self.split)

    def _unlearned_parts(
        self, kind: str, parts: Subsets, on_whole: Mapping[str, Unlearned]
    ) -> Iterator[tuple[str, float, str]]:
        """Find the arms that beat a uniform guess on the whole text, but not on some of its `parts`.

        Yields an arm's name, its excess over the guess there in bits per byte of the whole text, and a sentence.
        """
        windows = self.scored.windows
        by_part = {part: self._unlearned(which) for part, which in parts.items()}
        for name in self.scored.entries:
            models = self.scored.models_of(name)
            own = {part: found[model] for part, found in by_part.items() for model in models if model in found}
            if own and on_whole.keys().isdisjoint(models):
                sentence = fairness.unlearned_parts_cause(self.label(name), own, len(parts), kind)
                sizes = [windows.sizes[parts[part]].sum() / windows.total_bytes for part in own]
                excess = [figures.bits_per_byte - figures.guess.bits_per_byte for figures in own.values()]
                yield name, float(np.dot(sizes, excess)), sentence

    def _lacks_rival(self, verdict: Verdict, byte_values: bytes | None) -> bool:
        """Return True if a byte arm is ahead or level, and the rival tokenizer for this alphabet was never tried."""
        trainings = self._trainings(self.contenders).values()
        kinds = [fairness.kind_of(training.arm.tokenizer) for training in trainings if training.arm.tokenizer]
        kinds += (kind for training in trainings for kind in training.tried.tokenizers)
        is_needed = bool(kinds) and fairness.bytes_contend(verdict, self.contenders)
        return is_needed and not fairness.has_rival(kinds, byte_values)
