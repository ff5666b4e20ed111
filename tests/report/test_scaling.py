"""A study's answer, from made-up scores that follow power laws exactly."""

from types import SimpleNamespace

import numpy as np
import pytest

from hchunk.evaluation.intervals import Estimates
from hchunk.evaluation.results import ArmScore, Comparison, CurvePoint, RankedSetting, Scaling, Verdict
from hchunk.report.scaling import answer, ladder_table, ranking_table
from hchunk.runs.stored.scaling_report import MEASURES, _pair, _series


def answered(budgets, exponent, *, at_edge=None, hnet=None, unfit=None):
    """Tokens score 2 at 1e12 FLOPs, with an exponent of 0.05. The H-Net scores 2.1 there, and takes twice as long."""
    laws = {"tokens": (2, 0.05, 1), "hnet": (2.1, exponent, 2)}
    points, bits, random = {arm: [] for arm in laws}, {}, np.random.default_rng(0)
    for arm, (score, slope, slowness) in laws.items():
        for budget in budgets:
            name, value, noise = f"{arm} {budget}", score * (budget / 1e12) ** -slope, random.normal(0, 1, 40)
            if hnet and arm == "hnet":  # Its score over the tokens', by budget, in place of its own law.
                value = hnet[budget] * 2 * (budget / 1e12) ** -0.05
            bits[name] = 1000 * value + noise - noise.mean()
            cost = {"budget": budget, "flops": budget, "seconds": slowness * budget / 1e10, "parameters": 1}
            search = {"seeds": [0], "trials": 3, "setting": "", "best_size": (arm, budget) != at_edge}
            tokenizer = "unigram" if arm == "tokens" else None
            points[arm].append(CurvePoint(name=name, bits_per_byte=value, tokenizer=tokenizer, **cost, **search))
    estimates = Estimates(bits, np.full(40, 1000), np.arange(40), {})
    series = {measure: _series(points, measure, estimates) for measure in MEASURES}
    results = Verdict(
        winner=None,
        withheld=["It is unfit."] * (unfit == budgets[-1]),
        arms={
            name: ArmScore(bits_per_byte=estimates.value(name), bytes_scored=1, bytes_per_unit=1, units=name.split()[0])
            for name in bits
        },
        comparisons=[
            Comparison(a=a, b=b, withheld=budget == unfit or None, **estimates.difference(a, b))
            for budget in budgets
            for a, b in [(f"hnet {budget}", f"tokens {budget}")]
        ],
    )
    pairs = [_pair(arms[1], arms[0], measure, points, results) for measure, arms in series.items() if arms]
    scaling = Scaling(text="", points=points, curves={}, pairs=pairs)
    lines = answer(results, scaling)
    assert all(len(line.split()) <= 22 and ";" not in line for line in lines)
    return SimpleNamespace(text=" ".join(lines), table=ladder_table(results, scaling).rows, scaling=scaling)


def test_it_gives_the_lead_the_compute_to_match_it_and_the_tables_own_gaps():
    found = answered([1e12, 3e12, 1e13], 0.06)
    gaps = [f"{1.05 * (budget / 1e12) ** -0.01 - 1:+.1%}" for budget in (1e12, 1e13)]
    assert found.text.startswith(f"Winner at 1e13 FLOPs: tokens, with {2 * 10**-0.05:.4f} bits per byte.")
    assert f"hnet would need about {(1.05 * 10**-0.01) ** (1 / 0.06):.3g} times the FLOPs" in found.text
    assert found.text.endswith(f"hnet's gap went from {gaps[0]} to {gaps[1]} since 1e12 FLOPs. The trend favours hnet.")
    assert [found.table[row][found.table[0].index("gap")] for row in (2, 6)] == gaps


def test_a_gap_that_closed_only_at_small_budgets_is_no_trend():
    ratios = {1e11: 1.1, 1e12: 1.02, 3e12: 1.02, 1e13: 1.02}
    assert answered(list(ratios), 0, hnet=ratios).text.endswith("+2.0% since 1e12 FLOPs. That is no clear trend.")
    found = answered([1e10, 1e11, 1e12], 0.07)
    assert "No trend is claimed, since these budgets are too small" in found.text
    assert found.scaling.pairs[0].trend.favours is None


def test_two_budgets_show_their_gaps_and_claim_no_trend():
    found = answered([1e12, 4e12], 0, hnet={1e12: 1.08, 4e12: 1.02})
    assert "+8.0% to +2.0% since 1e12 FLOPs. No trend is claimed, since it takes three budgets" in found.text
    assert found.scaling.pairs[0].trend.favours is None


def test_a_budget_with_no_verdict_gives_no_trend_and_the_largest_gives_no_answer():
    assert "since there is no verdict at 1e12 FLOPs" in answered([1e12, 1e13, 1e14], 0.06, unfit=1e12).text
    assert answered([1e12, 1e13, 1e14], 0.06, unfit=1e14).text == "No verdict: It is unfit."


@pytest.mark.parametrize(
    ("arguments", "keys", "missing"),
    [
        (([1e12, 1e13, 1e14], 0.07), {}, None),
        (([1e12, 1e14], 0.07), {}, "it takes at least three budgets and there are 2"),
        (([1e12, 1e13, 1e14], 0.07), {"at_edge": ("hnet", 1e13)}, "the best size is not known for hnet at 1e13 FLOPs"),
        (([1e12, 1e13, 1e14], 0), {"hnet": {1e12: 1.1, 1e13: 1.01, 1e14: 1.005}}, "the fitted curves cross, but"),
    ],
)
def test_it_claims_only_a_crossover_that_the_points_show(arguments, keys, missing):
    found = answered(*arguments, **keys)
    assert ("hnet overtook at 1.15e13" in found.text, "overtook" in found.text) == (not missing, not missing)
    assert (found.scaling.pairs[0].crossover.missing or "").startswith(missing or "")


def test_one_budget_gives_a_verdict_and_no_more():
    assert answered([1e12], 0.07).text.endswith("it beats hnet. A trend needs more budgets.")


def test_a_ranking_names_its_copies_and_the_settings_that_learned_nothing():
    shared = {"arm": "hnet", "budget": 1e9, "setting": "", "seed_deviation": None, "behind_best": None, "text": ""}
    shared |= {"bytes_per_unit": 4, "seconds": 1, "seeds": [0], "models": ["a"], "uniform_bits_per_byte": 2}
    rows = [RankedSetting(**shared, rank=rank, bits_per_byte=score, copies=7) for rank, score in ((1, 1.9), (2, 2.1))]
    *_, copies, uniform = ranking_table(rows).note.splitlines()
    assert copies.endswith("originals: 7.")
    assert uniform.endswith("uniform guess: hnet at 1e9 FLOPs, rank 2.")
