"""What the terminal and the pages open with: the verdict in plain sentences, and how far each arm is behind."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from hchunk.evaluation.results import SAMPLE, SAMPLE_AND_ALLOWANCE, ArmScore, Comparison, Verdict, Verdicts
from hchunk.report.tables import Columns, TextTable, amount, millions
from hchunk.support.text import size

Whole = TypeVar("Whole", bound=Verdicts)

MAX_ROWS = 10


def order(results: Verdict) -> list[str]:
    """The arms, best first."""
    return sorted(results.arms, key=lambda name: results.arms[name].bits_per_byte)


def worse_first(results: Whole) -> Whole:
    """The results with each difference turned to be the worse arm less the better, as they rank on the whole text."""
    place = {name: number for number, name in enumerate(order(results))}

    def turned(verdict: Verdict) -> list[Comparison]:
        return [pair if place[pair.a] > place[pair.b] else pair.swapped() for pair in verdict.comparisons]

    return results.replace(
        comparisons=turned(results),
        sources={name: part.replace(comparisons=turned(part)) for name, part in results.sources.items()},
        groups={name: part.replace(comparisons=turned(part)) for name, part in results.groups.items()},
    )


def no_verdict(causes: Sequence[str]) -> list[str]:
    return [f"{'Also' if number else 'No verdict'}: {cause}" for number, cause in enumerate(causes)]


def caveats(results: Mapping[str, Any]) -> list[str]:
    """The `warnings` of a result or a plan, less those that `no_verdict` gives as its causes."""
    return [warning for warning in results["warnings"] if warning not in results["withheld"]]


def opening(results: Verdict) -> list[str]:
    """The verdict, and then what it means for the user's tokenizer. It is empty if nothing was compared."""
    if results.withheld or not results.comparisons:
        return no_verdict(results.withheld)
    (best, *others), arms = order(results), results.arms
    unlike = [name for name in others if arms[name].reads_tokens != arms[best].reads_tokens]
    score = f"{arms[best].bits_per_byte:.4f} bits per byte"
    is_side_ahead = all(results.is_ahead(best, name) for name in unlike)
    if close := [name for name in others if not results.is_ahead(best, name)]:
        verdict = f"No clear winner: {best} is first, with {score}, but level with {', '.join(close)}."
    else:
        _, other = results.deciding(arms)
        verdict = f"Winner: {best}, with {score}. {other} needs {_gap(arms[other], arms[best]):.1%} more."
    return [verdict, *(_advice(results, best, unlike[0], is_clear=is_side_ahead) if unlike else ())]


def _gap(arm: ArmScore, best: ArmScore) -> float:
    return arm.bits_per_byte / best.bits_per_byte - 1 if best.bits_per_byte else 0.0


def _advice(results: Verdict, best: str, other: str, *, is_clear: bool) -> Iterator[str]:
    """`other` is the best arm of the other kind, tokens or bytes, and `is_clear` whether all of those are behind."""
    arms = results.arms
    if not is_clear:
        yield "This gives no reason to drop your tokenizer. More seeds or more held-out text may tell them apart."
    elif not arms[best].reads_tokens:
        yield f"You can drop the tokenizer: on this text and at this budget, {arms[best].units} beat it."
    else:
        yield f"Keep a tokenizer: on this text and at this budget, it beats {arms[other].units}."
        first = next(name for name, arm in arms.items() if arm.reads_tokens)
        if arms[first].units != arms[best].units and results.is_ahead(best, first):
            gap = _gap(arms[first], arms[best])
            yield f"Prefer {arms[best].units} to {arms[first].units}, which need {gap:.1%} more bits."


def share_interval(pair: Comparison | None, best: float) -> str | None:
    """A gap's interval, as a share of the `best` score. A pair that cannot be compared has none."""
    if pair is None or not best:
        return None
    if pair.withheld or pair.low is None or pair.high is None:
        return "no verdict"
    return f"{pair.low / best:+.1%} to {pair.high / best:+.1%}"


def about_intervals(covered: set[str]) -> str:
    if SAMPLE_AND_ALLOWANCE in covered:
        return "With one seed, an interval has an allowance for how much seeds differ."
    return "" if covered <= {SAMPLE} else "The intervals cover the seeds and the sample of text."


def standings(results: Verdicts, text: str) -> TextTable:
    """`text` says what was scored, such as "the test split"."""
    columns: Columns = {"arm": str, "reads": str, "bits per byte": "{:.4f}".format, "gap": "{:+.1%}".format}
    columns |= {"95% interval": str, "FLOPs": amount, "parameters": millions, "seconds": "{:,.0f}".format}
    ranked, rows, covered = order(results), [], set()
    best = results.arms[ranked[0]]
    budgets = {amount(float(f"{results.scale[name].flops:.2g}")) if name in results.scale else "" for name in ranked}
    budget = budgets.pop() if len(budgets) == 1 else ""
    for name in ranked[:MAX_ROWS]:
        arm, scale, pair = results.arms[name], results.scale.get(name), results.between(name, ranked[0])
        covered |= {pair.covers} if pair and pair.low is not None and not pair.withheld else set()
        gap = [None, None] if arm is best else [_gap(arm, best), share_interval(pair, best.bits_per_byte)]
        sizes = [None if budget else scale.flops, scale.parameters] if scale else [None, None]
        rows.append([name, arm.units, arm.bits_per_byte, *gap, *sizes, arm.get("seconds")])
    note = f"Fewer bits are better. Scored on {size(best.bytes_scored)} of {text}"
    note += f", after {budget} FLOPs of training. " if budget else ". "
    note += f"These are the best {MAX_ROWS} of {len(ranked):,}. " * (len(ranked) > MAX_ROWS)
    return TextTable.of("", columns, rows, (note + about_intervals(covered)).strip())


def about_curves(results: Verdicts, ends: Mapping[str, float], sample_bytes: int, split: str) -> str:
    """Say why the curves end in another order than the verdict's. Empty if they do not. `ends` is by arm."""
    by_curve, by_verdict = sorted(ends, key=ends.__getitem__), order(results)
    swapped = next(((first, other) for first, other in zip(by_curve, by_verdict, strict=True) if first != other), None)
    if swapped is None:
        return ""
    first, other = swapped
    scored = next(iter(results.arms.values())).bytes_scored
    return (
        f"The curves end with {first} ahead of {other} by {ends[other] - ends[first]:.4f} bits per byte, and the "
        f"verdict has them the other way round. The curves score a sample of {sample_bytes:,} bytes of the validation "
        f"split, while the verdict scores all {scored:,} bytes of the {split} split. Arms differ in which text suits "
        "them, so a sample can reverse a small gap. Go by the verdict and its interval."
    )
