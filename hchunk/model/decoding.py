"""The state that a network keeps while it generates, so that one more position costs one position's work.

Beside `forward`, a layer has `remember`, which fills the state from whole prompts, and `advance`, which reads one more
position of each. A stack's or a stage's `prefill` does `forward` and `remember` in one pass.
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
    """Tensors with one row for each sequence, each under a key that names the module that stored it.

    Reading and writing reach only `rows`, since an inner stage advances only the rows that start a chunk.
    """

    size: int  # the rows of each tensor
    rows: Tensor  # [B], ascending
    tensors: dict[Hashable, Tensor] = field(default_factory=dict)
    growth: int = SLOTS  # With 1, no tensor of a single row has a spare slot.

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
        """Return a view of some of the rows, which shares this state's memory."""
        return replace(self, rows=self.rows[which])

    def copy(self, which: list[int]) -> "DecodingState":
        """Return a new state with copies of these rows. A row may be named more than once."""
        rows, copied = self.rows[which], DecodingState.empty(len(which), self.rows.device)
        copied.tensors.update({key: tensor.index_select(0, rows) for key, tensor in self.tensors.items()})
        return copied

    def keep_last(self, key: Hashable, x: Tensor, sequences: Sequences, count: int) -> None:
        """Store each sequence's last `count` rows of x, [T, ...], oldest first, with zeros before its start."""
        at = sequences.offsets[1:, None] + torch.arange(-count, 0, device=x.device)
        last = x[at.clamp(min=0)]
        last[at < sequences.offsets[:-1, None]] = 0
        self[key] = last

    def keep_all(self, key: Hashable, x: Tensor, sequences: Sequences) -> None:
        """Store x, [T, ...], and the ids at every position, for `DecodingStep.keep` and `recompute`."""
        rows = self.rows[(sequences.position == 0).cumsum(0) - 1]
        self.write((key, "x"), x, rows, sequences.position)
        self.write((key, "ids"), sequences.ids, rows, sequences.position)

    def write(self, key: Hashable, values: Tensor, rows: Tensor, position: Tensor) -> Tensor:
        """Store each value at its row and position, and return all that is under the key: [B, slots, ...]."""
        self.tensors.setdefault(key, values.new_zeros(self.size, 0, *values.shape[1:]))
        self.reserve(key, 1, int(position.max()) + 1)
        self.tensors[key][rows, position] = values
        return self.tensors[key][self.rows]

    def reserve(self, key: Hashable, axis: int, length: int, most: int | None = None) -> int:
        """Grow an axis of a tensor to hold `length` positions, in at most `most` slots. Return the slots in use."""
        stored, slots = self.tensors[key], -(-length // self.growth) * self.growth
        slots = min(slots, most or slots)
        if (missing := slots - stored.shape[axis]) > 0:
            self.tensors[key] = F.pad(stored, (0, 0) * (stored.ndim - 1 - axis) + (0, missing))
        return slots

    def push(self, key: Hashable, x: Tensor) -> Tensor:
        """Append x, [B, ...], to the rows of `keep_last`, and return them all: [B, count + 1, ...].

        The oldest row is then dropped from the state.
        """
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
        """Begin the next step of a level, and count it. `state[level]` is how many positions the level has read."""
        position = state[level]
        state[level] = position + 1
        return cls(ids, position, state)

    @cached_property
    def longest(self) -> int:
        """The length of the longest row, with the new position."""
        return int(self.position.max()) + 1

    def recent(self, ids: Tensor) -> Sequences:
        """Pack the ids from `push`, [B, count], for a forward pass that looks back no further than that.

        Only the result at each row's last position is valid.
        """
        rows, count = ids.shape
        position = self.position[:, None] + torch.arange(1 - count, 1, device=ids.device)
        offsets = torch.arange(rows + 1, dtype=torch.int32, device=ids.device) * count
        return Sequences(ids.flatten(), position.flatten(), offsets, count, None)

    def keep(self, key: Hashable, x: Tensor) -> tuple[Tensor, Tensor]:
        """Append x to what `keep_all` stored. Return the rows' inputs, [B, slots, ...], and ids, [B, slots]."""
        rows, position = self.state.rows, self.position
        return self.state.write((key, "x"), x, rows, position), self.state.write((key, "ids"), self.ids, rows, position)

    def recompute(self, forward: Callable[[Tensor, Sequences], Tensor], x: Tensor) -> Tensor:
        """Run `forward` over the inputs that `keep_all` stored and then x, and return each row's last result.

        This is right for any causal module, but costs a whole window's work.
        """
        inputs, ids = self.keep(forward, x)
        position = torch.arange(ids.shape[1], device=x.device).expand_as(ids)
        filled = position <= self.position[:, None]
        sequences = Sequences.of(ids[filled], position[filled] == 0, self.longest)
        return forward(inputs[filled], sequences)[sequences.offsets[1:] - 1]
