"""`hchunk status`: how far a run, a sweep or a study has come, from its folder alone."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from hchunk.config import Config
from hchunk.config.resolve import resolve
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import HASH_DIGITS, STUDY, find_pools
from hchunk.evaluation.result_files import RunResults
from hchunk.evaluation.results import RankedSetting
from hchunk.report.display import view
from hchunk.report.progress import status_view
from hchunk.runs.folder import LOCK, RESULTS, RUN_CONFIG, SWEEP, RunFolder
from hchunk.support.arguments import public
from hchunk.support.files import PathLike, holds_results, is_ours, read_json, read_plain_json
from hchunk.support.locks import is_locked
from hchunk.support.results import Result, Versioned
from hchunk.training.checkpoint import DIVERGED, checkpoints
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.metrics import Recent, read_metrics

PROGRESS = ".progress.json"  # A sweep keeps its `Progress` in this file until its command has run to the end.
SAME_COMPUTE = 0.01  # Two arms have spent alike if their FLOPs differ by at most this share, and a step.

Rows = list[dict[str, float]]
ArmState = Literal["waiting", "preparing", "training", "stopped", "diverged", "finished"]


class Progress(Result):
    """What is done out of the whole. A run counts its arms, and a sweep or a study counts its points."""

    finished: int
    failed: int
    total: int
    done: float | None  # the share of the training. None if the folder does not tell.
    seconds_left: float | None  # None until a pace is known


class ArmStatus(Result):
    """One arm of a run. Unless it is training, only the steps that a checkpoint saved are counted."""

    state: ArmState
    done: float = 0  # the share of its budget
    steps: int = 0
    steps_unsaved: int = 0
    seconds: float = 0
    train_bits_per_byte: float | None = None  # smoothed
    validation_bits_per_byte: float | None = None  # the curve's latest


class Standing(Result):
    """An arm's score so far. Those of one `budget` and `text` are of equal compute, and come best first."""

    arm: str
    budget: float  # the FLOPs that it had spent
    bits_per_byte: float
    text: str  # "curve", the name of a split, or in a sweep over several texts a hash
    best_of: int | None = None  # in a sweep, the number of the arm's settings
    point: str | None = None  # in a sweep, the folder of the best setting's first seed


class Status(Versioned, Progress):
    """The state of a folder. It never holds a verdict."""

    _main_table = "standings"

    kind: Literal["run", "sweep", "study"]
    state: Literal["running", "stopped", "finished"]  # A run that was killed is stopped.
    seconds_since_update: float
    standings: list[Standing]
    arms: dict[str, ArmStatus] | None = None  # of a run
    may_add_rival: bool | None = None  # of an unfinished run


view.register(Status, status_view)


@public
def status(folder: PathLike) -> Status:
    """Say how far a run, a sweep or a study has come. It only reads the folder, and needs neither corpus nor GPU.

    Args:
        folder: The `out` of `train`, `sweep` or `study`. It may be running, stopped, killed or finished.

    Returns:
        The `state`, what is `finished` out of the `total`, the `seconds_left` at the pace so far, and the
        `standings`. Those compare arms at equal compute, but have no intervals and are no verdict.

    Raises:
        HchunkError: If the folder holds none of these, or a record in it is damaged.
    """
    path = Path(folder)
    if holds_results(path / STUDY):
        return _of_sweep(path / STUDY, "study")
    if holds_results(path / SWEEP):
        return _of_sweep(path / SWEEP, "sweep")
    if not (run := RunFolder(path)).exists:
        cause = "holds no run, sweep or study" if path.is_dir() else "no such folder"
        raise HchunkError(f"{path}: {cause}. A command writes to --out only once it has read the corpus and planned.")
    training = run.arms_in_training()  # This comes first, or a run that ends meanwhile would seem to have stopped.
    is_live = bool(training) or is_locked(path / LOCK)
    if run.is_finished and (results := run.results()):
        return _of_finished_run(run, results)
    return _of_unfinished_run(run, training, is_live=is_live)


def _age(files: Iterable[Path]) -> float:
    """Return the seconds since the last of these files was written."""
    times = []
    for file in files:
        with suppress(FileNotFoundError):
            times.append(file.stat().st_mtime)
    return max(0, time.time() - max(times, default=0))


