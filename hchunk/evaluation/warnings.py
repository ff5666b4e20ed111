"""Caveats on single models. They leave a verdict standing, unlike the causes in fairness.py and judge.py."""

from collections.abc import Iterator
from itertools import pairwise

from hchunk.config import ArmConfig
from hchunk.evaluation.fairness import PARAMETER_TOLERANCE
from hchunk.evaluation.scoring import Tally
from hchunk.model.chunkers import config_keys
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import Origin

RATE_TOLERANCE = 0.05


def about_model(model: LanguageModel) -> Iterator[str]:
    if (asked := model.arm.tokenizer) and model.bpe.vocab_size < asked.expected_size:
        yield (
            f"the vocabulary came out smaller than asked: {model.bpe.vocab_size:,} of {asked.expected_size:,} tokens. "
            "Its sample of the corpus has no more pairs to merge, or words to list."
        )
    if start := model.arm.start_from:
        cost = "an unknown number of" if start.flops is None else f"{start.flops:.3g}"
        yield f"started from {start.model}, which took {cost} FLOPs that are outside this budget."
    free = sum(table.free_parameters for table in model.embeddings)
    if free > PARAMETER_TOLERANCE * model.sizes().parameters:
        yield (
            f"{free:,} of its parameters are unused, as the text has too few n-grams to fill its table. "
            "Add higher orders to ngrams, or give every arm a smaller table."
        )


def _target(arm: ArmConfig) -> float | None:
    return arm.chunker.bytes_per_chunk if arm.chunker and arm.chunker.kind != "stride" else None


def _cure(arm: ArmConfig) -> str:
    could_control = arm.chunker and "controller" in config_keys(arm) and not arm.chunker.controller
    return "set chunker.controller=true" if could_control else "raise flops"


def collapse(arm: ArmConfig, tally: Tally) -> str | None:
    """How a router has collapsed, and the cure. Such a model is no H-Net to judge by."""
    per_stage = arm.stage_rate
    for stage, (outer, inner) in enumerate(pairwise(tally.positions) if _target(arm) else (), 1):
        if not 1 + (per_stage - 1) / 10 <= outer / inner <= 3 * per_stage:
            return (
                f"router collapsed: stage {stage} makes a chunk of every {outer / inner:.2f} positions, "
                f"for a target of {per_stage:.2f}. To mend it, {_cure(arm)}."
            )
    return None


def about_router(arm: ArmConfig, tally: Tally) -> Iterator[str]:
    target = _target(arm)
    if target and not collapse(arm, tally) and abs(tally.bytes_per_unit / target - 1) > RATE_TOLERANCE:
        yield (
            f"{tally.bytes_per_unit:.2f} bytes a chunk on this text, off its target of {target:.2f}. "
            f"If the text is like the training text, {_cure(arm)}."
        )


def about_setups(origins: dict[str, Origin]) -> Iterator[str]:
    if len({setup for origin in origins.values() for setup in origin.setups}) > 1:
        setups = (f"{name} on {' and then '.join(origin.setups)}" for name, origin in origins.items() if origin.setups)
        yield f"Training ran on unlike set-ups, so do not compare its seconds: {'; '.join(setups)}."
