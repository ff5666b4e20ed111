"""Warnings about whatever makes a comparison unfair or unreliable. Each function yields its sentences."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from hchunk.config import ArmConfig
from hchunk.evaluation.scoring import Tally
from hchunk.model.chunkers import config_keys
from hchunk.model.folder import LanguageModel
from hchunk.model.origin import Origin

MANY_EPOCHS = 4
FEW_STEPS = 50
RATE_TOLERANCE = 0.05
FLOPS_TOLERANCE = 0.01
PARAMETER_TOLERANCE = 0.1

# Of a model that hchunk did not train.
UNMATCHED = (
    "its FLOPs and its training text are not matched with any other model's, and it may have been trained on the "
    "scored text"
)


def about_training(model: LanguageModel, epochs: float, steps: int) -> Iterator[str]:
    if (asked := model.arm.tokenizer) and model.bpe.vocab_size < asked.expected_size:
        yield (
            f"the vocabulary came out smaller than asked: {model.bpe.vocab_size:,} of {asked.expected_size:,} tokens. "
            "Its sample of the corpus has no more pairs to merge, or words to list."
        )
    if start := model.arm.start_from:
        cost = "an unknown number of" if start.flops is None else f"{start.flops:.3g}"
        yield (
            f"started from {start.model}, which took {cost} FLOPs that are outside this budget. "
            "Against an arm that started from nothing, that is not equal compute."
        )
    if (
        free := sum(table.free_parameters for table in model.embeddings)
    ) > PARAMETER_TOLERANCE * model.sizes().parameters:
        yield (
            f"{free:,} of its parameters are unused, as the text has too few n-grams to fill its table. "
            "Add higher orders to ngrams, or give every arm a smaller table."
        )
    if epochs > MANY_EPOCHS:
        yield f"{epochs:,.1f} epochs over a small corpus, so overfitting may decide. Add text, or lower flops."
    if steps < FEW_STEPS:
        yield f"only {steps} steps, too few to say much. Raise flops, or lower training.batch_size."


def are_matched(*parameters: int) -> bool:
    return max(parameters) <= (1 + PARAMETER_TOLERANCE) * min(parameters)


def about_parameters(counts: dict[str, int]) -> Iterator[str]:
    """A table costs no FLOPs, so equal FLOPs alone favour the arm with the larger one."""
    first = next(iter(counts), "")
    for name, count in counts.items():
        if not are_matched(count, counts[first]):
            ratio = count / counts[first]
            yield (
                f"{name}: has {ratio:.2f} times {first}'s parameters ({count:,} against {counts[first]:,}), "
                "so the arms are not matched. Change its widths, or give its table ngram_rows=match."
            )


def about_aids(arms: dict[str, ArmConfig]) -> Iterator[str]:
    """Each of these gains an arm more than its way of chunking does, so a verdict would be about them instead."""
    aids = {
        "copying (copy_orders)": [name for name, arm in arms.items() if arm.copy_orders],
        "selected n-grams (ngrams, ngram_table)": [name for name, arm in arms.items() if arm.selects_ngrams],
    }
    for aid, having in aids.items():
        if having and (lacking := [name for name in arms if name not in having]):
            yield (
                f"{', '.join(lacking)}: no {aid}, unlike {', '.join(having)}. That helps any arm, so the arms differ "
                "in more than their units. Set it for all or for none, as the run's recipe does."
            )


def about_encoding(split: str, sample: list[bytes]) -> Iterator[str]:
    valid = sum(len(window.decode(errors="ignore").encode()) for window in sample) / sum(map(len, sample))
    if valid < 0.99:
        yield (
            f"{1 - valid:.0%} of the {split} bytes are not UTF-8. A tokenizer cannot merge those, which handicaps it: "
            "convert the text to UTF-8, and leave out binary files."
        )


def about_budget(origin: Origin) -> Iterator[str]:
    if abs(origin.flops / origin.budget - 1) > FLOPS_TOLERANCE:
        yield f"spent {origin.flops / origin.budget:.1%} of its FLOP budget, because its steps are large beside it."


def about_router(arm: ArmConfig, tally: Tally) -> Iterator[str]:
    if not (arm.chunker and arm.chunker.kind != "stride" and (target := arm.chunker.bytes_per_chunk)):
        return
    could_control = "controller" in config_keys(arm) and not arm.chunker.controller
    cure = "set chunker.controller=true" if could_control else "train for more steps"
    per_stage = arm.stage_rate
    for stage, (outer, inner) in enumerate(pairwise(tally.positions), 1):
        if not 1 + (per_stage - 1) / 10 <= outer / inner <= 3 * per_stage:
            yield (
                f"the router collapsed: stage {stage} makes a chunk of every {outer / inner:.2f} positions, "
                f"for a target of {per_stage:.2f}. To mend it, {cure}."
            )
            return
    if abs(tally.bytes_per_unit / target - 1) > RATE_TOLERANCE:
        yield (
            f"{tally.bytes_per_unit:.2f} bytes a chunk on this text, off its target of {target:.2f}. "
            f"If the text is like the training text, {cure}."
        )


def about_origins(origins: dict[str, Origin], *, expect_equal_budgets: bool) -> Iterator[str]:
    """Warn of models that differ in their budget, their training text or their set-up."""
    if expect_equal_budgets and len({origin.budget for origin in origins.values()}) > 1:
        budgets = ", ".join(f"{name} {origin.budget:.3g}" for name, origin in origins.items())
        yield f"These models did not have equal FLOPs: {budgets}."
    if len({origin.train_hash for origin in origins.values()}) > 1:
        yield "These models were not trained on the same text."
    elif len({tuple(np.round(origin.data.shares or [], 9)) for origin in origins.values()}) > 1:
        yield "These models mixed their training sources by different weights."
    if len({setup for origin in origins.values() for setup in origin.setups}) > 1:
        setups = (f"{name} on {' and then '.join(origin.setups)}" for name, origin in origins.items() if origin.setups)
        yield f"Training ran on unlike set-ups, so do not compare its seconds: {'; '.join(setups)}."
