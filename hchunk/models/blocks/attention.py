"""Causal self-attention with rotary positions and normalised queries and keys."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.kernels.attention import attend
from hchunk.models.blocks.base import Linear, Shape
from hchunk.models.sequences import Sequences
from hchunk.tokenizers import Ids


class Attention(nn.Module):
    def __init__(self, shape: Shape, *, sliding: bool = False) -> None:
        super().__init__()
        self.heads = shape.heads
        self.window = shape.attention_window if sliding else None
        self.query, self.key, self.value = (Linear(shape.width, shape.width) for _ in range(3))
        self.out = Linear(shape.width, shape.width, zero=True)

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        q, k, v = (layer(x).unflatten(1, (self.heads, -1)) for layer in (self.query, self.key, self.value))
        half = q.shape[-1] // 2
        angle = sequences.position[:, None, None] * 10_000 ** -(torch.arange(half, device=x.device) / half)
        cos, sin = angle.cos(), angle.sin()
        q, k = (_rotate(F.rms_norm(each.float(), (2 * half,), eps=1e-6), cos, sin).to(v.dtype) for each in (q, k))
        y = attend(q, k, v, sequences.offsets, sequences.position, sequences.longest, self.window)
        return self.out(y.flatten(1))

    def flops(self, lengths: Ids) -> int:
        reach = lengths if self.window is None else np.minimum(lengths, self.window)
        pairs = reach * (reach + 1) // 2 + (lengths - reach) * reach
        return 4 * self.out.flops(lengths) + 4 * self.out.in_features * int(pairs.sum())


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
