"""What each command shows in a terminal, and its result in a notebook. See also `models` and `tokenizers`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING

from hchunk.data.cache import holds_texts
from hchunk.report.breakdowns import breakdowns, loss_tables, mixture_table
from hchunk.report.display import View, warned
from hchunk.report.scaling import answer, at_top_budget, ladder_table, ranking_table
from hchunk.report.table import Column, Table, amount
from hchunk.report.verdict import (
    ARM,
    ARM_FIELDS,
    FLOPS,
    PARAMETERS,
    by_pool,
    caveats,
    no_verdict,
    opening,
    renamed,
    standings,
    worse_first,
)
from hchunk.support.text import counted, duration, size

if TYPE_CHECKING:
    from hchunk.bench.benchmark import Benchmark
    from hchunk.bench.serving import Serving, ServingFigures
    from hchunk.data.pruning import CacheContents, CacheEntry
    from hchunk.evaluation.result_files import Evaluation
    from hchunk.evaluation.results import Verdicts
    from hchunk.runs.check import CheckResult
    from hchunk.runs.plan import PlanSummary, Prepared
    from hchunk.sweeps.study import StudyResult
    from hchunk.sweeps.sweep import SweepResult

SCREEN_WIDTH = 100
MAX_WARNINGS = 5
MAX_CACHE_ENTRIES = 15


def results_view(results: Verdicts) -> View:
    pooled = by_pool(results)
    pooled = worse_first(renamed(pooled, {name: arm.label or name for name, arm in pooled.arms.items()}))
    text = f"the {results['split']} split" if "split" in results else "the given text"
    return _verdict_view(pooled, opening(pooled), standings(pooled, text))


def evaluation_view(results: Evaluation) -> View:
    if not (scaling := results.scaling):
        return results_view(results)
    pooled = worse_first(at_top_budget(by_pool(results), scaling))
    return _verdict_view(pooled, answer(results, scaling), ladder_table(results, scaling))


def _verdict_view(results: Verdicts, lines: list[str], main: Table) -> View:
    """Show the answer, the main table, any tables by source, group or `--by`, and the notes and warnings."""
    yield from [*lines[:1], *map(wrapped, lines[1:])]  # People quote the first line, so it is never broken.
    for table in (main, *breakdowns(results), *loss_tables(results)):
        yield _narrowed(table)._replace(note=wrapped(table.note))
    warnings = list(warned(caveats(results)))
    if len(warnings) > MAX_WARNINGS + 1:
        warnings[MAX_WARNINGS:] = [f"The JSON has {len(warnings) - MAX_WARNINGS:,} more warnings."]
    yield from map(wrapped, [*results.notes, *warnings])


def _narrowed(table: Table) -> Table:
    """While the table is wider than the screen, drop the columns that the verdict does not rest on."""
    for heading in ("reads", "seconds", "parameters"):
        if table.rows and len(table.text().partition("\n")[0]) > SCREEN_WIDTH:
            table = table.without(heading)
    return table


def wrapped(paragraph: str) -> str:
    return textwrap.fill(paragraph, SCREEN_WIDTH, break_long_words=False, break_on_hyphens=False)


def sweep_view(summary: SweepResult) -> View:
    yield from evaluation_view(summary.report) if summary.report else warned(summary.warnings)
    # A sweep exists to compare settings, so their ranking is shown even where it makes a second table.
    if any(row.rank > 1 for row in summary.ranking) or not summary.report:
        yield ranking_table(summary.ranking).without("model")
    yield from (f"Failed: {point.folder}. {point.error}" for point in summary.points if point.error is not None)


def study_view(result: StudyResult) -> View:
    """Show a finished study's answer, or else the runs that are planned."""
    if (report := result.report) and report.scaling:
        yield from evaluation_view(report.replace(notes=result.notes + report.notes, warnings=result.warnings))
        return
    yield from no_verdict(result.withheld)
    records = []
    for budget in result.budgets:
        for arm, seconds in budget.seconds_a_run.items():
            trials = [run.trial for run in result.runs if (run.budget, run.arm) == (budget.flops, arm)]
            records.append([budget.flops, arm, budget.parameters[arm], seconds, " ".join(trials)])
    note = "Parameters are those of size 0. Each later run starts from the arm's best setting so far."
    yield Table([FLOPS, ARM, PARAMETERS, Column("each run", duration), Column("runs")], records, note=note)
    yield f"{len(result.runs)} runs, {result.jobs} at a time. Expect about {duration(result.seconds_estimated)}."
    yield from [*result.notes, *warned(caveats(result))]


# The rows that only a plan has, each under the key of the row that they follow.
_PLAN_ONLY = {
    "layout": [Column("widths", lambda widths: ", ".join(map(str, widths)), "width")],
    "mismatch": [
        Column("windows in a batch", ",", "batch_size"),
        Column("Muon's learning rate", "g", "muon_lr"),
        Column("AdamW's learning rate", "g", "adamw_lr"),
    ],
    "peak_memory": [
        Column("passes in a step", ",", "passes"),
        Column("share of a step in communication", ".1%", "communication_share"),
    ],
}
_PLAN_FIELDS = [row for field in ARM_FIELDS for row in (field, *_PLAN_ONLY.get(field.key, ()))]


