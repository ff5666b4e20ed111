"""A report's `scaling` and a sweep's ranking, as tables."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from hchunk.evaluation.results import ArmScore, Comparison, CurvePoint, RankedSetting, Scaling, Verdict, beats_uniform
from hchunk.report.standings import about_intervals, share_interval
from hchunk.report.tables import Columns, TextTable, amount, millions

UNITS = {"flops": "FLOPs", "seconds": "seconds"}
TABLE_NAMES = ("ladder", "scores", "verdicts", "curves", "catch-up", "crossovers", "noise")


def _yes(value: bool) -> str:
    return "yes" if value else "no"


_PAIR: Columns = {"a": str, "b": str, "FLOPs": amount}
_DIFFERENCE: Columns = dict.fromkeys(["difference", "low", "high"], "{:+.4f}".format)


class FairPair(NamedTuple):
    """Two arms at one budget. They go by the arms' names, not by those of their models or pools."""

    budget: float
    comparison: Comparison
    arms: dict[str, ArmScore]

    @property
    def baseline(self) -> float:
        return self.arms[self.comparison.b].bits_per_byte


def fair_pairs(results: Verdict, scaling: Scaling) -> Iterator[FairPair]:
    """Each pair of arms at each budget that both have, from the smallest budget up."""
    known = {(comparison.a, comparison.b): comparison for comparison in results.comparisons}
    points = [(arm, point) for arm, own in scaling.points.items() for point in own]
    for budget in sorted({point.budget for _, point in points}):
        names = {arm: point.name for arm, point in points if point.budget == budget}
        for b, a in combinations(names, 2):
            comparison = known.get((names[a], names[b])) or known[names[b], names[a]].swapped()
            yield FairPair(budget, comparison.replace(a=a, b=b), {arm: results.arms[names[arm]] for arm in (a, b)})


def scaling_tables(results: Verdict, scaling: Scaling) -> dict[str, TextTable]:
    """Each table that has rows, under the name of its files."""
    pairs = list(fair_pairs(results, scaling))
    made = (
        ladder_table(results, scaling),
        _scores(results, scaling),
        _verdicts(pairs),
        _curves(scaling),
        _catch_up(scaling),
        _crossovers(scaling),
        _noise(pairs),
    )
    return {name: table for name, table in zip(TABLE_NAMES, made, strict=True) if table.rows}


def _scores(results: Verdict, scaling: Scaling) -> TextTable:
    columns: Columns = {"arm": str, "FLOPs": amount, "seconds": amount, "bits per byte": "{:.4f}".format}
    columns |= {"deviation": "{:.4f}".format, "seeds": str, "trials": str, "parameters": millions}
    columns |= {"best size": _yes, "setting": str}
    pools, rows, listed = results.pools, list[list[object]](), set[str]()
    for arm, points in scaling.points.items():
        for point in points:
            pool = pools.get(point.name)
            scores = [point.bits_per_byte, pool.seed_deviation if pool else None]
            search = [len(point.seeds), point.trials, point.parameters, point.best_size, point.setting]
            rows.append([arm, point.flops, point.seconds, *scores, *search])
            listed.update([point.name], pool.models if pool else [])
    # A model that hchunk did not train has no known compute.
    others = {name: score for name, score in results.arms.items() if name not in listed}
    rows += [[name, None, None, score.bits_per_byte, *[None] * 5, ""] for name, score in others.items()]
    note = (
        "Means over seeds, with their standard deviation. Of several trials, this is the best on validation. "
        "It is at its best size if a smaller and a larger model both did worse."
    )
    return TextTable.of("Scores", columns, rows, note)


def ladder_table(results: Verdict, scaling: Scaling) -> TextTable:
    """At each budget, the arms from the best down, and each one's distance from the best."""
    columns: Columns = {"FLOPs": amount, "arm": str, "reads": str, "bits per byte": "{:.4f}".format}
    columns |= {"gap": "{:+.1%}".format, "95% interval": str, "parameters": millions, "seconds": "{:,.0f}".format}
    points = [(arm, point) for arm, own in scaling.points.items() for point in own]
    best: dict[float, CurvePoint] = {}
    rows, covered = [], set()
    for arm, point in sorted(points, key=lambda entry: (entry[1].budget, entry[1].bits_per_byte)):
        leader = best.setdefault(point.budget, point)
        pair, score = results.between(point.name, leader.name), leader.bits_per_byte
        covered |= {pair.covers} if pair and not pair.withheld else set()
        gap = [pair.difference / score if pair and score else None, share_interval(pair, score)]
        units = results.arms[point.name].units
        rows.append([point.budget, arm, units, point.bits_per_byte, *gap, point.parameters, point.seconds])
    note = f"Each arm's best setting, scored on {scaling.text}. Fewer bits are better. {about_intervals(covered)}"
    return TextTable.of("The ladder", columns, rows, note.strip())


