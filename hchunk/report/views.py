"""What a terminal or a notebook shows of a verdict: the answer, one table, and the caveats that apply.

What `hchunk eval --by` found, as tables.
"""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from hchunk.evaluation.result_files import Evaluation
from hchunk.evaluation.results import Comparison, NoisyScore, PartLoss, RetokenizedScore, Verdict, Verdicts
from hchunk.report.answer import answer, at_top_budget
from hchunk.report.display import Rows, View, as_text, warned
from hchunk.report.scaling_tables import ladder_table
from hchunk.report.standings import caveats, opening, standings, worse_first
from hchunk.report.tables import TextTable, breakdowns, by_pool, interval, renamed

PARTITIONS = {"frequency": "word frequency", "kind": "kind of text", "position": "position in the word"}

LossPart = TypeVar("LossPart")


def loss_tables(results: Verdict) -> Iterator[TextTable]:
    """The tables for each field that the arms' breakdowns have."""
    breakdowns = [arm.by for arm in results.arms.values() if arm.by is not None]
    for by in PARTITIONS:
        if any(partitions := [breakdown.get(by, {}) for breakdown in breakdowns]):
            yield from _partition_tables(by, partitions, results)
    if any(noisy := [breakdown.noise or {} for breakdown in breakdowns]):
        yield from _noise_tables(noisy, results)
    if any(retokenized := [breakdown.tokenization or {} for breakdown in breakdowns]):
        yield _tokenization_table(retokenized, results)


def _partition_tables(by: str, arms: list[dict[str, PartLoss]], results: Verdict) -> Iterator[TextTable]:
    present = {name for parts in arms for name, part in parts.items() if part.bytes}
    rows = _rows(arms, lambda part: _cell(part.contribution, part.bits_per_byte, ".2f"))
    rows = [[PARTITIONS[by], *results.arms], *(row for row in rows if row[0] in present), _total("all", results)]
    note = "What each part adds to bits per byte, and in brackets its bits over its own bytes."
    if by == "kind":
        note += " A token's bits are spread evenly over its bytes, so token and byte models do not compare here."
    yield TextTable(f"By {PARTITIONS[by]}", rows, note)
    yield from _differences(by, results.comparisons, "Each part of each difference, with its 95% interval.")


def _noise_tables(arms: list[dict[str, NoisyScore]], results: Verdict) -> Iterator[TextTable]:
    scores = _rows(arms, lambda score: _cell(score.bits_per_byte, score.bits_per_slip, "+.1f"))
    note = "Bits per byte, and in brackets the bits that a typo adds."
    yield TextTable("By noise", [["noise", *results.arms], _total("none", results), *scores], note)
    rises = _rows(arms, lambda score: f"{score.rise:+.4f}")
    yield TextTable("", [["rise", *results.arms], *rises], "The rise in bits per byte over the clean text's.")
    yield from _differences("noise", results.comparisons, "The difference between two rises, with its 95% interval.")


def _tokenization_table(arms: list[dict[str, RetokenizedScore]], results: Verdict) -> TextTable:
    scores = _rows(arms, lambda score: _cell(score.bits_per_byte, score.bytes_per_unit, ".2f"))
    rows = [["tokenization", *results.arms], _total("canonical", results), *scores]
    return TextTable("By tokenization", rows, "Bits per byte, and in brackets bytes per token.")


def _rows(arms: list[dict[str, LossPart]], cell: Callable[[LossPart], str]) -> list[list[str]]:
    """A row for each part that some arm has, with a cell for each arm."""
    names = dict.fromkeys(name for parts in arms for name in parts)
    return [[name, *(cell(parts[name]) if name in parts else "" for parts in arms)] for name in names]


def _cell(figure: float, in_brackets: float | None, form: str) -> str:
    return f"{figure:.4f}" + ("" if in_brackets is None else f" ({in_brackets:{form}})")


def _total(label: str, results: Verdict) -> list[str]:
    return [label, *(f"{arm.bits_per_byte:.4f}" for arm in results.arms.values())]


def _differences(by: str, comparisons: list[Comparison], note: str) -> Iterator[TextTable]:
    """A table of the parts in which some pair differs, if there are any."""
    rows = []
    for comparison in comparisons:
        pair = f"{comparison.a} - {comparison.b}"
        for name, part in (comparison.by or {}).get(by, {}).items():
            if part.difference:
                rows.append([pair, name, f"{part.difference:+.4f}", interval(part)])
                pair = ""
    if rows:
        yield TextTable("", [["pair", PARTITIONS.get(by, by), "difference", "95% interval"], *rows], note)


WIDTH = 100
MAX_WARNINGS = 5


def results_view(results: Verdicts) -> View:
    pooled = by_pool(results)
    pooled = worse_first(renamed(pooled, {name: arm.label or name for name, arm in pooled.arms.items()}))
    text = f"the {results['split']} split" if "split" in results else "the given text"
    return _screen(pooled, opening(pooled), standings(pooled, text))


def evaluation_view(results: Evaluation) -> View:
    if not (scaling := results.scaling):
        return results_view(results)
    pooled = worse_first(at_top_budget(by_pool(results), scaling))
    return _screen(pooled, answer(results, scaling), ladder_table(results, scaling))


def _screen(results: Verdicts, lines: list[str], main: TextTable) -> View:
    """The first line is what is quoted, so it is never broken. Sources, groups and `--by` add their tables."""
    yield from [*lines[:1], *_wrapped(lines[1:])]
    for shown in (main, *breakdowns(results), *loss_tables(results)):
        yield _narrowed(shown.rows)
        yield from _wrapped([shown.note])
    warnings = list(warned(caveats(results)))
    if len(warnings) > MAX_WARNINGS + 1:
        warnings[MAX_WARNINGS:] = [f"The JSON has {len(warnings) - MAX_WARNINGS:,} more warnings."]
    yield from _wrapped([*results.notes, *warnings])


def _narrowed(rows: Rows) -> Rows:
    """Where the arms' names are long, the table gives up the columns that the verdict does not rest on."""
    for heading in ("reads", "seconds", "parameters"):
        if rows and heading in rows[0] and len(as_text([rows]).partition("\n")[0]) > WIDTH:
            place = rows[0].index(heading)
            rows = [row[:place] + row[place + 1 :] for row in rows]
    return rows


def _wrapped(paragraphs: Iterable[str]) -> list[str]:
    return [textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False) for text in paragraphs]
