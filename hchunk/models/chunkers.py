"""Chunkers decide, from the past alone, where chunks start."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hchunk.config import ArmConfig
from hchunk.kernels.cosine import route
from hchunk.models.sequences import Chunks, Sequences
from hchunk.tokenizers import Ids

# A histogram of entropy rises stands in for their quantile, since it adds up over micro-batches and processes.
# Its bins are 2% wide, on both sides of zero, from FINEST nats to beyond the ln(256) that a rise can reach.
BINS, BINS_PER_E_FOLD, FINEST = 1024, 50, 1e-3
# In nats. In the first steps every rise is close to zero, and with a sharp threshold, rounding would pick the targets.
RAMP = 0.01


class Chunker(nn.Module):
    """A fixed rule. A chunker that learns overrides the rest, and keeps `rule` as its estimate for planning."""

    note_size = 0

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__()

    def rule(self, sequences: Sequences) -> Tensor:
        """-> [T], true at chunk starts, among them each sequence's first position"""
        raise NotImplementedError

    def expected(self, sequences: Sequences) -> Chunks:
        return Chunks.where(self.rule(sequences).float(), sequences)

    def forward(self, h: Tensor, sequences: Sequences) -> Tensor:
        """[T, D] -> [T], the probability of a chunk start"""
        return self.rule(sequences).float()

    def loss(self, chunks: Chunks, rise: Tensor, deeper: Tensor) -> Tensor:
        """A sum over positions, with `deeper`, that of the stages inside.

        `rise` is [T]: by how much the model's next-byte entropy exceeds that of the byte before.
        """
        return deeper

    def note(self, chunks: Chunks, rise: Tensor) -> Tensor:
        """A vector that `observe` gets back, summed over the whole step."""
        return rise.new_zeros(self.note_size)

    def observe(self, positions: int, chunks: int, noted: NDArray[np.float64]) -> None:
        """Learn from a finished step."""

    def flops(self, lengths: Ids) -> int:
        return 0


class Stride(Chunker):
    """Evenly spaced starts. A fractional stride mixes the two nearest lengths."""

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__(arm, level)
        assert arm.chunker is not None
        assert arm.chunker.bytes_per_chunk is not None, "the plan sets the rate"
        self.config = arm.chunker
        self.target: float = arm.chunker.bytes_per_chunk ** (1 / arm.layout.stages)

    def rule(self, sequences: Sequences) -> Tensor:
        position, stride = sequences.position << 20, round(self.target * 2**20)
        return position % stride < 2**20


class Space(Chunker):
    """A start at the first byte after a word, as in SpaceByte (Slagle, arXiv 2404.14408). Inner stages pair words."""

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__(arm, level)
        self.outermost = level == 0

    def rule(self, sequences: Sequences) -> Tensor:
        if not self.outermost:
            return sequences.position % 2 == 0
        byte, lower = sequences.ids, sequences.ids | 0x20
        letter = (lower >= ord("a")) & (lower <= ord("z"))
        digit = (byte >= ord("0")) & (byte <= ord("9"))
        continuation = (byte >= 0x80) & (byte < 0xC0)
        word = letter | digit | continuation
        return (sequences.position == 0) | (~word & word.roll(1))


class Learned(Stride):
    """The paper's router. Its losses use the previous step's statistics, which makes them sums over positions."""

    note_size = BINS
    share: Tensor
    threshold: Tensor

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__(arm, level)
        self.query = nn.Parameter(torch.eye(arm.width[level]))
        self.key = nn.Parameter(torch.eye(arm.width[level]))
        self.register_buffer("share", torch.tensor(1 / self.target))
        self.register_buffer("threshold", torch.tensor(0.0))

    def forward(self, h: Tensor, sequences: Sequences) -> Tensor:
        with torch.autocast("cuda" if h.is_cuda else "cpu", enabled=False):
            return route(h @ self.query.T, h @ self.key.T, sequences.position)

    def loss(self, chunks: Chunks, rise: Tensor, deeper: Tensor) -> Tensor:
        n, f, p = self.target, self.share, chunks.p
        ratio = n / (n - 1) * ((n - 1) * f * p + (1 - f) * (1 - p))
        wanted = ((rise - self.threshold) / RAMP + 0.5).clamp(0, 1)
        guidance = -wanted * (p + 1e-4).log() - (1 - wanted) * (1 - p + 1e-4).log()
        own = (self.config.ratio_weight * ratio + self.config.guidance * guidance) * chunks.outer.real
        # The next stage has a share f of the positions, and its mean should weigh as much as this one's.
        return own.sum() + deeper / f

    def note(self, chunks: Chunks, rise: Tensor) -> Tensor:
        bins = ((rise / FINEST).asinh() * BINS_PER_E_FOLD + BINS / 2).nan_to_num().clamp(0, BINS - 1).long()
        return rise.new_zeros(BINS).index_add(0, bins, chunks.outer.real.to(rise.dtype))

    def observe(self, positions: int, chunks: int, noted: NDArray[np.float64]) -> None:
        self.share.fill_(chunks / positions)
        below = positions * (1 - 1 / self.target)
        edge = np.interp(below, np.concatenate([[0], noted.cumsum()]), np.arange(BINS + 1))
        self.threshold.fill_(FINEST * math.sinh((edge - BINS / 2) / BINS_PER_E_FOLD))

    def flops(self, lengths: Ids) -> int:
        return 2 * (self.query.numel() + self.key.numel()) * int(lengths.sum())


CHUNKERS: dict[str, type[Chunker]] = {"learned": Learned, "stride": Stride, "space": Space}
