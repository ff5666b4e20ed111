"""A scaling report's conclusions, as sentences."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hchunk.evaluation.results import CatchUp, CurvePair, Scaling, Trend, Verdict
from hchunk.report.scaling_tables import UNITS, fair_pairs
from hchunk.report.standings import no_verdict, opening
from hchunk.report.tables import AnyVerdict, amount, coverage, renamed, verdict

if TYPE_CHECKING:
    from hchunk.evaluation.result_files import Evaluation


def top_budget(scaling: Scaling) -> float | None:
    """The largest budget that two arms share."""
    budgets = [point.budget for own in scaling.points.values() for point in own]
    return max((budget for budget in budgets if budgets.count(budget) > 1), default=None)


def at_top_budget(results: AnyVerdict, scaling: Scaling) -> AnyVerdict:
    """The results for just that budget, by source and by group too, under the arms' own names."""
    if (budget := top_budget(scaling)) is None:
        return results
    return renamed(
        results, {point.name: arm for arm, own in scaling.points.items() for point in own if point.budget == budget}
    )


def answer(results: Verdict, scaling: Scaling) -> list[str]:
    """The verdict at the largest budget that two arms share, the cost of matching the leader, and the trend.

    The last two are about the best token arm and the best byte-level arm. If all are of one kind, the best two.
    """
    if (budget := top_budget(scaling)) is None:
        return no_verdict(["No two arms share a budget. Give them the same flops."])
    first, *rest = opening(top := at_top_budget(results, scaling))
    if top.withheld:
        return [first, *rest]
    ahead, behind = top.deciding(top.arms)
    curves = next(
        (pair for pair in scaling.pairs if {pair.a, pair.b} == {ahead, behind} and pair.against == "flops"), None
    )
    lines = [first.replace(":", f" at {amount(budget)} FLOPs:", 1), *rest]
    if curves is None:
        return [*lines, "A trend needs more budgets."]
    if top.is_ahead(ahead, behind):
        lines += _matching(curves.to_match, ahead)
    return [*lines, *(_trend(curves, curves.trend, behind) if curves.trend else ()), *_overtaking(curves)]


def _matching(found: CatchUp | None, ahead: str) -> Iterator[str]:
    """A factor is claimed only if its interval has both ends."""
    if found and found.factor and found.low and found.high:
        guess = "would need" if found.extrapolated else "needs"
        yield (
            f"To match {ahead}, {found.behind} {guess} about {amount(found.factor)} times the FLOPs "
            f"({amount(found.low)} to {amount(found.high)}){', by extrapolation' if found.extrapolated else ''}."
        )


def _trend(pair: CurvePair, trend: Trend, behind: str) -> Iterator[str]:
    first, last = (gap if behind == pair.a else -gap for gap in trend.gaps)
    yield f"{behind}'s gap went from {first:+.1%} to {last:+.1%} since {amount(trend.since)} FLOPs."
    if trend.missing:
        yield f"No trend is claimed, since {trend.missing}."
    else:
        yield f"The trend favours {trend.favours}." if trend.favours else "That is no clear trend."


def _overtaking(pair: CurvePair) -> Iterator[str]:
    """Gaps that close fast at small budgets often level off, so only a measured crossing is claimed."""
    found = pair.crossover
    if found.at and not found.extrapolated:
        yield f"{found.ahead} overtook at {amount(found.at)} FLOPs ({_interval(found.low, found.high)})."


def findings(results: "Evaluation") -> list[str]:
    """Sentences on each pair of arms: the verdict and the catching up at their largest budget, and the crossovers."""
    if results.scaling is None:
        return []
    largest = {tuple(pair.arms): pair for pair in fair_pairs(results, results.scaling)}
    lines = []
    for budget, found, arms in largest.values():
        lines.append(f"At {amount(budget)} FLOPs: {verdict(found if found.difference >= 0 else found.swapped(), arms)}")
    for curves in results.scaling.pairs:
        is_fair = not any(pair.comparison.withheld for arms, pair in largest.items() if {*arms} == {curves.a, curves.b})
        catching_up = [_catching_up(curves, last) for last in curves.catch_up[-1:] if is_fair]
        lines.append(" ".join([*catching_up, _crossing(curves)]))
    return lines


def _catching_up(pair: CurvePair, found: CatchUp) -> str:
    goal, unit = f"{pair.other(found.behind)}'s score at {amount(found.budget)} FLOPs", UNITS[pair.against]
    if found.factor is None:
        return f"No number of {unit} in sight takes {found.behind} to {goal}."
    certainty = _interval(found.low, found.high) + (", an extrapolation" if found.extrapolated else "")
    return f"To reach {goal}, {found.behind} needs {amount(found.factor)} times the {unit} ({certainty})."


def _crossing(pair: CurvePair) -> str:
    found, unit = pair.crossover, UNITS[pair.against]
    ahead, behind, covered = found.ahead, pair.other(found.ahead), coverage(found.covers)
    if found.missing:
        return f"Crossover in {unit}: none is claimed, since {found.missing}."
    if found.at is None:
        start, end = map(amount, found.searched)
        conclusion = (
            f"does not rule one out from {amount(found.low)} on"
            if found.low
            else "rules one out past the measured points, if the curves keep their form"
        )
        return (
            f"Crossover in {unit}: none in sight. {ahead}'s curve stays below {behind}'s from {start} to {end}. "
            f"The 95% interval {conclusion}; it covers {covered}."
        )
    where = f"{amount(found.at)} ({_interval(found.low, found.high)}; it covers {covered})"
    if found.extrapolated:
        return (
            f"Crossover in {unit}: none was measured. If the curves kept their form, {ahead}'s would pass {behind}'s "
            f"at {where}. Gaps often level off, so take that as a budget to try, and not as a finding."
        )
    return f"Crossover in {unit}: {ahead} overtakes {behind} at {where}."


def _interval(low: float | None, high: float | None) -> str:
    if low:
        return f"95% interval {amount(low)} to {amount(high)}" if high else f"95% interval {amount(low)} or more"
    return f"95% interval {amount(high)} or less" if high else "the 95% interval has no end in sight on either side"
