"""What a terminal or a notebook shows of a run's results, and of an evaluation."""

from hchunk.display import View, warned
from hchunk.evaluation.result_files import Evaluation
from hchunk.evaluation.results import Verdicts
from hchunk.report.answer import findings
from hchunk.report.loss_tables import loss_tables
from hchunk.report.scaling_tables import scaling_tables
from hchunk.report.standings import headline, standings, worse_first
from hchunk.report.tables import breakdowns, by_pool, mixture_table, seeds_table, table, verdict, verdicts, with_notes


def results_view(results: Verdicts) -> View:
    results = worse_first(results)
    pooled = by_pool(results)
    yield from filter(None, [headline(pooled)])
    yield from with_notes([standings(pooled)])
    yield from results.notes
    yield table(pooled.arms)
    yield seeds_table(results)
    yield mixture_table(results.get("mixture") or [])
    yield from with_notes([*breakdowns(pooled), *loss_tables(pooled)])
    yield from verdicts(pooled)
    if within_runs := [verdict(pair, results.arms) for pair in results.comparisons if pair.same_run]:
        yield from ["\nEach run alone:", *within_runs]
    yield from warned(results.warnings)


def evaluation_view(results: Evaluation) -> View:
    if not (scaling := results.scaling):
        yield from results_view(results)
        return
    pooled = worse_first(by_pool(results))
    yield results.answer or ""
    tables = (shown for name, shown in scaling_tables(results, scaling).items() if name in ("ladder", "scores"))
    yield from with_notes([*tables, *breakdowns(pooled), *loss_tables(pooled)])
    yield from [f"Scored on {scaling.text}.", *findings(results), *results.notes, *warned(results.warnings)]
