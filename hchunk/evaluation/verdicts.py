"""Compares each pair of scored models: on the whole text, by source and by group."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hchunk.data.corpus.holdout import FEW_DOCUMENTS
from hchunk.data.corpus.table import Ints, group_key
from hchunk.data.corpus.windows import Windows
from hchunk.data.formats.base import NO_GROUP
from hchunk.evaluation.attribution import part_estimates
from hchunk.evaluation.fairness import about_copies, count_copies
from hchunk.evaluation.judge import Conditions, Judge, Subsets
from hchunk.evaluation.pools import about_pools
from hchunk.evaluation.results import ArmScore, Comparison, PoolScore, Verdict, Verdicts
from hchunk.evaluation.scale import notes, scales, xz_bits_per_byte
from hchunk.evaluation.scored_models import ScoredModels
from hchunk.evaluation.warnings import about_setups


def compare(scored: ScoredModels, source_names: Sequence[str], conditions: Conditions) -> Verdicts:
    """Compare each pair of models, and of pools, name the winner, and collect the warnings.

    `source_names` names the sources of the windows. The warnings include what withholds the verdict.
    """
    windows, judge = scored.windows, Judge(scored, conditions)
    subsets = {"sources": _by_source(windows, source_names), "groups": _by_group(windows)}
    whole = _verdict(scored, np.arange(len(windows)))
    judge.decide_whole(whole, subsets)
    parts: dict[str, dict[str, Verdict]] = {kind: {} for kind in subsets}
    for kind, own in subsets.items():
        for name, which in own.items():
            parts[kind][name] = _verdict(scored, which)
            judge.decide_part(parts[kind][name], which)
    for name, arm in whole.arms.items():
        if sizes := scored.sizes.get(scored.models_of(name)[0]):
            arm.earlier_flops = sizes.earlier_flops
        if name in judge.contenders and judge.label(name) != name:
            arm.label = judge.label(name)
    if scored.attributions:
        _add_breakdowns(whole, scored)
    _mark_pairs_within_runs(whole, scored)
    scale, xz = scales(scored, whole), xz_bits_per_byte(windows)
    scores = {judge.label(name): whole.arms[name].bits_per_byte for name in judge.contenders}
    sized = {judge.label(name): scale[name] for name in judge.contenders if name in scale}
    copy_notes, copy_warnings = about_copies(windows)
    warnings = [*judge.caveats, *scored.warnings, *about_setups(scored.origins), *about_pools(scored.pools)]
    warnings += [*copy_warnings, *(_about_short_parts(windows, subsets) if whole.comparisons else ())]
    return Verdicts(
        **whole,
        sources=parts["sources"],
        groups=parts["groups"],
        scale=scale,
        xz_bits_per_byte=xz,
        notes=[*copy_notes, *notes(scores, sized, xz)],
        warnings=list(dict.fromkeys(warnings)),
    )


def _verdict(scored: ScoredModels, which: Ints) -> Verdict:
    """The scores on the windows whose numbers are in `which`, for a `Judge` to decide on."""
    size, estimates = int(scored.windows.sizes[which].sum()), scored.estimates(which)
    arms = {
        name: ArmScore(
            bits_per_byte=estimates.value(name),
            bytes_scored=size,
            bytes_per_unit=size / int(tally.units[which].sum()),
            units=scored.units[name],
        )
        for name, tally in scored.tallies.items()
    }
    for name, pool in scored.pools.items():
        if len(pool.models) > 1:
            arms[name] = PoolScore(
                **_mean([arms[model] for model in pool.members]),
                seed_deviation=float(estimates.by_seed(name).std(ddof=1)),
                budget=pool.budget,
                seeds=pool.seeds,
                models=pool.members,
            )
    comparisons = [Comparison(a=a, b=b, **estimates.difference(a, b)) for a, b in _pairs(scored)]
    copies = count_copies(scored.windows, which)
    return Verdict(winner=None, withheld=[], arms=arms, comparisons=comparisons, copies=copies)


def _pairs(scored: ScoredModels) -> Iterator[tuple[str, str]]:
    """Each `(a, b)` to compare, with `b` the earlier: all models, and then each pool with all that lie outside it."""
    models = scored.tallies.keys()
    yield from ((a, b) for b, a in combinations(models, 2))
    yield from ((a, b) for b, a in combinations(scored.entries, 2) if a not in models or b not in models)


def _mean(figures: list[Any]) -> Any:
    """The mean of results of one type, field by field. A count that they all share stays a whole number."""
    first = figures[0]
    if isinstance(first, dict):
        return type(first)({key: _mean([result[key] for result in figures]) for key in first})
    return first if len(set(figures)) == 1 else float(np.mean(figures))


def _add_breakdowns(verdict: Verdict, scored: ScoredModels) -> None:
    """Give each arm and each comparison its `by`."""
    attributions = {name: [scored.attributions[model] for model in scored.models_of(name)] for name in verdict.arms}
    for name, arm in verdict.arms.items():
        arm.by = _mean([attribution.breakdown for attribution in attributions[name]])
    estimates = part_estimates(scored.attributions, scored.pools, scored.windows)
    for pair in verdict.comparisons:
        a, b = pair.a, pair.b
        shared = attributions[a][0].parts_shared_with(attributions[b][0])
        pair.by = {by: {part: estimates[by, part].difference(a, b) for part in parts} for by, parts in shared.items()}


def _mark_pairs_within_runs(verdict: Verdict, scored: ScoredModels) -> None:
    run_of = {name: folder.resolve().parent for name, folder in scored.folders.items()}
    pooled_runs = {run_of[model] for pool in verdict.pools.values() for model in pool.models}
    for pair in verdict.comparisons:
        if run_of.get(pair.a) in pooled_runs and run_of[pair.a] == run_of.get(pair.b):
            pair.same_run = True


def _about_short_parts(windows: Windows, parts: dict[str, Subsets]) -> Iterator[str]:
    for kind, subsets in parts.items():
        if short := sum(len(which) - len(windows.in_copies(which)) < FEW_DOCUMENTS for which in subsets.values()):
            yield (
                f"{short:,} of {len(subsets):,} {kind} have under {FEW_DOCUMENTS} windows, "
                "too few for a sound interval. Copies are not counted."
            )


def _by_label(labels: NDArray[np.integer[Any]]) -> dict[int, Ints]:
    """For each label, the numbers of the windows that have it."""
    order = labels.argsort(kind="stable")
    distinct, firsts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, firsts[1:]), strict=True))


def _by_source(windows: Windows, names: Sequence[str]) -> Subsets:
    if len(names) < 2:
        return {}
    unique = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
    return {unique[source]: which for source, which in _by_label(windows.sources).items()}


def _by_group(windows: Windows) -> Subsets:
    if not windows.documents.groups.any():
        return {}
    no_group = group_key(NO_GROUP)  # Sources that name no group field join the records that lack theirs.
    by_key = _by_label(np.where(windows.groups, windows.groups, np.uint64(no_group)))
    names = windows.documents.group_names(by_key) | ({no_group: NO_GROUP} if no_group in by_key else {})
    by_name = {names[key]: by_key[key] for key in sorted(names, key=names.__getitem__)}
    return {} if list(by_name) == [NO_GROUP] else by_name
