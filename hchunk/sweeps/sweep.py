"""`hchunk sweep`: trains a run for each point of a grid, and ranks them on the validation split."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from hchunk.config.resolve import ConfigSource, resolve
from hchunk.config.trees import Override, as_text
from hchunk.data.arguments import Data, are_texts
from hchunk.errors import ArgumentError, HchunkError
from hchunk.evaluation.evaluate import evaluate
from hchunk.evaluation.fairness import bytes_contend
from hchunk.evaluation.result_files import Evaluation
from hchunk.evaluation.results import RankedSetting
from hchunk.model.storage.folder import arms_in
from hchunk.report.display import view
from hchunk.report.pages import REPORT_JSON
from hchunk.report.scaling import at_top_budget, ranking_table
from hchunk.report.table import write_csv
from hchunk.report.views import sweep_view
from hchunk.runs.arguments import SPLIT_KEYS, Overrides, listed_overrides, with_sources
from hchunk.runs.folder import SWEEP, RunFolder, locked, require_repairable
from hchunk.runs.stored.ranking import rank
from hchunk.support.arguments import listed, public
from hchunk.support.files import RESULTS_VERSION, PathLike, check_output_folder, holds_results, is_ours, write_json
from hchunk.support.local_paths import shareable
from hchunk.support.results import Result, Versioned
from hchunk.support.warnings import warn
from hchunk.sweeps.dispatch import Launcher, run_all
from hchunk.sweeps.jobs import Schedule
from hchunk.sweeps.pace import Pace
from hchunk.sweeps.points import Choice, SweepPoint, choices, follow_corpus, naming_choice, plan_points, stored_runs

log = logging.getLogger("hchunk")


class PointOutcome(Result):
    folder: str  # its name, inside the sweep's folder
    overrides: list[str]
    error: str | None  # None if the point is finished


class SweepResult(Versioned):
    """What sweep.json holds. The points are this call's, while the ranking and report cover the whole folder."""

    _main_table = "ranking"

    winner: str | None  # as in the report
    withheld: list[str]
    split: str = "validation"
    points: list[PointOutcome]
    ranking: list[RankedSetting]
    report: Evaluation | None
    warnings: list[str]


view.register(SweepResult, sweep_view)


@public
def sweep(
    config: ConfigSource,
    grid: Overrides = (),
    *,
    out: PathLike,
    data: Data | None = None,
    trials: PathLike | Iterable[Mapping[str, Any]] | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    submit: Iterable[str] = (),
) -> SweepResult:
    """Train a run for each point of a grid, and rank them on the validation split. The test split is never scored.

    Args:
        config: As for `train`.
        grid: Each entry is "KEY=A,B,C", or a plain override. In a dict, a list holds the values to try, as in
            {"seed": [0, 1], "arms.bpe.width": [[64], [96]], "flops": 1e12}.
        out: The sweep's folder. What it holds already is kept or resumed.
        data: As for `train`.
        trials: A list of mappings from keys to values, or a YAML file of one. Each is tried with the whole grid.
        jobs: The most arms at once. Each free GPU takes one. On a CPU, they go side by side with one thread each.
        cluster: "slurm" submits each job through submitit, and "local" runs it in submitit's local executor.
        submit: Parameters of submitit's executor, such as "slurm_partition=gpu" or "timeout_min=600".

    Returns:
        What the folder's sweep.json holds. A point that fails in training raises nothing: it has an `error`.

    Raises:
        HchunkError: If any point's config is wrong, or `out` cannot be used.
    """
    draft, axes = with_sources(config, list(map(_swept, listed_overrides(grid))), data)
    entries = [axis if isinstance(axis, str) else f"{axis[0]}={as_text(axis[1], axis[0])}" for axis in axes]
    out, grid_choices = Path(out), choices(entries, trials)
    check_output_folder(out, "--out", reusable=_holds_sweep(out), holding="sweep to resume")
    with naming_choice(grid_choices[0]):
        settings = resolve(draft, grid_choices[0].overrides)
    launcher = Launcher.of(settings.device, out, jobs, cluster, listed(submit))
    points, warnings = plan_points(draft, grid_choices, out, here=not cluster)
    warn(*warnings)
    with claimed_sweep(out), Pace(out, launcher.slots.most) as pace:
        result = _summarise(out, _train_points(points, out, launcher, pace), quote=settings.quote)
        if _needs_rival(result, points):
            log.info("No tokenizer is clearly ahead so far, so every point also trains %s.", *points[0].rival)
            points, _ = plan_points(draft, list(map(_with_rival, points)), out, here=not cluster)
            result = _summarise(out, result.points + _train_points(points, out, launcher, pace), quote=settings.quote)
        write_json(out / SWEEP, result, RESULTS_VERSION)
    return result


