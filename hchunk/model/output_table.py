"""The output table: a vector for each of the most useful pairs of a context and the unit that follows it.

A token model's head has a vector for every word that it can say. A byte model spells all its words through one small
head, so this table gives it vectors for their parts, such as "e" after " th".
"""

from collections.abc import Sequence
from operator import index

import numpy as np
import torch
from torch import Tensor, nn

from hchunk.config import ArmConfig
from hchunk.kernels.loss import Boost
from hchunk.kernels.row_dots import row_dots
from hchunk.model.decoding import DecodingState, DecodingStep
from hchunk.model.embedding import MODULUS, hashes
from hchunk.model.plugins.parts import OptimizerGroup
from hchunk.model.sequences import START, Sequences, pack
from hchunk.tokenizers import Ids

SCALE = 0.07  # The vectors learn at the embeddings' rate, which would be too fast for a logit.
UNIT_BITS = 32  # A ranked pair is one integer: its context's hash, and then its unit in this many bits.


def most_uncertain(windows: Sequence[Ids], orders: Sequence[int], count: int) -> Ids:
    """Return the `count` best pairs of `windows`, best first, by `occurrences * (1 - P(unit | context))`.

    A pair needs a vector if it is frequent, and if its context alone does not settle it.
    """
    ids, following = pack(windows), np.concatenate(windows, dtype=np.int64)
    found, gains = [], []
    for hashed in hashes(ids, Sequences.of(ids, ids == START, len(ids)).position, orders).numpy():
        pairs, counts = np.unique(hashed << UNIT_BITS | following, return_counts=True)
        context = (np.diff(pairs >> UNIT_BITS, prepend=-1) != 0).cumsum()
        found.append(pairs)
        gains.append(counts * (1 - counts / np.bincount(context, counts)[context]))
    return np.concatenate(found)[np.argsort(-np.concatenate(gains), kind="stable")[:count]]


class OutputTable(nn.Module):
    """Where a pair's context has just been read, `SCALE * x @ vector` joins the logit of the pair's unit.

    A position has a fixed number of slots for pairs. The longest context fills them first, with its best pair first.
    """

    optimizer_group: OptimizerGroup = "embedding"

    keys: Tensor  # each pair's context as a hash, ascending, and MODULUS for a free row; a context's best pair is last
    units: Tensor  # each pair's unit

    def __init__(self, arm: ArmConfig) -> None:
        super().__init__()
        assert arm.output_rows
        self.orders, self.slots = sorted(set(arm.output_orders)), arm.output_slots
        self.vectors = nn.Parameter(torch.zeros(arm.output_rows, arm.width[0]))
        self.register_buffer("keys", torch.full((arm.output_rows,), MODULUS))
        self.register_buffer("units", torch.zeros(arm.output_rows, dtype=torch.int64))

    def contexts(self, ids: Tensor, position: Tensor) -> Tensor:
        """[T] -> [T, orders]: the hashes of the contexts that end at each position."""
        return hashes(ids, position, self.orders).T.contiguous()

    def find(self, contexts: Tensor) -> Tensor:
        """[T, orders] -> [T, slots]: the row of the pair in each slot, or -1."""
        ends = torch.searchsorted(self.keys, contexts, right=True)
        counts = ends - torch.searchsorted(self.keys, contexts)
        slot = torch.arange(index(self.slots), device=contexts.device)
        rows = torch.full_like(slot, -1)
        for order in reversed(range(len(self.orders))):
            end, count = ends[:, order, None], counts[:, order, None]
            rows = torch.where((slot >= 0) & (slot < count), end - 1 - slot, rows)
            slot = slot - count
        return rows

    def boost(self, x: Tensor, contexts: Tensor) -> Boost:
        rows = self.find(contexts)
        return Boost(self.units[rows.clamp(min=0)], SCALE * row_dots(x, self.vectors, rows))

    def remember(self, sequences: Sequences, state: DecodingState) -> None:
        state.keep_last(self, sequences.ids, sequences, self.orders[-1] - 1)

    def advance(self, step: DecodingStep) -> Tensor:
        """`contexts` for one more position of each row."""
        recent = step.recent(step.state.push(self, step.ids))
        return self.contexts(recent.ids, recent.position)[recent.offsets[1:] - 1]

    def flops(self, lengths: Ids) -> int:
        """Every slot is charged, whether or not a pair fills it."""
        return 2 * self.slots * self.vectors.shape[1] * int(lengths.sum())

    @property
    def free_parameters(self) -> int:
        """The parameters that no pair uses. It is 0 on the meta device, where that is unknown."""
        return 0 if self.keys.is_meta else int((self.keys == MODULUS).sum()) * self.vectors.shape[1]

    def select(self, ranked: Ids) -> None:
        """Assign the rows to the best pairs. `ranked` is from `most_uncertain`."""
        worst_first = torch.from_numpy(ranked[: len(self.keys)]).flip(0)
        keys, places = (worst_first >> UNIT_BITS).sort(stable=True)
        self.keys[: len(keys)], self.units[: len(keys)] = keys, worst_first[places] % 2**UNIT_BITS
