"""What a plan must warn of."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hchunk.config import ArmConfig, ChunkerConfig
from hchunk.config.recipes import RECIPES
from hchunk.errors import HchunkError
from hchunk.evaluation.warnings import about_aids, about_encoding, about_parameters, are_matched
from hchunk.model.chunkers import config_keys
from hchunk.model.chunkers.router import Router
from hchunk.model.folder import read_origin
from hchunk.training.arm import ArmPlan

MISMATCH_TOLERANCE = 0.25


def about_unused_keys(name: str, arm: ArmConfig) -> Iterator[str]:
    """Keys that the arm's kind of chunker ignores. A saved config holds them all, so this cannot be an error."""
    if not arm.chunker:
        return
    unused = {key: value for key, value in arm.chunker if key in Router.config_keys - config_keys(arm)}
    defaults = {title: dict(ChunkerConfig()) | recipe.chunker | recipe.rate for title, recipe in RECIPES.items()}
    given = {key: value for key, value in unused.items() if value is not None}
    # A saved config has a recipe's values, but not its name.
    if not any(given.items() <= values.items() for values in defaults.values()):
        for key in (key for key, value in given.items() if value != defaults[arm.recipe][key]):
            yield f"{name}: chunker.{key} does nothing for the {arm.chunker.kind} chunker."


def about_arms(arms: list[ArmPlan]) -> list[str]:
    """What makes the arms' comparison less fair."""
    first, corpus = arms[0], arms[0].corpus
    parameters = {arm.name: arm.model.sizes().parameters for arm in arms}
    # With equal parameters, reading more text for the same FLOPs is an arm's own merit.
    warnings = [
        f"{arm.name}: costs {ratio:.2f} times {first.name}'s FLOPs a byte, so they read different amounts of text."
        for arm in arms
        if abs((ratio := arm.flops_per_byte / first.flops_per_byte) - 1) > MISMATCH_TOLERANCE
        and not are_matched(parameters[arm.name], parameters[first.name])
    ]
    warnings += about_parameters(parameters)
    configs = {arm.name: arm.model.arm for arm in arms}
    warnings += about_aids(configs)
    if any(arm.tokenizer for arm in configs.values()):
        warnings += about_encoding("training", corpus.sample)
    warnings += about_starts(configs, corpus.train.hash)
    return warnings + [
        f"{name}: its tokenizer comes from {source}, whose training text was not searched for held-out text."
        for name, arm in configs.items()
        if (source := arm.tokenizer and arm.tokenizer.source)
    ]


def about_starts(arms: dict[str, ArmConfig], train_hash: str) -> list[str]:
    """Only an arm's own training text, whose hash is given, is searched for the scored text."""
    return [
        f"{name}: the model that it starts from had another training text, which was not searched for held-out text."
        for name, arm in arms.items()
        if arm.start_from and _training_hash(Path(arm.start_from.model)) != train_hash
    ]


def _training_hash(model: Path) -> str | None:
    with suppress(HchunkError):  # It was converted, or it is gone.
        return read_origin(model).train_hash
    return None
