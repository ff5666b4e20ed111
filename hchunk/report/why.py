"""What `hchunk eval --why` shows: where the FLOPs go, where the gap lies, and what a main network is worth."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hchunk.evaluation.results import Comparison, Difference, PartDifference, Verdict, Verdicts
from hchunk.report.scaling import at_top_budget
from hchunk.report.table import Column, Table, millions
from hchunk.report.verdict import best_first, by_pool, renamed

if TYPE_CHECKING:
    from hchunk.evaluation.result_files import Evaluation

# The splits that compare any two arms. Each has a heading, and a phrase for one of its parts.
SPLITS = {
    "frequency": ("word frequency", "{}"),
    "length": ("word length", "{}"),
    "kind": ("kind of text", "{}"),
    "repeats": ("seen earlier", "{}"),
    "window": ("in the window", "a window's {}"),
}
PHRASES = {
    "other words": "less frequent words",
    "outside words": "the text outside words",
    "non-ASCII": "non-ASCII characters",
}
WHOLE = 0.99  # A split that has this share of the text in one part says nothing.
TINY = 0.005  # A part under this share of the text is shown only if it has twice that share of the gap.
# The sentence names a part only if its share of the gap exceeds its share of the text by this much.
STANDS_OUT = 0.15
MAX_ARMS = 4  # side by side in a table


def explained(results: Evaluation) -> Evaluation:
    """Return the results with the sentence `why`, which is about the arms that the screen shows."""
    shown: Verdicts = by_pool(results)
    if results.scaling:
        shown = at_top_budget(shown, results.scaling)
    else:
        shown = renamed(shown, {name: arm.label or name for name, arm in shown.arms.items()})
    sentence = (
        _sentence(pair) if (pair := deciding_pair(shown)) else "There is no pair of arms, and so no gap to split."
    )
    return results.replace(why=sentence, notes=[sentence, *results.notes])


def deciding_pair(results: Verdict) -> Comparison | None:
    """Return the comparison that the verdict's first line is about, as the worse arm less the best."""
    best, *other = results.deciding(results.arms)
    return results.between(other[0], best) if other else None


def gap_parts(pair: Comparison) -> Iterator[tuple[str, str, float, PartDifference]]:
    """Yield the split, the name, the share of the text and the difference of each part that says something."""
    for by in SPLITS:
        parts = (pair.by or {}).get(by, {})
        sizes = {name: part.bytes for name, part in parts.items() if part.bytes}
        if sizes and max(sizes.values()) < WHOLE * (total := sum(sizes.values())):
            for name, size in sizes.items():
                if size >= TINY * total or abs(parts[name].difference) >= 2 * TINY * abs(pair.difference):
                    yield by, name, size / total, parts[name]


def _sentence(pair: Comparison) -> str:
    """Say where the gap lies. A large part holds much of any gap, so a part must hold more than its share."""
    a, b, gap = pair.a, pair.b, pair.difference
    if pair.low is None:
        return "The text is too short to tell where the gap lies."
    clear = [
        (part.difference, share, f"{SPLITS[by][1].format(PHRASES.get(name, name))} ({share:.0%} of the text)")
        for by, name, share, part in gap_parts(pair)
        if part.low is not None and part.high is not None and part.low * part.high > 0
    ]
    lost, won = [part for part in clear if part[0] > 0], [part for part in clear if part[0] < 0]
    # Of the parts that stand out, one that holds most of the gap comes first.
    ranked = sorted(lost, key=lambda part: (part[0] <= gap / 2, part[1] * gap - part[0]))
    standing_out = [part for part in ranked if part[0] >= (part[1] + STANDS_OUT) * gap]
    if not pair.leader:
        leads = [
            f"{arm} is ahead on {max(own, key=lambda part: abs(part[0]))[2]}"
            for arm, own in ((b, lost), (a, won))
            if own
        ]
        found = f"{a} and {b} are level overall, " + (f"but {' and '.join(leads)}." if leads else "and in each part.")
    elif not standing_out:
        found = f"{a} is {gap:.4f} bits per byte behind {b}, and no one part of the text stands out as the cause."
    else:
        own, _, where = standing_out[0]
        found = f"{a} is {gap:.4f} bits per byte behind {b}, and {'all' if own >= gap else f'{own / gap:.0%}'} of that "
        found += f"lies in {where}" + (f", while it is ahead on {min(won)[2]}." if won else ".")
    return "The comparison is not fair, but as scored, " * bool(pair.withheld) + found


