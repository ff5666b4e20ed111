"""Inputs for the three Triton operations, shared by the tests of values and of compiling."""

import torch

from hchunk.kernels.cosine import route
from hchunk.kernels.pool import pool
from hchunk.kernels.spread import spread
from tests.helpers import positions

OPERATIONS = ["route", "select", "mean", "max", "spread"]

# Sequence lengths, the share of positions that start a chunk, and the width.
SHAPES = {
    "length 1": ([1], 0.3, 8),
    "sequences of length 1": ([1, 1, 5, 1], 0.3, 1),
    "every position a start": ([110, 3], 1.0, 24),
    "only the first a start": ([70], 0.0, 40),
    "mixed": ([33, 1, 90, 17], 0.3, 100),
    "wide": ([9, 14], 0.4, 328),
}


def routing(lengths, share):
    position = positions(lengths)
    start = (torch.rand(len(position)) < share) | (position == 0)
    # Barely above a half is the worst case for the halo.
    p = torch.where(start, 0.501 + 0.498 * torch.rand(len(position)) ** 8, 0.5 * torch.rand(len(position)))
    return torch.where(position == 0, 1.0, p), start.nonzero()[:, 0], position


def case(name, lengths, share, width, dtype=torch.float32, device="cpu"):
    """A function, and the inputs that it has gradients for."""
    torch.manual_seed(0)
    p, starts, position = (each.to(device) for each in routing(lengths, share))

    def rows(count):
        # Transposed, so not contiguous; rounded, so that maxima tie.
        return ((torch.randn(width, count) * 4).round() / 4 + 0.125).T.to(device, dtype).requires_grad_()

    if name == "route":
        return lambda q, k: route(q, k, position), [rows(len(p)), rows(len(p))]
    if name == "spread":
        return lambda z, p: spread(z, p, starts, position), [rows(len(starts)), p.requires_grad_()]
    return lambda x: pool(x, starts, position, name), [rows(len(p))]


def values_and_gradients(function, inputs):
    out = function(*inputs)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out, *torch.autograd.grad(out, inputs, upstream)]