def _best_first(standings: Iterable[Standing]) -> list[Standing]:
    return sorted(standings, key=lambda row: (row.budget, row.text, row.bits_per_byte))


def _of_finished_run(run: RunFolder, results: RunResults) -> Status:
    arms, budget = results.arms, max(arm.flops for arm in results.arms.values())
    return Status(
        kind="run",
        state="finished",
        **Progress(finished=len(arms), failed=0, total=len(arms), done=1, seconds_left=0),
        seconds_since_update=_age([run.path / RESULTS]),
        standings=_best_first(
            Standing(arm=name, budget=budget, bits_per_byte=arm.bits_per_byte, text=results.split)
            for name, arm in arms.items()
        ),
        arms={
            name: ArmStatus(state="finished", done=1, steps=arm.steps, seconds=arm.seconds)
            for name, arm in arms.items()
        },
    )


def _of_unfinished_run(run: RunFolder, training: list[str], *, is_live: bool) -> Status:
    config = run.identity().config
    arms: dict[str, ArmStatus] = {}
    kept: dict[str, Rows] = {}
    paces = {}  # the seconds of a whole budget
    for name in config.arms:
        rows = kept[name] = read_metrics(run.path / name)
        if rows:
            paces[name] = rows[-1]["seconds"] * config.flops / rows[-1]["flops"]
        state: ArmState
        if run.model(name).exists:
            state = "finished"
        elif name in training:
            state = "training" if rows else "preparing"
        else:
            state, kept[name] = _at_rest(run.path / name, rows, is_live=is_live)
        arms[name] = _arm(state, kept[name], config.flops).replace(steps_unsaved=len(rows) - len(kept[name]))
    slowest = max(paces.values(), default=0)
    return Status(
        kind="run",
        state="running" if is_live else "stopped",
        finished=sum(arm.state == "finished" for arm in arms.values()),
        failed=sum(arm.state == "diverged" for arm in arms.values()),
        total=len(arms),
        done=fmean(arm.done for arm in arms.values()),
        seconds_left=sum((1 - arm.done) * paces.get(name, slowest) for name, arm in arms.items()) if paces else None,
        seconds_since_update=_age([run.path, *run.path.glob(f"*/{METRICS}")]),
        standings=_at_equal_compute(kept),
        arms=arms,
        may_add_rival=_may_add_rival(run, config),
    )


def _at_rest(folder: Path, rows: Rows, *, is_live: bool) -> tuple[ArmState, Rows]:
    """Return the state of an unfinished arm that is not training, and the rows up to its newest checkpoint."""
    state: ArmState = "stopped" if rows and not is_live else "waiting"
    if not (saved := checkpoints(folder)):
        return state, []
    if step := re.search(r"\d+", saved[0].stem):
        rows = [row for row in rows if row["step"] <= int(step[0])]
    return "diverged" if DIVERGED in saved[0].name else state, rows


def _arm(state: ArmState, rows: Rows, budget: float) -> ArmStatus:
    arm = ArmStatus(state=state)
    if rows:
        recent, last = Recent(rows), rows[-1]
        arm.done, arm.steps, arm.seconds = min(1, last["flops"] / budget), int(last["step"]), last["seconds"]
        arm.train_bits_per_byte, arm.validation_bits_per_byte = recent.loss, recent.validation
    return arm.replace(done=1) if state == "finished" else arm


def _may_add_rival(run: RunFolder, config: Config) -> bool:
    """Guess `Plan.rival` without the corpus. A sweep decides on the rival for all of its points at once."""
    kinds = [arm.tokenizer.kind for arm in config.arms.values() if arm.tokenizer]
    if not 0 < len(kinds) < len(config.arms) or {"unigram", "kmer"} & set(kinds) or is_ours(run.path.parent / SWEEP):
        return False
    return (run.path / RUN_CONFIG).exists() and resolve(run.path / RUN_CONFIG).rival  # An identity leaves it out.


