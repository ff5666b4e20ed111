"""Finds the models that differ only in their seed, and names each such pool."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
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

# Keys of `training` that change the result only by rounding.
EFFORT = {"micro_batch", "activation_checkpointing"}
HASH_DIGITS = 8  # How much of a hash is shown.
STUDY = "study.json"
# The settings that are sizes and rates, or are no choice of method. Of an arm's settings
# that differ only in these, the best stands for all. Any other difference makes another arm.
TUNED = re.compile(
    r"(flops|context|text|shares|precision|vocabulary|width|heads|mlp_\w+|ngram_(rows|slices)|attention_window"
    r"|state_size|expansion|level_multipliers|start_from\.flops|training\.(?!optimizer)\w+"
    r"|tokenizer\.(vocab_size|max_bytes|cut_to|transition|k)"
    r"|chunker\.(bytes_per_chunk|max_length|entropy_model\.\w+))$"
)


@dataclass(frozen=True)
class Pool:
    """The models of one arm that were trained alike but for their seed. There may be just one."""

    arm: str  # its folder's name, and its method if the models under that name have several
    settings: dict[str, Any]  # by dotted key, all but the seed that decides the weights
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
        """The model that was named first."""
        return next(iter(self.models.values()))


def find_pools(folders: dict[str, Path]) -> dict[str, Pool]:
    """Sort named model folders into pools. A converted model is in none.

    A pool of one takes its model's name. A larger one takes its arm's name, and the settings that set it apart.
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
    # A study chooses an arm's tokenizer as it chooses its size.
    tuned = [(folders[pool.first].resolve().parent.parent / STUDY).exists() for pool in pools]
    swept = [pool for pool, in_study in zip(pools, tuned, strict=True) if not (in_study or pool.outside_run)]
    pools = [replace(pool, arm=_with_method(pool, swept)) if pool in swept else pool for pool in pools]
    in_runs = [pool for pool in pools if not pool.outside_run]
    return {
        f"{pool.arm} {setting(pool, in_runs)}".strip() if len(pool.models) > 1 else pool.first: pool for pool in pools
    }


def _with_method(pool: Pool, among: Collection[Pool]) -> str:
    """The pool's arm, with each choice of method in which the pools of that name differ."""
    own, others = _method(pool), [_method(other) for other in among if other.arm == pool.arm]
    varied = [key for key in own if any(other.get(key) != own[key] for other in others)]
    return " ".join([pool.arm, *(f"{key}={written(own[key])}" for key in varied)])


def _method(pool: Pool) -> dict[str, Any]:
    """A layout's counts and the orders of n-grams are sizes too, but its letters and having a table are not."""
    method = {key: value for key, value in pool.settings.items() if not TUNED.match(key)}
    return method | {"layout": re.sub(r"\d+", "", written(method["layout"])), "ngrams": bool(method["ngrams"])}


def setting(pool: Pool, among: Collection[Pool], ignoring: str = "") -> str:
    """The pool's settings, as KEY=VALUE, for each key that varies `among` the pools of its arm."""
    others = [other.settings for other in among if other.arm == pool.arm]
    # Tokenizers of different kinds have different keys.
    keys = dict.fromkeys(key for settings in others for key in settings if key != ignoring)
    varied = (key for key in keys if any(settings.get(key) != pool.settings.get(key) for settings in others))
    return " ".join(f"{key}={written(pool.settings.get(key))}" for key in varied)


def written(value: Any) -> str:
    """A config value in the short form that an override would give it."""
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, float):
        return re.sub(r"e\+0?", "e", f"{value:g}") if float(f"{value:g}") == value else repr(value)
    return value if isinstance(value, str) else json.dumps(value)


def rivals(pools: dict[str, Pool]) -> dict[tuple[str, float], dict[str, Pool]]:
    """For each arm and budget, the pools that compete to be its best setting."""
    found: dict[tuple[str, float], dict[str, Pool]] = {}
    for name, pool in pools.items():
        found.setdefault((pool.arm, pool.budget), {})[name] = pool
    return found


def about_pools(pools: dict[str, Pool]) -> Iterator[str]:
    """Warn of models that look like another seed, and were not counted as one."""
    for pool in pools.values():
        for copy, first in pool.copies.items():
            yield f"{copy} has the settings and the seed of {first}, so it does not count as another seed."
    pools_of_arm = Counter(pool.arm for pool in pools.values())
    if names := [name for name, pool in pools.items() if pool.outside_run and pools_of_arm[pool.arm] > 1]:
        yield f"Not pooled over seeds, since only a run's config.yaml says how a model was trained: {', '.join(names)}."


def about_choosing(pools: dict[str, Pool]) -> Iterator[str]:
    """Why the test split gives no verdict on several settings of one arm."""
    if arms := dict.fromkeys(arm for (arm, _), settings in rivals(pools).items() if len(settings) > 1):
        yield (
            f"This is the test split, and several settings of {', '.join(arms)} have one budget. "
            "The best of many test scores is too good: add --report DIR, which chooses on the validation split."
        )


def _settings(folder: Path, config: ModelConfig, origin: Origin, run: Config | None) -> dict[str, Any]:
    arm = config.arm
    settings = {
        "flops": origin.budget,
        "context": config.context,
        **arm.model_dump(exclude={"training"}),
        "text": origin.train_hash[:HASH_DIGITS],
        "shares": origin.data.shares and [round(share, 9) for share in origin.data.shares],
        "precision": "bfloat16" if any("bfloat16" in setup for setup in origin.setups) else "float32",
    }
    if arm.tokenizer and arm.tokenizer.source:  # What a source holds can change.
        settings["vocabulary"] = json_checksum((folder / TOKENIZER).read_bytes())[:HASH_DIGITS]
    if run:
        settings["training"] = run.training_of(arm).model_dump(exclude=EFFORT)
    return dict(dotted(settings))


def _run_config(folder: Path, origin: Origin) -> Config | None:
    """The config of the run that trained the model in `folder`. It is None if the model has left that run."""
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
    """YAML is slow, and a report reads each config many times. `content` is in the key, so that an edit is seen."""
    return resolve(path)
