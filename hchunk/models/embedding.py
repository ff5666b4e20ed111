"""Unit embeddings, with hashed n-grams on top."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.kernels.recurrence import delay
from hchunk.models.sequences import START, Sequences

# Saved tables depend on these. The product of the two fits in 63 bits, so every device gives the same hash.
MULTIPLIER = 1_540_483_477
MODULUS = 2**31 - 1


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int, orders: list[int], rows: int) -> None:
        super().__init__()
        self.orders = sorted(set(orders))
        self.units = nn.Parameter(torch.randn(1 + vocab_size, width))  # Row 0 is the start symbol's.
        self.ngrams = nn.Parameter(torch.zeros(rows, width)) if orders else None

    def forward(self, sequences: Sequences) -> Tensor:
        """-> [T, D]"""
        symbols = sequences.ids - START
        x = F.embedding(symbols, self.units)
        if self.ngrams is None:
            return x
        hashed, rows = torch.zeros_like(symbols), []
        for back in range(self.orders[-1]):
            earlier = delay(symbols, back) * (sequences.position >= back)
            hashed = (hashed + earlier + 1) * MULTIPLIER % MODULUS
            if back + 1 in self.orders:
                rows.append(hashed % len(self.ngrams))
        return x + F.embedding_bag(torch.stack(rows, dim=1), self.ngrams, mode="sum")
