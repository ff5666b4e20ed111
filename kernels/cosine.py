"""The router's boundary probability: `p[t] = (1 - cos(q[t-1], k[t])) / 2`, and 1 where a sequence starts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .backend import jit, launch, tile, tl, uses_triton


def route(q: Tensor, k: Tensor, position: Tensor, *, kernels: bool = True) -> Tensor:
    """q, k: [T, D]; position: [T], counted from 0 in each sequence -> [T], float32"""
    return (operator if kernels and uses_triton(q.device) else reference)(q, k, position)


def reference(q: Tensor, k: Tensor, position: Tensor) -> Tensor:
    q, k = q.float().roll(1, 0), k.float()
    cosine = (q * k).sum(-1) * torch.rsqrt(q.square().sum(-1) + 1e-12) * torch.rsqrt(k.square().sum(-1) + 1e-12)
    return torch.where(position == 0, 1.0, (1 - cosine) / 2)


@jit
def _kernel(
    q: tl.tensor,
    k: tl.tensor,
    position: tl.tensor,
    p: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    length: int,
    BACKWARD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Forward writes `p`. Backward recomputes the cosine, and reads the gradient of p from `p`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    live = rows < length
    inside = live[:, None] & (columns < WIDTH)[None, :]
    # Row 0 starts a sequence, so pairing it with the last row of q gives that row the zero gradient it needs.
    at_q = (tl.where(rows == 0, length, rows) - 1)[:, None] * WIDTH + columns[None, :]
    at_k = rows[:, None] * WIDTH + columns[None, :]
    a = tl.load(q + at_q, mask=inside, other=0.0).to(tl.float32)
    b = tl.load(k + at_k, mask=inside, other=0.0).to(tl.float32)
    scale_a = tl.rsqrt(tl.sum(a * a, axis=1) + 1e-12)
    scale_b = tl.rsqrt(tl.sum(b * b, axis=1) + 1e-12)
    cosine = tl.sum(a * b, axis=1) * scale_a * scale_b
    first = tl.load(position + rows, mask=live, other=0) == 0
    if BACKWARD:
        grad = tl.where(first, 0.0, -0.5 * tl.load(p + rows, mask=live, other=0.0))
        unit_a = a * scale_a[:, None]
        unit_b = b * scale_b[:, None]
        tl.store(grad_q + at_q, (grad * scale_a)[:, None] * (unit_b - cosine[:, None] * unit_a), mask=inside)
        tl.store(grad_k + at_k, (grad * scale_b)[:, None] * (unit_a - cosine[:, None] * unit_b), mask=inside)
    else:
        tl.store(p + rows, tl.where(first, 1.0, (1 - cosine) / 2), mask=live)


def _launch(q: Tensor, *others: Tensor, backward: bool) -> None:
    length, width = q.shape
    rows, columns = tile(width)
    launch(_kernel, ((length, rows),), q, *others, length, BACKWARD=backward, WIDTH=width, ROWS=rows, COLUMNS=columns)


def _new_p(q: Tensor, k: Tensor, position: Tensor) -> Tensor:
    return q.new_empty(q.shape[0], dtype=torch.float32)


def _new_gradients(grad: Tensor, q: Tensor, k: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


@torch.library.custom_op("hchunk::route", mutates_args=())
def operator(q: Tensor, k: Tensor, position: Tensor) -> Tensor:
    p = _new_p(q, k, position)
    _launch(q, k, position, p, q, k, backward=False)
    return p


@torch.library.custom_op("hchunk::route_backward", mutates_args=())
def backward_operator(grad: Tensor, q: Tensor, k: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    grad_q, grad_k = _new_gradients(grad, q, k, position)
    _launch(q, k, position, grad, grad_q, grad_k, backward=True)
    return grad_q, grad_k


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *backward_operator(grad, *ctx.saved_tensors), None


operator.register_fake(_new_p)
backward_operator.register_fake(_new_gradients)
operator.register_autograd(_backward, setup_context=_save)
