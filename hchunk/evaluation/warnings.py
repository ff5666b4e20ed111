"""The caveats that leave a verdict standing. The causes that withhold one are in fairness.py.

A warning is about something that the user can fix. A note only says how far a fair result carries.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from hchunk.config import ArmConfig, ChunkerConfig
from hchunk.config.recipes import RECIPES
from hchunk.data.corpus.holdout import FEW_DOCUMENTS
from hchunk.data.corpus.table import Ints
from hchunk.data.corpus.windows import Windows
from hchunk.evaluation.fairness import PARAMETER_TOLERANCE, SettingsTried, collapse, rate_remedy, target_rate
from hchunk.evaluation.intervals import count_copies
from hchunk.evaluation.pools import Pool
from hchunk.evaluation.results import RankedSetting, Scale
from hchunk.evaluation.scoring import Tally
from hchunk.model.chunkers import config_keys
from hchunk.model.chunkers.router import Router
from hchunk.model.language_model import LanguageModel, ModelSize
from hchunk.model.storage.folder import Origin

RATE_TOLERANCE = 0.05
MANY_COPIES = 0.01  # From this share of the bytes on, copies get a warning in place of a note.
# Published comparisons of H-Nets with tokenizers start above this size, and above this many tokens per parameter.
SMALL_PARAMETERS = 10_000_000
FEW_TOKENS_PER_PARAMETER = 10
MOSTLY_TABLES = 0.75

UNIGRAM_NOT_TRIED = "Unigram, which often beats BPE, was not tried. To try it, train with rival=true."


def about_unused_keys(name: str, arm: ArmConfig) -> Iterator[str]:
    """Warn of keys that the arm's chunker ignores. They cannot be errors, since a saved config holds every key."""
    if not arm.chunker:
        return
    unused = {key: value for key, value in arm.chunker if key in Router.config_keys - config_keys(arm)}
    defaults = {title: dict(ChunkerConfig()) | recipe.chunker | recipe.rate for title, recipe in RECIPES.items()}
    given = {key: value for key, value in unused.items() if value is not None}
    # A saved config has a recipe's values without its name, so the values of any recipe pass.
    if not any(given.items() <= values.items() for values in defaults.values()):
        for key in (key for key, value in given.items() if value != defaults[arm.recipe][key]):
            yield f"{name}: chunker.{key} does nothing for the {arm.chunker.kind} chunker."


def about_tokenizer_source(name: str, arm: ArmConfig) -> Iterator[str]:
    if source := arm.tokenizer and arm.tokenizer.source:
        yield f"{name}: its tokenizer comes from {source}, whose training text was not searched for held-out text."


def about_model(model: LanguageModel) -> Iterator[str]:
    """Warn of a vocabulary that came out small, of FLOPs spent before this run, and of a partly empty table."""
    if (asked := model.arm.tokenizer) and model.bpe.vocab_size < asked.expected_size:
        yield (
            f"the vocabulary came out smaller than asked: {model.bpe.vocab_size:,} of {asked.expected_size:,} tokens. "
            "Its sample of the corpus has no more pairs to merge, or words to list."
        )
    if start := model.arm.start_from:
        cost = "an unknown number of" if start.flops is None else f"{start.flops:.3g}"
        yield f"started from {start.model}, which took {cost} FLOPs that are outside this budget."
    free = sum(table.free_parameters for table in model.tables)
    if free > PARAMETER_TOLERANCE * model.sizes().parameters:
        yield (
            f"{free:,} of its parameters are unused, as the text has too few n-grams to fill its table. "
            "Add higher orders to ngrams, or give every arm a smaller table."
        )


def about_router(arm: ArmConfig, tally: Tally) -> Iterator[str]:
    """Warn of a router that misses its target rate, but has not collapsed."""
    target = target_rate(arm)
    if target and not collapse(arm, tally) and abs(tally.bytes_per_unit / target - 1) > RATE_TOLERANCE:
        yield (
            f"{tally.bytes_per_unit:.2f} bytes per chunk on this text, off its target of {target:.2f}. "
            f"If the text is like the training text, {rate_remedy(arm)}."
        )


def about_setups(origins: dict[str, Origin]) -> Iterator[str]:
    if len({setup for origin in origins.values() for setup in origin.setups}) > 1:
        setups = (f"{name} on {' and then '.join(origin.setups)}" for name, origin in origins.items() if origin.setups)
        yield f"Training ran on unlike set-ups, so do not compare its seconds: {'; '.join(setups)}."


