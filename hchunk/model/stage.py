"""The recursive stage of Hwang, Wang and Gu (arXiv 2507.07955)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hchunk.config import ArmConfig
from hchunk.kernels.pool import pool, pooled_with
from hchunk.kernels.spread import smoothed, spread
from hchunk.model.blocks import Stack
from hchunk.model.blocks.base import Linear
from hchunk.model.chunkers.base import Chunker, ChunkerSpec
from hchunk.model.decoding import DecodingState, DecodingStep
from hchunk.model.plugins.parts import build
from hchunk.model.sequences import Chunks, Sequences
from hchunk.tokenizers import Ids

MAIN = "main network"


class Part(NamedTuple):
    """A module that states its own FLOPs. Modules of one `name` are reported together."""

    name: str
    module: Any
    level: int  # whose sequences it reads


def build_stage(arm: ArmConfig, level: int = 0) -> "Stage | Innermost":
    """Build the network from this level inwards."""
    return Innermost(arm, level) if level == arm.layout.stages else Stage(arm, level)


class Stage(nn.Module):
    """encoder -> chunker -> pool -> inner stage -> smooth and spread -> decoder"""

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__()
        assert arm.chunker is not None
        width, inner_width = arm.width[level : level + 2]
        resize = Linear if arm.projections else PadOrSlice
        self.level, self.pooling, self.identity_skip = level, arm.chunker.pooling, arm.identity_skip
        self.encoder = Stack(arm, level, arm.layout.stacks[level])
        self.chunker: Chunker = build("chunker", arm.chunker.kind, ChunkerSpec.of(arm, level), arm.options)
        self.widen = resize(width, inner_width)
        self.inner = build_stage(arm, level + 1)
        self.narrow = resize(inner_width, width)
        self.skip = Linear(width, width, zero=True, bias=arm.biases)
        self.decoder = Stack(arm, level, arm.layout.stacks[-1 - level])

    def forward(self, x: Tensor, sequences: Sequences, capacities: tuple[int, ...]) -> tuple[Tensor, list[Chunks]]:
        """[T, D] -> [T, D], and the chunks of this stage and of those inside it"""
        h = self.encoder(x, sequences)
        chunks, z = self.descend(h, sequences, *capacities[:1])
        z, deeper = self.inner(z, chunks.inner, capacities[1:])
        return self.decoder(self.ascend(z, chunks, h), sequences), [chunks, *deeper]

    def descend(self, h: Tensor, sequences: Sequences, capacity: int | None = None) -> tuple[Chunks, Tensor]:
        """Chunk the encoder's output h, [T, D]. Return the chunks, and the inner stage's input, [K, inner D]."""
        chunks = self.chunker.chunks(h, sequences, capacity)
        return chunks, self.widen(pool(h, chunks.starts, sequences.position, self.pooling))

    def ascend(self, z: Tensor, chunks: Chunks, h: Tensor) -> Tensor:
        """Dechunk the inner stage's output z, [K, inner D], and add the skip from h. The result is [T, D]."""
        return self._with_skip(spread(self.narrow(z), chunks.p, chunks.starts, chunks.outer.position), h)

    def _with_skip(self, x: Tensor, h: Tensor) -> Tensor:
        x = x + self.skip(h)
        return x + h if self.identity_skip else x

    def prefill(self, x: Tensor, sequences: Sequences, state: DecodingState) -> Tensor:
        """Run `forward`, and fill `state` so that `advance` can continue each sequence.

        For each row, "since" is the distance from the latest start, "smooth" is the latest smoothed chunk, and "pooled"
        is the pool of the positions after that start.
        """
        h = self.encoder.prefill(x, sequences, state)
        self.chunker.remember(h, sequences, state)
        chunks, z = self.descend(h, sequences)
        x = spread(self.narrow(self.inner.prefill(z, chunks.inner, state)), chunks.p, chunks.starts, sequences.position)
        last, latest = sequences.offsets[1:].long() - 1, chunks.starts[chunks.inner.offsets[1:] - 1]
        state[self] = sequences.offsets.diff().long()
        state[self, "since"], state[self, "smooth"] = last - latest, x[last].float()
        if self.pooling != "select":
            # Pool as if the last position were a start. If it really is one, the stored value is never read.
            starts = torch.cat([chunks.starts, last]).unique()
            state[self, "pooled"] = pool(h, starts, sequences.position, self.pooling)[torch.searchsorted(starts, last)]
        return self.decoder.prefill(self._with_skip(x, h), sequences, state)

    def advance(self, x: Tensor, step: DecodingStep) -> tuple[Tensor, Tensor]:
        """Read one more position, [B, D]. Return its output, [B, D], and how many stages start a chunk there, [B].

        Only the rows that start a chunk reach the inner stage.
        """
        state, stages = step.state, torch.zeros_like(step.ids)
        h, since = self.encoder.advance(x, step), state[self, "since"] + 1
        p, pooled = self.chunker.decide(h, step, since), h
        state[self, "since"] = since * (p <= 0.5)
        if self.pooling != "select":
            state[self, "pooled"] = pooled = pooled_with(state[self, "pooled"], h, since, self.pooling)
        if len(starts := (p > 0.5).nonzero()[:, 0]):
            starting = state.part(starts)
            z, deeper = self.inner.advance(
                self.widen(pooled[starts]), DecodingStep.at(self.inner, step.ids[starts], starting)
            )
            starting[self, "smooth"] = smoothed(starting[self, "smooth"], self.narrow(z), p[starts])
            stages[starts] = 1 + deeper
        return self.decoder.advance(self._with_skip(state[self, "smooth"], h), step), stages

    def parts(self) -> Iterator[Part]:
        level, stage = self.level, f"stage {self.level + 1} " * (self.level > 0)
        yield Part(f"{stage}encoder", self.encoder, level)
        yield Part(f"{stage}router", self.chunker, level)
        yield from self.inner.parts()
        for module, at in ((self.widen, level + 1), (self.narrow, level + 1), (self.skip, level)):
            yield Part("projections", module, at)
        yield Part(f"{stage}decoder", self.decoder, level)


class Innermost(nn.Module):
    """The paper's main network: a plain stack, with the methods of a stage."""

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__()
        self.level, self.stack = level, Stack(arm, level, arm.layout.stacks[level])

    def forward(self, x: Tensor, sequences: Sequences, capacities: tuple[int, ...]) -> tuple[Tensor, list[Chunks]]:
        return self.stack(x, sequences), []

    def prefill(self, x: Tensor, sequences: Sequences, state: DecodingState) -> Tensor:
        state[self] = sequences.offsets.diff().long()
        return self.stack.prefill(x, sequences, state)

    def advance(self, x: Tensor, step: DecodingStep) -> tuple[Tensor, Tensor]:
        return self.stack.advance(x, step), torch.zeros_like(step.ids)

    def parts(self) -> Iterator[Part]:
        yield Part(MAIN, self.stack, self.level)


class PadOrSlice(nn.Module):
    """The paper's change of width: append a learned vector, or drop the last columns."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.padding = nn.Parameter(torch.zeros(outputs - inputs)) if outputs > inputs else None

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.outputs] if self.padding is None else torch.cat([x, self.padding.expand(len(x), -1)], dim=1)

    def flops(self, lengths: Ids) -> int:
        return 0
