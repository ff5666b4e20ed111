"""`hchunk status`: how far a run, a sweep or a study has come, from its folder alone.

`RunFolder` checks what it reads, and imports torch to do so, which takes seconds. This file is run beside a live run,
so it reads only the few keys that it needs. Every format has those.
"""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from hchunk.config.trees import read_yaml
from hchunk.errors import HchunkError
from hchunk.report.display import view
from hchunk.report.progress import status_view
from hchunk.support.arguments import public
from hchunk.support.files import PathLike, holds_results, is_ours, read_json, read_plain_json
from hchunk.support.locks import is_locked
from hchunk.support.results import Result, Versioned
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.metrics import Recent, read_metrics

PROGRESS = ".progress.json"  # A sweep keeps its `Progress` in this file until its command has run to the end.
SAME_SHARE = 0.01  # Two arms have spent alike if they differ by at most this share of the budget, and a step.

Rows = list[dict[str, float]]


class Progress(Result):
    """What is done out of the whole. A run counts its arms, and a sweep or a study counts its points."""

    finished: int
    failed: int
    total: int
    done: float | None  # the share of the work. None if the folder does not tell.
    seconds_left: float | None  # None until a pace is known


class ArmStatus(Result):
    """One arm of a run. Of a stopped arm, only the steps that a checkpoint saved are counted."""

    state: Literal["waiting", "training", "stopped", "diverged", "finished"]
    done: float = 0  # the share of its budget
    steps: int = 0
    steps_unsaved: int = 0
    seconds: float = 0
    train_bits_per_byte: float | None = None  # smoothed
    validation_bits_per_byte: float | None = None  # the curve's latest
    validated_at: float | None = None  # the share of its budget at that score


class Standing(Result):
    """An arm's score so far. Those of one `budget` and `text` are of equal compute, and come best first."""

    arm: str
    budget: float  # the FLOPs that it had spent
    bits_per_byte: float
    text: str  # "curve", the name of a split, or in a sweep over several texts a hash
    best_of: int | None = None  # in a sweep, the number of models, or of settings once it is finished
    point: str | None = None  # in a sweep, its run's folder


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
    try:
        if is_ours(path / "study.json") or is_ours(path / "sweep.json"):
            return _of_sweep(path)
        if found := _of_run(path):
            return found
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise HchunkError(f"{path}: a record in it is damaged ({error!r}). Repeat its command to mend it.") from error
    cause = "holds no run, sweep or study" if path.is_dir() else "no such folder"
    raise HchunkError(f"{path}: {cause}. A command writes to its --out only once it has read the corpus and planned.")


def _unfinished(run: Path) -> dict[str, Any] | None:
    """Read a run's unfinished.json. A live run may remove it at any moment."""
    try:
        return read_json(run / "unfinished.json")
    except HchunkError:
        if (run / "unfinished.json").exists():
            raise
        return None


def _results(run: Path) -> dict[str, Any] | None:
    return read_plain_json(path) if holds_results(path := run / "results.json") else None


def _is_running(folders: Iterable[Path]) -> bool:
    locks = {lock.with_name(lock.name.removesuffix(".soft")) for folder in folders for lock in folder.glob(".*lock*")}
    return any(is_locked(lock) for lock in locks if lock.name.endswith(".lock"))


def _age(files: Iterable[Path]) -> float:
    """Return the seconds since the last of these files was written."""
    times = []
    for file in files:
        with suppress(FileNotFoundError):
            times.append(file.stat().st_mtime)
    return max(0, time.time() - max(times, default=0))


