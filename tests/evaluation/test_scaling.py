import numpy as np
import pytest

from hchunk.evaluation import intervals
from hchunk.evaluation.scaling import Curve, Series, catch_up, crossover, gap, trend
from tests.evaluation.helpers import estimates

BUDGETS = [1e12, 4e12, 1.6e13, 6.4e13, 2.56e14]


def law(at_1e12, exponent, floor=0.0):
    return lambda flops: floor + (at_1e12 - floor) * (flops / 1e12) ** -exponent


def series(laws, budgets, seeds=2, random=None, of_seeds=0.002):
    """With `random`, documents and seeds differ: in all that they share, and in each arm and model."""

    def noise(size, count=None):
        return random.normal(0, size, count) if random else np.zeros(count or 1)

    figures, text, order = {}, noise(0.05, 20), noise(of_seeds, seeds)
    for arm, truth in laws.items():
        own = text + noise(0.01, 20)
        for budget in budgets:
            figures[f"{arm} {budget}"] = {
                seed: truth(budget) * (1 + own + order[seed] + noise(of_seeds) + noise(0.004, 20))
                for seed in range(seeds)
            }
    found = estimates(figures)
    return [Series(arm, budgets, [f"{arm} {budget}" for budget in budgets], np.array(budgets), found) for arm in laws]


