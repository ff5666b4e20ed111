"""`hchunk eval --report`: fits a curve to each arm's best settings, and compares the curves."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, combinations, pairwise

import numpy as np

from hchunk.data.corpus.store import find_ids
from hchunk.errors import HchunkError
from hchunk.evaluation.intervals import Estimates
from hchunk.evaluation.result_files import Evaluation
from hchunk.evaluation.results import ArmPair, CurvePair, CurvePoint, Scaling
from hchunk.evaluation.scaling import Series, catch_up, crossover, lead_changes, shared_budgets, to_match, trend
from hchunk.evaluation.scored_models import ScoredModels
from hchunk.report.pages import ReportFolder, write_report
from hchunk.report.scaling import answer
from hchunk.report.table import amount
from hchunk.report.why import explained
from hchunk.runs.stored.ranking import BestSettings
from hchunk.runs.stored.scored_text import ScoredText
from hchunk.support.local_paths import shareable

MEASURES = ("flops", "seconds")
# The least ratio of an arm's most compute to its least. Points that lie closer give a slope of any size.
MIN_SPAN = 1.2
# Two points fit any curve, and a model of a fixed size levels off, so lesser evidence gives false crossovers.
BUDGETS_FOR_A_CROSSOVER = 3


def scaling_report(
    out: ReportFolder | None,
    results: Evaluation,
    scored: ScoredModels,
    best: BestSettings,
    text: ScoredText,
    *,
    why: bool,
) -> Evaluation:
    """Return `results` with `scaling` and its warnings, and write the report if there is a folder `out` for it."""
    estimates = scored.estimates(np.arange(len(text.windows)))
    points = _points(scored, best, estimates)
    warnings = [*results.warnings, *best.warnings()]
    series = {measure: _series(points, measure, estimates) for measure in MEASURES}
    if series["seconds"] and not _are_timed_alike(points, scored):
        series["seconds"] = []
        warnings.append(
            "The seconds do not rise with the budget, or come from unlike set-ups, so no curve is fitted to them."
        )
    pairs = [_pair(a, b, measure, points, results) for measure, own in series.items() for b, a in combinations(own, 2)]
    scaling = Scaling(
        text=text.name,
        points=points,
        curves={measure: {arm.arm: arm.curve.summary() for arm in arms} for measure, arms in series.items()},
        pairs=pairs,
    )
    winner = scored.pools[results.winner].arm if results.winner in scored.pools else results.winner
    results = results.replace(winner=winner, scaling=scaling, warnings=warnings)
    results.answer = " ".join(answer(results, scaling))
    results = explained(results) if why else results
    if out:
        write_report(out, results, scaling, series, _document_rows(scored, text, warnings))
    return results


def _are_timed_alike(points: dict[str, list[CurvePoint]], scored: ScoredModels) -> bool:
    """Whether a curve can be fitted to the seconds: they rise with every budget, and all models share one setup."""
    rises = all(MIN_SPAN * less.seconds <= more.seconds for own in points.values() for less, more in pairwise(own))
    return rises and len({setup for origin in scored.origins.values() for setup in origin.setups}) < 2


def _points(scored: ScoredModels, best: BestSettings, estimates: Estimates) -> dict[str, list[CurvePoint]]:
    points: dict[str, list[CurvePoint]] = {pool.arm: [] for pool in scored.pools.values()}
    for name, pool in sorted(scored.pools.items(), key=lambda item: item[1].budget):
        origins = [scored.origins[model] for model in pool.members]
        point = CurvePoint(
            name=name,
            budget=pool.budget,
            flops=float(np.mean([origin.flops for origin in origins])),
            seconds=float(np.mean([origin.seconds for origin in origins])),
            bits_per_byte=estimates.value(name),
            seeds=pool.seeds,
            trials=best.trials[pool.arm, pool.budget].settings,
            parameters=scored.sizes[pool.first].parameters,
            tokenizer=scored.token_models.get(pool.first),
            best_size=best.trials[pool.arm, pool.budget].most_parameters == math.inf,
            setting=best.settings[pool.first],
        )
        points[pool.arm].append(point)
    return points


def _series(points: dict[str, list[CurvePoint]], measure: str, estimates: Estimates) -> list[Series]:
    """A series for each arm whose points lie far enough apart for a curve."""
    series = []
    for arm, own in points.items():
        x = np.array([point[measure] for point in own])
        if 0 < MIN_SPAN * x.min() <= x.max():
            series.append(Series(arm, [point.budget for point in own], [point.name for point in own], x, estimates))
    return series


def _pair(a: Series, b: Series, measure: str, points: dict[str, list[CurvePoint]], results: Evaluation) -> CurvePair:
    crossing, catching_up = crossover(a, b), [catch_up(a, b, budget) for budget in shared_budgets(a, b)]
    missing, drift = _missing({arm: points[arm] for arm in (b.arm, a.arm)}), trend(a, b) if measure == "flops" else None
    for budget in shared_budgets(a, b):
        pair = results.between(*(arm.names[arm.budgets.index(budget)] for arm in (a, b)))
        if pair and pair.withheld:
            missing = f"there is no verdict at {amount(budget)} FLOPs"
            drift = drift.replace(favours=None, missing=missing) if drift and budget >= drift.since else drift
    if not missing and crossing.at and not crossing.extrapolated and not lead_changes(a, b):
        missing = "the fitted curves cross, but the measured lead does not clearly change sides"
    if missing:
        ahead = ArmPair(a=a.arm, b=b.arm).other(catching_up[-1].behind) if catching_up else crossing.ahead
        crossing = crossing.replace(at=None, low=None, high=None, extrapolated=None, ahead=ahead, missing=missing)
    return CurvePair(
        a=a.arm,
        b=b.arm,
        against=measure,
        crossover=crossing,
        catch_up=catching_up,
        to_match=to_match(a, b),
        trend=drift,
    )


def _missing(points: dict[str, list[CurvePoint]]) -> str:
    """What two arms' points lack for a crossover. It is empty if they lack nothing."""
    lacks = []
    if (count := min(map(len, points.values()))) < BUDGETS_FOR_A_CROSSOVER:
        lacks.append(f"it takes at least three budgets and there are {count}")
    unsure = {arm: [amount(point.budget) for point in own if not point.best_size] for arm, own in points.items()}
    if arms := [f"{arm} at {', '.join(budgets)}" for arm, budgets in unsure.items() if budgets]:
        lacks.append(f"the best size is not known for {' and '.join(arms)} FLOPs (try a smaller and a larger model)")
    return ", and ".join(lacks)


def _document_rows(scored: ScoredModels, text: ScoredText, warnings: list[str]) -> Iterator[Iterable[object]]:
    """A header, and for each document its record's id, its offset there, its scored bytes, and each model's bits."""
    documents, owners = text.windows.documents, text.windows.owners
    try:
        ids = find_ids(documents, text.sources, text.leave_out)
    except HchunkError as error:
        ids = [(number, 0) for number in range(len(documents))]
        warnings.append(f"documents.csv numbers the documents, since the text was not read again for ids. {error}")
    bits = {name: np.bincount(owners, tally.bits, len(documents)) for name, tally in scored.tallies.items()}
    for name, pool in scored.pools.items():
        if len(pool.models) > 1:
            bits[name] = np.mean([bits[model] for model in pool.members], axis=0)
    header, ids = shareable((["id", "offset", "bytes", *(f"bits of {name}" for name in bits)], ids))
    sizes = np.bincount(owners, text.windows.sizes, len(documents)).astype(int)
    rows = zip(ids, sizes.tolist(), *(column.tolist() for column in bits.values()), strict=True)
    return chain([header], ([*place, *figures] for place, *figures in rows))