def _shown_arms(results: Verdict) -> list[str]:
    """Return the pair that decides the verdict, and then the best of the other arms."""
    return list(dict.fromkeys([*results.deciding(results.arms), *best_first(results)]))[:MAX_ARMS]


def cost_table(results: Verdict) -> Table:
    """Tabulate each arm's FLOPs and parameters by the part of its network."""
    shown = _shown_arms(results)
    arms = {name: arm.parts for name, arm in results.arms.items() if arm.parts and name in shown}
    # The deepest network has the most parts, in the order of its forward pass.
    names = dict.fromkeys(part for parts in sorted(arms.values(), key=len, reverse=True) for part in parts)
    rows = {name: [name] for name in (*names, "all")}
    for parts in arms.values():
        totals = [sum(part[key] for part in parts.values()) for key in ("flops_per_byte", "parameters")]
        for name in names:
            figures = [parts[name].flops_per_byte, parts[name].parameters] if name in parts else [0, 0]
            shares = (f"{figure / total:5.1%}" for figure, total in zip(figures, totals, strict=True))
            rows[name].append(" / ".join(shares) * any(figures))
        rows["all"].append(f"{totals[0]:.2e} / {millions(totals[1])}".replace("e+0", "e").replace("e+", "e"))
    note = (
        "Each part's share of the FLOPs / of the parameters. The last row has the training FLOPs per byte of this text."
    )
    if others := [name for name in shown if name not in arms]:
        note += f" hchunk cannot count the parts of {', '.join(others)}."
    note += f" The JSON has all {len(results.arms):,} arms." * (len(results.arms) > len(shown))
    filled = [row for row in rows.values() if any(row[1:])]
    return Table.of_cells(["part of the network", *arms], filled, "Where the FLOPs and parameters go", note)


def chunk_table(results: Verdict) -> Table:
    """Tabulate each H-Net's bits by place in the chunk, and what they rise by without its main network."""
    headings, rows = list[str](), []
    for name, arm in results.arms.items():
        if arm.by and (parts := arm.by.chunk) and (ablated := arm.by.without_main):
            headings = [place.replace("byte ", "").replace("bytes", "").strip() for place in parts]
            sizes = [*(part.bytes for part in parts.values()), arm.bytes_scored]
            bits, without = ([part.bits for part in own.values()] for own in (parts, ablated))
            rises = [more - less for more, less in zip(without, bits, strict=True)]
            rows.append([name, "share of the text", *(f"{size / arm.bytes_scored:.0%}" * bool(size) for size in sizes)])
            for label, own, form in (("bits per byte", bits, ".2f"), ("without the main network", rises, "+z.3f")):
                figures = zip([*own, sum(own)], sizes, strict=True)
                rows.append(["", label, *(format(figure / size, form) if size else "" for figure, size in figures)])
    columns = [Column("arm"), Column("byte of the chunk"), *(Column(heading, str) for heading in (*headings, "all"))]
    note = (
        'A step of the main network first predicts byte 1. "Without" replaces its output by its mean. That shows how '
    )
    note += "much this model relies on it, and not how a model trained without it would do."
    return Table(columns, rows, "By place in the chunk", note)


def _half_width(found: Difference) -> str:
    return "" if found.high is None else f"± {found.high - found.difference:.4f}"


def gap_table(results: Verdict, pair: Comparison) -> Table:
    """Tabulate the deciding pair's gap under each split, and beside it the gaps of the next best arms."""
    others = [found for name in _shown_arms(results)[2:] if (found := results.between(name, pair.b))]
    columns = [Column("split"), Column("part"), Column("text", ".0%"), Column(f"{pair.a} - {pair.b}", "+.4f")]
    columns += [Column("95%", _half_width), *(Column(other.a, "+.4f") for other in others)]
    records, last = list[list[object]](), ""
    for by, name, share, part in gap_parts(pair):
        more = ((other.by or {})[by][name].difference for other in others)
        records.append([SPLITS[by][0] * (by != last), name, share, part.difference, part, *more])
        last = by
    records.append(["all", "", 1, pair.difference, pair, *(other.difference for other in others)])
    note = "What each part adds to the gap, in bits per byte, with its 95% interval. Each split adds up to the whole, "
    note += "but for tiny parts that only the JSON has."
    note += f" The further columns are other arms' gaps to {pair.b}." * bool(others)
    return Table(columns, records, "Where the gap lies", note)
