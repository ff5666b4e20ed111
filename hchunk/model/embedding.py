"""Unit embeddings, with a table of n-grams on top."""

from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.config import ArmConfig
from hchunk.model.cache import Cache, Step
from hchunk.model.ngrams import MODULUS, hashes, symbols
from hchunk.model.parts import OptimizerGroup
from hchunk.model.sequences import Sequences
from hchunk.tokenizers import Ids


class Embedding(nn.Module):
    """Each n-gram's entry is as wide as one slice of the embedding. The orders add to the slices in turn."""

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
        """-> [T, D]"""
        x = F.embedding(symbols(sequences.ids), self.units)
        if self.ngrams is None:
            return x
        entries, found = self.look_up(sequences.ids, sequences.position)
        slices = _SumOfRows.apply(self.ngrams, entries, found, self.adds_to_gradient).view(len(x), -1)
        return x + (F.pad(slices, (0, spare)) if (spare := x.shape[1] - slices.shape[1]) else slices)

    def remember(self, sequences: Sequences, cache: Cache) -> None:
        cache.keep_last(self, sequences.ids, sequences, max(self.orders, default=1) - 1)

    def advance(self, step: Step) -> Tensor:
        """-> [B, D]"""
        recent = step.cache.push(self, step.ids)
        return self(step.recent(recent)).unflatten(0, recent.shape)[:, -1]

    def look_up(self, ids: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """-> two of [turns, T * slices]: the entry that each slice adds in each turn, and 1 if it has one, else 0"""
        hashed, slices = hashes(ids, position, self.orders), index(self.slices)
        if self.keys is None:
            entries, found = hashed % index(self.entries), torch.ones_like(hashed)
        else:
            entries = torch.searchsorted(self.keys, hashed).clamp(max=index(self.entries) - 1)
            found = self.keys[entries] == hashed

        def by_slice(by_order: Tensor) -> Tensor:
            return F.pad(by_order, (0, 0, 0, -len(by_order) % slices)).unflatten(0, (-1, slices)).mT.flatten(1)

        return by_slice(entries), by_slice(found.float())

    @property
    def free_parameters(self) -> int:
        """Those of a selected table that no n-gram has. It is 0 on the meta device, where that is not known."""
        if self.keys is None or self.ngrams is None or self.keys.is_meta:
            return 0
        return int((self.keys == MODULUS).sum()) * self.ngrams.shape[1]

    def select(self, ranked: Ids) -> None:
        """Give a selected table's entries to the first of these n-grams' hashes."""
        assert self.keys is not None
        chosen = torch.from_numpy(ranked[: self.entries]).unique()
        self.keys[: len(chosen)] = chosen


class _SumOfRows(torch.autograd.Function):
    """It can add straight to `table.grad`. Autograd would fill and add a second table, the model's largest tensor."""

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
