"""Mamba-2 (Dao and Gu, arXiv 2405.21060): expansion 2, one group, heads of up to 64."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.kernels.scan import scan
from hchunk.models.blocks.base import Linear, Norm, Shape
from hchunk.models.blocks.convolution import ShortConvolution
from hchunk.models.sequences import Sequences
from hchunk.tokenizers import Ids


class Mamba(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.channels, self.state_size = 2 * shape.width, shape.state_size
        self.heads = self.channels // math.gcd(self.channels, 64)
        convolved = self.channels + 2 * self.state_size
        self.gate = Linear(shape.width, self.channels)
        self.inputs = Linear(shape.width, convolved)
        self.convolution = ShortConvolution(convolved, gated=False)
        self.step = Linear(shape.width, self.heads)
        step = torch.empty(self.heads).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(step.expm1().log())  # The inverse of softplus.
        self.log_rate = nn.Parameter(torch.empty(self.heads).uniform_(1, 16).log())
        self.direct = nn.Parameter(torch.ones(self.heads))
        self.norm = Norm(self.channels)
        self.out = Linear(self.channels, shape.width, zero=True)

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        inputs = self.convolution(self.inputs(x), sequences)
        step = F.softplus(self.step(x).float() + self.step_bias)
        y = scan(inputs, step, self.log_rate.exp(), self.direct, sequences.position, self.state_size, sequences.longest)
        return self.out(self.norm(y.float() * F.silu(self.gate(x))))

    def flops(self, lengths: Ids) -> int:
        layers = self.gate, self.inputs, self.convolution, self.step, self.out
        # The recurrent form: one product writes the state, and one reads it.
        return sum(layer.flops(lengths) for layer in layers) + 4 * self.channels * self.state_size * int(lengths.sum())
