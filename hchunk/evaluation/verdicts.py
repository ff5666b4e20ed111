"""Compares each pair of scored models: on the whole text, on each of its sources, and on each of its groups."""

import lzma
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hchunk.data.corpus.table import Ints, group_key
from hchunk.data.corpus.windows import Windows
from hchunk.data.formats.base import NO_GROUP
from hchunk.evaluation.intervals import Estimates, clusters, count_copies
from hchunk.evaluation.judge import Conditions, Judge, Subsets
from hchunk.evaluation.results import ArmScore, Comparison, PartDifference, PoolScore, Scale, Verdict, Verdicts
from hchunk.evaluation.scored_models import ScoredModels
from hchunk.evaluation.scoring import Floats
from hchunk.evaluation.spans import SharedSpans
from hchunk.evaluation.warnings import (
    about_characters,
    about_copies,
    about_pools,
    about_setups,
    about_short_parts,
    notes,
)

XZ_BYTES = 2**23  # Longer text is sampled. This is the size of xz's default dictionary, so no higher level does better.
BYTES_PER_TOKEN = 4  # assumed where no arm has a tokenizer

_xz_scores: dict[str, float] = {}  # by the text's hash, since every run of a sweep scores the same text


def compare(scored: ScoredModels, source_names: Sequence[str], conditions: Conditions) -> Verdicts:
    """Compare each pair of models and of pools, name the winner, and collect the warnings.

    `source_names` names the sources of the scored text. The causes that withhold the verdict are among the warnings
    too.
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
    scale, xz = _scales(scored, whole), _xz_score(windows)
    scores = {judge.label(name): whole.arms[name].bits_per_byte for name in judge.contenders}
    sized = {judge.label(name): scale[name] for name in judge.contenders if name in scale}
    copy_notes, copy_warnings = about_copies(windows)
    warnings = [*judge.warnings, *scored.warnings, *about_setups(scored.origins), *about_pools(scored.pools)]
    warnings += [*copy_warnings, *(about_short_parts(windows, subsets) if whole.comparisons else ())]
    return Verdicts(
        **whole,
        sources=parts["sources"],
        groups=parts["groups"],
        scale=scale,
        xz_bits_per_byte=xz,
        notes=[*about_characters(scored.pools, scored.sizes), *copy_notes, *notes(scores, sized, xz)],
        warnings=list(dict.fromkeys(warnings)),
    )


def _verdict(scored: ScoredModels, which: Ints) -> Verdict:
    """Score and compare the models on the windows `which`. A `Judge` then fills in `winner` and `withheld`."""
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
    """Yield each `(a, b)` to compare, with `b` listed first: all pairs of models, and then the pairs with a pool."""
    models = scored.tallies.keys()
    yield from ((a, b) for b, a in combinations(models, 2))
    yield from ((a, b) for b, a in combinations(scored.entries, 2) if a not in models or b not in models)


def _mean(figures: list[Any]) -> Any:
    """Average results of one type, field by field. A value that they all share is kept, with its type."""
    first = figures[0]
    if isinstance(first, dict):
        return type(first)({key: _mean([result[key] for result in figures]) for key in first})
    # A part of the text can be empty for one seed alone, and then has no bits per byte.
    return first if len(set(figures)) == 1 else float(np.mean([figure for figure in figures if figure is not None]))


def _add_breakdowns(verdict: Verdict, scored: ScoredModels) -> None:
    """Fill in the `by` of each arm and of each comparison, and the `parts` of each arm."""
    attributions, windows = scored.attributions, scored.windows
    splits, sizes, cluster = next(iter(attributions.values())).splits, windows.sizes, clusters(windows)
    running = {model: own.running for model, own in attributions.items() if own.running}
    pairs = [[*scored.models_of(pair.a), *scored.models_of(pair.b)] for pair in verdict.comparisons]
    spans = SharedSpans(windows, splits, running, [*([model] for model in running), *pairs]) if splits else None
    for model, own in attributions.items():
        own.breakdown.update({by: spans.of([model])[model][by].losses() for by in splits} if spans else {})
    for name, arm in verdict.arms.items():
        members = [attributions[model] for model in scored.models_of(name)]
        arm.by, arm.parts = _mean([own.breakdown for own in members]), _mean([own.parts for own in members])

    known: dict[object, Estimates] = {}

    def compared(pair: Comparison, key: object, bits: dict[str, Floats], size: int | None = None) -> PartDifference:
        """Compare two arms on one part, whose `bits` are by model. Pairs that have one `key` share a bootstrap."""
        if key not in known:
            pools = {name: pool for name, pool in scored.pools.items() if bits.keys() >= set(pool.members)}
            known[key] = Estimates(bits, sizes, cluster, pools, size / windows.total_bytes if size else 1)
        return PartDifference(**known[key].difference(pair.a, pair.b), bytes=size)

    for pair, models in zip(verdict.comparisons, pairs, strict=True):
        pair.by, shared = defaultdict(dict), spans.of(models) if spans else {}
        for by, split in splits.items():
            for number, part in enumerate(split.names):
                bits = {model: own[by].bits[:, number] for model, own in shared.items()}
                size = int(shared[models[0]][by].bytes[number])
                pair.by[by][part] = compared(pair, (id(shared), by, part), bits, size)
        # A token model and a byte model have different parts by position, so they are not compared there.
        for by, part in attributions[models[0]].bits:
            bits = {model: own.bits[by, part] for model, own in attributions.items() if (by, part) in own.bits}
            if models[-1] in bits:
                pair.by[by][part] = compared(pair, (by, part), bits)
        pair.by = dict(pair.by)


def _mark_pairs_within_runs(verdict: Verdict, scored: ScoredModels) -> None:
    run_of = {name: folder.resolve().parent for name, folder in scored.folders.items()}
    pooled_runs = {run_of[model] for pool in verdict.pools.values() for model in pool.models}
    for pair in verdict.comparisons:
        if run_of.get(pair.a) in pooled_runs and run_of[pair.a] == run_of.get(pair.b):
            pair.same_run = True


def _by_label(labels: NDArray[np.integer[Any]]) -> dict[int, Ints]:
    """Return the numbers of the windows that have each label."""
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
    no_group = group_key(NO_GROUP)  # for a record with no group, whether or not its source has a group field
    by_key = _by_label(np.where(windows.groups, windows.groups, np.uint64(no_group)))
    names = windows.documents.group_names(by_key) | ({no_group: NO_GROUP} if no_group in by_key else {})
    by_name = {names[key]: by_key[key] for key in sorted(names, key=names.__getitem__)}
    return {} if list(by_name) == [NO_GROUP] else by_name


def _scales(scored: ScoredModels, verdict: Verdict) -> dict[str, Scale]:
    """Return the size of each model and pool that hchunk trained, and how much it read.

    A byte model's text is counted in the tokens of the first token model that has the same budget.
    """
    rates = {name: scored.tallies[name].bytes_per_unit for name in scored.token_models if name in scored.origins}
    found = {}
    for name in verdict.arms:
        if (first := scored.models_of(name)[0]) not in scored.origins:
            continue
        sizes, origins = scored.sizes[first], [scored.origins[model] for model in scored.models_of(name)]
        alike = (rate for model, rate in rates.items() if scored.origins[model].budget == origins[0].budget)
        rate = rates.get(first) or next(alike, BYTES_PER_TOKEN)
        found[name] = Scale(
            parameters=sizes.parameters,
            embedding_parameters=sizes.embedding_parameters,
            flops=float(np.mean([origin.flops for origin in origins])),
            tokens_per_parameter=float(np.mean([origin.bytes_trained for origin in origins])) / rate / sizes.parameters,
        )
    return found


def _xz_score(windows: Windows) -> float:
    if windows.hash not in _xz_scores:
        text = b"".join(_xz_text(windows))
        _xz_scores[windows.hash] = 8 * len(lzma.compress(text)) / len(text)
    return _xz_scores[windows.hash]


def _xz_text(windows: Windows) -> Iterable[bytes]:
    """Return the text to compress. Copies are left out, since xz gets them almost free and a model does not."""
    if not len(copies := windows.in_copies(slice(None))):
        return windows if windows.total_bytes <= XZ_BYTES else windows.sample(XZ_BYTES)
    drawn = np.random.default_rng(0).permutation(np.delete(np.arange(len(windows)), copies))
    return windows.take(np.sort(drawn[windows.sizes[drawn].cumsum() <= XZ_BYTES]))
