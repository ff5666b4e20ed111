"""A first-order linear recurrence by repeated doubling, for the references of smoothing and of Mamba-2."""

import torch
from torch import Tensor


def delay(x: Tensor, steps: int) -> Tensor:
    """`x[t - steps]` along the first axis, and zero before the beginning."""
    return torch.cat([x.new_zeros(steps, *x.shape[1:]), x])[: x.shape[0]]


def recurrence(values: Tensor, carry: Tensor, reach: int) -> Tensor:
    """`s[t] = values[t] + carry[t] * s[t-1]` along the first axis, over at least the last `reach` terms."""
    covered = 1
    while covered < reach:
        values = torch.addcmul(values, carry, delay(values, covered))
        carry = carry * delay(carry, covered)
        covered *= 2
    return values
