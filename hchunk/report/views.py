"""What a terminal or a notebook shows of a verdict: the answer, one table, and the caveats that apply."""

import textwrap
from collections.abc import Iterable

from hchunk.display import Rows, View, as_text, warned
from hchunk.evaluation.result_files import Evaluation
from hchunk.evaluation.results import Verdicts
from hchunk.report.answer import answer, at_top_budget
from hchunk.report.loss_tables import loss_tables
from hchunk.report.scaling_tables import ladder_table
from hchunk.report.standings import caveats, opening, standings, worse_first
from hchunk.report.tables import TextTable, breakdowns, by_pool, renamed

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