@pytest.mark.parametrize(("count", "floor"), [(2, 0), (3, 0), (4, 0), (4, 1.1), (5, 0.4)])
def test_the_fit_finds_an_exact_law(count, floor):
    x, truth = np.array(BUDGETS[:count]), law(1.9, 0.17, floor)
    curve = Curve.fit(x, truth(x))
    assert (curve.floor, curve.exponent, curve(1e16)) == pytest.approx((floor, 0.17, truth(1e16)), abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_no_curve_on_a_fine_grid_fits_noisy_points_better(seed):
    x = np.array(BUDGETS)
    y = law(1.9, 0.4, 1.1)(x) * np.random.default_rng(seed).lognormal(0, 0.01, 5)
    errors = []
    for exponent in np.linspace(0.01, 1, 500):
        line = np.polyfit(x**-exponent, y, 1, w=1 / y)
        errors.append(((np.polyval(line, x**-exponent) / y - 1) ** 2).sum())
    curve = Curve.fit(x, y)
    assert 0.99 * min(errors) < sum((curve(at) / score - 1) ** 2 for at, score in zip(x, y, strict=True)) <= min(errors)


@pytest.mark.parametrize("count", [3, 5])
def test_the_weights_are_how_far_a_fit_moves_when_a_point_does(count):
    x = np.array(BUDGETS[:count])
    y = law(1.9, 0.17, 1.1 * (count > 3))(x)
    moved = [np.log(Curve.fit(x, y * np.exp(1e-5 * step))(1e15) / Curve.fit(x, y)(1e15)) for step in np.eye(count)]
    assert Curve.fit(x, y).weights(1e15) == pytest.approx(np.array(moved) / 1e-5, abs=5e-3)


@pytest.mark.parametrize(("start", "extrapolated"), [(1.85, False), (2.0, True)])
def test_two_power_laws_cross_where_algebra_says(start, extrapolated):
    found = crossover(*series({"hnet": law(start, 0.08), "bpe": law(1.8, 0.06)}, BUDGETS[:3]))
    at = 1e12 * (start / 1.8) ** (1 / 0.02)
    assert [found[key] for key in ("at", "low", "high")] == pytest.approx([at] * 3, rel=1e-5)
    assert (found["extrapolated"], found["ahead"]) == (extrapolated, "hnet")


def test_catching_up_takes_what_algebra_says():
    arms = series({"bpe": law(1.8, 0.06), "hnet": law(1.9, 0.07, 0.5)}, BUDGETS[:4])
    for budget, extrapolated in ((1e12, False), (6.4e13, True)):
        found = catch_up(*arms, budget)
        needed = 1e12 * ((law(1.8, 0.06)(budget) - 0.5) / 1.4) ** (-1 / 0.07)
        assert found["factor"] == pytest.approx(needed / budget, rel=1e-4)
        assert (found["behind"], found["extrapolated"]) == ("hnet", extrapolated)


def test_curves_that_part_have_no_crossover_and_a_high_floor_never_catches_up():
    arms = series(
        {"hnet": law(1.9, 0.3, 1.6), "bpe": law(1.8, 0.06)}, BUDGETS[:4], random=np.random.default_rng(0), seeds=3
    )
    found = crossover(*arms)
    assert (found["at"], found["high"], found["ahead"]) == (None, None, "bpe")
    assert catch_up(*arms, BUDGETS[3])["factor"] is None


def test_parallel_curves_leave_a_crossover_open_once_the_band_reaches_zero():
    arms = series({"hnet": law(1.86, 0.06), "bpe": law(1.8, 0.06)}, BUDGETS[:2], 3, np.random.default_rng(3))
    found = crossover(*arms)
    assert (found["at"], gap(*arms, found["low"] / 1.1).clear, gap(*arms, found["low"] * 1.1).clear) == (
        None,
        True,
        False,
    )


def test_a_point_far_off_its_curve_widens_the_interval_though_seeds_agree():
    def bumpy(flops):
        return law(2.0, 0.08)(flops) * (1.01 if flops == BUDGETS[1] else 1)

    found = crossover(*series({"hnet": bumpy, "bpe": law(1.8, 0.06)}, BUDGETS[:3]))
    assert found["low"] < found["at"] / 2


CASES = {
    "two budgets": (2, 3, 0, "held-out sample and seeds"),
    "three budgets": (3, 3, 0, "held-out sample and seeds"),
    "a floor": (5, 3, 1.0, "held-out sample and seeds"),
    "one seed": (5, 1, 1.0, "held-out sample and scatter about the curves"),
}


def coverage(case, draws, start=1.9):
    """The shares of draws in which the intervals hold the true crossover, and the true factor."""
    count, seeds, floor, covers = CASES[case]
    laws, budgets = {"hnet": law(start, 0.17, floor), "bpe": law(1.8, 0.14, floor)}, BUDGETS[:count]
    at = 1e12 * ((start - floor) / (1.8 - floor)) ** (1 / 0.03)
    factor = ((start - floor) / (1.8 - floor)) ** (1 / 0.17)
    random, held = np.random.default_rng(0), []
    for _ in range(draws):
        arms = series(laws, budgets, seeds, random)
        found = crossover(*arms), catch_up(*arms, 1e12)
        assert found[0]["covers"] == covers
        held.append(
            [
                (interval.low or 0) <= truth <= (interval.high or np.inf)
                for interval, truth in zip(found, (at, factor), strict=True)
            ]
        )
    return np.mean(held, axis=0)


@pytest.mark.parametrize(
    "case", [next(iter(CASES)), *(pytest.param(case, marks=pytest.mark.slow) for case in list(CASES)[1:])]
)
def test_the_intervals_hold_the_truth(case, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 100)
    assert min(coverage(case, 20)) >= 0.85


def test_the_band_at_a_measured_budget_of_two_is_that_budgets_own_interval():
    a, b = series({"hnet": law(1.82, 0.08), "bpe": law(1.8, 0.06)}, BUDGETS[:2], 3, np.random.default_rng(0))
    verdict = a.estimates.difference(a.names[0], b.names[0])
    assert gap(a, b, 1e12).half == pytest.approx((verdict["high"] - verdict["difference"]) / 1.81, rel=0.1)


@pytest.mark.parametrize("budgets", [BUDGETS, [1e12 * 2**step for step in range(9)]], ids=["by four", "by two"])
def test_a_trend_spans_the_last_factor_of_sixteen_however_close_the_budgets_are(budgets):
    a, b = law(1.9, 0.1), law(2.0, 0.102)
    found = trend(*series({"a": a, "b": b}, budgets))
    assert np.abs(found.gaps) == pytest.approx([b(flops) / a(flops) - 1 for flops in (1.6e13, 2.56e14)], rel=0.05)
