"""A report's `scaling`, as tables and sentences."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from hchunk.report.sheets import Columns, Sheet
from hchunk.report.tables import better, coverage, verdict

UNITS = {"flops": "FLOPs", "seconds": "seconds"}
SHEETS = ("scores", "verdicts", "curves", "catch-up", "crossovers", "noise")


def amount(value: float) -> str:
    """Three figures, as in 4.25e12 or 1,250."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}" if rounded < 1e6 else f"{value:.3g}".replace("e+0", "e").replace("e+", "e")


def _yes(value: bool) -> str:
    return "yes" if value else "no"


def fair_pairs(results: dict[str, Any]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each budget with each of its comparisons, under the arms' own names."""
    points, known = results["scaling"]["points"], {(each["a"], each["b"]): each for each in results["comparisons"]}
    for budget in sorted({point["budget"] for own in points.values() for point in own}):
        names = {arm: point["name"] for arm, own in points.items() for point in own if point["budget"] == budget}
        for b, a in combinations(names, 2):
            found = known.get((names[a], names[b])) or _reversed(known[names[b], names[a]])
            yield budget, found | {"a": a, "b": b, "baseline": results["arms"][names[b]]["bits_per_byte"]}


def _reversed(found: dict[str, Any]) -> dict[str, Any]:
    low, high = (None if found[end] is None else -found[end] for end in ("high", "low"))
    by = {by: {part: _reversed(each) for part, each in parts.items()} for by, parts in found.get("by", {}).items()}
    return found | {"difference": -found["difference"], "low": low, "high": high, "by": by}


def sheets(results: dict[str, Any]) -> dict[str, Sheet]:
    """By the name of its files, each table that has rows."""
    scaling = results["scaling"]
    made = _scores(results), _verdicts(results), _curves(scaling), _catch_up(scaling), _crossovers(scaling)
    return {name: sheet for name, sheet in zip(SHEETS, (*made, _noise(results)), strict=True) if sheet.rows}


def _scores(results: dict[str, Any]) -> Sheet:
    columns: Columns = {"arm": str, "FLOPs": amount, "seconds": amount, "bits per byte": "{:.4f}".format}
    columns |= {"deviation": "{:.4f}".format, "seeds": "{}".format, "trials": "{}".format, "setting": str}
    rows = [
        [
            arm,
            *(point[key] for key in ("flops", "seconds", "bits_per_byte")),
            results["arms"][point["name"]].get("seed_deviation"),
            len(point["seeds"]),
            point["trials"],
            point["setting"],
        ]
        for arm, points in results["scaling"]["points"].items()
        for point in points
    ]
    # A model that hchunk did not train has no known compute.
    points = [
        results["arms"][point["name"]].get("models", [point["name"]])
        for own in results["scaling"]["points"].values()
        for point in own
    ]
    placed = {model for models in points for model in models}
    others = {name: arm for name, arm in results["arms"].items() if name not in placed and "models" not in arm}
    rows += [[name, None, None, arm["bits_per_byte"], None, None, None, ""] for name, arm in others.items()]
    note = "Means over seeds, with their standard deviation. Of several trials, this is the best on validation."
    return Sheet("Scores", columns, rows, note)


_SIGNED = dict.fromkeys(["difference", "low", "high"], "{:+.4f}".format)


def _verdicts(results: dict[str, Any]) -> Sheet:
    columns: Columns = {
        "a": str,
        "b": str,
        "FLOPs": amount,
        **_SIGNED,
        "share": "{:+.1%}".format,
        "better": str,
        "covers": str,
    }
    rows = [
        [
            *(each["a"], each["b"], budget, *(each[key] for key in _SIGNED)),
            each["difference"] / each["baseline"] if each["baseline"] else None,
            better(each) or "no clear difference",
            each["covers"],
        ]
        for budget, each in fair_pairs(results)
    ]
    return Sheet("At equal FLOPs", columns, rows, "a - b in bits per byte, its 95% interval, and its share of b's.")


def _noise(results: dict[str, Any]) -> Sheet:
    columns: Columns = {"a": str, "b": str, "FLOPs": amount, "noise": str, **_SIGNED, "covers": str}
    rows = [
        [each["a"], each["b"], budget, noise, *(rise[key] for key in _SIGNED), rise["covers"]]
        for budget, each in fair_pairs(results)
        for noise, rise in each.get("by", {}).get("noise", {}).items()
    ]
    return Sheet("Under noise", columns, rows, "a's rise in bits per byte less b's, with its 95% interval.")


def _curves(scaling: dict[str, Any]) -> Sheet:
    figures = {"floor": "{:.4f}".format, "coefficient": "{:.4g}".format, "exponent": "{:.4f}".format}
    columns: Columns = {"arm": str, "against": str, **figures, "largest miss": "{:.2%}".format}
    rows = [
        [arm, UNITS[measure], *(curve[key] for key in (*figures, "largest_miss"))]
        for measure, curves in scaling["curves"].items()
        for arm, curve in curves.items()
    ]
    note = (
        "Bits per byte = floor + coefficient / compute ^ exponent. Only four budgets or more get a floor. "
        "With two, the curve passes through both, and nothing tests its form."
    )
    return Sheet("Fitted curves", columns, rows, note)


def _catch_up(scaling: dict[str, Any]) -> Sheet:
    figures = dict.fromkeys(["factor", "low", "high"], amount)
    columns: Columns = {"behind": str, "ahead": str, "at FLOPs": amount, "in": str, **figures, "extrapolated": _yes}
    rows = [
        [
            *(each["behind"], pair["a" if each["behind"] == pair["b"] else "b"], each["budget"]),
            *(UNITS[pair["against"]], *(each[key] for key in (*figures, "extrapolated"))),
        ]
        for pair in scaling["pairs"]
        for each in pair["catch_up"]
    ]
    note = "How many times the other's compute an arm needs to reach its score. An empty cell is out of sight."
    return Sheet("Catching up", columns, rows, note)


def _crossovers(scaling: dict[str, Any]) -> Sheet:
    figures: Columns = dict.fromkeys(["at", "low", "high"], amount) | {
        "extrapolated": _yes,
        "ahead": str,
        "covers": str,
    }
    rows = [
        [pair["a"], pair["b"], UNITS[pair["against"]], *(pair["crossover"][key] for key in figures)]
        for pair in scaling["pairs"]
    ]
    note = "Where the curves cross, and who is ahead after that. An empty cell is out of sight."
    return Sheet("Crossovers", {"a": str, "b": str, "in": str, **figures}, rows, note)


def findings(results: dict[str, Any]) -> list[str]:
    """For each pair: the verdict and the catching up at its largest budget, and its crossovers."""
    scaling, lines = results["scaling"], []
    for (a, b), (budget, each) in {(each["a"], each["b"]): (at, each) for at, each in fair_pairs(results)}.items():
        arms = {
            arm: results["arms"][point["name"]]
            for arm in (a, b)
            for point in scaling["points"][arm]
            if point["budget"] == budget
        }
        lines.append(f"At {amount(budget)} FLOPs: {verdict(each, arms)}")
    for pair in scaling["pairs"]:
        lines.append(" ".join([*(_catching_up(pair, each) for each in pair["catch_up"][-1:]), _crossing(pair)]))
    return lines


def _catching_up(pair: dict[str, Any], found: dict[str, Any]) -> str:
    ahead, unit = pair["a" if found["behind"] == pair["b"] else "b"], UNITS[pair["against"]]
    goal = f"{ahead}'s score at {amount(found['budget'])} FLOPs"
    if found["factor"] is None:
        return f"No number of {unit} in sight takes {found['behind']} to {goal}."
    guess = ", an extrapolation" * found["extrapolated"]
    return (
        f"To reach {goal}, {found['behind']} needs {amount(found['factor'])} times the {unit} ({_span(found)}{guess})."
    )


def _crossing(pair: dict[str, Any]) -> str:
    found, unit = pair["crossover"], UNITS[pair["against"]]
    ahead, behind = found["ahead"], pair["a" if found["ahead"] == pair["b"] else "b"]
    covers = f"covers {coverage(found['covers'])}"
    if found["at"] is None:
        start, end = map(amount, found["searched"])
        doubt = (
            f"does not rule one out from {amount(found['low'])} on"
            if found["low"]
            else "rules one out past the measured points, if the curves keep their form"
        )
        return (
            f"Crossover in {unit}: none in sight. {ahead}'s curve stays below {behind}'s from {start} to {end}. "
            f"The 95% interval {doubt}; it {covers}."
        )
    guess = (
        " That is an extrapolation: it and its interval hold only if the curves keep their form."
        * found["extrapolated"]
    )
    where = f"{amount(found['at'])} ({_span(found)}; it {covers})"
    return f"Crossover in {unit}: {ahead} overtakes {behind} at {where}.{guess}"


def _span(found: dict[str, Any]) -> str:
    low, high = (found[end] and amount(found[end]) for end in ("low", "high"))
    if low and high:
        return f"95% interval {low} to {high}"
    if low or high:
        return f"95% interval {low} or more" if low else f"95% interval {high} or less"
    return "the 95% interval has no end in sight on either side"
