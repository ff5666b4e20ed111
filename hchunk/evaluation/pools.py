"""Groups the models that differ only in their seed into pools, and names each pool."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from hchunk.config import Config
from hchunk.config.resolve import resolve
from hchunk.config.trees import MAX_BYTES, dotted
from hchunk.errors import HchunkError
from hchunk.model.storage.folder import TOKENIZER, ModelConfig, ModelFolder, Origin, json_checksum
from hchunk.support.files import read_bounded

# These keys of `training` trade time for memory, and change the weights only by rounding.
EFFORT = {"micro_batch", "activation_checkpointing"}
HASH_DIGITS = 8  # How much of a hash is shown.
STUDY = "study.json"
# The keys that tune an arm, such as sizes and rates. Pools that differ only in these are settings of one arm, and the
# best of them represents it. A difference in any other key is another method, which makes another arm.
TUNED = re.compile(
    r"((first_)?flops|context|text|shares|precision|vocabulary|width|heads|mlp_\w+|ngram_(rows|slices)|attention_window"
    r"|output_\w+|frequent_units|state_size|expansion|level_multipliers|start_from\.flops"
    r"|alphabet_size|bytes_per_position"
    r"|training\.(?!optimizer)\w+"
    r"|tokenizer\.(vocab_size|max_bytes|cut_to|transition|k)"
    r"|chunker\.(bytes_per_chunk|max_length|entropy_model\.\w+))$"
)


@dataclass(frozen=True)
class Pool:
    """The models of one arm that were trained alike but for their seed. There may be just one."""

    arm: str  # the models' folder name, followed by their method if that name is used for several
    settings: dict[str, Any]  # by dotted key: all that decides the weights, except the seed
    models: dict[int, str] = field(default_factory=dict)  # by seed
    copies: dict[str, str] = field(default_factory=dict)  # for a model that repeats a seed, the model that had it first
    outside_run: bool = False  # Only a run's config.yaml holds `training`, so a model without it is never pooled.
    steps: float = math.inf

    @property
    def budget(self) -> float:
        return float(self.settings["flops"])

    @property
    def reads_tokens(self) -> bool:
        return any(key.startswith("tokenizer.") for key in self.settings)

    @property
    def seeds(self) -> list[int]:
        return sorted(self.models)

    @property
    def members(self) -> list[str]:
        """The models, in the order of their seeds."""
        return [self.models[seed] for seed in self.seeds]

    @property
    def all_models(self) -> list[str]:
        return [*self.members, *self.copies]

    @property
    def first(self) -> str:
        """The model that the caller listed first."""
        return next(iter(self.models.values()))


def find_pools(folders: dict[str, Path]) -> dict[str, Pool]:
    """Sort named model folders into pools. A converted model is in none.

    A pool of one model has that model's name. A larger pool is named by its arm and the settings that set it apart.
    """
    pools: list[Pool] = []
    for name, folder in folders.items():
        config, arm = ModelFolder(folder).config(), folder.resolve().name
        if (origin := config.origin) is None:
            continue
        run = _run_config(folder, origin)
        settings = _settings(folder, config, origin, run)
        pool = next((pool for pool in pools if run and (pool.arm, pool.settings) == (arm, settings)), None)
        if pool is None:
            pools.append(pool := Pool(arm, settings, outside_run=run is None, steps=origin.steps))
        if (first := pool.models.setdefault(origin.seed, name)) != name:
            pool.copies[name] = first
    # A study tunes an arm's tokenizer as it does its size, so there another tokenizer makes no other arm.
    in_studies = [(folders[pool.first].resolve().parent.parent / STUDY).exists() for pool in pools]
    swept = [pool for pool, in_study in zip(pools, in_studies, strict=True) if not (in_study or pool.outside_run)]
    pools = [replace(pool, arm=_with_method(pool, swept)) if pool in swept else pool for pool in pools]
    in_runs = [pool for pool in pools if not pool.outside_run]
    return {
        f"{pool.arm} {setting(pool, in_runs)}".strip() if len(pool.models) > 1 else pool.first: pool for pool in pools
    }


def _with_method(pool: Pool, among: Collection[Pool]) -> str:
    """Return the pool's arm, followed by each choice of method in which the pools of that name differ."""
    own, others = _method(pool), [_method(other) for other in among if other.arm == pool.arm]
    varied = [key for key in own if any(other.get(key) != own[key] for other in others)]
    return " ".join([pool.arm, *(f"{key}={written(own[key])}" for key in varied)])


def _method(pool: Pool) -> dict[str, Any]:
    """Return the settings that are not tuning: of the layout only its letters, and of n-grams whether it has any."""
    method = {key: value for key, value in pool.settings.items() if not TUNED.match(key)}
    return method | {"layout": re.sub(r"\d+", "", written(method["layout"])), "ngrams": bool(method["ngrams"])}


def setting(pool: Pool, among: Collection[Pool], ignoring: str = "") -> str:
    """Write the pool's value, as KEY=VALUE, for each key that varies `among` the pools of its arm."""
    others = [other.settings for other in among if other.arm == pool.arm]
    # Tokenizers of different kinds have different keys.
    keys = dict.fromkeys(key for settings in others for key in settings if key != ignoring)
    varied = (key for key in keys if any(settings.get(key) != pool.settings.get(key) for settings in others))
    return " ".join(f"{key}={written(pool.settings.get(key))}" for key in varied)


def written(value: Any) -> str:
    """Write a config value in the short form of an override."""
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, float):
        return re.sub(r"e\+0?", "e", f"{value:g}") if float(f"{value:g}") == value else repr(value)
    return value if isinstance(value, str) else json.dumps(value)


def by_arm_and_budget(pools: dict[str, Pool]) -> dict[tuple[str, float], dict[str, Pool]]:
    """Group the pools that compete to be one arm's best setting at one budget."""
    groups: dict[tuple[str, float], dict[str, Pool]] = {}
    for name, pool in pools.items():
        groups.setdefault((pool.arm, pool.budget), {})[name] = pool
    return groups


def _settings(folder: Path, config: ModelConfig, origin: Origin, run: Config | None) -> dict[str, Any]:
    arm = config.arm
    settings = {
        "flops": origin.budget,
        "context": config.context,
        **arm.model_dump(exclude={"training"}),
        "text": origin.train_hash[:HASH_DIGITS],
        "shares": origin.data.shares and [round(share, 9) for share in origin.data.shares],
        "precision": origin.precision,
    }
    if arm.tokenizer and arm.tokenizer.source:  # The same source can hold another vocabulary later.
        settings["vocabulary"] = json_checksum((folder / TOKENIZER).read_bytes())[:HASH_DIGITS]
    if run:
        as_given = run.model_copy(update={"first_flops": None})  # `first_flops` would shorten the warm-up.
        settings["training"] = as_given.training_of(arm).model_dump(exclude=EFFORT)
        if run.first_budget < run.flops:
            settings["first_flops"] = run.first_budget
    return dict(dotted(settings))


def _run_config(folder: Path, origin: Origin) -> Config | None:
    """Return the config of the run that trained the model, or None if the model is no longer inside that run."""
    path = folder.resolve().parent / "config.yaml"
    try:
        run = _cached_config(path, read_bounded(path, MAX_BYTES)) if path.is_file() else None
    except (HchunkError, OSError):
        return None
    if run and (run.seed, run.flops) == (origin.seed, origin.budget) and folder.resolve().name in run.arms:
        return run
    return None


@lru_cache(4096)
def _cached_config(path: Path, content: bytes) -> Config:
    """Parse a config once, since a report reads it many times. `content` is in the key, so an edit is noticed."""
    return resolve(path)
