"""Ranks the settings of each arm, for each budget, on the validation split."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import torch

from hchunk.data.windows import Windows
from hchunk.evaluation.cached_scores import cached_scores
from hchunk.evaluation.copies import count_copies
from hchunk.evaluation.intervals import Estimates, clusters
from hchunk.evaluation.pools import HASH_DIGITS, Pool, find_pools, rivals, setting
from hchunk.evaluation.results import RankedSetting
from hchunk.evaluation.scoring import Tally, tally
from hchunk.evaluation.uniform import best_guess, byte_guess
from hchunk.model.checksums import TOKENIZER
from hchunk.model.folder import is_edited, load_model, read_model_config, read_origin
from hchunk.runs.stored_text import held_out, search_training, text_key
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
        self.configs = {name: read_model_config(folder) for name, folder in folders.items()}
        self.origins = {name: read_origin(folder) for name, folder in folders.items()}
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
        if cached := cached_scores(self.folders[model], windows):
            return cached
        log.info("Scoring %s on the validation split", model)
        return tally(load_model(self.folders[model], self.device), windows)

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
                edited=[model for model in pool.members if is_edited(self.folders[model], self.configs[model])] or None,
            )
