"""The training loss: the cross-entropy of the next unit, and the auxiliary losses."""

import math
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hchunk.model.chunkers.router import entropy_increase
from hchunk.model.network import Hints, Network
from hchunk.model.plugins.parts import Predictions
from hchunk.model.sequences import Capacity, Chunks, Sequences, at

Array = TypeVar("Array")

# The loss is a sum over positions, so its scale starts far lower than the usual one for a mean.
FIRST_SCALE, MIN_SCALE = 2.0**8, 2.0**-24
STEPS_TO_DOUBLE = 200


class PassSummary(NamedTuple, Generic[Array]):
    """The losses and counts of a forward pass. Each list runs from the outermost level inwards."""

    losses: Array  # the cross-entropy in nats, and then each auxiliary loss
    counts: list[Array]  # the chunks that each stage wanted
    statistics: list[Array]  # of each stage's chunker
    lengths: list[Array]  # of each level's sequences

    def flat(self) -> list[Array]:
        return [self.losses, *self.counts, *self.statistics, *self.lengths]

    @classmethod
    def of(cls, flat: list[Array]) -> "PassSummary[Array]":
        stages = len(flat) // 3
        return cls(flat[0], flat[1 : 1 + stages], flat[1 + stages : 1 + 2 * stages], flat[1 + 2 * stages :])


class Objective(nn.Module):
    """A network together with its training loss."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.chunkers = [stage.chunker for stage in network.stages()]
        self.auxiliary_names: list[str] = []  # known after the first pass

    def forward(
        self, ids: Tensor, targets: Tensor, capacity: Capacity | None = None
    ) -> tuple[Tensor, PassSummary[Tensor]]:
        """Return the loss and a summary. The loss is a sum over positions, so micro-batches' gradients add up."""
        x, hints, sequences, stages = self.network.body(ids, capacity)
        # The parts are added and detached outside compiled code, which may make one tensor of two equal results.
        nats, auxiliary, statistics = self.loss(x, hints, sequences, stages, targets)
        losses, self.auxiliary_names = torch.stack([nats, *auxiliary.values()]), list(auxiliary)
        lengths = [sequences.real_lengths, *(chunks.inner.real_lengths for chunks in stages)]
        return losses.sum(), PassSummary(losses.detach(), [chunks.count for chunks in stages], statistics, lengths)

    def loss(
        self, x: Tensor, hints: Hints, sequences: Sequences, stages: list[Chunks], targets: Tensor
    ) -> tuple[Tensor, dict[str, Tensor], list[Tensor]]:
        """Return the cross-entropy, each auxiliary loss by its name, and each chunker's statistics."""
        nats, entropy = self.network.cross_entropy(x, hints, targets, with_entropy=len(stages) > 0)
        auxiliary: dict[str, Tensor] = {}
        statistics: list[Tensor] = []
        if entropy is not None:
            increases = [entropy_increase(entropy, targets, sequences.position, self.chunkers[0].config.guidance_unit)]
            for chunks in stages[:-1]:
                increases.append(at(increases[-1], chunks.starts, 0))
            for chunker, chunks, increase in zip(self.chunkers[::-1], stages[::-1], increases[::-1], strict=True):
                auxiliary = {name: deeper / chunker.inner_share() for name, deeper in auxiliary.items()}
                for name, term in chunker.losses(chunks, increase).items():
                    auxiliary[name] = _summed(term, chunks.outer) + auxiliary.get(name, 0)
                statistics.insert(0, chunker.statistics(chunks, increase))
        if self.network.losses:
            predictions = Predictions(x.float(), self.network.logits(x, hints), targets, sequences, stages)
            for (name, weight), loss in zip(self.network.loss_weights.items(), self.network.losses, strict=True):
                auxiliary[name] = weight * _summed(loss(predictions), sequences) + auxiliary.get(name, 0)
        return nats, auxiliary, statistics


class LossScale:
    """The factor on the loss that keeps gradients within float16's range (Micikevicius et al., arXiv 1710.03740).

    torch's GradScaler skips a step that overflows. Here it is redone, so that every arm learns from all of its text.
    """

    def __init__(self, *, enabled: bool) -> None:
        self.enabled, self.factor, self.steps = enabled, FIRST_SCALE if enabled else 1.0, 0

    def overflowed(self, norm: float) -> bool:
        """Adjust the factor to the norm of a step's gradient. Return whether to redo the step at the new factor."""
        if not self.enabled:
            return False
        if not math.isfinite(norm) and self.factor > MIN_SCALE:
            self.factor, self.steps = self.factor / 2, 0
            return True
        self.steps += 1
        if self.steps % STEPS_TO_DOUBLE == 0:
            self.factor *= 2
        return False


def _summed(term: Tensor, sequences: Sequences) -> Tensor:
    return torch.where(sequences.real, term.float(), 0).sum()
