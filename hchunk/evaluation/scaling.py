"""Compares two arms over several budgets: where their curves cross, and how much compute the worse one needs.

An arm's curve gives its bits per byte as `floor + coefficient * compute ** -exponent`.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy  # It imports a submodule at its first use, so only a fit pays for `scipy.optimize`.

from hchunk.evaluation.intervals import Estimates, interval_ends, student_t
from hchunk.evaluation.results import (
    COVERS_SCATTER,
    COVERS_SEEDS,
    CatchUp,
    Comparison,
    Crossover,
    FittedCurve,
    Trend,
)
from hchunk.evaluation.scoring import Floats

# A floor takes a third parameter, and a fit should have a point to spare.
POINTS_FOR_A_FLOOR = 4
EXPONENTS = np.geomspace(0.005, 3.0, 41)
# Curves are extrapolated to at most this many times the compute that was measured.
HORIZON = 1000
STEPS_PER_DECADE = 8
# A trend looks at the last budgets only, since a gap may have closed early and stayed level since. It takes this many,
# and any others that are within this factor of the largest: 16, and some room for budgets that were rounded.
TREND_BUDGETS, TREND_SPAN = 3, 17
# Below these FLOPs, an H-Net's gap closes only because its router is still learning, and then levels off.
LEAST_FOR_A_TREND = 1e12


@dataclass(frozen=True, eq=False)
class Curve:
    """A power law, with the points `x` and `y` that it was fitted to."""

    x: Floats
    y: Floats
    floor: float
    height: float  # above the floor, at the largest x
    exponent: float

    @classmethod
    def fit(cls, x: Floats, y: Floats) -> "Curve":
        """Fit by least squares on relative errors. `x` needs at least two distinct values."""
        relative = x / x.max()
        if len(x) >= POINTS_FOR_A_FLOOR:
            floor, height, exponent = _fit_with_floor(relative, y)
            if floor > 0 and height > 0:
                return cls(x, y, floor, height, exponent)
        slope, intercept = np.polyfit(np.log(relative), np.log(y), 1)
        return cls(x, y, 0.0, float(np.exp(intercept)), float(-slope))

    def __call__(self, at: float) -> float:
        return float(self.floor + self.height * (at / self.x.max()) ** -self.exponent)

    def summary(self) -> FittedCurve:
        return FittedCurve(
            floor=self.floor if self.parameters == 3 else None,
            coefficient=float(self.height * self.x.max() ** self.exponent),
            exponent=self.exponent,
            largest_miss=float(np.abs(np.expm1(self.residuals)).max()) if self.freedom else None,
        )

    @property
    def parameters(self) -> int:
        """The number of fitted parameters. A floor counts even if it came out as zero."""
        return 3 if len(self.x) >= POINTS_FOR_A_FLOOR else 2

    @property
    def freedom(self) -> int:
        """The fit's degrees of freedom."""
        return len(self.x) - self.parameters

    @cached_property
    def residuals(self) -> Floats:
        """The log of each point's ratio to the curve."""
        return np.log(self.y / np.array(list(map(self, self.x))))

    @cached_property
    def scatter(self) -> Floats:
        """The residuals, corrected for each point's leverage. They are zero with no degree of freedom."""
        leverage = np.array([self.weights(at)[number] for number, at in enumerate(self.x)])
        return self.residuals / np.sqrt((1 - leverage).clip(min=1e-9)) * bool(self.freedom)

    def weights(self, at: float) -> Floats:
        """Return the derivative of the curve's log at `at` with respect to the log of each point."""
        return self._gradient(at) @ self._inverse_jacobian

    @cached_property
    def _inverse_jacobian(self) -> Floats:
        return np.linalg.pinv(np.array([self._gradient(at) for at in self.x], dtype=np.float64))

    def _gradient(self, at: float) -> Floats:
        """The derivative of the curve's log along each parameter."""
        above = self(at) - self.floor
        return np.array([above, above * np.log(at / self.x.max()), 1][: self.parameters]) / self(at)


def _fit_with_floor(x: Floats, y: Floats) -> tuple[float, float, float]:
    """The floor, height and exponent. Given the exponent the fit is linear, so only the exponent is searched."""

    def linear_fit(exponent: float) -> tuple[Floats, float]:
        design = np.stack([1 / y, x**-exponent / y], axis=-1)
        solution = np.linalg.pinv(design).sum(-1)
        return solution, float(((design @ solution - 1) ** 2).sum())

    def error(exponent: float) -> float:
        return linear_fit(exponent)[1]

    # The error can have several minima, so a grid first finds the neighbourhood of the lowest.
    best = int(np.argmin([error(exponent) for exponent in EXPONENTS]))
    bounds = EXPONENTS[max(best - 1, 0) : best + 2][[0, -1]]
    exponent = float(scipy.optimize.minimize_scalar(error, bounds=bounds, options={"xatol": 1e-10}).x)
    floor, height = linear_fit(exponent)[0].tolist()
    return floor, height, exponent


