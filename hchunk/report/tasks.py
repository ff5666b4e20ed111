"""What `hchunk harness` shows for a run: the verdict in a sentence, and each task's scores side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hchunk.report.display import View, warned
from hchunk.report.table import Column, Table, amount
from hchunk.report.verdict import about_intervals, caveats, no_verdict
from hchunk.report.views import wrapped
from hchunk.support.text import counted

if TYPE_CHECKING:
    from hchunk.evaluation.task_verdicts import TaskScores, TaskVerdict


def tasks_view(verdict: TaskVerdict) -> View:
    in_mean, lines = [row for row in verdict.tasks if row.in_mean], no_verdict(verdict.withheld)
    if not lines and len(verdict.models) > 1:
        lines = [_sentence(verdict, in_mean)]
    yield from [*lines[:1], *map(wrapped, lines[1:])]
    yield from _tables(verdict, in_mean)
    yield from map(wrapped, warned(caveats(verdict)))


def _tables(verdict: TaskVerdict, in_mean: list[TaskScores]) -> list[Table]:
    """Tabulate the scores, and each arm's interval against the best. With over two arms, they need a table each."""
    arms = verdict.mean.ranked if verdict.mean else list(verdict.models)
    best, *others = arms
    has_stars = bool(others and in_mean) and len(verdict.tasks) > 1
    score_columns = [Column("items", ","), Column("chance", ".3f"), *(Column(name, _score) for name in arms)]
    gap_columns = [Column(f"{name} - {best}", str) for name in others]
    columns, records = [Column("task"), Column("metric"), *score_columns, *gap_columns], []
    for row in [*verdict.tasks, verdict.mean] if verdict.mean and len(in_mean) > 1 else verdict.tasks:
        task = f"{row.task} *" if has_stars and row.in_mean else row.task
        gaps = [_gap(row, name, best, is_withheld=bool(verdict.withheld)) for name in others]
        records.append([task, row.metric, row.count, row.chance, *(row.scores[name] for name in arms), *gaps])
    note = "Each difference is given as its 95% interval. " if others else ""
    if has_stars:
        note += "Only the mean of the rows with * names a winner: among many rows, some differ by luck. "
    if not verdict.withheld:
        covered = {pair.covers for row in verdict.tasks if not row.inconclusive for pair in row.comparisons}
        note += about_intervals(covered)
    if len(others) < 2:
        return [Table(columns, records, note=wrapped(note))]
    cut = -len(others)
    return [
        Table(columns[:cut], [record[:cut] for record in records]),
        Table(columns[:2] + gap_columns, [record[:2] + record[cut:] for record in records], note=wrapped(note)),
    ]


def _score(score: float) -> str:
    return f"{score:.4f}" if score < 100 else amount(score)


def _sentence(verdict: TaskVerdict, in_mean: list[TaskScores]) -> str:
    if (mean := verdict.mean) is None:
        if not any(row.inconclusive for row in verdict.tasks):
            return "No verdict: these tasks have no accuracy and no bits per byte, so they have no intervals."
        return "No verdict: each task that could decide is near chance, or has too few items."
    best, second, *_ = mean.ranked
    where = in_mean[0].task if len(in_mean) == 1 else f"the mean of {counted(len(in_mean), 'task')}"
    score = f"{mean.scores[best]:.4f} {mean.metric} on {where}"
    if verdict.winner:
        return f"Winner: {best}, with {score}. {second} has {mean.scores[second]:.4f}."
    return f"No clear winner: {best} is first, with {score}, but level with {', '.join(mean.level)}."


def _gap(row: TaskScores, name: str, best: str, *, is_withheld: bool) -> str | None:
    if (pair := row.between(name, best)) is None:
        return None
    if is_withheld or row.inconclusive or pair.low is None:
        return row.inconclusive or "no verdict"
    return f"{pair.low:+.3f} to {pair.high:+.3f}"
