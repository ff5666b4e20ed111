"""Chunk pooling: one row a chunk, from the positions up to and including the chunk's start."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .backend import jit, launch, tile, tl, uses_triton


def pool(x: Tensor, starts: Tensor, position: Tensor, mode: str) -> Tensor:
    """x: [T, D]; starts: [K], ascending, with every sequence's first position among them; position: [T] -> [K, D]

    "select" keeps the start's own row. "mean" and "max" also cover the rows since the previous start, and none
    that come later or belong to another sequence. `starts` may end in padding entries equal to T, which give zeros.
    """
    highs = starts.clamp(max=x.shape[0] - 1)
    real = highs == starts
    lows = starts if mode == "select" else torch.where(real & (position[highs] > 0), starts.roll(1) + 1, starts)
    if uses_triton(x.device):
        return operator(x, lows, highs, mode == "max")
    rows = x.index_select(0, highs) if mode == "select" else reference(x, lows, highs, mode == "max")
    return torch.where(real[:, None], rows, 0.0)


def reference(x: Tensor, lows: Tensor, highs: Tensor, maximum: bool) -> Tensor:
    """Row k is the mean or the maximum of `x[lows[k] : highs[k] + 1]`. The ranges ascend and do not overlap."""
    chunks, rows = len(highs), torch.arange(len(x), device=x.device)
    owner = torch.searchsorted(highs, rows)
    # Rows that no range covers go to a spare row.
    owner = torch.where(rows >= lows[owner.clamp(max=chunks - 1)], owner, chunks)
    empty = x.new_full((chunks + 1, x.shape[1]), -torch.inf, dtype=torch.float32)
    out = empty.scatter_reduce(
        0, owner[:, None].expand_as(x), x.float(), "amax" if maximum else "mean", include_self=False
    )
    return out[:chunks].to(x.dtype)


@jit
def _kernel(
    x: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    out: tl.tensor,
    grad_x: tl.tensor,
    chunks: int,
    width: int,
    MAXIMUM: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Forward writes `out`. Backward reads the gradient from `out`; tied maxima share it equally."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = rows < chunks
    inside = live[:, None] & (columns < width)[None, :]
    low = tl.load(lows + rows, mask=live, other=0)
    size = tl.load(highs + rows, mask=live, other=0) - low + 1
    longest = tl.max(size, axis=0)
    at_x = low[:, None] * width + columns[None, :]
    at_out = rows[:, None] * width + columns[None, :]

    pooled = tl.full((ROWS, COLUMNS), float("-inf") if MAXIMUM else 0.0, tl.float32)
    ties = tl.full((ROWS, COLUMNS), 1.0, tl.float32)
    if MAXIMUM or not BACKWARD:
        step = longest * 0
        while step < longest:
            covered = inside & (step < size)[:, None]
            row = tl.load(x + at_x + step * width, mask=covered, other=0.0).to(tl.float32)
            if MAXIMUM:
                ties = tl.where(covered & (row > pooled), 1.0, tl.where(covered & (row == pooled), ties + 1, ties))
                pooled = tl.where(covered, tl.maximum(pooled, row), pooled)
            else:
                pooled += row / tl.maximum(size, 1).to(tl.float32)[:, None]
            step += 1

    if BACKWARD:
        grad = tl.load(out + at_out, mask=inside, other=0.0).to(tl.float32)
        grad = grad / ties if MAXIMUM else grad / tl.maximum(size, 1).to(tl.float32)[:, None]
        step = longest * 0
        while step < longest:
            chosen = inside & (step < size)[:, None]
            if MAXIMUM:
                chosen &= tl.load(x + at_x + step * width, mask=chosen, other=0.0).to(tl.float32) == pooled
            tl.store(grad_x + at_x + step * width, grad, mask=chosen)
            step += 1
    else:
        tl.store(out + at_out, tl.where((size > 0)[:, None], pooled, 0.0), mask=inside)


def _launch(x: Tensor, lows: Tensor, *others: Tensor, **constants: bool) -> None:
    chunks, width = len(lows), x.shape[1]
    rows, columns = tile(width, most_columns=256)
    work = (chunks, rows), (width, columns)
    launch(_kernel, work, x, lows, *others, chunks, width, ROWS=rows, COLUMNS=columns, **constants)


def _new_out(x: Tensor, lows: Tensor, highs: Tensor, maximum: bool) -> Tensor:
    return x.new_empty(lows.shape[0], x.shape[1])


def _new_gradient(grad: Tensor, x: Tensor, lows: Tensor, highs: Tensor, maximum: bool) -> Tensor:
    return x.new_zeros(x.shape)


@torch.library.custom_op("hchunk::pool", mutates_args=())
def operator(x: Tensor, lows: Tensor, highs: Tensor, maximum: bool) -> Tensor:
    out = _new_out(x, lows, highs, maximum)
    _launch(x, lows, highs, out, x, MAXIMUM=maximum, BACKWARD=False)
    return out


@torch.library.custom_op("hchunk::pool_backward", mutates_args=())
def backward_operator(grad: Tensor, x: Tensor, lows: Tensor, highs: Tensor, maximum: bool) -> Tensor:
    grad_x = _new_gradient(grad, x, lows, highs, maximum)
    _launch(x, lows, highs, grad, grad_x, MAXIMUM=maximum, BACKWARD=True)
    return grad_x


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.maximum = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return backward_operator(grad, *ctx.saved_tensors, ctx.maximum), None, None, None


operator.register_fake(_new_out)
backward_operator.register_fake(_new_gradient)
operator.register_autograd(_backward, setup_context=_save)
