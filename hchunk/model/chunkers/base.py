"""The interface of a chunker."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hchunk.config import ArmConfig, ChunkerConfig
from hchunk.model.chunkers.control import capped
from hchunk.model.decoding import DecodingState, DecodingStep
from hchunk.model.plugins.parts import NetworkPart
from hchunk.model.sequences import Chunks, Sequences


@dataclass(frozen=True)
class ChunkerSpec:
    """Where a chunker sits."""

    width: int
    level: int  # 0 reads bytes, 1 reads the chunks of those, and so on
    rate: float  # this stage's target, in positions a chunk; 1 for a chunker that has none
    config: ChunkerConfig
    entropy_model: ArmConfig | None = None

    @classmethod
    def of(cls, arm: ArmConfig, level: int) -> "ChunkerSpec":
        assert arm.chunker is not None
        return cls(arm.width[level], level, arm.stage_rate, arm.chunker, arm.entropy_model)


class Chunker(NetworkPart):
    """A subclass writes `forward`, and `flops` if it has matrix products. The rest is optional."""

    role = "chunker"
    config_keys: ClassVar[frozenset[str]] = frozenset({"bytes_per_chunk"})
    looks_one_back: ClassVar[bool] = False  # If so, generation need not run it over the whole window at each step.

    def __init__(self, spec: ChunkerSpec) -> None:
        super().__init__(spec.width)
        self.level, self.rate, self.config = spec.level, spec.rate, spec.config

    def forward(self, h: Tensor, sequences: Sequences) -> Tensor:
        """[T, D] -> [T], the probability of a chunk start, or a boolean. A chunk starts where it is above 0.5."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def losses(self, chunks: Chunks, entropy_increase: Tensor) -> dict[str, Tensor]:
        """Terms to add to the training loss, by name, each [T] and already weighted.

        `entropy_increase` is [T]: by how much the model's next-byte entropy exceeds that at the byte before. It is
        infinite at a sequence's start. With `guidance_unit: character`, it compares whole characters, and is -30
        inside one.
        """
        return {}

    # For a chunker with a state that follows the whole step, such as a threshold.

    def probability(self, scores: Tensor, position: Tensor) -> Tensor:
        """What `forward` gave -> [T], the probability of a start. Each position's follows from its own scores."""
        return scores

    def statistics(self, chunks: Chunks, entropy_increase: Tensor) -> Tensor:
        """A vector that `observe` gets back, summed over all micro-batches and processes."""
        return entropy_increase.new_zeros(0)

    def observe(self, positions: int, chunks: int, statistics: NDArray[np.float64], schedule: float = 1) -> None:
        """Learn from a finished step, whose learning rates were `schedule` times their peaks."""

    def inner_share(self) -> Tensor | float:
        """The share of positions that reach the next stage. Dividing by it gives each stage's losses equal weight."""
        return 1 / self.rate

    # What the stage calls.

    def chunks(self, h: Tensor, sequences: Sequences, capacity: int | None = None) -> Chunks:
        scores = self(h, sequences).float()
        p = self.probability(scores, sequences.position)
        chunks = Chunks.where(self.forced(p, sequences.position), sequences, capacity)
        # Where the two are one, the losses read the masked p. Else their gradients would add up in another order.
        return chunks if p is scores and not self.config.max_length else replace(chunks, scores=scores)

    def forced(self, p: Tensor, position: Tensor) -> Tensor:
        """Add the starts that no chunker chooses: at a sequence's first position, and after `max_length`."""
        p = torch.where(position == 0, 1.0, p)
        return capped(p, self.config.max_length) if self.config.max_length else p

    def expected_starts(self, sequences: Sequences) -> Tensor:
        """-> [T], booleans. The plan sizes an arm by these, with no weights: by default, evenly spaced at the rate."""
        return (sequences.position << 20) % round(self.rate * 2**20) < 2**20

    def remember(self, h: Tensor, sequences: Sequences, state: DecodingState) -> None:
        if self.looks_one_back:
            state.keep_last((self, "h"), h, sequences, 1)
            state.keep_last((self, "ids"), sequences.ids, sequences, 1)
        else:
            state.keep_all(self, h, sequences)

    def advance(self, h: Tensor, step: DecodingStep) -> Tensor:
        """`forward` for one more position of each row."""
        if not self.looks_one_back:
            return step.recompute(self, h)
        pairs = step.recent(step.state.push((self, "ids"), step.ids))
        return self(step.state.push((self, "h"), h).flatten(0, 1), pairs)[1::2]

    def decide(self, h: Tensor, step: DecodingStep, since: Tensor) -> Tensor:
        """`chunks` for one more position, which lies `since` after the latest start. -> [B], its p"""
        p = self.probability(self.advance(h, step).float(), step.position)
        return torch.where((since == self.config.max_length) & (p <= 0.5), 1.0, p) if self.config.max_length else p


class Rule(Chunker):
    """A chunker with no weights, whose rate follows the text. A subclass writes `starts` alone."""

    config_keys: ClassVar[frozenset[str]] = frozenset()

    def starts(self, sequences: Sequences) -> Tensor:
        """-> [T], true where a chunk starts"""
        raise NotImplementedError(f"{type(self).__name__} must define starts.")

    def forward(self, h: Tensor, sequences: Sequences) -> Tensor:
        return self.starts(sequences)

    def expected_starts(self, sequences: Sequences) -> Tensor:
        return self.starts(sequences)
