"""Reads the samples that lm-evaluation-harness logs for a task into each model's value on each item.

A `task` is one of the harness's, and a sample is its record of one item under one filter of the answers.
"""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from statistics import fmean, mode
from typing import Any

import numpy as np

from hchunk.data.corpus.corpus import alphabet
from hchunk.evaluation.task_verdicts import ACCURACY, BITS, Items, Metric
from hchunk.support.text import encoded

Sample = dict[str, Any]

UNLIKELY = -100.0  # the log probability that a guess gives to the choices that it does not take


def item_text(task: Any, sample: Sample) -> str:
    """Return an item's own text, with no few-shot examples: its question, and its choices or its answer."""
    document = sample["doc"]
    answers = list(task.doc_to_choice(document)) if task.OUTPUT_TYPE == "multiple_choice" else []
    # Where the choices are contexts, as in WinoGrande, the target is their shared ending.
    if not answers or getattr(task, "multiple_input", False):
        answers.append(sample["target"])
    return " ".join(map(str, [task.doc_to_text(document), *answers])).strip() or "(blank)"


def task_metrics(name: str, task: Any, samples: Mapping[str, list[Sample]], labels: list[int]) -> Iterator[Metric]:
    """Yield each metric of a task. `samples` has the same items for each model, and `labels` tells copies of one."""
    first = next(iter(samples.values()))
    for metric, how in dict.fromkeys((metric, sample["filter"]) for sample in first for metric in sample["metrics"]):
        rows = [number for number, sample in enumerate(first) if sample["filter"] == how]
        values = {model: [own[row][metric] for row in rows if metric in own[row]] for model, own in samples.items()}
        aggregate, items = task.aggregation().get(metric, fmean), None
        kind = _kind(aggregate.__name__, values, len(rows), higher_is_better=task.higher_is_better().get(metric))
        shown, which = [first[row] for row in rows], np.array(labels)[rows]
        if kind == ACCURACY:
            hits = {model: np.array(own, float) for model, own in values.items()}
            items = Items(kind, hits, _best_guess(task, metric, shown), np.ones(len(rows)), which)
        elif kind == BITS:  # Each value is a log probability and a length in bytes.
            bits = {model: np.array(own)[:, 0] / -math.log(2) for model, own in values.items()}
            sizes = np.array([sample[metric][1] for sample in shown], float)
            byte_values = alphabet([encoded(str(sample["target"])) for sample in shown]) or range(256)
            items = Items(kind, bits, sizes * math.log2(len(byte_values)), sizes, which)
        scores = {model: float(aggregate(own)) if own else math.nan for model, own in values.items()}
        yield Metric(name, metric if how == "none" else f"{metric},{how}", len(rows), scores, items)


def _kind(
    aggregation: str, values: Mapping[str, list[Any]], count: int, *, higher_is_better: bool | None
) -> str | None:
    """An accuracy is any mean of values from 0 to 1 in which higher is better. Every item must have a value."""
    if any(len(own) < count for own in values.values()):
        return None
    if aggregation == "bits_per_byte":
        return BITS
    are_shares = all(isinstance(value, Real | np.bool_) and 0 <= value <= 1 for own in values.values() for value in own)  # type: ignore[operator]
    return ACCURACY if aggregation in ("mean", "fmean") and higher_is_better and are_shares else None


def _best_guess(task: Any, metric: str, samples: list[Sample]) -> Any:
    """Return each item's accuracy for the best constant answer, such as always "yes", or always the second choice."""
    if task.OUTPUT_TYPE != "multiple_choice":
        targets = [str(sample["target"]) for sample in samples]
        commonest = mode(targets)
        return np.array([target == commonest for target in targets], float)

    def guessing(choice: int, sample: Sample) -> float:
        count = len(sample["arguments"])
        answers = [(0.0 if other == choice % count else UNLIKELY, other == choice % count) for other in range(count)]
        return float(task.process_results(sample["doc"], answers).get(metric, 0))

    most = max(len(sample["arguments"]) for sample in samples)
    return np.array(max(([guessing(choice, sample) for sample in samples] for choice in range(most)), key=sum))