def _of_run(run: Path) -> Status | None:
    is_live = _is_running([run])  # This comes first, or a run that ends meanwhile would seem to have stopped.
    if not (config := _unfinished(run)):
        return _of_finished_run(run, results) if (results := _results(run)) else None
    budget, rows = config["flops"], {name: read_metrics(run / name) for name in config["arms"]}
    arms = {name: _arm(run / name, own, budget, is_live=is_live) for name, own in rows.items()}
    # An arm that has not begun is taken to be as slow as the slowest so far.
    paces = {name: own[-1]["seconds"] * budget / own[-1]["flops"] for name, own in rows.items() if own}
    slowest = max(paces.values(), default=0)
    return Status(
        kind="run",
        state="running" if is_live else "stopped",
        finished=sum(arm.state == "finished" for arm in arms.values()),
        failed=sum(arm.state == "diverged" for arm in arms.values()),
        total=len(arms),
        done=sum(arm.done for arm in arms.values()) / len(arms),
        seconds_left=sum((1 - arm.done) * paces.get(name, slowest) for name, arm in arms.items()) if paces else None,
        seconds_since_update=_age([run, *run.glob(f"*/{METRICS}")]),
        standings=_at_equal_compute({name: _up_to(rows[name], arm.steps) for name, arm in arms.items()}, budget),
        arms=arms,
        may_add_rival=_may_add_rival(run, config),
    )


def _may_add_rival(run: Path, config: dict[str, Any]) -> bool:
    kinds = [arm["tokenizer"]["kind"] for arm in config["arms"].values() if arm["tokenizer"]]
    with suppress(HchunkError, OSError):
        is_asked = read_yaml(run / "config.yaml").get("rival") == "true" and not is_ours(run.parent / "sweep.json")
        return is_asked and 0 < len(kinds) < len(config["arms"]) and {"unigram", "kmer"}.isdisjoint(kinds)
    return False


def _up_to(rows: Rows, step: float) -> Rows:
    return [row for row in rows if row["step"] <= step]


def _arm(folder: Path, rows: Rows, budget: float, *, is_live: bool) -> ArmStatus:
    if (folder / "config.json").exists():
        return _with_rows(ArmStatus(state="finished"), rows, budget).replace(done=1)
    if not rows:
        return ArmStatus(state="waiting")
    if is_live:
        return _with_rows(ArmStatus(state="training"), rows, budget)
    newest, steps = max((path.stem for path in folder.glob("checkpoint*.safetensors")), default="0"), rows[-1]["step"]
    saved = min(steps, int(digits[0]) if (digits := re.search(r"\d+", newest)) else steps)
    arm = ArmStatus(state="diverged" if "diverged" in newest else "stopped", steps_unsaved=int(steps - saved))
    return _with_rows(arm, _up_to(rows, saved), budget)


def _with_rows(arm: ArmStatus, rows: Rows, budget: float) -> ArmStatus:
    if not rows:
        return arm
    recent, last = Recent(rows), rows[-1]
    validated = next((row for row in reversed(rows) if "validation_bits_per_byte" in row), None)
    return arm.replace(
        done=min(1, last["flops"] / budget),
        steps=int(last["step"]),
        seconds=last["seconds"],
        train_bits_per_byte=recent.loss,
        validation_bits_per_byte=recent.validation,
        validated_at=validated and min(1, validated["flops"] / budget),
    )


def _at_equal_compute(rows: dict[str, Rows], budget: float) -> list[Standing]:
    """Compare the arms that have a validation score, at the last point of the curve that all of those have reached."""
    curves = {name: [row for row in own if "validation_bits_per_byte" in row] for name, own in rows.items()}
    if len(curves := {name: curve for name, curve in curves.items() if curve}) < 2:
        return []
    step = max(curve[-1]["flops"] / curve[-1]["step"] for curve in curves.values())
    for spent in (row["flops"] for row in reversed(min(curves.values(), key=lambda curve: curve[-1]["flops"]))):
        nearest = {name: min(curve, key=lambda row: abs(row["flops"] - spent)) for name, curve in curves.items()}
        if all(abs(row["flops"] - spent) <= SAME_SHARE * budget + step for row in nearest.values()):
            return _best_first(
                Standing(arm=name, budget=spent, bits_per_byte=row["validation_bits_per_byte"], text="curve")
                for name, row in nearest.items()
            )
    return []


def _best_first(standings: Iterable[Standing]) -> list[Standing]:
    return sorted(standings, key=lambda row: (row.budget, row.text, row.bits_per_byte))