def _at_equal_compute(rows: dict[str, Rows]) -> list[Standing]:
    """Compare the arms that have a validation score, at the last point of the curve that all of those have reached."""
    curves = {name: [row for row in own if "validation_bits_per_byte" in row] for name, own in rows.items()}
    curves = {name: curve for name, curve in curves.items() if curve}
    if len(curves) < 2:
        return []
    step = max(curve[-1]["flops"] / curve[-1]["step"] for curve in curves.values())
    shortest = min(curves.values(), key=lambda curve: curve[-1]["flops"])
    for spent in (row["flops"] for row in reversed(shortest)):
        nearest = {name: min(curve, key=lambda row: abs(row["flops"] - spent)) for name, curve in curves.items()}
        if all(abs(row["flops"] - spent) <= SAME_COMPUTE * spent + step for row in nearest.values()):
            return _best_first(
                Standing(arm=name, budget=spent, bits_per_byte=row["validation_bits_per_byte"], text="curve")
                for name, row in nearest.items()
            )
    return []


def _of_sweep(file: Path, kind: Literal["sweep", "study"]) -> Status:
    """`file` is the folder's sweep.json or study.json. It gains a ranking whenever a command runs to its end."""
    out, runs = file.parent, RunFolder.all_in(file.parent)
    unfinished = [run for run in runs if not run.is_finished]
    # A cluster's jobs can outlive the command that handed them out.
    is_live = is_locked(out / LOCK) or any(run.arms_in_training() for run in unfinished)
    progress = None
    with suppress(HchunkError):
        progress = Progress.parse(read_json(out / PROGRESS))
    record = read_plain_json(file)
    is_over = "ranking" in record and not (is_live or progress)
    standings = list(_of_ranking(record["ranking"]) if is_over else _of_points(runs))
    if len({row.text for row in standings}) == 1:
        standings = [row.replace(text="validation") for row in standings]
    metrics = (path for run in unfinished for path in run.path.glob(f"*/{METRICS}"))
    return Status(
        kind=kind,
        state="finished" if is_over else "running" if is_live else "stopped",
        **(progress or _counted(record, runs, is_over=is_over)),
        seconds_since_update=_age([file, out / PROGRESS, *metrics]),
        standings=_best_first(standings),
    )


def _counted(record: dict[str, Any], runs: list[RunFolder], *, is_over: bool) -> Progress:
    """Count the points of a sweep that has no record of its progress, since it is over or has not begun a job."""
    names, finished = {run.path.name for run in runs}, {run.path.name for run in runs if run.is_finished}
    if not is_over:
        planned = len({(run["budget"], run["trial"]) for run in record.get("runs", ())})
        return Progress(finished=len(finished), failed=0, total=max(planned, len(runs)), done=None, seconds_left=None)
    points = record.get("points", ())
    finished |= {point["folder"] for point in points if point["error"] is None}
    failed = {point["folder"] for point in points} - finished
    total = len(names | finished | failed)  # An earlier grid may have left points undone.
    return Progress(finished=len(finished), failed=len(failed), total=total, done=1, seconds_left=0)


def _of_ranking(ranking: list[dict[str, Any]]) -> Iterator[Standing]:
    rows = list(map(RankedSetting.parse, ranking))
    for best in (row for row in rows if row.rank == 1):
        count = sum((row.arm, row.budget, row.text) == (best.arm, best.budget, best.text) for row in rows)
        yield Standing(
            arm=best.arm,
            budget=best.budget,
            bits_per_byte=best.bits_per_byte,
            text=best.text,
            best_of=count,
            point=best.models[0].partition("/")[0],
        )


def _of_points(runs: list[RunFolder]) -> Iterator[Standing]:
    """Yield each arm's best setting at each budget. Only whole points count, so no arm is a trial ahead of another."""
    folders, scores, texts = {}, {}, {}
    for run in runs:
        if run.is_finished and (results := run.results()) and results.split == "validation":
            for model in run.models():
                name = f"{run.path.name}/{model.path.name}"
                folders[name], scores[name] = model.path, results.arms[model.path.name].bits_per_byte
                texts[name] = (results.corpus.hash or "")[:HASH_DIGITS]
    contests: dict[tuple[str, float, str], list[tuple[float, str]]] = {}
    for pool in find_pools(folders).values():
        setting = fmean(scores[name] for name in pool.members), pool.members[0].partition("/")[0]
        contests.setdefault((pool.arm, pool.budget, texts[pool.first]), []).append(setting)
    for (arm, budget, text), settings in contests.items():
        score, point = min(settings)
        yield Standing(arm=arm, budget=budget, bits_per_byte=score, text=text, best_of=len(settings), point=point)
