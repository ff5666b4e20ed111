"""Chooses each arm's best setting for each budget, so that the others never meet the text of the verdict."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch

from hchunk.comparison.ranking import rank
from hchunk.data.windows import Windows
from hchunk.errors import HchunkError
from hchunk.evaluation.fairness import Trials
from hchunk.evaluation.pools import Pool, find_pools, rivals, setting
from hchunk.evaluation.results import RankedSetting
from hchunk.evaluation.rival import kind_of
from hchunk.model.folder import read_model_config, read_sizes

# A model counts as another size if its parameters outside embeddings and tables differ by this factor.
SIZE_FACTOR = 1.1


@dataclass(frozen=True)
class Selection:
    folders: dict[str, Path]  # the models of the best settings
    settings: dict[str, str]  # for each model, what sets it apart within its arm
    trials: dict[tuple[str, float], Trials]  # by arm and budget
    ranking: list[RankedSetting]  # of the arms and budgets that had several

    def causes(self, scored: Windows) -> Iterator[str]:
        """Why the `scored` text gives no verdict on these settings."""
        if any(scored.hash.startswith(row.text) for row in self.ranking):
            yield (
                "Settings were chosen on the text that is scored here, which flatters them. "
                "Run hchunk eval FOLDER --report DIR, with --data TEXT if there is no data.test."
            )

    def warnings(self) -> Iterator[str]:
        """Warn of whatever makes the choice less fair to an arm."""
        for budget in sorted({budget for _, budget in self.trials}):
            trials = {arm: own.settings for (arm, its_budget), own in self.trials.items() if its_budget == budget}
            if len(set(trials.values())) > 1:
                counts = ", ".join(f"{arm} {count}" for arm, count in trials.items())
                yield f"At {budget:.3g} FLOPs, the arms had unequal numbers of trials: {counts}."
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
    contests = {key: list(own.values()) for key, own in rivals(find_pools(folders)).items()}
    pools = [pool for own in contests.values() for pool in own]
    contested = [pool for own in contests.values() if len(own) > 1 for pool in own]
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
    best_sizes = set(_best_sizes(ranking, folders))
    trials = {key: _trials(own, folders, is_best_size=key in best_sizes) for key, own in contests.items()}
    return Selection(chosen, settings, trials, ranking)


def _trials(pools: list[Pool], folders: dict[str, Path], *, is_best_size: bool) -> Trials:
    models = [folders[pool.first] for pool in pools]
    kinds = (kind_of(tokenizer) for model in models if (tokenizer := read_model_config(model).arm.tokenizer))
    most = math.inf if is_best_size else max(read_sizes(model).parameters for model in models)
    return Trials(len(pools), most, frozenset(kinds))


def _best_sizes(ranking: list[RankedSetting], folders: dict[str, Path]) -> Iterator[tuple[str, float]]:
    for key, rows in groupby(ranking, lambda row: (row.arm, row.budget)):
        sizes = (read_sizes(folders[row.models[0]]) for row in rows)
        best, *others = (size.parameters - size.embedding_parameters for size in sizes)
        if SIZE_FACTOR * min(others) <= best <= max(others) / SIZE_FACTOR:
            yield key
