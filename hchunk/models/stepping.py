"""A network's pass over one more position."""

from typing import Any

import torch
from torch import Tensor

from hchunk.kernels.spread import spread
from hchunk.models.cache import Cache, Step
from hchunk.models.network import Network
from hchunk.models.sequences import Sequences
from hchunk.models.stage import Innermost


def prefill(network: Network, ids: Tensor, cache: Cache) -> Tensor:
    sequences = network._sequences(ids)
    cache.keep_last(network.embedding, ids, sequences, max(network.embedding.orders, default=1) - 1)
    x = _prefill(network.stage, network.embedding(sequences), sequences, cache)
    return network.head(x[sequences.offsets[1:] - 1]).float()


def advance(network: Network, ids: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
    step, embedding = Step.at(network.stage, ids, cache), network.embedding
    recent = cache.push(embedding, ids)
    x = embedding(step.recent(recent)).unflatten(0, recent.shape)[:, -1]
    x, stages = _advance(network.stage, x, step)
    return network.head(x).float(), stages


def _prefill(self: Any, x: Tensor, sequences: Sequences, cache: Cache) -> Tensor:
    cache[self] = sequences.offsets.diff().long()
    if isinstance(self, Innermost):
        return self.stack.prefill(x, sequences, cache)
    h = self.encoder.prefill(x, sequences, cache)
    chunks, z = self.descend(h, sequences)
    cache.keep_last((self.chunker, "h"), h, sequences, 1)
    cache.keep_last((self.chunker, "ids"), sequences.ids, sequences, 1)
    latest, ends = chunks.starts[chunks.inner.offsets[1:] - 1] + 1, sequences.offsets[1:]
    cache[self, "since"] = ends - latest
    rests = [h[a:b] for a, b in zip(latest.tolist(), ends.tolist(), strict=True)]
    cache[self, "pooled"] = torch.stack(
        [each.amax(0) if self.pooling == "max" and len(each) else each.sum(0) for each in rests]
    )
    z = _prefill(self.inner, z, chunks.inner, cache)
    x = spread(self.narrow(z), chunks.p, chunks.starts, sequences.position)
    cache[self, "smooth"] = x[ends - 1].float()
    x = x + self.skip(h)
    return self.decoder.prefill(x + h if self.identity_skip else x, sequences, cache)


def _advance(self: Any, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    cache, stages = step.cache, torch.zeros_like(step.ids)
    if isinstance(self, Innermost):
        return self.stack.advance(x, step), stages
    h = self.encoder.advance(x, step)
    pairs = step.recent(cache.push((self.chunker, "ids"), step.ids))
    p = self.chunker(cache.push((self.chunker, "h"), h).flatten(0, 1), pairs)[1::2]
    since, pooled = cache[self, "since"], h
    if self.pooling != "select":
        join = torch.maximum if self.pooling == "max" else torch.add
        cache[self, "pooled"] = pooled = torch.where(since[:, None] > 0, join(cache[self, "pooled"], h), h)
        pooled = pooled / (since[:, None] + 1) if self.pooling == "mean" else pooled
    cache[self, "since"] = torch.where(p > 0.5, 0, since + 1)
    if len(starts := (p > 0.5).nonzero()[:, 0]):
        part = cache.part(starts)
        z, deeper = _advance(self.inner, self.widen(pooled[starts]), Step.at(self.inner, step.ids[starts], part))
        weight = p[starts, None].clamp(1e-4, 1 - 1e-4)
        part[self, "smooth"] = weight * self.narrow(z) + (1 - weight) * part[self, "smooth"]
        stages[starts] = 1 + deeper
    x = cache[self, "smooth"] + self.skip(h)
    return self.decoder.advance(x + h if self.identity_skip else x, step), stages
