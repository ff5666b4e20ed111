"""What `hchunk eval --why` shows: where the FLOPs go, where the gap lies, and what a main network is worth."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from hchunk.evaluation.labels import CHUNK_PLACES, WINDOW_PLACES
from hchunk.evaluation.results import Comparison, Difference, PartDifference, Verdict, Verdicts
from hchunk.report.scaling import at_top_budget
from hchunk.report.table import Column, Table, amount, millions
from hchunk.report.verdict import LEARNED, best_first, by_pool, renamed

if TYPE_CHECKING:
    from hchunk.evaluation.result_files import Evaluation

# The headings of the splits that compare any two arms.
SPLITS = {
    "frequency": "word frequency",
    "length": "word length",
    "kind": "kind of text",
    "repeats": "seen earlier",
    "window": "in the window",
}
# The parts whose names need more words in a sentence.
PHRASES = {
    "other words": "less frequent words",
    "outside words": "the text outside words",
    "non-ASCII": "non-ASCII characters",
} | {place: f"a window's {place}" for place in WINDOW_PLACES}
WHOLE = 0.99  # A split that has this share of the text in one part says nothing.
TINY = 0.005  # A part under this share of the text is shown only if it has twice that share of the gap.
# The sentence names a part only if its share of the gap exceeds its share of the text by this much.
STANDS_OUT = 0.15
MAX_ARMS = 4  # side by side in a table


class GapPart(NamedTuple):
    by: str  # one of SPLITS
    name: str
    share: float  # of the text
    gap: PartDifference

    @property
    def phrase(self) -> str:
        return f"{PHRASES.get(self.name, self.name)} ({self.share:.0%} of the text)"


def explained(results: Evaluation) -> Evaluation:
    """Return the results with the sentence `why`, which is about the arms that the screen shows."""
    shown: Verdicts = by_pool(results)
    if results.scaling:
        shown = at_top_budget(shown, results.scaling)
    else:
        shown = renamed(shown, {name: arm.label or name for name, arm in shown.arms.items()})
    pair = explained_pair(shown)
    sentence = _sentence(pair) if pair else "There is no pair of arms, and so no gap to split."
    if pair and pair.withheld:
        sentence += " These two cannot be compared fairly, so this is no verdict."
    return results.replace(why=sentence, notes=[sentence, *results.notes])


def explained_pair(results: Verdict) -> Comparison | None:
    """Return the comparison to explain, as the worse arm less the better.

    It is that of the best H-Net with the best token arm, even if a control is ahead of the H-Net. Without token arms,
    it is that with the best other arm. Without an H-Net, it is the verdict's own.
    """
    arms = results.arms
    hnet = next((name for name in best_first(results) if arms[name].units in LEARNED), None)
    names = list(arms)
    if hnet:
        others = [name for name in best_first(results) if name != hnet]
        token_arms = [name for name in others if arms[name].reads_tokens]
        names = [hnet, *(token_arms or others)[:1]]
    better, *worse = results.deciding(names)
    return results.between(worse[0], better) if worse else None


def gap_parts(pair: Comparison) -> Iterator[GapPart]:
    """Yield each part of the text that says something about the pair's gap."""
    for by in SPLITS:
        parts = (pair.by or {}).get(by, {})
        sizes = {name: part.bytes for name, part in parts.items() if part.bytes}
        total = sum(sizes.values())
        if sizes and max(sizes.values()) < WHOLE * total:
            for name, size in sizes.items():
                if size >= TINY * total or abs(parts[name].difference) >= 2 * TINY * abs(pair.difference):
                    yield GapPart(by, name, size / total, parts[name])


def _sentence(pair: Comparison) -> str:
    """Say where the gap lies. A large part holds much of any gap, so a part must hold more than its share."""
    a, b, gap = pair.a, pair.b, pair.difference
    if pair.low is None:
        return "The text is too short to tell where the gap lies."
    clear = sorted((part for part in gap_parts(pair) if part.gap.is_clear), key=lambda part: part.gap.difference)
    lost = [part for part in clear if part.gap.difference > 0]
    won = [part for part in clear if part.gap.difference < 0]
    gain = f" It gains {-won[0].gap.difference:.4f} on {won[0].phrase}." if won else ""
    if not pair.is_clear:
        loss = f" It loses {lost[-1].gap.difference:.4f} on {lost[-1].phrase}." if lost else ""
        return f"{a} is level with {b} overall.{loss}{gain}" if clear else f"{a} is level with {b}, in each part too."

    def excess(part: GapPart) -> float:
        return part.gap.difference - part.share * gap

    def is_certain(part: GapPart) -> bool:
        """Some part exceeds its share by luck. So its interval, or that of the rest, must exclude an even spread."""
        rest = sum(other.high or 0 for name, other in (pair.by or {})[part.by].items() if name != part.name)
        return (part.gap.low or 0) > part.share * gap or rest < (1 - part.share) * gap

    behind = f"{a} is {gap:.4f} bits per byte behind {b}"
    standing_out = [part for part in lost if excess(part) >= STANDS_OUT * gap]
    if not standing_out:
        return f"{behind}, and no one part of the text stands out.{gain}"
    worst = max(standing_out, key=lambda part: (is_certain(part), excess(part)))
    doubt = "" if is_certain(worst) else " That excess could be luck."
    even = f"where an even spread would put {worst.share * gap:.4f}"
    return f"{behind}. It loses {worst.gap.difference:.4f} on {worst.phrase}, {even}.{doubt}{gain}"


