"""Chooses each level's capacity from a short ladder of sizes, a little above what recent steps needed."""

import math
from dataclasses import dataclass, field

from hchunk.models.sequences import Capacity

REMEMBERED_STEPS = 8
HEADROOM = 1.02
FIRST_SHARE = 1 / 8


def rung(size: int) -> int:
    """The next size up on a ladder with 16 rungs to each doubling, so 3 to 6% apart, and never under 8 apart."""
    step = max(8, 1 << max(0, size.bit_length() - 5))
    return max(1, -(-size // step)) * step


@dataclass
class Ladder:
    stages: int
    # For each recent step and each stage: the most chunks that any micro-batch had for each outermost position.
    recent: list[list[float]] = field(default_factory=list)

    def capacity(self, sequences: int, positions: int) -> Capacity:
        # The first guess is low: an overflow mends it for one step's time, and too high a one would cost memory.
        shares = map(max, zip(*self.recent or [[FIRST_SHARE] * self.stages], strict=True))
        chunks = tuple(rung(min(positions, math.ceil(share * positions * HEADROOM))) for share in shares)
        return Capacity(max(32, 1 << (sequences - 1).bit_length()), chunks)

    def observe(self, shares: list[float]) -> None:
        self.recent[:] = [*self.recent, shares][-REMEMBERED_STEPS:]
