"""The rules of a fair comparison that can be checked with no scores, so that a plan checks them as a verdict does.

Each function yields the causes for which there is no verdict. A cause is whole sentences, and names what mends it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hchunk.config import ArmConfig, DataConfig
from hchunk.config.data import SCORED
from hchunk.data.groups import FEW_DOCUMENTS
from hchunk.data.windows import Windows
from hchunk.evaluation.copies import about_repeats
from hchunk.evaluation.intervals import clusters
from hchunk.model.private_paths import HIDDEN
from hchunk.text import invalid_bytes

MANY_EPOCHS = 4
FEW_STEPS = 50
FLOPS_TOLERANCE = 0.01
PARAMETER_TOLERANCE = 0.1
MOST_INVALID = 0.01


class Trials(NamedTuple):
    """The settings that a model was chosen from."""

    settings: int = 1
    most_parameters: float = 0  # infinite if a smaller and a larger model both did worse
    tokenizers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Entrant:
    """How an arm was trained, or will be."""

    arm: ArmConfig
    parameters: int
    budget: float
    flops: float
    steps: int
    epochs: float
    context: int
    train_hash: str
    data: DataConfig
    trials: Trials = Trials()  # noqa: RUF009 (It is immutable.)


def unfair(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    if entrants:
        for rule in (_enough_training, _same_text, _same_compute, _same_parameters, _same_aids):
            yield from rule(entrants)


def mixes_units(arms: Iterable[ArmConfig]) -> bool:
    """Whether some arms read tokens and others bytes."""
    return len({not arm.tokenizer for arm in arms}) > 1


def about_encoding(samples: Mapping[str, list[bytes]]) -> Iterator[str]:
    """`samples` are by split. A tokenizer cannot merge bytes that are not UTF-8, and a byte model loses nothing."""
    for split, sample in samples.items():
        invalid = sum(map(invalid_bytes, sample))
        if invalid > MOST_INVALID * (size := sum(map(len, sample))):
            key = "--encoding" if split == SCORED else "data.encoding"
            yield f"{invalid / size:.0%} of the {split} bytes are not UTF-8, which handicaps a tokenizer. Set {key}."
            return


def about_interval(split: str, windows: Windows) -> Iterator[str]:
    """Why the text gives no interval to rely on."""
    yield from about_repeats(windows)
    if (count := clusters(windows).max() + 1) < FEW_DOCUMENTS:
        yield (
            f"The {split} text is too short for a reliable interval: it has {count} of {FEW_DOCUMENTS} windows, "
            f"not counting copies. Give more as {'--data' if split == SCORED else f'data.{split}'}."
        )


def _enough_training(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    name = max(entrants, key=lambda name: entrants[name].epochs)
    if (epochs := entrants[name].epochs) > MANY_EPOCHS:
        yield f"{name} trains for {epochs:,.1f} epochs, so overfitting may decide. Lower flops, or add text."
    name = min(entrants, key=lambda name: entrants[name].steps)
    if (steps := entrants[name].steps) < FEW_STEPS:
        yield f"{name} takes only {steps} steps, and needs {FEW_STEPS}. Raise flops, or lower training.batch_size."


def _same_text(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    if len({entrant.train_hash for entrant in entrants.values()}) > 1:
        yield "These models were not trained on the same text. Give them the same data.train."
    elif len({tuple(round(share, 9) for share in entrant.data.shares or ()) for entrant in entrants.values()}) > 1:
        yield "These models mixed their training sources by different weights. Give them the same."
    if len({entrant.context for entrant in entrants.values()}) > 1:
        yield "These models trained on windows of different sizes. Give them the same context."


def _same_compute(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    if len(budgets := sorted({entrant.budget for entrant in entrants.values()})) > 1:
        yield (
            f"These models did not have equal FLOPs, but from {budgets[0]:.3g} to {budgets[-1]:.3g}. "
            "Give them the same flops, or compare each budget with --report DIR."
        )
    name = max(entrants, key=lambda name: abs(entrants[name].flops / entrants[name].budget - 1))
    if abs((spent := entrants[name].flops / entrants[name].budget) - 1) > FLOPS_TOLERANCE:
        yield f"{name} spent {spent:.1%} of its FLOP budget, because its steps are large beside it. Raise flops."
    starts = {name: start.flops if (start := entrant.arm.start_from) else 0 for name, entrant in entrants.items()}
    models = {start and start.model for start in (entrant.arm.start_from for entrant in entrants.values())}
    known = [flops for flops in starts.values() if flops is not None]
    # Outside its run, a model does not say which one it started from.
    may_differ = len(models) > 1 or (HIDDEN in models and len(entrants) > 1)
    if may_differ and (len(known) < len(starts) or max(known) > (1 + 2 * FLOPS_TOLERANCE) * min(known)):
        name = max(starts, key=lambda name: float("inf") if starts[name] is None else starts[name] or 0)
        yield f"{name} has a head start, so the compute is not equal. Give all arms a like start_from, or none."


def are_matched(*parameters: float) -> bool:
    return max(parameters) <= (1 + PARAMETER_TOLERANCE) * min(parameters)


def _same_parameters(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    """A table costs no FLOPs, so equal FLOPs alone favour the larger one. An arm that was tried larger is not short."""
    offered = {name: max(entrant.parameters, entrant.trials.most_parameters) for name, entrant in entrants.items()}
    large, small = max(entrants, key=lambda name: entrants[name].parameters), min(offered, key=offered.__getitem__)
    most, fewest = entrants[large].parameters, entrants[small].parameters
    if most > offered[small] and not are_matched(most, offered[small]):
        yield (
            f"{large} has {most / fewest:.2f} times {small}'s parameters, so the arms are not matched. "
            "Set ngram_rows=match, or change the widths."
        )


def _same_aids(entrants: Mapping[str, Entrant]) -> Iterator[str]:
    """Each of these gains an arm more than its units do. Between arms of one kind, it may be what is compared."""
    aids = {
        "copying": ("copy_orders", [name for name, entrant in entrants.items() if entrant.arm.copy_orders]),
        "selected n-grams": ("ngram_table", [name for name, entrant in entrants.items() if entrant.arm.selects_ngrams]),
    }
    for aid, (key, having) in aids.items() if mixes_units(entrant.arm for entrant in entrants.values()) else ():
        # Beside arms of both kinds that have it, one that lacks it is a control.
        if having and not mixes_units(entrants[name].arm for name in having):
            yield f"Only {', '.join(having)} has {aid}, which helps any arm. Set {key} for all arms, or for none."