@dataclass(frozen=True, eq=False)
class Series:
    """One arm's scores against FLOPs or seconds, with a model or a pool at each of two or more budgets."""

    arm: str
    budgets: list[float]
    names: list[str]  # of the models or pools
    x: Floats  # their FLOPs or seconds
    estimates: Estimates

    @cached_property
    def curve(self) -> Curve:
        return Curve.fit(self.x, np.array([self.estimates.value(name) for name in self.names]))

    def spans(self, at: float) -> bool:
        return bool(self.x.min() <= at <= self.x.max())


class Gap(NamedTuple):
    """The log of a ratio of bits per byte, with its 95% interval."""

    value: float
    half: float  # the half-width
    covers: str
    noncanonical: float  # as in `Difference`

    @property
    def ends(self) -> tuple[float, float]:
        return interval_ends(self.value, self.half, self.noncanonical)

    @property
    def margin(self) -> float:
        """How far the interval stays from zero. It is negative if the interval holds zero."""
        return abs(self.value) - self.half - self.noncanonical

    @property
    def clear(self) -> bool:
        return self.margin > 0


def shared_budgets(a: Series, b: Series) -> list[float]:
    """Return the budgets that both arms have, smallest first."""
    return [budget for budget in a.budgets if budget in b.budgets]


def gap(a: Series, b: Series, at: float) -> Gap:
    """The gap between the two curves at the compute `at`. It is positive where `b` is ahead."""
    return _gap(math.log(a.curve(at) / b.curve(at)), {a: a.curve.weights(at), b: -b.curve.weights(at)}, {})


def crossover(a: Series, b: Series) -> Crossover:
    """Find the last crossing among the measured points, or else the first beyond them.

    Its interval is the stretch around it where the curves do not clearly differ, as in Fieller's method. An end is
    None where that stretch passes the search's limit. With no crossing, `low` is where the lead stops being clear.
    """
    first, last = float(min(a.x.min(), b.x.min())), float(max(a.x.max(), b.x.max()))
    end = HORIZON * last

    def between(at: float) -> Gap:
        return gap(a, b, at)

    def lead_of_b(at: float) -> float:
        return a.curve(at) - b.curve(at)

    if at := _first_root(lead_of_b, last, first) or _first_root(lead_of_b, last, end):
        low, high = _interval_around(between, at, first, end)
    elif between(last).clear:
        low, high = _first_root(lambda x: between(x).margin, last, end), None
    else:
        low, high = last, None
    return Crossover(
        at=at,
        low=low,
        high=high,
        extrapolated=not (a.spans(at) and b.spans(at)) if at else None,
        ahead=b.arm if lead_of_b(at * 1.001 if at else last) > 0 else a.arm,
        covers=between(last).covers,
        searched=[first, end],
    )


def catch_up(a: Series, b: Series, budget: float) -> CatchUp:
    """Find what the worse arm needs to reach the other's score at `budget`, as a multiple of the other's compute.

    Both scores are the measured ones, so that this agrees with that budget's verdict. The curve gives only the slope.
    """
    return _catch_up(*((a, b) if _measured_gap(a, b, budget).value > 0 else (b, a)), budget)


def to_match(a: Series, b: Series) -> CatchUp | None:
    """`catch_up` at the largest shared budget, for the arm that scored worse there. In seconds, it can be under 1."""
    if (budget := max(shared_budgets(a, b), default=None)) is None:
        return None
    ahead, behind = sorted((a, b), key=lambda series: series.curve.y[series.budgets.index(budget)])
    return _catch_up(behind, ahead, budget)


def lead_changes(a: Series, b: Series) -> bool:
    """Whether each arm is clearly ahead at some measured point. Curves can cross where the points never do."""
    gaps = (_measured_gap(a, b, budget) for budget in shared_budgets(a, b))
    return len({gap.value > 0 for gap in gaps if gap.clear}) == 2


def _measured_gap(a: Series, b: Series, budget: float) -> Gap:
    """The gap between the points at `budget`, once `a` has been given the compute that `b` took."""
    return _lag(a, b, budget, b.x[b.budgets.index(budget)])


def _catch_up(behind: Series, ahead: Series, budget: float) -> CatchUp:
    base = float(ahead.x[ahead.budgets.index(budget)])

    def lag(at: float) -> Gap:
        return _lag(behind, ahead, budget, at)

    start, end = base / HORIZON, base * HORIZON
    at = _first_root(lambda x: lag(x).value, start, end) if behind.curve.exponent > 0 else None
    low, high = _interval_around(lag, at, start, end) if at else (None, None)
    return CatchUp(
        budget=budget,
        behind=behind.arm,
        factor=at and at / base,
        low=low and low / base,
        high=high and high / base,
        extrapolated=not behind.spans(at) if at else None,
        covers=lag(base).covers,
    )


