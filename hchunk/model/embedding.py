"""The embedding of bytes or tokens, plus a table of the n-grams that end at each position.

A hashed table gives every n-gram an entry, which others share. A selected table gives the most informative n-grams an
entry each, and the others none.
"""

from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.config import ArmConfig
from hchunk.kernels.look_up import look_up
from hchunk.kernels.primitives import as_stream, delay
from hchunk.model.decoding import DecodingState, DecodingStep
from hchunk.model.plugins.parts import OptimizerGroup
from hchunk.model.sequences import START, Sequences, pack
from hchunk.tokenizers import Ids

# Saved tables depend on these. The product of the two fits in 63 bits, so every device gives the same hash.
MULTIPLIER = 1_540_483_477
MODULUS = 2**31 - 1
# A shorter n-gram's prediction counts as this many uses of a longer one.
PRIOR_COUNT = 8


def symbols(ids: Tensor) -> Tensor:
    """Return each id's row in the embedding: 0 for the start symbol and for padding, and `id + 1` for a unit."""
    return (ids - START).clamp(min=0)


def hashes(ids: Tensor, position: Tensor, orders: Sequence[int]) -> Tensor:
    """[T] -> [orders, T]: the hash, under MODULUS, of each n-gram that ends at a position. `orders` must ascend."""
    # Under FSDP, the compiler takes a module's integers for symbols, unless they are used as indices.
    orders, read = [index(order) for order in orders], symbols(ids)
    hashed, found = torch.zeros_like(read), []
    for back in range(orders[-1]):
        hashed = (hashed + delay(read, back) * (position >= back) + 1) * MULTIPLIER % MODULUS
        if back + 1 in orders:
            found.append(hashed)
    return torch.stack(found)


def most_informative(windows: Sequence[Ids], orders: Sequence[int], count: int) -> Ids:
    """Return the hashes of the `count` n-grams that save the most nats on the next unit of `windows`, best first.

    An n-gram is compared with its ending of the next lower order, as in entropy pruning (Stolcke, 1998). Each position
    is left out of its own counts, so that a rare n-gram gains nothing by remembering what followed it.
    """
    ids, following = pack(windows), np.concatenate(windows, dtype=np.int64)
    position = Sequences.of(ids, ids == START, len(ids)).position
    hashed = hashes(ids, position, [1, *orders]).numpy()
    # With the positions in the order of their next units, one sort groups them by n-gram and then by that unit.
    by_following = np.argsort(following, kind="stable")
    following = following[by_following]
    p, found, gains = np.bincount(following)[following] / len(following), [], []
    for order, own in zip((1, *orders), hashed, strict=True):
        # Each hash carries its position in its low bits, since `sort` is several times as fast as `argsort`.
        keys = np.sort(own[by_following] << 32 | np.arange(len(own)))
        at, is_new = keys & 2**32 - 1, np.diff(keys >> 32, prepend=-1) != 0
        distinct, which = keys[is_new] >> 32, is_new.cumsum() - 1
        pair = (is_new | (np.diff(following[at], prepend=-1) != 0)).cumsum()
        shorter = p[at]
        longer = (np.bincount(pair)[pair] - 1 + PRIOR_COUNT * shorter) / (np.bincount(which)[which] - 1 + PRIOR_COUNT)
        p[at] = longer
        # Rounded, so that a tie falls the same way whichever logarithm the machine has.
        gain = np.bincount(which, np.log(longer / shorter)).round(6)
        best = np.argsort(-gain, kind="stable")[: count if order > 1 else 0]  # Single units have the embedding.
        found.append(distinct[best])
        gains.append(gain[best])
    return np.concatenate(found)[np.argsort(-np.concatenate(gains), kind="stable")[:count]]


