"""Where sequences and chunks begin in a packed level."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hchunk.tokenizers import Ids

START = -1


@dataclass(frozen=True)
class Sequences:
    ids: Tensor  # [T], the symbol read at each position
    position: Tensor  # [T], from 0 in each sequence
    offsets: Tensor  # [sequences + 1], int32
    longest: int  # a bound on the lengths, the same for every batch so that compiled code is reused

    @classmethod
    def of(cls, ids: Tensor, first: Tensor, longest: int) -> "Sequences":
        offsets = F.pad(first.nonzero()[:, 0], (0, 1), value=len(ids))
        position = torch.arange(len(ids), device=ids.device) - offsets[first.cumsum(0) - 1]
        return cls(ids, position, offsets.int(), longest)

    @property
    def lengths(self) -> Ids:
        return self.offsets.diff().cpu().numpy().astype(np.int64)


@dataclass(frozen=True)
class Chunks:
    p: Tensor  # [T], the probability of a chunk start
    starts: Tensor  # [K], the positions where p > 0.5
    outer: Sequences
    inner: Sequences

    @classmethod
    def where(cls, p: Tensor, outer: Sequences) -> "Chunks":
        starts = (p > 0.5).nonzero()[:, 0]
        return cls(p, starts, outer, Sequences.of(outer.ids[starts], outer.position[starts] == 0, outer.longest))


def pack(windows: Sequence[Ids], *, read_last: bool = False) -> Tensor:
    """Each window behind a start symbol. No prediction follows the last unit, so scoring does not read it."""
    return torch.from_numpy(
        np.concatenate([part for ids in windows for part in ([START], ids if read_last else ids[:-1])])
    )
