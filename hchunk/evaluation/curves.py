"""Bits per byte as a function of compute: `floor + coefficient * compute ** -exponent`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hchunk.evaluation.scoring import Floats

# A floor takes a third parameter, and a fit should have a point to spare.
POINTS_FOR_A_FLOOR = 4
EXPONENTS = (0.005, 3.0)


@dataclass(frozen=True, eq=False)
class Curve:
    x: Floats
    y: Floats
    floor: float
    height: float  # above the floor, at the largest x
    exponent: float

    @classmethod
    def fit(cls, x: Floats, y: Floats) -> "Curve":
        """By least squares on relative errors. It takes two distinct values of `x` or more."""
        relative = x / x.max()
        if len(x) >= POINTS_FOR_A_FLOOR:
            floor, height, exponent = _with_floor(relative, y)
            if floor > 0 and height > 0:
                return cls(x, y, floor, height, exponent)
        slope, intercept = np.polyfit(np.log(relative), np.log(y), 1)
        return cls(x, y, 0.0, float(np.exp(intercept)), float(-slope))

    def __call__(self, at: float) -> float:
        return float(self.floor + self.height * (at / self.x.max()) ** -self.exponent)

    @property
    def parameters(self) -> int:
        """A floor that came out as zero was free all the same."""
        return 3 if len(self.x) >= POINTS_FOR_A_FLOOR else 2

    @property
    def freedom(self) -> int:
        return len(self.x) - self.parameters

    @cached_property
    def misses(self) -> Floats:
        """The log of each point over the curve."""
        return np.log(self.y / np.array(list(map(self, self.x))))

    @cached_property
    def scatter(self) -> Floats:
        """`misses`, each enlarged by as much as its own pull on the curve shrank it. Zeros with no point to spare."""
        leverage = np.array([self.weights(at)[number] for number, at in enumerate(self.x)])
        return self.misses / np.sqrt((1 - leverage).clip(min=1e-9)) * bool(self.freedom)

    def weights(self, at: float) -> Floats:
        """How far the log of the curve at `at` moves with the log of each point."""
        return self._slopes(at) @ self._inverse

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.pinv(np.array([self._slopes(at) for at in self.x], dtype=np.float64))

    def _slopes(self, at: float) -> Floats:
        """Of the curve's log, along each parameter."""
        above = self(at) - self.floor
        return np.array([above, above * np.log(at / self.x.max()), 1][: self.parameters]) / self(at)


def _with_floor(x: Floats, y: Floats) -> tuple[float, float, float]:
    """For a given exponent the rest is linear, so only that is searched, on ever finer grids."""
    low, high = EXPONENTS
    for _ in range(6):
        exponents = np.geomspace(low, high, 41)
        design = np.stack([np.ones((len(exponents), len(x))), x ** -exponents[:, None]], axis=-1) / y[:, None]
        solutions = np.linalg.pinv(design).sum(-1)
        best = int((((design @ solutions[..., None]) - 1) ** 2).sum((1, 2)).argmin())
        low, high = exponents[max(best - 1, 0)], exponents[min(best + 1, len(exponents) - 1)]
    return float(solutions[best, 0]), float(solutions[best, 1]), float(exponents[best])
