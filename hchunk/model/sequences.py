"""Where sequences and chunks begin in a packed level.

A level either has exactly as many rows as it needs, which the host must ask the device for, or a capacity that is
fixed beforehand. The rows that are then left over are padding, in sequences of their own at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hchunk.kernels.backend import uses_flash
from hchunk.kernels.primitives import delay, running_count
from hchunk.tokenizers import Ids

START = -1
PADDING = -2


@dataclass(frozen=True, order=True)
class Capacity:
    """The fixed sizes of a pass, so that compiled code and CUDA graphs see few shapes."""

    positions: int
    chunks: tuple[int, ...]  # one a stage, outermost first
    sequences: int
    longest: int  # of the sequences


def places(mask: Tensor, size: int) -> Tensor:
    """Where the first `size` true entries are, and `len(mask)` for each that is missing."""
    return torch.searchsorted(running_count(mask), torch.arange(1, size + 1, device=mask.device))


def latest(mask: Tensor) -> Tensor:
    """For each entry, the last true one at or before it. The first must be true."""
    counts = running_count(mask)
    return torch.searchsorted(counts, counts)


@dataclass(frozen=True)
class Sequences:
    """The windows of a batch, end to end. Each begins with a start symbol, whose id is START."""

    ids: Tensor  # [T], the symbol read at each position, or PADDING
    position: Tensor  # [T], from 0 in each sequence
    offsets: Tensor  # [sequences + 1], int32; with a capacity, the last sequences are empty
    longest: int  # a bound on the lengths
    max_sequences: int | None  # a bound on the number of sequences, less those of padding

    @classmethod
    def of(cls, ids: Tensor, first: Tensor, longest: int, max_sequences: int | None = None) -> "Sequences":
        rows, real = torch.arange(len(ids), device=ids.device), ids != PADDING
        # Flash attention leaves NaN in rows that no sequence covers, or that lie beyond `longest`.
        first = torch.where(real, first, (rows - real.sum()) % longest == 0)
        offsets = places(
            first, 1 + (int(first.sum()) if max_sequences is None else max_sequences + len(ids) // longest + 1)
        )
        if max_sequences is None and uses_flash(ids.device):  # It starts work for `longest` rows of every sequence.
            longest = int(offsets.diff().max())
        return cls(ids, rows - offsets[running_count(first) - 1], offsets.int(), longest, max_sequences)

    @property
    def real(self) -> Tensor:
        """[T], false in padding."""
        return self.ids != PADDING

    @property
    def continues(self) -> Tensor:
        """[T], true where a real position follows another of its sequence."""
        return self.real & (self.position > 0)

    def earlier(self, x: Tensor, steps: int = 1) -> Tensor:
        """[T, ...] -> the same: each position gets the row `steps` before it, or zeros if its sequence has none."""
        inside = (self.position >= steps).view(-1, *[1] * (x.ndim - 1))
        return torch.where(inside, delay(x, steps), x.new_zeros(()))

    @property
    def real_lengths(self) -> Tensor:
        """Zero for a sequence of padding."""
        return torch.minimum(self.offsets, self.real.sum()).diff()

    @property
    def lengths(self) -> Ids:
        return self.real_lengths.cpu().numpy().astype(np.int64)


@dataclass(frozen=True)
class Chunks:
    """One stage's chunks. `outer` is the level that was chunked, and `inner` has one position a chunk."""

    p: Tensor  # [T], the probability of a chunk start, and 0 in padding
    starts: Tensor  # [K], the positions where p > 0.5, then T for each spare row
    count: Tensor  # of the positions where p > 0.5. Above K, the level has overflowed and its results are void.
    outer: Sequences
    inner: Sequences
    scores: Tensor  # [T, ...], what the chunker's forward pass gave, for its losses

    @classmethod
    def where(cls, p: Tensor, outer: Sequences, capacity: int | None = None) -> "Chunks":
        p = torch.where(outer.real, p, 0)
        count = (p > 0.5).sum()
        starts = places(p > 0.5, int(count) if capacity is None else capacity)
        ids, first = at(outer.ids, starts, PADDING), at(outer.position, starts, 0) == 0
        return cls(p, starts, count, outer, Sequences.of(ids, first, outer.longest, outer.max_sequences), p)


def at(values: Tensor, starts: Tensor, spare: int) -> Tensor:
    """[T] -> [K]"""
    return torch.cat([values, values.new_full((1,), spare)])[starts]


def pack(windows: Sequence[Ids], *, read_last: bool = False) -> Tensor:
    """Each window behind a start symbol. No prediction follows the last unit, so scoring does not read it."""
    parts = [part for ids in windows for part in ([START], ids if read_last else ids[:-1])]
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))
