"""Ranks the settings of each arm, for each budget, on the validation split.

Only each arm's best setting is then chosen for a verdict, so that the others never meet the text that decides it.
"""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from hchunk.data.corpus.windows import Windows
from hchunk.errors import HchunkError
from hchunk.evaluation.fairness import Trials, count_copies, kind_of
from hchunk.evaluation.intervals import Estimates, clusters
from hchunk.evaluation.judge import best_guess, byte_guess
from hchunk.evaluation.pools import HASH_DIGITS, Pool, find_pools, rivals, setting
from hchunk.evaluation.results import RankedSetting
from hchunk.evaluation.scored_models import validation_tally
from hchunk.evaluation.scoring import Tally
from hchunk.model.storage.folder import TOKENIZER, ModelFolder
from hchunk.runs.stored.text import held_out, search_training, text_key
from hchunk.tokenizers import load_tokenizer

log = logging.getLogger("hchunk")


def rank(folders: dict[str, Path], device: torch.device) -> list[RankedSetting]:
    """Rank the named models' settings: by budget and arm, and best first.

    Settings whose validation texts differ are ranked apart. Raises `HchunkError` if such a text cannot be read.
    """
    contests, ranker = rivals(find_pools(folders)), _Ranker(folders, device)
    ranking: list[RankedSetting] = []
    for arm_and_budget in sorted(contests, key=lambda key: key[1]):
        pools = contests[arm_and_budget]
        by_text: dict[str, dict[str, Pool]] = {}
        for name, pool in pools.items():
            by_text.setdefault(ranker.windows(pool).hash, {})[name] = pool
        for same_text in by_text.values():
            ranking += ranker.ranked(same_text, among=pools.values())
    return ranking


def _confirmed(pools: dict[str, Pool], scores: dict[str, float]) -> str | None:
    """The setting that won on the seeds that all have, if it alone was then given more. It stays the winner.

    Otherwise one unlucky seed of its own would hand the win to a setting that never met that seed.
    """
    if not (shared := set.intersection(*(set(pool.seeds) for pool in pools.values()))):
        return None
    winner = min(pools, key=lambda name: sum(scores[pools[name].models[seed]] for seed in shared))
    return winner if [name for name, pool in pools.items() if len(pool.seeds) > len(shared)] == [winner] else None


class _Ranker:
    def __init__(self, folders: dict[str, Path], device: torch.device) -> None:
        self.folders, self.device = folders, device
        self.configs = {name: ModelFolder(folder).config() for name, folder in folders.items()}
        self.origins = {name: ModelFolder(folder).origin() for name, folder in folders.items()}
        self._windows: dict[object, Windows] = {}

    def windows(self, pool: Pool) -> Windows:
        """The pool's validation text, cut at its own context."""
        config, origin = self.configs[pool.first], self.origins[pool.first]
        key = text_key(origin), config.context
        if key not in self._windows:
            folder = self.folders[pool.first]
            whole, _ = held_out({folder: origin}, config.context, "validation", [])
            self._windows[key] = search_training({pool.first: folder}, whole).text.windows
        return self._windows[key]

    def tally(self, model: str, windows: Windows) -> Tally:
        return validation_tally(ModelFolder(self.folders[model]), windows, self.device)

    def vocabulary(self, model: str) -> int | None:
        reads_tokens = self.configs[model].arm.tokenizer
        return load_tokenizer(self.folders[model] / TOKENIZER).vocab_size if reads_tokens else None

    def ranked(self, pools: dict[str, Pool], among: Collection[Pool]) -> Iterator[RankedSetting]:
        """Rank `pools`, which share a text. A row's `setting` tells it from all the pools `among`."""
        windows = {name: self.windows(pool) for name, pool in pools.items()}
        tallies = {model: self.tally(model, windows[name]) for name, pool in pools.items() for model in pool.members}
        scores = {name: [tallies[model].bits_per_byte for model in pool.members] for name, pool in pools.items()}
        order = sorted(pools, key=lambda name: float(np.mean(scores[name])))
        if confirmed := _confirmed(pools, {model: tally.bits_per_byte for model, tally in tallies.items()}):
            order.sort(key=lambda name: name != confirmed)
        best = windows[order[0]]
        # Windows of another context cannot be paired with the best setting's.
        paired = {name: pool for name, pool in pools.items() if windows[name].context == best.context}
        bits = {model: tallies[model].bits for pool in paired.values() for model in pool.members}
        estimates = Estimates(bits, best.sizes, clusters(best), paired)
        copies, over_bytes = count_copies(best), byte_guess(best, slice(None))
        for place, name in enumerate(order, 1):
            pool = pools[name]
            rate = float(np.mean([tallies[model].bytes_per_unit for model in pool.members]))
            guess = best_guess(over_bytes, self.vocabulary(pool.first), tallies[pool.first].units, best.total_bytes)
            yield RankedSetting(
                arm=pool.arm,
                budget=pool.budget,
                rank=place,
                setting=setting(pool, among),
                bits_per_byte=float(np.mean(scores[name])),
                seed_deviation=float(np.std(scores[name], ddof=1)) if len(pool.seeds) > 1 else None,
                behind_best=estimates.difference(name, order[0]) if place > 1 and name in paired else None,
                bytes_per_unit=rate,
                seconds=float(np.mean([self.origins[model].seconds for model in pool.members])),
                seeds=pool.seeds,
                models=pool.members,
                text=best.hash[:HASH_DIGITS],
                copies=copies,
                uniform_bits_per_byte=guess.bits_per_byte,
                edited=[model for model in pool.members if ModelFolder(self.folders[model]).is_edited()] or None,
            )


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
    kinds = (kind_of(tokenizer) for model in models if (tokenizer := ModelFolder(model).config().arm.tokenizer))
    most = math.inf if is_best_size else max(ModelFolder(model).sizes().parameters for model in models)
    return Trials(len(pools), most, frozenset(kinds))


def _best_sizes(ranking: list[RankedSetting], folders: dict[str, Path]) -> Iterator[tuple[str, float]]:
    for key, rows in groupby(ranking, lambda row: (row.arm, row.budget)):
        sizes = (ModelFolder(folders[row.models[0]]).sizes() for row in rows)
        best, *others = (size.parameters - size.embedding_parameters for size in sizes)
        if SIZE_FACTOR * min(others) <= best <= max(others) / SIZE_FACTOR:
            yield key