def _swept(entry: Override) -> Override:
    """Write a key that has a list of values as KEY=A,B,C. A split's list of documents is one value, and stays."""
    if isinstance(entry, str) or not isinstance(entry[1], list | tuple | range):
        return entry
    key, values = entry
    if key in SPLIT_KEYS and not any(isinstance(value, list | None) for value in values) and are_texts(values):
        return entry
    if not values:
        raise ArgumentError(f"{key}: has no values to sweep. For an empty list, write [[]].")
    return f"{key}={','.join(as_text(value, key) for value in values)}"


def _needs_rival(result: SweepResult, points: list[SweepPoint]) -> bool:
    if not (result.report and result.report.scaling and all(point.rival for point in points)):
        return False
    top = at_top_budget(result.report, result.report.scaling)
    return bytes_contend(top, top.arms)


def _with_rival(point: SweepPoint) -> Choice:
    """Add the rival arm to a point. That makes a run of its own, which copies the point's trained arms."""
    arms = [f"arms.{name}={as_text(arm.model_dump(), name)}" for name, arm in point.rival.items()]
    return Choice([*point.choice.overrides, *arms], [*point.choice.varied, "rival=true"])


def _holds_sweep(out: Path) -> bool:
    """Return True for a sweep's folder. If sweep.json is lost, the names of the runs decide."""
    if (out / SWEEP).is_file() and (out / SWEEP).stat().st_size:
        return holds_results(out / SWEEP)
    return bool(runs := RunFolder.all_in(out)) and all(run.path.name.startswith("flops=") for run in runs)


@contextmanager
def claimed_sweep(out: Path) -> Iterator[None]:
    """Lock the folder, mark it as a sweep's, and check its models before any more are trained."""
    with locked(out, "another sweep is running in this folder."):
        if not is_ours(out / SWEEP):
            write_json(out / SWEEP, {}, RESULTS_VERSION)
        if (out / "report" / "documents.csv").exists() and not is_ours(mark := out / "report" / REPORT_JSON):
            write_json(mark, {}, RESULTS_VERSION)  # Without this mark, the report could not be overwritten.
        require_repairable(*(runs := RunFolder.all_in(out)))
        warn(*(warning for run in runs for warning in run.about_records()))
        yield


def _train_points(points: list[SweepPoint], out: Path, launcher: Launcher, pace: Pace) -> list[PointOutcome]:
    runs = stored_runs(out, [point.texts for point in points])
    follow_corpus(points, runs)
    schedule = Schedule(points, runs)
    run_all(schedule, launcher, pace)
    return outcomes(schedule)


def outcomes(schedule: Schedule) -> list[PointOutcome]:
    return [
        PointOutcome(
            folder=point.folder.name,
            overrides=point.choice.overrides,
            error=" ".join(schedule.errors(point)) if schedule.is_waiting(point) else None,
        )
        for point in schedule.points
    ]


def rank_folder(out: Path) -> list[RankedSetting]:
    """Rank every model in the folder, whichever grid it came from, and write ranking.csv. The scores are cached."""
    folders = {f"{run.path.name}/{arm.name}": arm for run in RunFolder.all_in(out) for arm in arms_in(run.path)}
    ranking = rank(folders, torch.device("cpu"))
    write_csv(out / "ranking.csv", shareable(ranking_table(ranking).values))
    return ranking


def _summarise(out: Path, points: list[PointOutcome], *, quote: bool) -> SweepResult:
    ranking = rank_folder(out)
    try:
        report = evaluate(out, split="validation", report=out / "report", overwrite=True, quote=quote, device="cpu")
    except HchunkError as error:
        causes = [f"No report was written. {error}"]
        return SweepResult(winner=None, withheld=causes, points=points, ranking=ranking, report=None, warnings=causes)
    verdict = {key: report[key] for key in ("winner", "withheld", "warnings")}
    return SweepResult(**verdict, points=points, ranking=ranking, report=report)
