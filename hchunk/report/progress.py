"""How far a run, a sweep or a study has come, and what to train after a study, as sentences and tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hchunk.report.display import View, warned
from hchunk.report.table import Column, Table, amount
from hchunk.report.verdict import ARM, BITS_PER_BYTE, FLOPS, PARAMETERS, SECONDS
from hchunk.support.text import duration

if TYPE_CHECKING:
    from hchunk.runs.status import ArmStatus, Progress, Status
    from hchunk.sweeps.next_run import NextRun

SILENT_SECONDS = 600  # A live folder that has not changed for this long gets a remark.
_STEPS = Column("steps", ",")


def progress_sentence(progress: Progress, unit: str = "points") -> str:
    """Say what is done and how long the rest will take. A sweep's own progress and `status` both use it."""
    text = f"{progress.finished:,} of {progress.total:,} {unit} finished"
    if progress.failed:
        text += f", {progress.failed:,} failed"
    if progress.done is not None and progress.done < 1:
        text += f", {min(progress.done, 0.99):.0%} of the training done"
    if progress.seconds_left:
        text += f", about {duration(progress.seconds_left)} left"
    return f"{text}."


def status_view(found: Status) -> View:
    state = "in progress" if found.state == "running" else found.state
    yield f"The {found.kind} is {state}: {progress_sentence(found, 'arms' if found.arms else 'points')}"
    silence = duration(found.seconds_since_update)
    if found.arms and found.failed:
        yield "The usual cause of diverging is too high a learning rate."
    elif found.state == "stopped":
        yield f"It last wrote {silence} ago. Repeat its command to resume."
    elif found.state == "running" and found.seconds_since_update > SILENT_SECONDS:
        yield f"It has written nothing for {silence}."
    if found.state == "running" and found.done == 1:
        yield "The training is over, and the models are being scored."
    if not found.arms:
        yield from _sweep_view(found)
    elif found.state == "finished":
        arms = found.arms
        records = [[row.arm, row.bits_per_byte, arms[row.arm].steps, arms[row.arm].seconds] for row in found.standings]
        yield Table([ARM, BITS_PER_BYTE, _STEPS, SECONDS], records)
        yield f"These scores on the {found.standings[0].text} split are no verdict. `hchunk eval` gives that."
    else:
        yield from _run_view(found, found.arms)


def _run_view(found: Status, arms: dict[str, ArmStatus]) -> View:
    columns = [ARM, Column("state"), Column("FLOPs spent", ".0%"), _STEPS, SECONDS]
    columns += [Column("training", ".3f"), Column("validation", ".3f")]
    records = [
        [name, arm.state, arm.done, arm.steps, arm.seconds, arm.train_bits_per_byte, arm.validation_bits_per_byte]
        for name, arm in arms.items()
    ]
    has_steps = any(arm.steps for arm in arms.values())
    yield Table(columns, records, note="Training and validation are the latest bits per byte." if has_steps else "")
    if found.standings:
        scores = ", ".join(f"{row.arm} {row.bits_per_byte:.3f}" for row in found.standings)
        yield f"At an equal {amount(found.standings[0].budget)} FLOPs, the validation scores were: {scores}."
        yield "That is no verdict: it has no interval, and the order can still change."
    for name, arm in arms.items():
        if arm.state == "preparing":
            yield f"{name} has taken no step yet. The run first selects n-grams, checks its kernels, and may compile."
        if arm.steps_unsaved:
            yield f"{name} had reached step {arm.steps + arm.steps_unsaved:,}, but resumes from step {arm.steps:,}."
    unknown = [name for name, arm in arms.items() if not (arm.done or arm.steps_unsaved)]
    if found.seconds_left and unknown:
        yield f"The time left takes {', '.join(unknown)} to be as fast as the slowest arm so far."
    if found.may_add_rival:
        yield "If a byte arm ends ahead or level, the run then trains one more arm, with another tokenizer."


def _sweep_view(found: Status) -> View:
    yield f"A point is a folder in which every arm is trained with one of the {found.kind}'s settings."
    if found.done is None:
        yield "There is no record of the pace, and points that have not begun may be missing from the count."
    if not found.standings:
        yield "There are no standings until a point is finished."
        return
    columns = [FLOPS, ARM, BITS_PER_BYTE, Column("settings tried", ","), Column("best point"), Column("text")]
    records = [
        [row.budget, row.arm, row.bits_per_byte, row.best_of, row.point, None if row.text == "validation" else row.text]
        for row in found.standings
    ]
    yield Table(columns, records, note="A row is an arm's best setting on the validation split, as a mean over seeds.")
    yield "That is no verdict" + (". `hchunk eval` gives that." if found.state == "finished" else ", and can change.")


def next_run_view(run: NextRun) -> View:
    """Show the run that follows a study. The command comes last."""
    yield from warned(run.warnings)
    if run.enlarged:
        yield f"One run needs equal parameters, so the next has a larger n-gram table for {', '.join(run.enlarged)}."
        yield "That moves the gap, so the run is no further point of this ladder. More --hours add those."
    yield f"To train the winners at {amount(run.flops)} FLOPs, with up to {PARAMETERS.cell(run.parameters)} parameters:"
    yield run.command
