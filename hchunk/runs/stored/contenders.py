"""The trained models that `bench` and `harness` set side by side, and which of some texts they trained on."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from hchunk.config import Reading
from hchunk.config.data import SCORED, Source
from hchunk.data.cache import Cache
from hchunk.data.corpus.store import read_store
from hchunk.data.corpus.windows import stored_windows
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import STUDY, Pool, by_arm_and_budget, find_pools
from hchunk.evaluation.results import top_budget
from hchunk.evaluation.scoring import Floats
from hchunk.runs.stored.models import Models, find_models
from hchunk.runs.stored.ranking import best_settings
from hchunk.runs.stored.text import search_training


@dataclass(frozen=True)
class Contenders:
    models: Models
    pools: dict[str, Pool]  # by the names in `arms`; a converted model is in none

    @property
    def arms(self) -> dict[str, list[str]]:
        """The models of each name to show: a pool's seeds, or one converted model."""
        pooled = {model for pool in self.pools.values() for model in pool.all_models}
        alone = {name: [name] for name in self.models.folders if name not in pooled}
        return {name: pool.members for name, pool in self.pools.items()} | alone


def find_contenders(names: list[str], device: torch.device) -> Contenders:
    """Pool the named models over their seeds. A study stands for the best settings that its verdict compares."""
    found = find_models(names)
    if found.pretrained:
        raise HchunkError(f"{found.pretrained[0]}: only `hchunk eval` takes a transformers model.")
    if is_study := all(Path(name, STUDY).is_file() for name in names):
        pools = find_pools(found.local)
        top = top_budget(budget for _, budget in by_arm_and_budget(pools))
        at_top = {model for pool in pools.values() if top in (None, pool.budget) for model in pool.all_models}
        folders = {model: folder for model, folder in found.local.items() if model in at_top}
        found = replace(found, local=best_settings(folders, device).folders)
    pools = find_pools(found.folders)
    arms = [pool.arm for pool in pools.values()]
    is_plain = {name: (is_study or "=" in name) and arms.count(pool.arm) == 1 for name, pool in pools.items()}
    return Contenders(found, {pool.arm if is_plain[name] else name: pool for name, pool in pools.items()})


def trained_shares(models: Models, texts: list[str]) -> tuple[Floats, dict[str, str]]:
    """Return the share of each text that the models trained on, and why any model's training text was not searched.

    The texts must be distinct, and none may be blank.
    """
    context = min(config.context for config in models.configs.values())
    with Cache.temporary() as cache, TemporaryDirectory() as folder:
        file = Path(folder, "texts.jsonl")
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        documents = read_store([Source.of(str(file), Reading(), (SCORED,))], cache).documents
        whole = stored_windows(documents, context, cache)
        found = search_training(models.local, whole, cache)
        unseen, sizes = (np.bincount(text.owners, text.sizes, len(texts)) for text in (found.text.windows, whole))
    return np.ones(len(texts)) if found.text.was_trained_on else 1 - unseen / sizes, found.lost
