"""Ranks the settings of each arm at each budget on the validation split, and picks the best.

Only the best settings go on to a verdict, so the text that decides it plays no part in choosing them.
"""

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
from hchunk.evaluation.fairness import SettingsTried, best_guess, byte_guess, kind_of, reused_text_causes
from hchunk.evaluation.intervals import Estimates, clusters, count_copies
from hchunk.evaluation.pools import HASH_DIGITS, Pool, by_arm_and_budget, find_pools, setting
from hchunk.evaluation.results import RankedSetting
from hchunk.evaluation.scored_models import validation_tally
from hchunk.evaluation.warnings import about_best_settings
from hchunk.model.storage.folder import TOKENIZER, ModelFolder
from hchunk.runs.stored.text import held_out, search_training, text_key
from hchunk.support.warnings import collecting
from hchunk.tokenizers import load_tokenizer

# Two models differ in size if their parameters outside embeddings and tables differ by this factor.
SIZE_FACTOR = 1.1


def rank(folders: dict[str, Path], device: torch.device) -> list[RankedSetting]:
    """Rank the named models' settings: by budget and arm, and best first.

    Settings whose validation texts differ are ranked apart. Raises `HchunkError` if such a text cannot be read.
    """
    contests, ranker = by_arm_and_budget(find_pools(folders)), _Ranker(folders, device)
    ranking: list[RankedSetting] = []
    for arm_and_budget in sorted(contests, key=lambda key: key[1]):
        pools = contests[arm_and_budget]
        by_text: dict[str, dict[str, Pool]] = {}
        for name, pool in pools.items():
            by_text.setdefault(ranker.windows(pool).hash, {})[name] = pool
        for same_text in by_text.values():
            ranking += ranker.ranked(same_text, among=pools.values())
    return ranking


def _confirmed_winner(pools: dict[str, Pool], scores: dict[str, float]) -> str | None:
    """Return the setting that won on the seeds that all settings have, if it alone was then given more seeds.

    Such a setting stays first. Otherwise one unlucky extra seed would hand the win to a setting that never ran it.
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
            with collecting():  # The run has given these warnings already.
                whole, _ = held_out({folder: origin}, config.context, "validation")
            self._windows[key] = search_training({pool.first: folder}, whole).text.windows
        return self._windows[key]

    def vocabulary(self, model: str) -> int | None:
        reads_tokens = self.configs[model].arm.tokenizer
        return load_tokenizer(self.folders[model] / TOKENIZER).vocab_size if reads_tokens else None

    def ranked(self, pools: dict[str, Pool], among: Collection[Pool]) -> Iterator[RankedSetting]:
        """Rank `pools`, which share a validation text. A row's `setting` has the keys that vary `among` the pools."""
        windows = {name: self.windows(pool) for name, pool in pools.items()}
        tallies = {
            model: validation_tally(ModelFolder(self.folders[model]), windows[name], self.device)
            for name, pool in pools.items()
            for model in pool.members
        }
        scores = {name: [tallies[model].bits_per_byte for model in pool.members] for name, pool in pools.items()}
        order = sorted(pools, key=lambda name: float(np.mean(scores[name])))
        if confirmed := _confirmed_winner(pools, {model: tally.bits_per_byte for model, tally in tallies.items()}):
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


@dataclass(frozen=True)
class BestSettings:
    """The best setting of each arm at each budget, and what it was chosen from."""

    folders: dict[str, Path]  # the models of the best settings
    settings: dict[str, str]  # for each model, what sets it apart within its arm
    trials: dict[tuple[str, float], SettingsTried]  # by arm and budget
    ranking: list[RankedSetting]  # only for the arms and budgets that had several settings

    def causes(self, scored: Windows) -> Iterator[str]:
        return reused_text_causes(self.ranking, scored)

    def warnings(self) -> Iterator[str]:
        return about_best_settings(self.trials, self.ranking)


def best_settings(folders: dict[str, Path], device: torch.device) -> BestSettings:
    """Pick the best settings on the validation split. Raises `HchunkError` if an arm's cannot be ranked."""
    contests = {key: list(own.values()) for key, own in by_arm_and_budget(find_pools(folders)).items()}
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
    trials = {key: _settings_tried(own, folders, is_best_size=key in best_sizes) for key, own in contests.items()}
    return BestSettings(chosen, settings, trials, ranking)


def _settings_tried(pools: list[Pool], folders: dict[str, Path], *, is_best_size: bool) -> SettingsTried:
    models = [folders[pool.first] for pool in pools]
    kinds = (kind_of(tokenizer) for model in models if (tokenizer := ModelFolder(model).config().arm.tokenizer))
    most = math.inf if is_best_size else max(ModelFolder(model).sizes().parameters for model in models)
    return SettingsTried(len(pools), most, frozenset(kinds))


def _best_sizes(ranking: list[RankedSetting], folders: dict[str, Path]) -> Iterator[tuple[str, float]]:
    """Yield each arm and budget whose best setting beat both a smaller and a larger model."""
    for key, rows in groupby(ranking, lambda row: (row.arm, row.budget)):
        sizes = (ModelFolder(folders[row.models[0]]).sizes() for row in rows)
        best, *others = (size.parameters - size.embedding_parameters for size in sizes)
        if SIZE_FACTOR * min(others) <= best <= max(others) / SIZE_FACTOR:
            yield key