def _verdicts(pairs: list[FairPair]) -> TextTable:
    columns: Columns = {**_PAIR, **_DIFFERENCE, "share": "{:+.1%}".format, "better": str, "covers": str}
    rows = []
    for pair in pairs:
        found = pair.comparison
        share = found.difference / pair.baseline if pair.baseline else None
        better = found.winner or ("no verdict" if found.withheld else "no clear difference")
        rows.append(
            [found.a, found.b, pair.budget, found.difference, found.low, found.high, share, better, found.covers]
        )
    note = "a - b in bits per byte, its 95% interval, and its share of b's."
    return TextTable.of("At equal FLOPs", columns, rows, note)


def _noise(pairs: list[FairPair]) -> TextTable:
    columns: Columns = {**_PAIR, "noise": str, **_DIFFERENCE, "covers": str}
    rows = [
        [comparison.a, comparison.b, budget, noise, rise.difference, rise.low, rise.high, rise.covers]
        for budget, comparison, _ in pairs
        for noise, rise in (comparison.by or {}).get("noise", {}).items()
    ]
    return TextTable.of("Under noise", columns, rows, "a's rise in bits per byte less b's, with its 95% interval.")


def _curves(scaling: Scaling) -> TextTable:
    columns: Columns = {"arm": str, "against": str, "floor": "{:.4f}".format, "coefficient": "{:.4g}".format}
    columns |= {"exponent": "{:.4f}".format, "largest miss": "{:.2%}".format}
    rows = [
        [arm, UNITS[measure], curve.floor, curve.coefficient, curve.exponent, curve.largest_miss]
        for measure, curves in scaling.curves.items()
        for arm, curve in curves.items()
    ]
    note = (
        "Bits per byte = floor + coefficient / compute ^ exponent. Only four budgets or more get a floor. "
        "With two, the curve passes through both, and nothing tests its form."
    )
    return TextTable.of("Fitted curves", columns, rows, note)


def _catch_up(scaling: Scaling) -> TextTable:
    columns: Columns = {"behind": str, "ahead": str, "at FLOPs": amount, "in": str}
    columns |= {"factor": amount, "low": amount, "high": amount, "extrapolated": _yes}
    rows = []
    for pair in scaling.pairs:
        for found in pair.catch_up:
            figures = [found.factor, found.low, found.high, found.extrapolated]
            rows.append([found.behind, pair.other(found.behind), found.budget, UNITS[pair.against], *figures])
    note = "How many times the other's compute an arm needs to reach its score. An empty cell is out of sight."
    return TextTable.of("Catching up", columns, rows, note)


def _crossovers(scaling: Scaling) -> TextTable:
    columns: Columns = {"a": str, "b": str, "in": str, "at": amount, "low": amount, "high": amount}
    columns |= {"extrapolated": _yes, "ahead": str, "covers": str, "not claimed, since": str}
    rows = []
    for pair in scaling.pairs:
        found = pair.crossover
        figures = [found.at, found.low, found.high, found.extrapolated]
        rows.append([pair.a, pair.b, UNITS[pair.against], *figures, found.ahead, found.covers, found.missing])
    note = "Where the curves cross, and who is ahead after that. An empty cell is out of sight."
    return TextTable.of("Crossovers", columns, rows, note)


def ranking_table(ranking: list[RankedSetting], *, models: bool = True) -> TextTable:
    columns: Columns = {"arm": str, "FLOPs": amount, "rank": str}
    columns |= dict.fromkeys(["validation", "deviation"], "{:.4f}".format) | {"seeds": str}
    columns |= dict.fromkeys(["behind", "low", "high"], "{:+.4f}".format)
    columns |= {"bytes per unit": "{:.2f}".format, "seconds": amount, "text": str, "setting": str, "model": str}
    several_texts = len({row.text for row in ranking}) > 1
    rows = []
    for row in ranking:
        gap = row.behind_best
        rows.append(
            [
                *(row.arm, row.budget, row.rank, row.bits_per_byte, row.seed_deviation, len(row.seeds)),
                *((gap.difference, gap.low, gap.high) if gap else (None, None, None)),
                *(row.bytes_per_unit, row.seconds, row.text if several_texts else None),
                *(row.setting, row.models[0] if models else None),
            ]
        )
    note = "Ranked by bits per byte on the validation split, as a mean over seeds. ranking.csv names the folders."
    if any(row.behind_best for row in ranking):
        note += "\nThe gap to the best has a 95% interval, with an allowance for a setting that has one seed."
    if any(row.behind_best and row.behind_best.difference < 0 for row in ranking):
        note += "\nA setting that won on the seeds that all have stays first, whatever its further seeds score."
    if several_texts:
        note += "\nSettings that held out different text are ranked apart. To compare them, give data.validation."
    if edited := [model for row in ranking for model in row.edited or ()]:
        note += f"\nThese were edited after training, and are ranked as they are now: {', '.join(edited)}."
    for copies in dict.fromkeys(row.copies for row in ranking if row.copies):
        note += f"\nCopies among the validation documents are resampled with their originals: {copies:,}."
    if failed := [
        f"{row.arm} at {amount(row.budget)} FLOPs, rank {row.rank}"
        for row in ranking
        if row.uniform_bits_per_byte and not beats_uniform(row.bits_per_byte, row.uniform_bits_per_byte)
    ]:
        note += f"\nWarning: these settings are no better than a uniform guess: {'; '.join(failed)}."
    return TextTable.of("Ranking", columns, rows, note)