def about_pools(pools: dict[str, Pool]) -> Iterator[str]:
    """Warn of models that look like another seed, and were not counted as one."""
    for pool in pools.values():
        for copy, first in pool.copies.items():
            yield f"{copy} has the settings and the seed of {first}, so it does not count as another seed."
    pools_of_arm = Counter(pool.arm for pool in pools.values())
    if names := [name for name, pool in pools.items() if pool.outside_run and pools_of_arm[pool.arm] > 1]:
        yield f"Not pooled over seeds, since only a run's config.yaml says how a model was trained: {', '.join(names)}."


def about_best_settings(
    tried: Mapping[tuple[str, float], SettingsTried], ranking: Sequence[RankedSetting]
) -> Iterator[str]:
    """Warn if the choice of best settings was less fair to one arm or setting than to another."""
    for budget in sorted({budget for _, budget in tried}):
        trials = {arm: own.settings for (arm, its_budget), own in tried.items() if its_budget == budget}
        if len(set(trials.values())) > 1:
            counts = ", ".join(f"{arm} {count}" for arm, count in trials.items())
            yield f"At {budget:.3g} FLOPs, the arms had unequal numbers of trials: {counts}."
    if edited := [model for row in ranking for model in row.edited or ()]:
        yield f"Settings were chosen among models that were edited after training: {', '.join(edited)}."
    for (arm, budget), rows in groupby(ranking, lambda row: (row.arm, row.budget)):
        best, *others = (len(row.seeds) for row in rows)
        if best < max(others):
            yield (
                f"At {budget:.3g} FLOPs, {arm}'s best setting had fewer seeds than another "
                f"({best} to {max(others)}), so luck may have chosen it. Give it the other seeds."
            )


def about_copies(windows: Windows) -> tuple[list[str], list[str]]:
    """Return the notes and the warnings about scored documents that are copies of others."""
    if not (copies := count_copies(windows)):
        return [], []
    total, share = (
        len(np.unique(windows.owners)),
        windows.sizes[windows.in_copies(slice(None))].sum() / windows.total_bytes,
    )
    sentence = (
        f"{copies:,} of the {total:,} scored documents {'is a copy' if copies == 1 else 'are copies'} of another, "
        f"which leaves {total - copies:,} distinct. Copies count in the scores, but are resampled together for the "
        "intervals."
    )
    if share < MANY_COPIES:
        return [sentence], []
    return [], [f"{sentence} They are {share:.0%} of the bytes: remove them to weigh each text once."]


def about_short_parts(windows: Windows, parts: Mapping[str, Mapping[str, Ints]]) -> Iterator[str]:
    """Warn of sources and groups with too few windows. `parts` has the windows of each, by kind and name."""
    for kind, subsets in parts.items():
        if short := sum(len(which) - len(windows.in_copies(which)) < FEW_DOCUMENTS for which in subsets.values()):
            yield (
                f"{short:,} of {len(subsets):,} {kind} have under {FEW_DOCUMENTS} windows, "
                "too few for a sound interval. Copies are not counted."
            )


def about_characters(pools: dict[str, Pool], sizes: Mapping[str, ModelSize]) -> Iterator[str]:
    """Say which H-Nets read characters, since a reader of the verdict would take them for byte models."""
    of_bytes = (pool for pool in pools.values() if not pool.reads_tokens)
    if arms := dict.fromkeys(pool.arm for pool in of_bytes for one in pool.all_models if sizes[one].vocab_size > 256):
        yield f"Some H-Nets read whole characters, and only rare ones byte by byte ({', '.join(arms)})."


def notes(scores: dict[str, float], scale: dict[str, Scale], xz: float) -> Iterator[str]:
    """Say why the arms' `scores` may not carry over to large models. `xz` is xz's score on the same text."""
    read = {name: arm.tokens_per_parameter for name, arm in scale.items()}
    shares = {name: arm.embedding_parameters / arm.parameters for name, arm in scale.items()}
    if scale and (most := max(arm.parameters for arm in scale.values())) < SMALL_PARAMETERS:
        yield f"With at most {most / 1e6:.2f}M parameters, these models are too small to predict large ones."
    elif undertrained := [f"{name} {tokens:.2g}" for name, tokens in read.items() if tokens < FEW_TOKENS_PER_PARAMETER]:
        yield (
            f"Some models read under {FEW_TOKENS_PER_PARAMETER} tokens per parameter ({', '.join(undertrained)}). "
            "That is too little to predict models that are trained for long, and an H-Net tends to gain late."
        )
    if tables := [f"{name} {share:.0%}" for name, share in shares.items() if share > MOSTLY_TABLES]:
        yield (
            f"Most of some models' parameters are embeddings and n-gram tables ({', '.join(tables)}), "
            "so their scores say little about chunking."
        )
    if weak := [name for name, score in scores.items() if score >= xz]:
        beaten = "every model" if len(weak) == len(scores) > 1 else ", ".join(weak)
        yield f"xz, with no training, takes {xz:.3f} bits per byte on this text. That beats {beaten}."
