"""Results and plans as tables and sentences, the same in the terminal and in the report."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from hchunk.evaluation.results import SAMPLE, ArmScore, Comparison, Difference, Verdict, Verdicts
from hchunk.report.display import View
from hchunk.support.text import duration, size

if TYPE_CHECKING:
    from hchunk.data.corpus.corpus import CorpusSizes, MixedSource
    from hchunk.data.corpus.overlap import Overlap

MAX_PARTS = 50
VERDICT_COLUMNS = ["verdict", "lead, with 95% interval"]
LONGEST_NAME = 60

AnyVerdict = TypeVar("AnyVerdict", bound=Verdict)


# For each column: its heading, and how to format a value.
Columns = dict[str, Callable[[Any], str]]


class TextTable(NamedTuple):
    title: str
    rows: list[list[str]]  # The first is the header.
    note: str
    values: Sequence[Sequence[Any]] = ()  # For a table that is also a file: the header and the rows, unrounded.

    @classmethod
    def of(cls, title: str, columns: Columns, values: list[list[Any]], note: str) -> "TextTable":
        """Format rows of `values`, in which None is an empty cell. An empty column is not shown."""
        shown = [
            [heading, *("" if row[number] is None else show(row[number]) for row in values)]
            for number, (heading, show) in enumerate(columns.items())
        ]
        rows = zip(*(column for column in shown if any(column[1:])), strict=True)
        return cls(title, list(map(list, rows)), note, [list(columns), *values])


def with_notes(tables: Iterable[TextTable]) -> View:
    for shown in tables:
        yield shown.rows
        yield f"{shown.note}\n"


def amount(value: float) -> str:
    """`value` to three significant figures, as in 4.25e12 or 1,250."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}" if rounded < 1e6 else f"{value:.3g}".replace("e+0", "e").replace("e+", "e")


def millions(count: int) -> str:
    return f"{count / 1e6:,.2f}M"


# For each field that gets a row: its label, and how to format it.
Records = dict[str, tuple[str, Callable[[Any], str]]]

ROWS: Records = {
    "bits_per_byte": ("bits per byte", "{:.4f}".format),
    "seed_deviation": ("its standard deviation over seeds", "{:.4f}".format),
    "seeds": ("seeds", lambda seeds: ", ".join(map(str, seeds))),
    "bytes_scored": ("bytes scored", "{:,}".format),
    "layout": ("layout", str),
    "bytes_per_unit": ("bytes per token or chunk", "{:.2f}".format),
    "target_bytes_per_unit": ("its target", "{:.2f}".format),
    "bpe_agreement": ("starts shared with tokens (F1)", "{:.2f}".format),
    "vocab_size": ("vocabulary", "{:,}".format),
    "parameters": ("parameters", millions),
    "embedding_parameters": ("of which embeddings", millions),
    "main_parameters": ("of which the main network", millions),
    "flops_per_byte": ("training FLOPs per byte", "{:.3e}".format),
    "mismatch": ("against the first arm", "{:+.1%}".format),
    "flops": ("FLOPs spent", "{:.3e}".format),
    "earlier_flops": ("FLOPs of the model that it started from", "{:.3e}".format),
    "steps": ("steps", "{:,}".format),
    "bytes_trained": ("text read", size),
    "epochs": ("epochs", "{:,.2f}".format),
    "seconds": ("seconds", "{:,.1f}".format),
    "seconds_estimated": ("expected time of its steps", duration),
    "peak_memory": ("expected peak memory", size),
}


def table(arms: Mapping[str, Mapping[str, Any]], shown: Records = ROWS) -> list[list[str]]:
    """A header, then a row for each figure that some arm has. Arms are the columns."""
    rows = [["", *arms]]
    for key, (label, show) in shown.items():
        values = [arm.get(key) for arm in arms.values()]
        if any(value is not None for value in values):
            rows.append([label, *("" if value is None else show(value) for value in values)])
    return rows


def by_pool(results: Verdicts) -> Verdicts:
    """The results with each pool over seeds in place of its models. With no pool, they are as they were."""
    if not (pools := results.pools):
        return results
    pairs = [frozenset((comparison.a, comparison.b)) for comparison in results.comparisons]
    # A model that stands outside every pool, and is no copy of one inside, is compared with the pools.
    shown = {name for pair in pairs if not pair.isdisjoint(pools) for name in pair} | pools.keys()
    shown_pairs = {pair for pair in pairs if pair <= shown}
    # Pools of unlike budgets are no fair pair, so they are left to the JSON unless there is no other pair.
    fair_pairs = {pair for pair in shown_pairs if len({pools[name].budget for name in pair if name in pools}) < 2}
    wanted = fair_pairs or shown_pairs

    def narrowed(verdict: AnyVerdict) -> AnyVerdict:
        return verdict.replace(
            arms={name: arm for name, arm in verdict.arms.items() if name in shown},
            comparisons=[comparison for comparison in verdict.comparisons if {comparison.a, comparison.b} in wanted],
        )

    return narrowed(results).replace(
        sources={name: narrowed(verdict) for name, verdict in results.sources.items()},
        groups={name: narrowed(verdict) for name, verdict in results.groups.items()},
    )