class Embedding(nn.Module):
    """A unit's vector, plus the entries of the n-grams that end at it.

    The width is cut into `ngram_slices` slices, and an entry is one slice wide. The first order adds to the first
    slice, the next to the second, and so on, in as many turns as that takes.
    """

    optimizer_group: OptimizerGroup = "embedding"

    keys: Tensor | None  # of a selected table: each entry's hash, ascending, and MODULUS for one that is free

    def __init__(self, vocab_size: int, arm: ArmConfig) -> None:
        super().__init__()
        self.orders, self.slices = sorted(set(arm.ngrams)), arm.ngram_slices
        self.entries, width = arm.ngram_rows * self.slices, arm.width[0]
        self.units = nn.Parameter(torch.randn(1 + vocab_size, width))
        self.ngrams = nn.Parameter(torch.zeros(self.entries, width // self.slices)) if self.orders else None
        self.register_buffer("keys", torch.full((self.entries,), MODULUS) if arm.selects_ngrams else None)
        self.adds_to_gradient = False

    def forward(self, sequences: Sequences) -> Tensor:
        """Return the embedding of each position, [T, D]."""
        if self.ngrams is None:
            return self.combine(sequences.ids, None)
        entries, found = self.find(sequences.ids, sequences.position)
        slices = _SumOfRows.apply(self.ngrams, entries, found, self.adds_to_gradient)
        return self.combine(sequences.ids, slices.view(len(sequences.ids), -1))

    def combine(self, ids: Tensor, slices: Tensor | None) -> Tensor:
        """Return each unit's vector, [T, D], with `slices` added to its first columns."""
        x = look_up(self.units, symbols(ids))
        if slices is not None:
            x = x + (F.pad(slices, (0, spare)) if (spare := x.shape[1] - slices.shape[1]) else slices)
        return as_stream(x)

    def remember(self, sequences: Sequences, state: DecodingState) -> None:
        state.keep_last(self, sequences.ids, sequences, max(self.orders, default=1) - 1)

    def advance(self, step: DecodingStep) -> Tensor:
        """Return the embedding of each row's new position, [B, D]."""
        recent = step.state.push(self, step.ids)
        return self(step.recent(recent)).unflatten(0, recent.shape)[:, -1]

    def find(self, ids: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the entry that each slice adds in each turn, and its weight: 1, or 0 if it has no entry.

        Both are [turns, T * slices]. Slices that no order adds to are left out.
        """
        hashed, slices = hashes(ids, position, self.orders), min(index(self.slices), len(self.orders))
        if self.keys is None:
            entries, found = hashed % index(self.entries), torch.ones_like(hashed)
        else:
            entries = torch.searchsorted(self.keys, hashed).clamp(max=index(self.entries) - 1)
            found = self.keys[entries] == hashed
        # The last turn is filled up with entries of weight 0. They differ, or their atomic additions would queue up.
        spare = -len(hashed) % slices
        entries, found = torch.cat([entries, entries[:spare]]), F.pad(found.float(), (0, 0, 0, spare))
        entries, found = (by_order.unflatten(0, (-1, slices)).mT.flatten(1) for by_order in (entries, found))
        return entries, found

    def flops(self, lengths: Ids) -> int:
        return 0

    @property
    def free_parameters(self) -> int:
        """The parameters of a selected table that no n-gram uses. It is 0 on the meta device, where that is unknown."""
        if self.keys is None or self.ngrams is None or self.keys.is_meta:
            return 0
        return int((self.keys == MODULUS).sum()) * self.ngrams.shape[1]

    def select(self, ranked: Ids) -> None:
        """Assign a selected table's entries to the best n-grams. `ranked` has their hashes, best first."""
        assert self.keys is not None
        chosen = torch.from_numpy(ranked[: self.entries]).unique()
        self.keys[: len(chosen)] = chosen


class _SumOfRows(torch.autograd.Function):
    """A weighted sum of a table's rows, whose backward pass can add straight to `table.grad`.

    Autograd would allocate a second table for the gradient, and the table is the model's largest tensor.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, adds_to_gradient: bool) -> Tensor:
        ctx.table, ctx.adds_to_gradient = table, adds_to_gradient
        ctx.save_for_backward(rows, weights)
        return F.embedding_bag(rows.T, table.detach(), mode="sum", per_sample_weights=weights.T.to(table.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        total = ctx.table.grad if ctx.adds_to_gradient else grad.new_zeros(ctx.table.shape)
        for rows, weights in zip(*ctx.saved_tensors, strict=True):
            total.index_add_(0, rows, grad * weights[:, None])
        return None if ctx.adds_to_gradient else total, None, None, None
