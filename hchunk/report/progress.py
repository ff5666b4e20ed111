"""How far a run, a sweep or a study has come, and what to train after a study, as sentences and tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hchunk.report.display import View, warned
from hchunk.report.table import Column, Table, amount
from hchunk.report.verdict import ARM, BITS_PER_BYTE, FLOPS, PARAMETERS, SECONDS
from hchunk.support.text import duration

if TYPE_CHECKING:
    from hchunk.runs.status import Progress, Status
    from hchunk.sweeps.next_run import NextRun

SILENT_SECONDS = 600  # A live folder that has not changed for this long gets a remark.

_ARM_COLUMNS = [
    Column("state"),
    Column("done", ".0%"),
    Column("steps", ","),
    SECONDS,
    Column("training loss", ".3f", "train_bits_per_byte"),
    Column("validation", ".3f", "validation_bits_per_byte"),
    Column("scored at", ".0%", "validated_at"),
]


def progress_sentence(progress: Progress, unit: str = "points") -> str:
    """Say what is done and how long the rest will take. A sweep's own progress and `status` both use it."""
    text = f"{progress.finished:,} of {progress.total:,} {unit} are finished"
    text += f" and {progress.failed:,} failed" if progress.failed else ""
    if progress.done is not None and progress.done < 1:
        text += f", {min(progress.done, 0.99):.0%} of the work"
    return text + (f", with about {duration(progress.seconds_left)} left." if progress.seconds_left else ".")


def status_view(found: Status) -> View:
    yield f"{found.state.capitalize()}: {progress_sentence(found, 'arms' if found.arms else 'points')}"
    if found.state == "stopped":
        advice = "Lower the learning rates" if found.arms and found.failed else "Repeat its command"
        yield f"The {found.kind} last wrote {duration(found.seconds_since_update)} ago. {advice} to resume."
    elif found.state == "running" and found.seconds_since_update > SILENT_SECONDS:
        yield f"The {found.kind} has written nothing for {duration(found.seconds_since_update)}."
    if not found.arms:
        yield from _sweep_view(found)
    elif found.state == "finished":
        arms = ((row, found.arms[row.arm]) for row in found.standings)
        records = [[row.arm, row.bits_per_byte, arm.steps, arm.seconds] for row, arm in arms]
        yield Table([ARM, BITS_PER_BYTE, *_ARM_COLUMNS[2:4]], records)
        yield f"These scores on the {found.standings[0].text} split are no verdict. `hchunk eval` gives that."
    else:
        yield from _run_view(found)


def _run_view(found: Status) -> View:
    arms = found.arms or {}
    records = [[name, *(arm.get(one.key or one.heading) for one in _ARM_COLUMNS)] for name, arm in arms.items()]
    yield Table([ARM, *_ARM_COLUMNS], records)
    if found.standings:
        scores = ", ".join(f"{row.arm} {row.bits_per_byte:.3f}" for row in found.standings)
        yield f"At an equal {amount(found.standings[0].budget)} FLOPs, in bits per byte on validation text: {scores}."
        yield "That is no verdict: it has no interval, and the order can still change."
    elif len(arms) > 1:
        yield "There are no standings until two arms have been scored at the same share of the budget."
    for name, arm in arms.items():
        if arm.steps_unsaved:
            yield f"{name} took {arm.steps_unsaved:,} more steps that no checkpoint saved, and will repeat them."
    if found.seconds_left and (waiting := [name for name, arm in arms.items() if arm.state == "waiting"]):
        yield f"The time left takes {', '.join(waiting)} to be as fast as the slowest arm so far."
    if found.may_add_rival:
        yield "If a byte arm ends ahead or level, the run also trains the rival, which takes longer."


def _sweep_view(found: Status) -> View:
    if found.done is None:
        yield "The folder has no record of the pace, and may have none of the points that have not begun."
    if not found.standings:
        yield "There are no standings until a point is finished."
        return
    columns = [FLOPS, ARM, BITS_PER_BYTE, Column("best of", ","), Column("point"), Column("text")]
    records = [
        [row.budget, row.arm, row.bits_per_byte, row.best_of, row.point, None if row.text == "validation" else row.text]
        for row in found.standings
    ]
    yield Table(columns, records)
    best = "best setting, as a mean over its seeds" if found.state == "finished" else "best model so far"
    yield f"Each arm's {best}. It was chosen and scored on the validation split."
    yield "That is no verdict" + (". `hchunk eval` gives that." if found.state == "finished" else ", and can change.")


def next_run_view(run: NextRun) -> View:
    """Show the run that follows a study. The command comes last."""
    yield from warned(run.warnings)
    if run.enlarged:
        yield f"One run needs equal parameters, so the next has a larger n-gram table for {', '.join(run.enlarged)}."
        yield "That moves the gap, so the run is no further point of this ladder. More --hours add those."
    yield f"To train the winners at {amount(run.flops)} FLOPs, with up to {PARAMETERS.cell(run.parameters)} parameters:"
    yield run.command
