"""Keeps chunks to a rate and to a length. Both look only at the past: at earlier steps, and at earlier positions."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hchunk.model.sequences import Sequences, latest

# A histogram stands in for a quantile, since it adds up over micro-batches and processes. Its bins are 2% wide, on
# both sides of zero, from FINEST to beyond the ln(256) that an entropy increase can reach.
BINS, BINS_PER_E_FOLD, FINEST = 1024, 50, 1e-3
# The share of a step's error that is put right at once. Scores drift with the learning rate, so it follows that down,
# and the threshold that a model keeps rests on many batches.
MAX_GAIN, MIN_GAIN = 0.8, 0.02


def histogram(values: Tensor, counted: Tensor) -> Tensor:
    bins = ((values / FINEST).asinh() * BINS_PER_E_FOLD + BINS / 2).nan_to_num().clamp(0, BINS - 1).long()
    return values.new_zeros(BINS).index_add(0, bins, counted.to(values.dtype))


def quantile(counts: NDArray[np.float64], below: float) -> float:
    """The value that so many of a histogram's entries lie under."""
    edge = np.interp(below, np.concatenate([[0], counts.cumsum()]), np.arange(BINS + 1))
    return FINEST * math.sinh((edge - BINS / 2) / BINS_PER_E_FOLD)


class Controller(nn.Module):
    """A threshold on scores, moved after each step so that one position in `rate` starts a chunk."""

    threshold: Tensor
    owed: Tensor  # the shares of positions by which the steps so far fell short of the target, summed

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate, self.frozen = rate, False
        self.register_buffer("threshold", torch.tensor(0.0))
        self.register_buffer("owed", torch.tensor(0.0))

    def statistics(self, scores: Tensor, sequences: Sequences) -> Tensor:
        """A histogram of the scores that decide something: not those in padding, or at a sequence's start."""
        return histogram(scores - self.threshold, sequences.continues)

    def observe(self, positions: int, chunks: int, counts: NDArray[np.float64], schedule: float) -> None:
        if self.frozen or not counts.any():
            return
        share, gain = 1 / self.rate, max(MIN_GAIN, MAX_GAIN * math.sqrt(schedule))
        # Bounded, so that a new router's wild first steps are not paid back for long.
        owed = float(np.clip(float(self.owed) + share - chunks / positions, -share, share))
        # The surplus counts forced starts too, and comes out of the positions that are above the threshold now.
        surplus = chunks - positions * (share + owed * gain / 2)
        below = np.clip(counts[: BINS // 2].sum() + surplus, 0.5, counts.sum() - 0.5)
        self.threshold.add_(gain * quantile(counts, below))
        self.owed.fill_(owed)


def capped(p: Tensor, longest: int) -> Tensor:
    """Force a start wherever a chunk would outgrow `longest` positions. Smoothing needs its p above 0.5: it is 1."""
    since = torch.arange(len(p), device=p.device) - latest(p > 0.5)
    return torch.where((since > 0) & (since % longest == 0), 1.0, p)
