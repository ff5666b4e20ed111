"""What `plan`, `prepare`, `check`, `cache`, `sweep` and `study` show in a terminal or a notebook."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING

from hchunk.report.display import View, warned
from hchunk.report.scaling_tables import ranking_table
from hchunk.report.standings import caveats, no_verdict
from hchunk.report.tables import Columns, TextTable, amount, corpus_table, millions, mixture_table, table, with_notes
from hchunk.report.views import evaluation_view
from hchunk.support.text import duration, size

if TYPE_CHECKING:
    from hchunk.data.pruning import CacheContents, CacheEntry
    from hchunk.runs.check import CheckResult
    from hchunk.runs.plan import PlanSummary, Prepared
    from hchunk.sweeps.study import StudyResult
    from hchunk.sweeps.sweep import SweepResult


def check_view(found: CheckResult) -> View:
    return [*_machine(found), list(_paths(found)), *_outcome(found)]


def _machine(found: CheckResult) -> Iterator[str]:
    hardware = found.hardware
    name = hardware.device if found.device != "cpu" else f"{hardware.processor}, {hardware.threads} threads"
    yield f"Device: {found.device} ({name}, {hardware.capability}, {size(hardware.memory)})"
    if found.unused_gpu:
        yield f"No GPU is used, because {found.unused_gpu}."
    yield "Versions: " + ", ".join(f"{key} {version or 'none'}" for key, version in found.versions.items())


def _paths(found: CheckResult) -> Iterator[list[str]]:
    yield ["path", "state", "precision", "error of the loss", "of the worst gradient"]
    for path in found.paths:
        errors = (f"{path.errors[key]:.1e}" if key in path.errors else "" for key in ("loss", "gradient"))
        yield [path.name, path.state, "" if path.state == "unavailable" else path.precision, *errors]


def _outcome(found: CheckResult) -> Iterator[str]:
    for path in found.paths:
        if path.reason:
            yield f"{path.name}: {path.reason}."
        elif path.passed_over:
            yield f"{path.name}: it works, but {path.passed_over}."
    takes = f"takes the {found.chosen} path" if found.chosen else "has no path that it may take"
    yield f"With {found.config}, train {takes}."


def plan_view(summary: PlanSummary) -> View:
    yield from no_verdict(summary.withheld)
    yield table(summary.arms)
    yield mixture_table(summary.mixture)
    splits = ", ".join(f"{name} {size(split.bytes)}" for name, split in summary.corpus.splits.items())
    yield f"Each arm spends {summary.flops:.3g} FLOPs. Corpus: {splits}."
    if summary.seconds_estimated and summary.peak_memory:
        yield f"Expect about {duration(summary.seconds_estimated)} in all, and {size(summary.peak_memory)} of memory."
    if summary.rival:
        yield f"If the H-Net is ahead or level, the run also trains {summary.rival}, the strongest stock rival."
    yield from [*(summary.notes or ()), *warned(caveats(summary))]


def prepared_view(summary: Prepared) -> View:
    yield corpus_table(summary.corpus, summary.overlap)
    yield mixture_table(summary.mixture)
    yield from [f"Corpus {summary.hash[:16]} is ready in {summary.cache}.", *warned(summary.warnings)]


MAX_SHOWN = 15


def cache_view(contents: CacheContents) -> View:
    entries = contents.entries
    if contents.removed is not None:
        yield f"Removed {_amount(contents.removed)}."
    yield f"{contents.folder} holds {_amount(entries)}."
    if in_use := [entry for entry in entries if entry.in_use]:
        yield f"Live processes use {_amount(in_use)}."
    if texts := [entry for entry in entries if entry.kind == "texts"]:
        yield f"Texts from Python are {_amount(texts)}. They may have no other copy, so pruning them takes --texts."
    rows = [
        [
            f"{entry.name[: len(entry.kind) + 9]}  {entry.source}",
            size(entry.bytes),
            "in use" if entry.in_use else f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}",
        ]
        for entry in entries[:MAX_SHOWN]
    ]
    if rest := entries[MAX_SHOWN:]:
        rows.append([f"{len(rest):,} smaller ones", size(sum(entry.bytes for entry in rest)), ""])
    yield rows and [["entry", "size", "last used"], *rows]


def _amount(entries: list[CacheEntry]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{size(sum(entry.bytes for entry in entries))} in {len(entries):,} {noun}"


def sweep_view(summary: SweepResult) -> View:
    failed = [f"Failed: {point.folder}. {point.error}" for point in summary.points if point.error is not None]
    if summary.report:
        yield from evaluation_view(summary.report)
    else:
        yield from warned(summary.warnings)
    # Settings are what a sweep is for, so their ranking is shown, though it makes a second table.
    if any(row.rank > 1 for row in summary.ranking) or not summary.report:
        yield from with_notes([ranking_table(summary.ranking, models=False)] if summary.ranking else [])
    yield from failed


def study_view(result: StudyResult) -> View:
    if (report := result.report) and report.scaling:
        yield from evaluation_view(report.replace(notes=result.notes + report.notes, warnings=result.warnings))
        return
    yield from no_verdict(result.withheld)
    columns: Columns = {"FLOPs": amount, "arm": str, "parameters": millions, "each run": duration, "runs": " ".join}
    rows = []
    for budget in result.budgets:
        for arm, seconds in budget.seconds_a_run.items():
            trials = [run.trial for run in result.runs if (run.budget, run.arm) == (budget.flops, arm)]
            rows.append([budget.flops, arm, budget.parameters[arm], seconds, trials])
    note = "Parameters are those of size 0. Each later run starts from the arm's best setting so far."
    yield from with_notes([TextTable.of("", columns, rows, note)])
    yield f"{len(result.runs)} runs, {result.jobs} at a time. Expect about {duration(result.seconds_estimated)}."
    yield from [*result.notes, *warned(caveats(result))]
