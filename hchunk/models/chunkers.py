"""Chunkers decide, from the past alone, where chunks start."""

import torch
from torch import Tensor, nn

from hchunk.config import ArmConfig
from hchunk.kernels.cosine import route
from hchunk.models.sequences import Chunks, Sequences
from hchunk.tokenizers import Ids


class Chunker(nn.Module):
    """A fixed rule. A chunker that learns overrides the rest, and keeps `rule` as its estimate for planning."""

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__()

    def rule(self, sequences: Sequences) -> Tensor:
        """-> [T], true at chunk starts, among them each sequence's first position"""
        raise NotImplementedError

    def expected(self, sequences: Sequences) -> Chunks:
        return Chunks.where(self.rule(sequences).float(), sequences)

    def forward(self, h: Tensor, sequences: Sequences) -> Chunks:
        return self.expected(sequences)

    def loss(self, chunks: Chunks, rise: Tensor) -> Tensor:
        """`rise` is [T]: by how much the model's next-byte entropy exceeds that of the byte before."""
        return chunks.p.new_zeros(())

    def observe(self, chunks: Chunks, rise: Tensor) -> None:
        """Take note of a finished step."""

    def flops(self, lengths: Ids) -> int:
        return 0


class Stride(Chunker):
    """Evenly spaced starts. A fractional stride mixes the two nearest lengths."""

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__(arm, level)
        assert arm.chunker is not None
        assert arm.chunker.bytes_per_chunk is not None, "the plan sets the rate"
        self.config = arm.chunker
        self.target: float = arm.chunker.bytes_per_chunk ** (1 / arm.layout.stages)

    def rule(self, sequences: Sequences) -> Tensor:
        position, stride = sequences.position << 20, round(self.target * 2**20)
        return position % stride < 2**20


class Space(Chunker):
    """A start at the first byte after a word, as in SpaceByte (Slagle, arXiv 2404.14408). Inner stages pair words."""

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__(arm, level)
        self.outermost = level == 0

    def rule(self, sequences: Sequences) -> Tensor:
        if not self.outermost:
            return sequences.position % 2 == 0
        byte, lower = sequences.ids, sequences.ids | 0x20
        letter = (lower >= ord("a")) & (lower <= ord("z"))
        digit = (byte >= ord("0")) & (byte <= ord("9"))
        continuation = (byte >= 0x80) & (byte < 0xC0)
        word = letter | digit | continuation
        return (sequences.position == 0) | (~word & word.roll(1))


class Learned(Stride):
    """The paper's router. Its losses use the previous step's statistics, which makes them sums over positions."""

    share: Tensor
    threshold: Tensor

    def __init__(self, arm: ArmConfig, level: int) -> None:
        super().__init__(arm, level)
        self.query = nn.Parameter(torch.eye(arm.width[level]))
        self.key = nn.Parameter(torch.eye(arm.width[level]))
        self.register_buffer("share", torch.tensor(1 / self.target))
        self.register_buffer("threshold", torch.tensor(0.0))

    def forward(self, h: Tensor, sequences: Sequences) -> Chunks:
        with torch.autocast(h.device.type, enabled=False):
            p = route(h @ self.query.T, h @ self.key.T, sequences.position)
        return Chunks.where(p, sequences)

    def loss(self, chunks: Chunks, rise: Tensor) -> Tensor:
        n, f, g = self.target, self.share, chunks.p.mean()
        ratio = n / (n - 1) * ((n - 1) * f * g + (1 - f) * (1 - g))
        guidance = -(torch.where(rise > self.threshold, chunks.p, 1 - chunks.p) + 1e-4).log().mean()
        return self.config.ratio_weight * ratio + self.config.guidance * guidance

    def observe(self, chunks: Chunks, rise: Tensor) -> None:
        self.share.fill_(len(chunks.starts) / len(chunks.p))
        wanted = min(round(len(rise) / self.target), len(rise) - 1)
        self.threshold.copy_(rise.sort(descending=True).values[wanted].clamp(max=1e4))

    def flops(self, lengths: Ids) -> int:
        return 2 * (self.query.numel() + self.key.numel()) * int(lengths.sum())


CHUNKERS: dict[str, type[Chunker]] = {"learned": Learned, "stride": Stride, "space": Space}
