"""The training loss: next-unit cross-entropy, and whatever the chunkers add."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.models.chunkers import entropy
from hchunk.models.network import Network
from hchunk.models.sequences import PADDING, Capacity, Chunks, Sequences, at


class Report(NamedTuple):
    """What the host needs to know of a forward pass. Each list runs from the outermost level inwards."""

    nats: Tensor
    counts: list[Tensor]  # the chunks that each stage wanted
    noted: list[Tensor]  # by each stage's chunker
    lengths: list[Tensor]  # of each level's sequences

    def flat(self) -> list[Tensor]:
        return [self.nats, *self.counts, *self.noted, *self.lengths]

    @classmethod
    def of(cls, flat: list[Tensor]) -> "Report":
        stages = len(flat) // 3
        return cls(flat[0], flat[1 : 1 + stages], flat[1 + stages : 1 + 2 * stages], flat[1 + 2 * stages :])


class Objective(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.chunkers = [stage.chunker for stage in network.stages()]

    def forward(self, ids: Tensor, targets: Tensor, capacity: Capacity | None = None) -> tuple[Tensor, Report]:
        """The loss is a sum over positions, so that the gradients of a step's parts add up to the step's."""
        return self.loss(*self.network.body(ids, capacity), targets)

    def loss(self, x: Tensor, sequences: Sequences, stages: list[Chunks], targets: Tensor) -> tuple[Tensor, Report]:
        log_p = self.network.head(x).float().log_softmax(-1)
        nats = F.nll_loss(log_p, targets, ignore_index=PADDING, reduction="sum")
        added = torch.zeros_like(nats)
        noted: list[Tensor] = []
        if stages:
            doubt = entropy(log_p.detach())
            # A sequence's start is forced, so it takes its place among the steepest rises.
            rises = [torch.where(sequences.position == 0, torch.inf, doubt - doubt.roll(1))]
            for chunks in stages[:-1]:
                rises.append(at(rises[-1], chunks.starts, 0))
            for chunker, chunks, rise in zip(self.chunkers[::-1], stages[::-1], rises[::-1], strict=True):
                added = chunker.loss(chunks, rise, added)
                noted.insert(0, chunker.note(chunks, rise))
        lengths = [sequences.real_lengths, *(chunks.inner.real_lengths for chunks in stages)]
        return nats + added, Report(nats.detach(), [chunks.count for chunks in stages], noted, lengths)
