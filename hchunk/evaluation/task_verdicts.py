"""Compares arms on tasks: each metric's paired intervals, and one verdict on the mean over the tasks.

Among many tasks and metrics, some interval excludes zero by chance. So only the mean names a winner.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from hchunk.data.corpus.holdout import FEW_DOCUMENTS
from hchunk.evaluation.intervals import MAX_CLUSTERS, Estimates
from hchunk.evaluation.pools import Pool
from hchunk.evaluation.results import ArmPair, Difference
from hchunk.evaluation.scoring import Floats
from hchunk.support.results import Result, Versioned
from hchunk.tokenizers import Ids

ACCURACY, BITS = "accuracy", "bits per byte"
# One model's accuracy is taken to vary over seeds by this many times `seed_spread`, which is one point at the least.
ACCURACY_SPREAD = 2.5
NEAR_CHANCE, FEW_ITEMS = "near chance", "too few items"
_GUESS = ""  # No model has this name.


@dataclass(frozen=True)
class Items:
    """A metric that is a sum over a task's items, divided by the sum of their sizes. Each array has one per item."""

    kind: str  # ACCURACY or BITS
    values: dict[str, Floats]  # by model
    guess: Floats  # the values of a guess that ignores the question
    sizes: Floats
    labels: Ids  # Copies of an item share a label, and are resampled together.


@dataclass(frozen=True)
class Metric:
    """One metric of one task, as each model scored."""

    task: str
    name: str
    count: int  # of items
    scores: dict[str, float]  # by model
    items: Items | None  # None for a metric such as BLEU, which is no such sum


class TaskDifference(Difference, ArmPair):
    """The score of `a` minus that of `b`."""


class TaskScores(Result):
    """The arms' scores in one metric, on one task or on the mean of several. A pool's is the mean over its seeds."""

    task: str
    metric: str
    count: int  # of items
    scores: dict[str, float]
    chance: float | None = None  # the score of the best guess that ignores the question
    comparisons: list[TaskDifference]  # of each pair, if the metric has intervals
    inconclusive: str | None = None  # NEAR_CHANCE or FEW_ITEMS
    in_mean: bool = False

    def between(self, a: str, b: str) -> TaskDifference | None:
        """The score of `a` minus that of `b`, if the two were compared."""
        pair = next((pair for pair in self.comparisons if {pair.a, pair.b} == {a, b}), None)
        return pair.negated().replace(a=a, b=b) if pair and pair.a != a else pair

    @property
    def ranked(self) -> list[str]:
        """The arms of a mean, best first."""
        return sorted(self.scores, key=self.scores.__getitem__, reverse=self.metric == ACCURACY)

    @property
    def level(self) -> list[str]:
        """The arms whose interval against the best of a mean holds zero."""
        best, *others = self.ranked
        pairs = {name: self.between(best, name) for name in others}
        return [name for name, pair in pairs.items() if not (pair and pair.is_clear)]


class TaskVerdict(Versioned):
    """What `hchunk harness RUN --json` prints."""

    _main_table = "tasks"

    winner: str | None  # the arm that is clearly ahead of all others in `mean`, unless the verdict is withheld
    withheld: list[str]  # the causes for which the arms cannot be compared fairly
    mean: TaskScores | None  # None if no task is conclusive
    tasks: list[TaskScores]
    models: dict[str, list[str]]  # of each arm
    warnings: list[str]


class _Accuracies(Estimates):
    """Estimates whose allowance for seeds is in points of accuracy, whatever the score."""

    def _scale(self, name: str) -> float:
        return ACCURACY_SPREAD


def judge_tasks(
    metrics: Sequence[Metric], arms: dict[str, list[str]], pools: Mapping[str, Pool], causes: list[str]
) -> TaskVerdict:
    """Compare the `arms`, each a list of models, in every metric. Name a winner unless there are `causes` not to.

    The mean takes each task's first accuracy, unless that is inconclusive. If no task has an accuracy, it takes bits
    per byte.
    """
    rows = [_scores(metric, arms, pools) for metric in metrics]
    kind = ACCURACY if any(metric.items and metric.items.kind == ACCURACY for metric in metrics) else BITS
    firsts: dict[str, tuple[Items, TaskScores]] = {}
    for metric, row in zip(metrics, rows, strict=True):
        if metric.items and metric.items.kind == kind:
            firsts.setdefault(metric.task, (metric.items, row))
    mean = None
    if counted := [(items, row) for items, row in firsts.values() if not row.inconclusive]:
        for _, row in counted:
            row.in_mean = True
        joined = _joined([items for items, _ in counted])
        scores = {model: float(values.sum() / joined.sizes.sum()) for model, values in joined.values.items()}
        mean = _scores(Metric("mean", kind, len(joined.sizes), scores, joined), arms, pools).replace(inconclusive=None)
    withheld = causes if len(arms) > 1 else []
    winner = mean.ranked[0] if mean and mean.comparisons and not mean.level and not withheld else None
    return TaskVerdict(winner=winner, withheld=withheld, mean=mean, tasks=rows, models=arms, warnings=list(causes))


def _scores(metric: Metric, arms: dict[str, list[str]], pools: Mapping[str, Pool]) -> TaskScores:
    scores = {name: float(np.mean([metric.scores[model] for model in models])) for name, models in arms.items()}
    row = TaskScores(task=metric.task, metric=metric.name, count=metric.count, scores=scores, comparisons=[])
    if (items := metric.items) is None:
        return row
    distinct, ranks = np.unique(items.labels, return_inverse=True)
    clusters = ranks * min(len(distinct), MAX_CLUSTERS) // len(distinct)
    kind = _Accuracies if items.kind == ACCURACY else Estimates
    estimates = kind(items.values | {_GUESS: items.guess}, items.sizes, clusters, pools)  # type: ignore[arg-type]
    row.chance = estimates.value(_GUESS)
    row.comparisons = [TaskDifference(a=a, b=b, **estimates.difference(a, b)) for b, a in combinations(arms, 2)]
    # The arms' average is held against chance. The best arm's score would pick out tasks on which one arm was lucky.
    lead = float(np.mean(list(scores.values()))) - row.chance
    half_width = estimates.over_sample(dict.fromkeys(arms, 1 / len(arms)) | {_GUESS: -1}) or 0
    if len(distinct) < FEW_DOCUMENTS:
        row.inconclusive = FEW_ITEMS
    elif (lead if items.kind == ACCURACY else -lead) <= half_width + 1e-9:
        row.inconclusive = NEAR_CHANCE
    return row


def _joined(tasks: list[Items]) -> Items:
    """Join tasks into one, weighted so that its score is the plain mean of theirs."""

    def weighted(arrays: list[Floats]) -> Floats:
        return np.concatenate([array / task.sizes.sum() for array, task in zip(arrays, tasks, strict=True)])

    values = {model: weighted([task.values[model] for task in tasks]) for model in tasks[0].values}
    guess, sizes = weighted([task.guess for task in tasks]), weighted([task.sizes for task in tasks])
    return Items(tasks[0].kind, values, guess, sizes, np.concatenate([task.labels for task in tasks]))
