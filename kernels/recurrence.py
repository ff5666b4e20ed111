"""A first-order linear recurrence by repeated doubling, for the references of smoothing and of Mamba-2."""

import torch
from torch import Tensor


def delay(x: Tensor, steps: int) -> Tensor:
    """`x[t - steps]` along the first axis, and zero before the beginning."""
    return torch.cat([x.new_zeros(steps, *x.shape[1:]), x])[: x.shape[0]]


def recurrence(values: Tensor, carry: Tensor, reach: int) -> Tensor:
    """`s[t] = values[t] + carry[t] * s[t-1]` along the first axis, over at least the last `reach` terms.

    `carry[0]` is 0, so that nothing wraps around.
    """
    covered = 1
    while covered < reach:
        values = torch.addcmul(values, carry, values.roll(covered, 0))
        carry = carry * carry.roll(covered, 0)
        covered *= 2
    return values
