"""The learned router of Hwang, Wang and Gu (arXiv 2507.07955), and the losses that train it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hchunk.kernels.cosine import route
from hchunk.model.chunkers.base import Chunker, ChunkerSpec
from hchunk.model.chunkers.control import BINS, Controller, histogram, quantile
from hchunk.model.plugins.parts import OptimizerGroup
from hchunk.model.sequences import Chunks, Sequences
from hchunk.tokenizers import Ids

# The guidance's target rises from 0 to 1 over this many nats. In the first steps every entropy increase is close to
# zero, so with a sharp threshold, rounding would pick the targets.
RAMP = 0.01
MAX_CHARACTER_BYTES = 4
INSIDE_CHARACTER = -30.0  # Under any real increase, since four bytes have at most 22.2 nats.


def entropy_increase(entropy: Tensor, targets: Tensor, position: Tensor, unit: str) -> Tensor:
    """[T] -> [T]: by how much the entropy of the next byte or character exceeds that of the one before.

    The increase is infinite at a sequence's forced start, and lowest inside a character. A character's entropy is the
    sum of its bytes', which reads later positions, so the result may only serve as a training target.
    """
    if unit == "byte":
        return torch.where(position == 0, torch.inf, entropy - entropy.roll(1))
    inside = (targets >= 0x80) & (targets < 0xC0) & (position > 0)
    from_here = up_to_here = entropy
    for _ in range(MAX_CHARACTER_BYTES - 1):
        from_here = entropy + (inside * from_here).roll(-1)
        up_to_here = entropy + inside * up_to_here.roll(1)
    return torch.where(position == 0, torch.inf, torch.where(inside, INSIDE_CHARACTER, from_here - up_to_here.roll(1)))


class Router(Chunker):
    """A chunker that learns its probabilities. A subclass writes `forward` and `flops`.

    It inherits the paper's ratio loss, the guidance (a cross-entropy that draws starts to where the model's entropy
    rises most), and the rate controller. The losses use the previous step's statistics, which makes them sums over
    positions. They act on the probabilities before the controller shifts them, or the router and the controller would
    push against each other for ever.

    Args:
        spec: As for `Chunker`.
    """

    optimizer_group: OptimizerGroup | None = "router"
    config_keys = frozenset({"bytes_per_chunk", "ratio_weight", "guidance", "guidance_unit", "controller"})

    share: Tensor  # the paper's F: the share of positions that the router chose in the previous step
    threshold: Tensor  # the entropy increase that one position in `rate` exceeded in that step

    def __init__(self, spec: ChunkerSpec) -> None:
        super().__init__(spec)
        self.register_buffer("share", torch.tensor(1 / self.rate))
        self.register_buffer("threshold", torch.tensor(0.0))
        self.controller = Controller(self.rate) if self.config.controller else None

    def losses(self, chunks: Chunks, entropy_increase: Tensor) -> dict[str, Tensor]:
        n, f, p = self.rate, self.share, chunks.scores
        ratio = n / (n - 1) * ((n - 1) * f * p + (1 - f) * (1 - p))
        wanted = ((entropy_increase - self.threshold) / RAMP + 0.5).clamp(0, 1)
        guidance = -wanted * (p + 1e-4).log() - (1 - wanted) * (1 - p + 1e-4).log()
        return {"ratio": self.config.ratio_weight * ratio, "guidance": self.config.guidance * guidance}

    def probability(self, scores: Tensor, position: Tensor) -> Tensor:
        return scores if self.controller is None else (scores.logit(1e-6) - self.controller.threshold).sigmoid()

    def statistics(self, chunks: Chunks, entropy_increase: Tensor) -> Tensor:
        p, real = chunks.scores.detach(), chunks.outer.real
        parts = [((p > 0.5) & real).sum()[None], histogram(entropy_increase, real)]
        if self.controller is not None:
            parts.append(self.controller.statistics(p.logit(1e-6), chunks.outer))
        return torch.cat(parts)

    def observe(self, positions: int, chunks: int, statistics: NDArray[np.float64], schedule: float = 1) -> None:
        (own_starts,), increases, scores = np.split(statistics, [1, 1 + BINS])
        self.share.fill_((chunks if self.controller is None else own_starts) / positions)
        self.threshold.fill_(quantile(increases, positions * (1 - 1 / self.rate)))
        if self.controller is not None:
            self.controller.observe(positions, chunks, scores, schedule)

    def inner_share(self) -> Tensor | float:
        # A copy, so that `observe` may come before the backward pass.
        return self.share.clone() if self.controller is None else 1 / self.rate


class Learned(Router):
    """`p[t] = (1 - cos(query h[t-1], key h[t])) / 2`: a chunk starts where a position is unlike the one before."""

    looks_one_back = True

    def __init__(self, spec: ChunkerSpec) -> None:
        super().__init__(spec)
        self.query = nn.Parameter(torch.eye(spec.width))
        self.key = nn.Parameter(torch.eye(spec.width))

    def forward(self, h: Tensor, sequences: Sequences) -> Tensor:
        with torch.autocast("cpu" if h.is_meta else h.device.type, enabled=False):
            return route(h @ self.query.T.to(h.dtype), h @ self.key.T.to(h.dtype), sequences.position)

    def flops(self, lengths: Ids) -> int:
        return 2 * (self.query.numel() + self.key.numel()) * int(lengths.sum())