def trend(a: Series, b: Series) -> Trend | None:
    """Compare the measured gaps at the ends of the last few budgets that both arms have. No curve plays a part."""
    if len(every := shared_budgets(a, b)) < 2:
        return None
    shared = [budget for budget in every if budget in every[-TREND_BUDGETS:] or TREND_SPAN * budget >= every[-1]]
    large, missing = [budget for budget in shared if budget >= LEAST_FOR_A_TREND], None
    if len(large) < 2:
        missing = "these budgets are too small: gaps that close below 1e12 FLOPs level off later"
    elif len(large) < TREND_BUDGETS:  # Each budget has its own sizes, which move the gap by more than seeds do.
        missing = "it takes three budgets of 1e12 FLOPs or more"
    ends, estimates = ((shared if len(large) < 2 else large)[0], shared[-1]), a.estimates
    gaps, weights = [], dict[str, float]()
    for sign, budget in zip((-1, 1), ends, strict=True):
        ours, theirs = (arm.names[arm.budgets.index(budget)] for arm in (a, b))
        best = min(estimates.value(ours), estimates.value(theirs))
        gaps.append((estimates.value(ours) - estimates.value(theirs)) / best)
        weights |= {ours: sign / estimates.value(ours), theirs: -sign / estimates.value(theirs)}
    found = estimates.interval(gaps[1] - gaps[0], weights)
    return Trend(
        since=ends[0],
        gaps=gaps,
        change=found.difference,
        low=found.low,
        high=found.high,
        favours=None if missing else Comparison(a=a.arm, b=b.arm, **found).leader,
        covers=found.covers,
        missing=missing,
    )


def _lag(behind: Series, ahead: Series, budget: float, at: float) -> Gap:
    """The gap between the two points at `budget`, once that of `behind` has moved along its curve to `at`."""
    moved, goal, curve = behind.budgets.index(budget), ahead.budgets.index(budget), behind.curve
    value = math.log(curve.y[moved] / ahead.curve.y[goal] * curve(at) / curve(behind.x[moved]))
    measured = {behind.names[moved]: 1 / curve.y[moved], ahead.names[goal]: -1 / ahead.curve.y[goal]}
    return _gap(value, {behind: curve.weights(at) - curve.weights(behind.x[moved])}, measured)


def _gap(value: float, fitted: dict[Series, Floats], measured: dict[str, float]) -> Gap:
    """Put an interval around a gap. To first order a gap is a weighted sum of scores, so it has that sum's interval.

    `fitted` has weights on the logs of each curve's points, and `measured` has further weights on single scores.
    """
    weights, residuals = defaultdict(float, measured), defaultdict[float, float](float)
    for series, log_weights in fitted.items():
        for number, (name, budget) in enumerate(zip(series.names, series.budgets, strict=True)):
            weights[name] += log_weights[number] / series.curve.y[number]
            # Residuals are summed by budget, so that a deviation which both arms share cancels in their gap.
            residuals[budget] += log_weights[number] * series.curve.scatter[number]
    estimates, scatter = next(iter(fitted)).estimates, math.hypot(*residuals.values())
    sample, seeds = estimates.over_sample(weights), estimates.over_seeds(weights)
    if (covers := estimates.covers(weights)) == COVERS_SEEDS:
        # The interval over seeds has two lower bounds. The scatter is larger if a power law fits the points badly. The
        # unpaired error is larger where a few paired seeds happen to agree, which would shrink the interval to nothing.
        over_runs = max(seeds, 1.96 * scatter, 1.96 * estimates.seed_error(weights))
    else:
        freedom = min(series.curve.freedom for series in fitted)
        over_runs = max(seeds, student_t(0.975, freedom) * scatter if freedom else 0)
        covers = COVERS_SCATTER if freedom else covers
    half = math.inf if sample is None else math.hypot(sample, over_runs)
    return Gap(value, half, covers, estimates.over_tokenizations(value, weights) or 0)


def _interval_around(gap_at: Callable[[float], Gap], root: float, start: float, end: float) -> list[float | None]:
    """Return the nearest compute on each side of `root` at which the gap's interval excludes zero."""
    if gap_at(root).clear:  # The interval is narrower than the root's own rounding.
        return [root, root]
    return [_first_root(lambda x: gap_at(x).margin, root, limit) for limit in (start, end)]


def _first_root(function: Callable[[float], float], start: float, end: float) -> float | None:
    """The first place where `function` changes sign, on the way from `start` to `end` on a log scale."""
    steps = 2 + int(abs(math.log10(end / start)) * STEPS_PER_DECADE)
    signs = ((x, function(x) > 0) for x in np.geomspace(start, end, steps).tolist())
    for (near, before), (far, after) in pairwise(signs):
        if before != after:
            return float(scipy.optimize.brentq(function, near, far, rtol=1e-9))
    return None