def plan_view(summary: PlanSummary) -> View:
    yield from no_verdict(summary.withheld)
    yield Table.side_by_side(summary.arms, _PLAN_FIELDS)
    yield mixture_table(summary.mixture)
    splits = ", ".join(f"{name} {size(split.bytes)}" for name, split in summary.corpus.splits.items())
    yield f"Each arm spends {summary.flops:.3g} FLOPs, at a context of {summary.context:,} bytes. Corpus: {splits}."
    read, available = max(arm.bytes_trained for arm in summary.arms.values()), summary.corpus.train.bytes
    if read > available:
        verdict = f", and {size(summary.bytes_needed)} for a verdict" * (summary.bytes_needed > available)
        yield f"The corpus is small for this budget. It needs {size(read)} for no text to repeat{verdict}."
    if summary.cards and summary.seconds_estimated and summary.peak_memory:
        in_all = f" ({amount(summary.cards * summary.seconds_estimated / 3600)} GPU-hours)" * (summary.cards > 1)
        yield (
            f"Estimate for {summary.cards}x{summary.card}: about {duration(summary.seconds_estimated)} of "
            f"steps{in_all}, and {size(summary.peak_memory)} of memory on a card."
        )
    elif summary.seconds_estimated and summary.peak_memory:
        yield f"Expect about {duration(summary.seconds_estimated)} in all, and {size(summary.peak_memory)} of memory."
    if summary.rival:
        yield f"If a byte arm is ahead or level, the run also trains {summary.rival}, the strongest stock rival."
    yield from [*map(wrapped, summary.notes or ()), *warned(caveats(summary))]


def prepared_view(summary: Prepared) -> View:
    records = []
    for name, split in summary.corpus.splits.items():
        overlap = [shared.passages, shared.bytes] if (shared := summary.overlap.get(name)) else [None, None]
        records.append([name, split.documents, split.bytes, *overlap])
    counts = [Column(heading, ",") for heading in ("documents", "bytes", "passages also in train", "their bytes")]
    yield Table([Column("split"), *counts], records)
    yield mixture_table(summary.mixture)
    yield from [f"Corpus {summary.hash[:16]} is ready in {summary.cache}.", *warned(summary.warnings)]


def check_view(found: CheckResult) -> View:
    hardware = found.hardware
    name = hardware.device if found.device != "cpu" else f"{hardware.processor}, {hardware.threads} threads"
    yield f"Device: {found.device} ({name}, {hardware.capability}, {size(hardware.memory)})"
    if found.unused_gpu:
        yield f"No GPU is used, because {found.unused_gpu}."
    yield "Versions: " + ", ".join(f"{key} {version or 'none'}" for key, version in found.versions.items())
    records = []
    for path in found.paths:
        precision = None if path.state == "unavailable" else path.precision
        records.append([path.name, path.state, precision, path.errors.get("loss"), path.errors.get("gradient")])
    errors = [Column("error of the loss", ".1e"), Column("of the worst gradient", ".1e")]
    yield Table([Column("path"), Column("state"), Column("precision"), *errors], records)
    for path in found.paths:
        if path.reason:
            yield f"{path.name}: {path.reason}."
        elif path.passed_over:
            yield f"{path.name}: it works, but {path.passed_over}."
    takes = f"takes the {found.chosen} path" if found.chosen else "has no path that it may take"
    yield f"With {found.config}, train {takes}."


def cache_view(contents: CacheContents) -> View:
    entries = contents.entries
    if contents.removed is not None:
        yield f"Removed {_total_size(contents.removed)}."
    yield f"{contents.folder} holds {_total_size(entries)}."
    if in_use := [entry for entry in entries if entry.in_use]:
        yield f"Live processes use {_total_size(in_use)}."
    if texts := [entry for entry in entries if entry.kind == "texts"]:
        yield f"Texts from Python are {_total_size(texts)}. They may have no other copy, so pruning them takes --texts."
    rows = [
        [
            f"{entry.name[: len(entry.kind) + 9]}  {'from Python' if holds_texts(entry.source) else entry.source}",
            size(entry.bytes),
            "in use" if entry.in_use else f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}",
        ]
        for entry in entries[:MAX_CACHE_ENTRIES]
    ]
    if rest := entries[MAX_CACHE_ENTRIES:]:
        rows.append([f"{len(rest):,} smaller ones", size(sum(entry.bytes for entry in rest)), ""])
    yield Table.of_cells(["entry", "size", "last used"], rows)