def _of_finished_run(run: Path, results: dict[str, Any]) -> Status:
    arms, budget = results["arms"], max(arm["flops"] for arm in results["arms"].values())
    return Status(
        kind="run",
        state="finished",
        **Progress(finished=len(arms), failed=0, total=len(arms), done=1, seconds_left=0),
        seconds_since_update=_age([run / "results.json"]),
        standings=_best_first(
            Standing(arm=name, budget=budget, bits_per_byte=arm["bits_per_byte"], text=results["split"])
            for name, arm in arms.items()
        ),
        arms={
            name: ArmStatus(state="finished", done=1, steps=arm["steps"], seconds=arm["seconds"])
            for name, arm in arms.items()
        },
    )


def _of_sweep(out: Path) -> Status:
    kind: Literal["sweep", "study"] = "study" if is_ours(out / "study.json") else "sweep"
    # A cluster's jobs hold their runs' locks, and can outlive the command that handed them out.
    unfinished = {path.parent for path in out.glob("*/unfinished.json")}
    is_live, progress = _is_running([out, *unfinished]), None
    with suppress(HchunkError):
        progress = Progress.parse(read_json(out / PROGRESS))
    holds_results(path := out / f"{kind}.json")
    record = read_plain_json(path)
    finished = {path.parent for path in out.glob("*/results.json")} - unfinished
    points = record.get("points", ())
    failed = {out / point["folder"] for point in points if point["error"] is not None} - finished
    # The ranking may be that of an earlier command, and the folder may hold points that an earlier grid left undone.
    marks = [run / "unfinished.json" for run in unfinished - failed]
    if is_over := "ranking" in record and not (is_live or progress or _age(marks) < _age([path])):
        finished |= {out / point["folder"] for point in points} - failed
        total = len(finished | failed | unfinished)
        progress = Progress(finished=len(finished), failed=len(failed), total=total, done=1, seconds_left=0)
    elif not progress:  # The command has not handed out a job yet, or it kept no such record.
        planned = sum(run["arm"] == record["runs"][0]["arm"] for run in record.get("runs", ()))
        total = max(planned, len(finished | unfinished))
        progress = Progress(finished=len(finished), failed=0, total=total, done=None, seconds_left=None)
    return Status(
        kind=kind,
        state="finished" if is_over else "running" if is_live else "stopped",
        **progress,
        seconds_since_update=_age(
            [path, out / PROGRESS, *(file for run in unfinished for file in run.glob("*/*.csv"))]
        ),
        standings=_best_first(_of_ranking(record["ranking"]) if is_over else _of_points(finished)),
    )


def _of_ranking(ranking: list[dict[str, Any]]) -> Iterable[Standing]:
    def contest(row: dict[str, Any]) -> tuple[str, float, str]:
        return row["arm"], row["budget"], row["text"]

    has_one_text = len({row["text"] for row in ranking}) == 1
    for best in (row for row in ranking if row["rank"] == 1):
        yield Standing(
            arm=best["arm"],
            budget=best["budget"],
            bits_per_byte=best["bits_per_byte"],
            text="validation" if has_one_text else best["text"],
            best_of=sum(contest(row) == contest(best) for row in ranking),
            point=best["models"][0].partition("/")[0],
        )


def _of_points(runs: Iterable[Path]) -> Iterable[Standing]:
    """Yield each arm's best model at each budget. Only whole points count, so no arm is a trial ahead of another."""
    scores: dict[tuple[str, float, str], dict[float, str]] = {}  # A model that several points share has one score.
    for run in sorted(runs):
        with suppress(HchunkError):  # The sweep makes a damaged file again.
            if (results := _results(run)) and results["split"] == "validation":
                for name, arm in results["arms"].items():
                    budget = read_plain_json(run / name / "config.json")["origin"]["budget"]
                    own = scores.setdefault((name, budget, results["corpus"]["hash"][:8]), {})
                    own.setdefault(arm["bits_per_byte"], run.name)
    has_one_text = len({text for _, _, text in scores}) == 1
    for (name, budget, text), own in scores.items():
        best, text = min(own), "validation" if has_one_text else text
        yield Standing(arm=name, budget=budget, bits_per_byte=best, text=text, best_of=len(own), point=own[best])
