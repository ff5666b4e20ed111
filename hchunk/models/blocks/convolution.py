"""The short causal convolution, and the gated mixer built on it."""

import torch
from torch import Tensor, nn

from hchunk.kernels.recurrence import delay
from hchunk.models.blocks.base import Linear, Shape
from hchunk.models.sequences import Sequences
from hchunk.tokenizers import Ids

TAPS = 4


class ShortConvolution(nn.Module):
    """Depthwise: `y[t] = sum(taps[j] * x[t - j])`, over the j that stay inside the sequence."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.empty(TAPS, channels).uniform_(-(TAPS**-0.5), TAPS**-0.5))

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        inside = (sequences.position > 0).to(x.dtype)[:, None]
        now, *earlier = self.taps.to(x.dtype)
        y = x * now
        for tap in earlier:
            x = delay(x, 1) * inside
            y = torch.addcmul(y, x, tap)
        return y

    def flops(self, lengths: Ids) -> int:
        return 2 * self.taps.numel() * int(lengths.sum())


class GatedConvolution(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.value, self.gate_in, self.gate_out = (Linear(shape.width, shape.width) for _ in range(3))
        self.convolution = ShortConvolution(shape.width)
        self.out = Linear(shape.width, shape.width, zero=True)

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        return self.out(self.gate_out(x) * self.convolution(self.gate_in(x) * self.value(x), sequences))

    def flops(self, lengths: Ids) -> int:
        return 4 * self.out.flops(lengths) + self.convolution.flops(lengths)