def renamed(results: AnyVerdict, names: Mapping[str, str]) -> AnyVerdict:
    """The results for just the arms in `names`, by source and by group too, under their new names."""
    pairs = [pair for pair in results.comparisons if {pair.a, pair.b} <= names.keys()]
    kinds = [kind for kind in ("sources", "groups") if kind in results]
    more = {kind: {name: renamed(part, names) for name, part in results[kind].items()} for kind in kinds}
    if "scale" in results:
        more["scale"] = {names[name]: scale for name, scale in results["scale"].items() if name in names}
    return results.replace(
        arms={new: results.arms[name] for name, new in names.items()},
        comparisons=[pair.replace(a=names[pair.a], b=names[pair.b]) for pair in pairs],
        **more,
    )


def verdicts(results: Verdict) -> list[str]:
    """A sentence for each comparison."""
    return [verdict(comparison, results.arms) for comparison in results.comparisons]


def verdict(comparison: Comparison, arms: Mapping[str, ArmScore]) -> str:
    a, b, difference = comparison.a, comparison.b, comparison.difference
    if comparison.withheld:
        return f"There is no verdict on {a} and {b}, which cannot be compared fairly here."
    if (winner := comparison.winner) is None:
        lead = f"There is no clear difference between {a} and {b}"
    else:
        lead = f"{winner} is better than {comparison.other(winner)}"
    share = f" ({difference / baseline:+.1%})" if (baseline := arms[b].bits_per_byte) else ""
    if comparison.low is None:
        certainty = "from too little text for an interval"
    else:
        certainty = f"with a 95% interval of {interval(comparison)} that covers {coverage(comparison.covers)}"
    return f"{lead}: {a} - {b} = {difference:+.4f} bits per byte{share}, {certainty}."


def coverage(covers: str) -> str:
    return f"the {covers} alone, not seeds" if covers == SAMPLE else f"the {covers}"


def interval(difference: Difference) -> str:
    return "too little text" if difference.low is None else f"{difference.low:+.4f} to {difference.high:+.4f}"


def breakdowns(results: Verdicts) -> Iterator[TextTable]:
    """A table of the verdicts by source, and one by group."""
    for kind, parts in (("source", results.sources), ("group", results.groups)):
        if parts:
            yield _breakdown(kind, parts, results)


def _breakdown(kind: str, parts: dict[str, Verdict], whole: Verdict) -> TextTable:
    sizes = {name: next(iter(part.arms.values())).bytes_scored for name, part in parts.items()}
    shown = set(sorted(sizes, key=sizes.__getitem__, reverse=True)[:MAX_PARTS])
    has_copies = any(part.copies for part in parts.values())
    rows = [[kind, "bytes", *["copies"] * has_copies, *whole.arms, *VERDICT_COLUMNS * bool(whole.comparisons)]]
    for name, part in parts.items():
        if name in shown:
            lead = [_short(name), f"{sizes[name]:,}", *[f"{part.copies or 0:,}"] * has_copies]
            rows.append([*lead, *(f"{arm.bits_per_byte:.4f}" for arm in part.arms.values()), *_verdict_cells(part)])
    note = f"Bits per byte for each {kind}."
    if whole.comparisons:
        note += " The lead is over the best arm of the other kind, tokens or bytes, or else over the second."
        note += " Where the arms are equal, one row in twenty still shows a lead."
    if has_copies:
        note += f" Copies are documents that repeat another of their {kind}, and are resampled with it."
    if kind == "group" and "group 1" in parts:
        note += " The groups are numbered in the order of the JSON. To show their names, give quote=true or --quote."
    if len(shown) < len(parts):
        note += f" These are the largest {len(shown)} of {len(parts):,}; the JSON has them all."
    return TextTable(f"By {kind}", rows, note)


def _verdict_cells(part: Verdict) -> list[str]:
    if not part.comparisons:
        return []
    best, other = part.deciding(part.arms)
    pair, score = part.between(other, best), part.arms[best].bits_per_byte
    if pair is None or pair.withheld or pair.low is None or pair.high is None or not score:
        return ["no verdict", ""]
    lead = f"{pair.difference / score:.1%} ± {(pair.high - pair.difference) / score:.1%}"
    return [f"{best} leads" if pair.winner else "level", lead]


def _short(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"...{name[3 - LONGEST_NAME :]}"


def mixture_table(mixture: Sequence["MixedSource"]) -> list[list[str]]:
    """There are no rows unless sources are mixed by weight."""
    rows = [
        [_short(mixed.source), size(mixed.bytes), f"{mixed.share:.1%}", *map("{:,.2f}".format, mixed.epochs.values())]
        for mixed in mixture
    ]
    return rows and [["training source", "text", "share", *(f"epochs of {arm}" for arm in mixture[0].epochs)], *rows]


def corpus_table(corpus: "CorpusSizes", overlaps: Mapping[str, "Overlap"]) -> list[list[str]]:
    rows = [["split", "documents", "bytes", "passages also in train", "their bytes"]]
    for name, split in corpus.splits.items():
        counts = [f"{shared.passages:,}", f"{shared.bytes:,}"] if (shared := overlaps.get(name)) else ["", ""]
        rows.append([name, f"{split.documents:,}", f"{split.bytes:,}", *counts])
    return rows
