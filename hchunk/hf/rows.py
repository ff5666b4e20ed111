"""From transformers' padded rows to our packed sequences, and the cache that carries such rows on."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hchunk.model.cache import Cache
from hchunk.model.network import Network
from hchunk.model.sequences import START


class Packed(NamedTuple):
    ids: Tensor  # [T]
    places: Tensor  # [rows, length]: each token's place in `ids`. Padding has that of the last real token before it.


def packed(ids: Tensor, real: Tensor) -> Packed:
    """ids, real: [rows, length]. Each row begins with one START, whether it had none or was padded with many."""
    begun = (real & (ids != START)).cumsum(1) > 0
    kept = F.pad(real & begun, (1, 0), value=True)
    return Packed(F.pad(ids, (1, 0), value=START)[kept], kept.flatten().cumsum(0).view_as(kept)[:, 1:] - 1)


@dataclass
class HchunkCache:
    """What a network has read of each row. It has those methods of transformers' caches that `generate` calls."""

    rows: Cache
    logits: Tensor  # [rows, vocabulary], for each row's next token
    length: int  # the columns that were read, padding included

    is_compileable: ClassVar[bool] = False

    @classmethod
    @torch.no_grad()
    def of(cls, network: Network, ids: Tensor, real: Tensor) -> "HchunkCache":
        starts = (real & (ids == START)).cumsum(1)
        latest = real & (starts == starts[:, -1:])  # Nothing before a row's last START matters any more.
        rows = Cache.empty(len(ids), ids.device)
        return cls(rows, network.prefill(packed(ids, latest).ids, rows), ids.shape[1])

    @torch.no_grad()
    def advance(self, network: Network, ids: Tensor, real: Tensor) -> Tensor:
        """Read one more column, [rows]. -> [rows, vocabulary]"""
        self.logits, self.length = self.logits.clone(), self.length + 1
        if len(going := (real & (ids != START)).nonzero()[:, 0]):
            self.logits[going] = network.advance(ids[going], self.rows.part(going))[0]
        if len(starting := (real & (ids == START)).nonzero()[:, 0]):
            self.logits[starting] = network.prefill(ids[starting], self.rows.part(starting))
        return self.logits

    def __deepcopy__(self, memo: dict[int, object]) -> "HchunkCache":
        """The tensors are copied. Their keys, which are the network's modules, must not be."""
        return replace(self, rows=self.rows.copy(list(range(self.rows.size))), logits=self.logits.clone())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.rows.size, device=self.logits.device).repeat_interleave(repeats))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.rows, self.logits = self.rows.copy(beam_idx.tolist()), self.logits[beam_idx]