def _shown_arms(results: Verdict) -> list[str]:
    """Return the explained pair, and then the best of the other arms."""
    pair = explained_pair(results)
    first = [pair.b, pair.a] if pair else []
    return list(dict.fromkeys([*first, *best_first(results)]))[:MAX_ARMS]


def cost_table(results: Verdict) -> Table:
    """Tabulate each arm's FLOPs and parameters by the part of its network."""
    shown = _shown_arms(results)
    arms = {name: arm.parts for name, arm in results.arms.items() if arm.parts and name in shown}
    # The deepest network has the most parts, in the order of its forward pass.
    names = dict.fromkeys(part for parts in sorted(arms.values(), key=len, reverse=True) for part in parts)
    rows = {name: [name] for name in (*names, "all")}
    for parts in arms.values():
        flops = sum(part.flops_per_byte for part in parts.values())
        parameters = sum(part.parameters for part in parts.values())
        for name in names:
            if (part := parts.get(name)) and (part.flops_per_byte or part.parameters):
                rows[name].append(f"{part.flops_per_byte / flops:5.1%} / {part.parameters / parameters:5.1%}")
            else:
                rows[name].append("")
        rows["all"].append(f"{amount(flops)} / {millions(parameters)}")
    note = "Each part's share of the FLOPs / of the parameters. The last row has the training FLOPs per byte."
    if others := [name for name in shown if name not in arms]:
        note += f" hchunk cannot count the parts of {', '.join(others)}."
    if len(results.arms) > len(shown):
        note += f" The JSON has all {len(results.arms):,} arms."
    filled = [row for row in rows.values() if any(row[1:])]
    return Table.of_cells(["part of the network", *arms], filled, "Where the FLOPs and parameters go", note)


def chunk_table(results: Verdict) -> Table:
    """Tabulate each H-Net's bits by place in the chunk, and what they rise by without its main network."""
    headings = [place.replace("byte ", "").replace("bytes", "").strip() for place in CHUNK_PLACES]
    columns = [Column("arm"), Column("byte of the chunk"), *(Column(heading, str) for heading in (*headings, "all"))]
    rows = []
    for name, arm in results.arms.items():
        if arm.by and arm.by.chunk and arm.by.without_main:
            both = zip(arm.by.chunk.values(), arm.by.without_main.values(), strict=True)
            places = [(part.bytes, part.bits, without.bits) for part, without in both]
            totals = [sum(figures) for figures in zip(*places, strict=True)]
            shares, costs, rises = [name, "share of the text"], ["", "bits per byte"], ["", "rise without main"]
            for size, bits, without in [*places, totals]:
                shares.append(f"{size / arm.bytes_scored:.0%}" if size else "")
                costs.append(f"{bits / size:.2f}" if size else "")
                rises.append(f"{(without - bits) / size:+z.3f}" if size else "")
            rows += [shares, costs, rises]
    note = (
        "Byte 1 is the first that a step of the main network predicts. For the rise, that network's output is replaced "
        "by its mean. This shows how much the model relies on it, and not how a model trained without it would do."
    )
    return Table(columns, rows, "By place in the chunk", note)


def _half_width(found: Difference) -> str:
    return "" if found.high is None else f"± {found.high - found.difference:.4f}"


def gap_table(results: Verdict, pair: Comparison) -> Table:
    """Tabulate the pair's gap under each split, and beside it the gaps of the next best arms."""
    others = [found for name in _shown_arms(results)[2:] if (found := results.between(name, pair.b))]
    columns = [Column("split"), Column("part"), Column("text", ".0%"), Column(f"{pair.a} - {pair.b}", "+z.4f")]
    columns += [Column("95%", _half_width), *(Column(other.a, "+z.4f") for other in others)]
    records, last = list[list[object]](), ""
    for by, name, share, part in gap_parts(pair):
        more = ((other.by or {})[by][name].difference for other in others)
        records.append([SPLITS[by] if by != last else "", name, share, part.difference, part, *more])
        last = by
    records.append(["all", "", 1, pair.difference, pair, *(other.difference for other in others)])
    note = (
        "What each part adds to the gap, in bits per byte, with its 95% interval. Each split adds up to the whole, "
        "but for tiny parts that only the JSON has."
    )
    if "frequency" in (pair.by or {}):
        note += " A word includes the space before it."
    if others:
        note += f" The further columns are other arms' gaps to {pair.b}."
    return Table(columns, records, "Where the gap lies", note)
