"""Smoothing over chunks, fused with spreading them back over positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .backend import jit, launch, tile, tl, uses_triton
from .recurrence import recurrence

# A start has p > 0.5, so older chunks weigh under 2**-32, and a block of chunks needs no more history than this.
HALO = 32


def spread(z: Tensor, p: Tensor, starts: Tensor, position: Tensor) -> Tensor:
    """z: [K, D]; p: [T], above 0.5 exactly at `starts`; starts: [K]; position: [T] -> [T, D]

    `s[k] = p[k] z[k] + (1 - p[k]) s[k-1]`, afresh in each sequence. Each position takes `s` of the latest start
    at or before it, times a straight-through 1 whose gradient goes to the router's confidence. `starts` may end in
    padding entries equal to T, whose rows of z are ignored.
    """
    at = starts.clamp(max=p.shape[0] - 1)
    z = torch.where((at == starts)[:, None], z, 0.0)
    weight = p.index_select(0, at).clamp(1e-4, 1 - 1e-4)
    carry = torch.where(position[at] == 0, 0.0, 1 - weight)
    confidence = torch.where(p > 0.5, p, 1 - p)
    gain = 1 + (confidence - confidence.detach())
    bounds = torch.cat([starts, starts.new_full((1,), p.shape[0])])
    return (operator if uses_triton(z.device) else reference)(z, weight, carry, gain, bounds)[0]


def reference(z: Tensor, weight: Tensor, carry: Tensor, gain: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The spread rows, and the smoothed chunks. Chunk k covers positions `bounds[k] : bounds[k + 1]`."""
    smooth = recurrence(weight[:, None] * z, carry[:, None], HALO)
    owner = torch.repeat_interleave(bounds.diff(), output_size=len(gain))
    return (gain[:, None] * smooth.index_select(0, owner)).to(z.dtype), smooth.detach()


@jit
def _forward(
    z: tl.tensor,
    weight: tl.tensor,
    carry: tl.tensor,
    gain: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    smooth: tl.tensor,
    chunks: int,
    width: int,
    HALO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program owns HALO chunks, and runs in over the HALO before them."""
    own = tl.program_id(0).to(tl.int64) * HALO
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < width
    state = tl.zeros((COLUMNS,), tl.float32)
    k = tl.maximum(own - HALO, 0)
    stop = tl.minimum(own + HALO, chunks)
    while k < stop:
        row = tl.load(z + k * width + columns, mask=live, other=0.0).to(tl.float32)
        state = tl.load(weight + k) * row + tl.load(carry + k) * state
        if k >= own:
            tl.store(smooth + k * width + columns, state, mask=live)
            t = tl.load(bounds + k)
            end = tl.load(bounds + k + 1)
            while t < end:
                rows = t + tl.arange(0, ROWS)
                scaled = tl.load(gain + rows, mask=rows < end, other=0.0)[:, None] * state[None, :]
                inside = (rows < end)[:, None] & live[None, :]
                tl.store(out + rows[:, None] * width + columns[None, :], scaled, mask=inside)
                t += ROWS
        k += 1


@jit
def _spread_backward(
    grad: tl.tensor,
    gain: tl.tensor,
    bounds: tl.tensor,
    smooth: tl.tensor,
    grad_smooth: tl.tensor,
    grad_gain: tl.tensor,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums one chunk's positions, in whole rows, so that nothing needs an atomic add."""
    k = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    live = columns < width
    state = tl.load(smooth + k * width + columns, mask=live, other=0.0)
    total = tl.zeros((COLUMNS,), tl.float32)
    t = tl.load(bounds + k)
    end = tl.load(bounds + k + 1)
    while t < end:
        rows = t + tl.arange(0, ROWS)
        inside = (rows < end)[:, None] & live[None, :]
        block = tl.load(grad + rows[:, None] * width + columns[None, :], mask=inside, other=0.0).to(tl.float32)
        tl.store(grad_gain + rows, tl.sum(block * state[None, :], axis=1), mask=rows < end)
        total += tl.sum(block * tl.load(gain + rows, mask=rows < end, other=0.0)[:, None], axis=0)
        t += ROWS
    tl.store(grad_smooth + k * width + columns, total, mask=live)


@jit
def _smooth_backward(
    grad_smooth: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    carry: tl.tensor,
    smooth: tl.tensor,
    grad_z: tl.tensor,
    grad_weight: tl.tensor,
    grad_carry: tl.tensor,
    chunks: int,
    width: int,
    HALO: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The same recurrence from the far end: a program owns HALO chunks, and runs in over the HALO after them."""
    own = tl.program_id(0).to(tl.int64) * HALO
    columns = tl.arange(0, COLUMNS)
    live = columns < width
    flow = tl.zeros((COLUMNS,), tl.float32)
    k = tl.minimum(own + 2 * HALO, chunks) - 1
    while k >= own:
        at = k * width + columns
        flow += tl.load(grad_smooth + at, mask=live, other=0.0)
        if k < own + HALO:
            row = tl.load(z + at, mask=live, other=0.0).to(tl.float32)
            before = tl.load(smooth + at - width, mask=live & (k > 0), other=0.0)
            tl.store(grad_z + at, tl.load(weight + k) * flow, mask=live)
            tl.store(grad_weight + k, tl.sum(flow * row, axis=0))
            tl.store(grad_carry + k, tl.sum(flow * before, axis=0))
        flow *= tl.load(carry + k)
        k -= 1


def _new_outputs(z: Tensor, weight: Tensor, carry: Tensor, gain: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    return z.new_empty(gain.shape[0], z.shape[1]), z.new_empty(z.shape, dtype=torch.float32)


def _new_gradients(grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in saved[:4])


@torch.library.custom_op("hchunk::spread", mutates_args=())
def operator(z: Tensor, weight: Tensor, carry: Tensor, gain: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    out, smooth = _new_outputs(z, weight, carry, gain, bounds)
    chunks, width = z.shape
    _, columns = tile(width, most_columns=128)
    work = (chunks, HALO), (width, columns)
    tensors = z, weight, carry, gain, bounds, out, smooth
    launch(_forward, work, *tensors, chunks, width, HALO=HALO, ROWS=8, COLUMNS=columns)
    return out, smooth


@torch.library.custom_op("hchunk::spread_backward", mutates_args=())
def backward_operator(
    grad: Tensor, z: Tensor, weight: Tensor, carry: Tensor, gain: Tensor, bounds: Tensor, smooth: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_z, grad_weight, grad_carry, grad_gain = _new_gradients(grad, z, weight, carry, gain)
    grad_smooth = smooth.new_empty(smooth.shape)
    chunks, width = z.shape
    rows, columns = tile(width)
    over_positions = grad, gain, bounds, smooth, grad_smooth, grad_gain
    launch(_spread_backward, ((chunks, 1),), *over_positions, width, ROWS=min(rows, 8), COLUMNS=columns)
    over_chunks = grad_smooth, z, weight, carry, smooth, grad_z, grad_weight, grad_carry
    launch(_smooth_backward, ((chunks, HALO),), *over_chunks, chunks, width, HALO=HALO, COLUMNS=columns)
    return grad_z, grad_weight, grad_carry, grad_gain


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs, output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *backward_operator(grad, *ctx.saved_tensors), None


operator.register_fake(_new_outputs)
backward_operator.register_fake(_new_gradients)
operator.register_autograd(_backward, setup_context=_save)
