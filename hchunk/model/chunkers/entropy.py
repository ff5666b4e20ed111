"""Chunks that start where the next byte is hard to predict (Pagnoni et al., arXiv 2412.09871)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hchunk.kernels.loss import entropy
from hchunk.model.blocks import Stack
from hchunk.model.blocks.base import Head
from hchunk.model.chunkers.base import Chunker, ChunkerSpec
from hchunk.model.chunkers.control import Controller
from hchunk.model.decoding import DecodingState, DecodingStep
from hchunk.model.embedding import Embedding
from hchunk.model.sequences import Chunks, Sequences
from hchunk.tokenizers import Ids


class Entropy(Chunker):
    """Starts a chunk wherever a small byte model's entropy is above a threshold, which a controller sets.

    The small model trains together with the arm, on the same bytes, and gets gradients from its own loss alone.
    """

    def __init__(self, spec: ChunkerSpec) -> None:
        super().__init__(spec)
        small = spec.entropy_model
        assert small is not None
        self.embedding = Embedding(256, small)
        self.stack = Stack(small, 0, small.layout.stacks[0])
        self.head = Head(small.width[0], 256)
        self.controller = Controller(self.rate)

    def forward(self, h: Tensor, sequences: Sequences) -> Tensor:
        """-> [T, 2]: the entropy of the small model's prediction, and its loss on the byte that follows"""
        log_p = self.head(self.stack(self.embedding(sequences), sequences)).float().log_softmax(-1)
        following = sequences.ids.roll(-1).clamp(min=0)
        nats = -log_p.gather(1, following[:, None])[:, 0] * sequences.continues.roll(-1)
        return torch.stack([entropy(log_p), nats], dim=1)

    def probability(self, scores: Tensor, position: Tensor) -> Tensor:
        return (scores[:, 0] > self.controller.threshold).float()

    def losses(self, chunks: Chunks, entropy_increase: Tensor) -> dict[str, Tensor]:
        return {"entropy_model": chunks.scores[:, 1]}

    def statistics(self, chunks: Chunks, entropy_increase: Tensor) -> Tensor:
        return self.controller.statistics(chunks.scores[:, 0].detach(), chunks.outer)

    def observe(self, positions: int, chunks: int, statistics: NDArray[np.float64], schedule: float = 1) -> None:
        self.controller.observe(positions, chunks, statistics, schedule)

    def remember(self, h: Tensor, sequences: Sequences, state: DecodingState) -> None:
        self.embedding.remember(sequences, state)
        self.stack.prefill(self.embedding(sequences), sequences, state)

    def advance(self, h: Tensor, step: DecodingStep) -> Tensor:
        """Return the entropy alone, [B, 1]. There is no loss, since the next byte is not known yet."""
        logits = self.head(self.stack.advance(self.embedding.advance(step), step))
        return entropy(logits.float().log_softmax(-1))[:, None]

    def flops(self, lengths: Ids) -> int:
        return self.stack.flops(lengths) + self.head.flops(lengths)
