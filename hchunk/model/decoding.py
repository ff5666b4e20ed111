"""What a network keeps of the sequences that it has read, so that one more position costs one position's work.

Beside its `forward`, a layer has `remember`, which fills the state from whole sequences, and `advance`, which
takes one more position of each. `prefill` is the first two in one. Shapes use B for the rows that take part.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from hchunk.model.sequences import Sequences

# A tensor with a slot for each position grows by this many at a time, so that it is seldom copied.
SLOTS = 64


@dataclass(frozen=True)
class DecodingState:
    """Tensors with one row a sequence, each under its owner's key. Reading and writing reach only `rows`."""

    size: int
    rows: Tensor  # [B], ascending
    tensors: dict[Hashable, Tensor] = field(default_factory=dict)

    @classmethod
    def empty(cls, size: int, device: torch.device) -> "DecodingState":
        return cls(size, torch.arange(size, device=device))

    def __getitem__(self, key: Hashable) -> Tensor:
        return self.tensors[key].index_select(0, self.rows)

    def __setitem__(self, key: Hashable, values: Tensor) -> None:
        if key not in self.tensors:
            self.tensors[key] = values.new_zeros(self.size, *values.shape[1:])
        self.tensors[key].index_copy_(0, self.rows, values)

    def part(self, which: Tensor) -> "DecodingState":
        """Some of these rows, in the same memory."""
        return replace(self, rows=self.rows[which])

    def copy(self, which: list[int]) -> "DecodingState":
        """Some of these rows, as often as they are named, in memory of their own."""
        rows, copied = self.rows[which], DecodingState.empty(len(which), self.rows.device)
        copied.tensors.update({key: tensor.index_select(0, rows) for key, tensor in self.tensors.items()})
        return copied

    def keep_last(self, key: Hashable, x: Tensor, sequences: Sequences, count: int) -> None:
        """Of x, [T, ...], each sequence's last `count` rows, oldest first, with zeros before its start."""
        at = sequences.offsets[1:, None] + torch.arange(-count, 0, device=x.device)
        last = x[at.clamp(min=0)]
        last[at < sequences.offsets[:-1, None]] = 0
        self[key] = last

    def keep_all(self, key: Hashable, x: Tensor, sequences: Sequences) -> None:
        """Keep every position's input, for `DecodingStep.keep` and `DecodingStep.recompute`."""
        rows = self.rows[(sequences.position == 0).cumsum(0) - 1]
        self.write((key, "x"), x, rows, sequences.position)
        self.write((key, "ids"), sequences.ids, rows, sequences.position)

    def write(self, key: Hashable, values: Tensor, rows: Tensor, position: Tensor) -> Tensor:
        """Put each value in its row's slot. -> [B, slots, ...], all that these rows hold"""
        stored = self.tensors.get(key, values.new_zeros(self.size, 0, *values.shape[1:]))
        if (missing := int(position.max()) + 1 - stored.shape[1]) > 0:
            stored = self.tensors[key] = F.pad(stored, (0, 0) * (values.ndim - 1) + (0, missing + SLOTS))
        stored[rows, position] = values
        return stored[self.rows]

    def push(self, key: Hashable, x: Tensor) -> Tensor:
        """[B, ...] -> [B, count + 1, ...]: what `keep_last` kept, and then x, which takes the oldest row's place."""
        recent = torch.cat([self[key], x[:, None]], dim=1)
        self[key] = recent[:, 1:]
        return recent


@dataclass(frozen=True)
class DecodingStep:
    """One more position, for some rows of one level."""

    ids: Tensor  # [B]
    position: Tensor  # [B]
    state: DecodingState

    @classmethod
    def at(cls, level: Hashable, ids: Tensor, state: DecodingState) -> "DecodingStep":
        """`state[level]` counts the positions that the level has read."""
        position = state[level]
        state[level] = position + 1
        return cls(ids, position, state)

    @cached_property
    def longest(self) -> int:
        """The most positions in a row, this one included."""
        return int(self.position.max()) + 1

    def recent(self, ids: Tensor) -> Sequences:
        """[B, count], from `push` -> those positions packed, for a forward pass that looks back no further.

        Only each row's last result holds.
        """
        rows, count = ids.shape
        position = self.position[:, None] + torch.arange(1 - count, 1, device=ids.device)
        offsets = torch.arange(rows + 1, dtype=torch.int32, device=ids.device) * count
        return Sequences(ids.flatten(), position.flatten(), offsets, count, None)

    def keep(self, key: Hashable, x: Tensor) -> tuple[Tensor, Tensor]:
        """Add x to what `keep_all` kept. -> [B, slots, ...] and [B, slots]: all of the rows' inputs, and their ids"""
        rows, position = self.state.rows, self.position
        return self.state.write((key, "x"), x, rows, position), self.state.write((key, "ids"), self.ids, rows, position)

    def recompute(self, forward: Callable[[Tensor, Sequences], Tensor], x: Tensor) -> Tensor:
        """Run `forward` over all that `keep_all` kept and then x, and give each row's last result.

        It suits any causal module, at the cost of a whole window's work.
        """
        inputs, ids = self.keep(forward, x)
        position = torch.arange(ids.shape[1], device=x.device).expand_as(ids)
        filled = position <= self.position[:, None]
        sequences = Sequences.of(ids[filled], position[filled] == 0, self.longest)
        return forward(inputs[filled], sequences)[sequences.offsets[1:] - 1]
