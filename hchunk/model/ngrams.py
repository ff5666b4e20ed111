"""The n-grams that end at each position, and the choice of those that deserve a place in a table."""

from collections.abc import Sequence
from operator import index

import numpy as np
import torch
from torch import Tensor

from hchunk.kernels.recurrence import delay
from hchunk.model.sequences import START, Sequences, pack
from hchunk.tokenizers import Ids

# Saved tables depend on these. The product of the two fits in 63 bits, so every device gives the same hash.
MULTIPLIER = 1_540_483_477
MODULUS = 2**31 - 1
# A shorter n-gram's prediction counts as this many uses of a longer one.
PRIOR_COUNT = 8


def symbols(ids: Tensor) -> Tensor:
    """Rows of an embedding: 0 for the start symbol and for padding, and then the vocabulary."""
    return (ids - START).clamp(min=0)


def hashes(ids: Tensor, position: Tensor, orders: Sequence[int]) -> Tensor:
    """[T] -> [orders, T], each under MODULUS: the n-gram that ends at each position. `orders` must ascend."""
    # Under FSDP, the compiler takes a module's integers for symbols, unless they are used as indices.
    orders, read = [index(order) for order in orders], symbols(ids)
    hashed, found = torch.zeros_like(read), []
    for back in range(orders[-1]):
        hashed = (hashed + delay(read, back) * (position >= back) + 1) * MULTIPLIER % MODULUS
        if back + 1 in orders:
            found.append(hashed)
    return torch.stack(found)


def most_informative(windows: Sequence[Ids], orders: Sequence[int], count: int) -> Ids:
    """The hashes of up to `count` n-grams, best first: those that save the most nats on the next unit of `windows`.

    An n-gram is compared with its ending of the next lower order, as in entropy pruning (Stolcke, 1998). Each position
    is left out of its own counts, so that a rare n-gram gains nothing by remembering what followed it.
    """
    ids, following = pack(windows), np.concatenate(windows, dtype=np.int64)
    position = Sequences.of(ids, ids == START, len(ids)).position
    uses = np.bincount(following)
    p, found, gains = uses[following] / len(following), [], []
    for order in (1, *orders):
        hashed = hashes(ids, position, [order])[0].numpy()
        distinct, which, seen = np.unique(hashed, return_inverse=True, return_counts=True)
        _, pair, followed = np.unique(which * len(uses) + following, return_inverse=True, return_counts=True)
        shorter, p = p, (followed[pair] - 1 + PRIOR_COUNT * p) / (seen[which] - 1 + PRIOR_COUNT)
        # Rounded, so that a tie falls the same way whichever logarithm the machine has.
        gain = np.bincount(which, np.log(p / shorter)).round(6)
        best = np.argsort(-gain, kind="stable")[: count if order > 1 else 0]  # Single units have the embedding.
        found.append(distinct[best])
        gains.append(gain[best])
    return np.concatenate(found)[np.argsort(-np.concatenate(gains), kind="stable")[:count]]
