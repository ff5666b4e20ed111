"""Chooses each arm's best setting for each budget, so that the others never meet the text of the verdict."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch

from hchunk.comparison.ranking import rank
from hchunk.data.windows import Windows
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import find_pools, setting
from hchunk.evaluation.results import RankedSetting
from hchunk.model.folder import read_sizes

# A model counts as another size if its parameters outside embeddings and tables differ by this factor.
SIZE_FACTOR = 1.1


@dataclass(frozen=True)
class Selection:
    folders: dict[str, Path]  # the models of the best settings
    settings: dict[str, str]  # for each model, what sets it apart within its arm
    trials: dict[tuple[str, float], int]  # for each arm and budget, the number of settings
    ranking: list[RankedSetting]  # of the arms and budgets that had several
    best_sizes: set[tuple[str, float]]  # the arms and budgets whose winner beat a smaller and a larger model

    @property
    def has_common_budget(self) -> bool:
        """Whether some budget has a model of every arm."""
        arms_at_budget = Counter(budget for _, budget in self.trials)
        return len({arm for arm, _ in self.trials}) in arms_at_budget.values()

    def warnings(self, scored: Windows) -> Iterator[str]:
        """Warn of whatever makes the choice unfair to an arm, or too kind on the `scored` text."""
        for budget in sorted({budget for _, budget in self.trials}):
            trials = {arm: count for (arm, its_budget), count in self.trials.items() if its_budget == budget}
            if len(set(trials.values())) > 1:
                counts = ", ".join(f"{arm} {count}" for arm, count in trials.items())
                yield f"At {budget:.3g} FLOPs, the arms had unequal numbers of trials: {counts}."
        if any(scored.hash.startswith(row.text) for row in self.ranking):
            yield "Settings were chosen on the text that is scored here, which flatters them. Publish the test split's."
        if edited := [model for row in self.ranking for model in row.edited or ()]:
            yield f"Settings were chosen among models that were edited after training: {', '.join(edited)}."
        for (arm, budget), rows in groupby(self.ranking, lambda row: (row.arm, row.budget)):
            best, *others = (len(row.seeds) for row in rows)
            if best < max(others):
                yield (
                    f"At {budget:.3g} FLOPs, {arm}'s best setting had fewer seeds than another "
                    f"({best} to {max(others)}), so luck may have chosen it. Give it the other seeds."
                )


def select_settings(folders: dict[str, Path], device: torch.device) -> Selection:
    """Choose on the validation split. Raises `HchunkError` if the settings of some arm cannot be ranked."""
    pools = find_pools(folders).values()
    trials = Counter((pool.arm, pool.budget) for pool in pools)
    contested = [pool for pool in pools if trials[pool.arm, pool.budget] > 1]
    if outside := next((pool.first for pool in contested if pool.outside_run), None):
        raise HchunkError(
            f"{folders[outside]}: lies outside its run, so --report cannot tell another setting from another seed. "
            "Give the run's folder, or leave this model out."
        )
    try:
        ranking = rank({model: folders[model] for pool in contested for model in pool.models.values()}, device)
    except HchunkError as error:
        raise HchunkError(f"--report chooses among an arm's settings on the validation split. {error}") from error
    winners = Counter((row.arm, row.budget) for row in ranking if row.rank == 1)
    if undecided := next((arm for (arm, _), count in winners.items() if count > 1), None):
        raise HchunkError(f"--report cannot choose among the settings of {undecided}: their validation texts differ.")
    settings = {model: setting(pool, pools, ignoring="flops") for pool in pools for model in pool.members}
    best = settings.keys() - {model for row in ranking if row.rank > 1 for model in row.models}
    chosen = {name: folder for name, folder in folders.items() if name in best}
    return Selection(chosen, settings, trials, ranking, set(_best_sizes(ranking, folders)))


def _best_sizes(ranking: list[RankedSetting], folders: dict[str, Path]) -> Iterator[tuple[str, float]]:
    for key, rows in groupby(ranking, lambda row: (row.arm, row.budget)):
        sizes = (read_sizes(folders[row.models[0]]) for row in rows)
        best, *others = (size.parameters - size.embedding_parameters for size in sizes)
        if SIZE_FACTOR * min(others) <= best <= max(others) / SIZE_FACTOR:
            yield key