def _total_size(entries: list[CacheEntry]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{size(sum(entry.bytes for entry in entries))} in {len(entries):,} {noun}"


_STEP_FIELDS = [
    *(field for field in ARM_FIELDS if field.key in ("layout", "bytes_per_unit", "steps")),
    Column("of which redone", str, "steps_redone"),
    Column("ms per step", ",.1f", "step_ms"),
    Column("of which optimiser", ",.1f", "optimizer_ms"),
    Column("text per second", size, "bytes_per_second"),
    Column("FLOP/s", ".3e", "flops_per_second"),
    Column("share of peak FLOP/s", ".1%", "share_of_peak"),
    Column("time for the same FLOPs, over the first arm's", ".2f", "time_over_first"),
    Column("FLOP/s of a plain dense Transformer", ".3e", "dense_flops_per_second"),
    Column("speed over that", ".2f", "speed_over_dense"),
    Column("route, pool and spread in a step", ".1%", "chunking_share"),
    Column("peak memory", size, "peak_memory"),
    Column("over the first arm's", ".2f", "memory_over_first"),
    Column("memory held from the driver", size, "reserved_memory"),
    Column("seconds to the first step", ",.1f", "first_step_seconds"),
]
_GENERATION_FIELDS = [
    *(Column(f"bytes per second, batch {n}", ",.0f", f"generated_per_second_{n}") for n in (1, 32)),
    *(
        Column(f"cost at a window's end over its start, batch {n}", ".2f", f"generation_late_over_early_{n}")
        for n in (1, 32)
    ),
]
_BASELINES = {"eager": "eager reference", "compiled": "compiled reference", "peer": "mamba-ssm", "copy": "plain copy"}
_KERNEL_FIELDS = [
    Column("kernel, ms", ".3f", "kernel_ms"),
    *(Column(f"{name}, ms", ".3f", f"{key}_ms") for key, name in _BASELINES.items()),
    *(Column(f"speed over {name}", ".3f", f"speed_over_{key}") for key, name in _BASELINES.items()),
    Column("error", ".0e", "error"),
]


def bench_sections(figures: Benchmark) -> Iterator[tuple[str, Table]]:
    """Yield a heading and a table for the steps, for generation, for the kernels, and for each arm's profile."""
    hardware, shape = figures.hardware, figures.kernel_shape
    steps = (
        f"Steps of {figures.config} on {hardware.device} ({hardware.threads} threads), "
        f"{hardware.precision}, on the {hardware.path} path. "
        f"Peak: {hardware.peak_flops:.3g} FLOP/s ({hardware.peak_source})."
    )
    yield steps, Table.side_by_side(figures.arms, _STEP_FIELDS)
    yield "Generation, one byte or token per step.", Table.side_by_side(figures.arms, _GENERATION_FIELDS)
    kernels = f"Forward and backward at {shape.positions:,} positions of width {shape.width:,}."
    if hardware.kernels != "triton":
        form = "compiled" if hardware.path == "compiled" else "eager"
        kernels += f" No Triton kernel runs here. With no kernel, the speeds are the {form} reference's."
    if hardware.kernels == "c++":
        kernels += " The steps above do not use these: each of their passes is one C++ call."
    yield kernels, Table.side_by_side(figures.kernels, _KERNEL_FIELDS)
    for name, arm in figures.arms.items():
        yield f"Where {name}'s step goes.", Table([Column(""), Column("time", ".1%")], list(arm.profile.items()))


_SERVING_FIELDS = [
    Column("bytes per token or chunk", ".2f", "bytes_per_unit"),
    Column("forward FLOPs per byte", amount, "forward_flops_per_byte"),
    Column("ms to read a prompt", amount, "prompt_ms"),
    *(Column(f"bytes generated per second, batch {n}", amount, f"generated_per_second_{n}") for n in (1, 32)),
    Column("cache after a prompt", size, "cache_bytes"),
    Column("its growth per kB of context", size, "cache_bytes_per_kilobyte"),
    Column("hashes kept for copying", size, "copying_bytes"),
    Column("weights", size, "weight_bytes"),
]


def serving_view(costs: Serving) -> View:
    (first, baseline), *others = costs.arms.items()
    unlike = [(name, arm) for name, arm in others if arm.reads_tokens != baseline.reads_tokens]
    if others:
        name, arm = (unlike or others)[0]
        yield wrapped(f"Against {first}, {name} {_serving_ratios(arm, baseline)}.")
    hardware = costs.hardware
    threads = f" with {counted(hardware.threads, 'thread')}" if hardware.device.endswith("CPU") else ""
    note = (
        f"Every arm read the same {counted(costs.prompts, 'prompt')} of {costs.text}, "
        f"of {costs.prompt_bytes:,.0f} bytes on average. Timed on {hardware.device}{threads}, in {costs.precision}."
    )
    yield Table.side_by_side(costs.arms, _SERVING_FIELDS)._replace(note=wrapped(note))
    yield from map(wrapped, warned(costs.warnings))


def _serving_ratios(arm: ServingFigures, other: ServingFigures) -> str:
    flops, cache = arm.forward_flops_per_byte / other.forward_flops_per_byte, arm.cache_bytes / other.cache_bytes
    times = f"{arm.prompt_ms / other.prompt_ms:.1f} times as long to read a prompt"
    if arm.generated_per_second_1 and other.generated_per_second_1:
        slower = other.generated_per_second_1 / arm.generated_per_second_1
        times += f" and {slower:.1f} times as long to generate a byte"
    return f"needs {flops:.2f} times the FLOPs and {cache:.2f} times the cache, and takes {times}"
