"""A study's rounds: sizes, then tuning, then seeds. Each is a sweep over all budgets, and ranks on validation."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from hchunk.comparison.ranking import rank
from hchunk.config.loading import Template
from hchunk.model.folder import is_model
from hchunk.sweeps.design import MAX_EXTENSIONS, SEEDS, SIZES, TUNING, Arm, Change, dial_at
from hchunk.sweeps.grid import Choice
from hchunk.sweeps.points import Point

log = logging.getLogger("hchunk")

Train = Callable[[list[Choice]], list[Point]]


@dataclass
class _Search:
    """One budget's. Every trial is a run of all arms, so that they get the same number."""

    template: Template
    budget: float
    letters: bytes | None  # the corpus's alphabet
    trials: list[Point] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # by the label of its run

    def best(self) -> dict[str, Point]:
        """For each arm, the trial in which it did best. It is empty if all of some arm's trials failed."""
        trials = {f"{trial.folder.name}/{arm}": (trial, arm) for trial in self.trials for arm in trial.config.arms}
        folders = {name: trial.folder / arm for name, (trial, arm) in trials.items() if is_model(trial.folder / arm)}
        best = {row.arm: trials[row.models[0]][0] for row in rank(folders, torch.device("cpu")) if row.rank == 1}
        arms = self.template.tree["arms"]
        return {arm: best[arm] for arm in arms} if best.keys() == arms.keys() else {}

    def first_sizes(self) -> Iterator[Choice]:
        return self._of_sizes({dial_at(self.template, self.budget).size + step for step in SIZES})

    def further_sizes(self) -> Iterator[Choice]:
        """The sizes that an arm's best lacks as a neighbour."""
        best = {self.sizes[str(trial.choice)] for trial in self.best().values()}
        return self._of_sizes({size + step for size in best for step in SIZES} - set(self.sizes.values()))

    def changes(self, trials: dict[str, Change]) -> Iterator[Choice]:
        if best := self.best():
            for label, change in trials.items():
                arms = {arm: change(at.config.arms[arm], at.config, self.letters) for arm, at in best.items()}
                yield self._of_arms(arms, label)

    def seeds(self) -> Iterator[Choice]:
        if best := self.best():
            arms = {arm: trial.config.arms[arm].model_dump() for arm, trial in best.items()}
            for number in range(1, SEEDS):
                yield self._of_arms(arms, "trial=best", f"seed={(self.trials[0].config.seed + number) % 2**32}")

    def _of_sizes(self, sizes: set[int]) -> Iterator[Choice]:
        for size in sorted(sizes.intersection(dial_at(self.template, self.budget).steps)):
            choice = Choice([f"flops={self.budget}", f"size={size}"], [f"flops={self.budget:g}", f"size={size:+d}"])
            self.sizes[str(choice)] = size
            yield choice

    def _of_arms(self, arms: dict[str, Arm], label: str, *overrides: str) -> Choice:
        given = [f"flops={self.budget}", f"arms={json.dumps(arms, ensure_ascii=False)}", *overrides]
        return Choice(given, [f"flops={self.budget:g}", label, *overrides])


def search(template: Template, budgets: list[float], train: Train, letters: bytes | None = None) -> None:
    """Each choice follows from the scores in the folder, so a repeated search makes the same ones."""
    # The longest runs start first, and the short ones fill the gaps.
    searches = {budget: _Search(template, budget, letters) for budget in sorted(budgets, reverse=True)}

    def run(title: str, choose: Callable[[_Search], Iterator[Choice]]) -> None:
        if choices := [choice for search in searches.values() for choice in choose(search)]:
            log.info("Trying %s, in %d runs", title, len(choices))
            for point in train(choices):
                searches[point.config.flops].trials.append(point)

    run("three sizes", _Search.first_sizes)
    for _ in range(MAX_EXTENSIONS):
        run("another size, where the best was at the edge", _Search.further_sizes)
    for tuning in TUNING:
        run(tuning.title, partial(_Search.changes, trials=tuning.trials))
    run("the winners with more seeds", _Search.seeds)
