"""The language model. A Transformer is the case with no chunking."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hchunk.config import ArmConfig
from hchunk.model.blocks.base import Head
from hchunk.model.copying import Copier, Match
from hchunk.model.decoding import DecodingState, DecodingStep
from hchunk.model.embedding import Embedding
from hchunk.model.plugins.parts import LossSpec, build
from hchunk.model.sequences import START, Capacity, Chunks, Sequences
from hchunk.model.stage import Stage, build_stage
from hchunk.tokenizers import Ids


class Output(NamedTuple):
    logits: Tensor  # [T, vocabulary]
    sequences: Sequences
    chunks: list[Chunks]  # one a stage, outermost first

    @property
    def levels(self) -> list[Ids]:
        return _levels(self.sequences, self.chunks)


class Body(NamedTuple):
    """A forward pass, up to the head."""

    x: Tensor  # [T, D]
    match: Match | None
    sequences: Sequences
    chunks: list[Chunks]


def _levels(sequences: Sequences, chunks: list[Chunks]) -> list[Ids]:
    """The sequences' lengths at each level, outermost first."""
    return [sequences.lengths, *(stage.inner.lengths for stage in chunks)]


class Network(nn.Module):
    def __init__(self, arm: ArmConfig, vocab_size: int, context: int, longest: int) -> None:
        """`context` is the most bytes in a window, and `longest` the most positions that those make."""
        super().__init__()
        self.context, self.longest = context, longest
        self.embedding = Embedding(vocab_size, arm)
        self.stage = build_stage(arm)
        self.head = Head(arm.width[0], vocab_size)
        self.copier = Copier(arm.width[0], arm.copy_orders) if arm.copy_orders else None
        spec, self.loss_weights = LossSpec(arm.width[0], vocab_size), dict(sorted(arm.losses.items()))
        self.losses: Any = nn.ModuleList(build("auxiliary loss", name, spec, arm.options) for name in self.loss_weights)

    def forward(self, ids: Tensor) -> Output:
        """ids: [T], as `pack` lays them out"""
        x, match, sequences, chunks = self.body(ids)
        return Output(self.logits(x, match), sequences, chunks)

    def body(self, ids: Tensor, capacity: Capacity | None = None) -> Body:
        """With a capacity, `ids` may end in padding, and no shape depends on the data."""
        sequences = self._sequences(ids, capacity)
        x, match = self._embed(sequences)
        x, chunks = self.stage(x, sequences, capacity.chunks if capacity else ())
        return Body(x, match, sequences, chunks)

    def logits(self, x: Tensor, match: Match | None) -> Tensor:
        return self.copier.boost_(self.head(x), x, match) if self.copier and match else self.head(x)

    def prefill(self, ids: Tensor, state: DecodingState) -> Tensor:
        """Starts the state's rows anew, one from each sequence in `ids`. -> [B, vocabulary], the next unit's logits"""
        sequences = self._sequences(ids)
        self.embedding.remember(sequences, state)
        if self.copier:
            self.copier.remember(sequences, state)
        (x, match), last = self._embed(sequences), sequences.offsets[1:] - 1
        x = self.stage.prefill(x, sequences, state)
        return self.logits(x[last], match and Match(match.rank[last], match.guess[last])).float()

    def advance(self, ids: Tensor, state: DecodingState) -> tuple[Tensor, Tensor]:
        """One more unit a row, [B] -> the next unit's logits, and [B], how many stages start a chunk at this one"""
        step = DecodingStep.at(self.stage, ids, state)
        match = self.copier.advance(step) if self.copier else None
        x, stages = self.stage.advance(self._with_guess(self.embedding.advance(step), match), step)
        return self.logits(x, match).float(), stages

    def route(self, ids: Tensor) -> list[Chunks]:
        """The chunks alone, which need only the encoders."""
        sequences = self._sequences(ids)
        (x, _), found = self._embed(sequences), []
        for stage in self.stages():
            chunks, x = stage.descend(stage.encoder(x, sequences), sequences)
            sequences = chunks.inner
            found.append(chunks)
        return found

    def inner_states(self, ids: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        """What the levels inside a stage give for each of its chunks, [K, D], and [K], where in `ids` those start."""
        sequences = self._sequences(ids)
        (x, _), starts, inner = self._embed(sequences), torch.arange(len(ids), device=ids.device), self.stage
        for outer in islice(self.stages(), stage + 1):
            chunks, x = outer.descend(outer.encoder(x, sequences), sequences)
            sequences, starts, inner = chunks.inner, starts[chunks.starts], outer.inner
        return inner(x, sequences, ())[0], starts

    def stages(self) -> Iterator[Stage]:
        """The stages that chunk, outermost first."""
        return (module for module in self.modules() if isinstance(module, Stage))

    def expected_chunks(self, sequences: Sequences) -> list[Chunks]:
        """Each stage's, if every chunker met its target. It reads no weights."""
        found = []
        for stage in self.stages():
            p = stage.chunker.forced(stage.chunker.expected_starts(sequences).float(), sequences.position)
            found.append(Chunks.where(p, sequences))
            sequences = found[-1].inner
        return found

    def expected_levels(self, ids: Tensor) -> list[Ids]:
        """What `Output.levels` would be with those chunks."""
        sequences = self._sequences(ids)
        return _levels(sequences, self.expected_chunks(sequences))

    def training_flops(self, levels: list[Ids]) -> int:
        """Forward and backward: three times the forward pass's matrix products."""
        outermost = (part for part in (self.head, self.copier, *self.losses) if part is not None)
        return 3 * int(self.stage.flops(levels) + sum(part.flops(levels[0]) for part in outermost))

    def _embed(self, sequences: Sequences) -> tuple[Tensor, Match | None]:
        match = self.copier.find(sequences.ids, sequences.position) if self.copier else None
        return self._with_guess(self.embedding(sequences), match), match

    def _with_guess(self, x: Tensor, match: Match | None) -> Tensor:
        return self.copier.show(x, match, self.embedding.units) if self.copier and match else x

    def _sequences(self, ids: Tensor, capacity: Capacity | None = None) -> Sequences:
        if capacity is not None:
            return Sequences.of(ids, ids == START, capacity.longest, capacity.sequences)
        sequences = Sequences.of(ids, ids == START, self.longest)
        # Someone else's code may pass more than a window, and the kernels rely on the bound.
        return replace(sequences, longest=max(sequences.longest, int(sequences.offsets.diff().max())))
