"""The Mamba-2 scan in its chunked matrix form (Dao and Gu, arXiv 2405.21060), afresh in each sequence.

Positions are cut into spans, indexed by z; inside a span, l reads and s writes. H heads are P wide, and N is the
state's size.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import scan_kernels
from .backend import launch, power_of_two, uses_triton
from .primitives import delay, recurrence

HEAD_WIDTHS = (16, 32, 64)
LARGEST_STATE = 128


def scan(
    inputs: Tensor,
    step: Tensor,
    rate: Tensor,
    direct: Tensor,
    position: Tensor,
    state_size: int,
    longest: int,
    *,
    kernels: bool = True,
) -> Tensor:
    """inputs: [T, H P + 2 N], as x, b and c side by side; step: [T, H]; rate, direct: [H]; position: [T] -> [T, H P]

    For each head, `state[t] = exp(-step[t] rate) state[t-1] + step[t] outer(b[t], x[t])`, and
    `y[t] = c[t] @ state[t] + direct x[t]`. Steps and rates are float32, and not negative.
    """
    head_width = (inputs.shape[1] - 2 * state_size) // step.shape[1]
    if kernels and uses_triton(inputs.device) and head_width in HEAD_WIDTHS and state_size <= LARGEST_STATE:
        # Without tensor cores, a product's operands must fit in registers. And ptxas 12.8 miscompiles narrow heads with
        # Hopper's own matrix instructions, which Triton uses only for 64 rows or more.
        span = 32 if inputs.dtype == torch.float32 or head_width < 64 else 64
        return operator(inputs, *factors(step, rate, direct, position, span), position, state_size)[0]
    return reference(inputs, *factors(step, rate, direct, position, 64), position, state_size, longest)


def factors(step: Tensor, rate: Tensor, direct: Tensor, position: Tensor, span: int) -> tuple[Tensor, Tensor]:
    """Compute each position's factors: inside its span, [z, H, 3, span], and across its edges, [z, H, 2, span].

    Inside: the step, the running total of the log decay, and the direct term. Across: the share of the entering state
    that the position reads, and the weight with which it writes to the leaving state.
    """
    step, position = _spans(step, span).mT, _spans(position, span)[:, None]
    slots = torch.arange(span, device=step.device)
    total = (step * -rate[:, None]).cumsum(-1)
    reads = torch.where(position > slots, total.exp(), 0.0)
    writes = torch.where(position[..., -1:] >= span - 1 - slots, (total[..., -1:] - total).exp() * step, 0.0)
    return torch.stack([step, total, direct[:, None].expand_as(step)], 2), torch.stack([reads, writes], 2)


def _spans(x: Tensor, span: int) -> Tensor:
    """[T, ...] -> [z, span, ...], padded to at least two spans: torch.compile would compile again for a size of 1."""
    spans = x.shape[0] // span + 2
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, spans * span - x.shape[0])).unflatten(0, (spans, span))


def reference(inputs: Tensor, inside: Tensor, edges: Tensor, position: Tensor, state_size: int, longest: int) -> Tensor:
    """Compute the scan from `factors`: masked attention within each span, plus the state that enters the span."""
    (step, total, direct), (reads, writes) = inside.unbind(2), edges.unbind(2)
    _, heads, span = step.shape
    widths = [inputs.shape[1] - 2 * state_size, state_size, state_size]
    x, b, c = _spans(inputs.to(step.dtype), span).split(widths, dim=2)
    x = x.unflatten(2, (heads, -1)).transpose(1, 2)  # [z, H, s, P]
    slots = torch.arange(span, device=x.device)
    distance = slots[:, None] - slots
    visible = (distance >= 0) & (distance <= _spans(position, span)[..., None])
    # Masked before the exponential, which would overflow above the diagonal.
    decay = ((total[..., :, None] - total[..., None, :]) * visible[:, None]).exp()
    within = (decay * (c @ b.mT * visible)[:, None]) @ (x * step[..., None])

    written = torch.einsum("zsn,zhsp->zhnp", b, x * writes[..., None])
    leaving = recurrence(written, reads[..., -1, None, None], longest // span + 2)
    before = torch.einsum("zln,zhnp->zhlp", c, delay(leaving, 1)) * reads[..., None]
    y = within + before + direct[..., None] * x
    return y.transpose(1, 2).flatten(2).flatten(0, 1)[: inputs.shape[0]].to(inputs.dtype)


def _constants(inputs: Tensor, edges: Tensor, state_size: int) -> dict[str, int]:
    _, heads, _, span = edges.shape
    sizes = {"H": heads, "P": (inputs.shape[1] - 2 * state_size) // heads, "N": state_size, "SPAN": span}
    return sizes | {
        "PADDED": _padded(state_size),
        "num_stages": 2,
        "num_warps": 8 if inputs.dtype == torch.float32 else 4,
    }


def _padded(state_size: int) -> int:
    return max(16, power_of_two(state_size))


def _tile(inputs: Tensor, state_size: int) -> int:
    """The number of state rows that one program takes, in the kernels that treat the rows independently."""
    return min(_padded(state_size), 32 if inputs.dtype == torch.float32 else 64)


def _carry(inputs: Tensor, values: Tensor, edges: Tensor, states: Tensor, state_size: int, *, reverse: bool) -> None:
    """Fill `states` with the state that leaves each span or, in reverse, the gradient of the one that enters."""
    spans, heads, padded, _ = states.shape
    tile, segment = _tile(inputs, state_size), 16
    work = (heads * padded, tile), (spans, segment)
    constants = _constants(inputs, edges, state_size) | {"TILE": tile, "SEGMENT": segment}
    launch(scan_kernels.carry, work, inputs, values, edges, states, len(inputs), spans, REVERSE=reverse, **constants)


def _new_outputs(
    inputs: Tensor, inside: Tensor, edges: Tensor, position: Tensor, state_size: int
) -> tuple[Tensor, Tensor]:
    channels, (spans, heads) = inputs.shape[1] - 2 * state_size, edges.shape[:2]
    states = inputs.new_empty(spans, heads, _padded(state_size), channels // heads)
    return inputs.new_empty(inputs.shape[0], channels), states


def _new_gradients(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:3])


@torch.library.custom_op("hchunk::scan", mutates_args=())
def operator(inputs: Tensor, inside: Tensor, edges: Tensor, position: Tensor, state_size: int) -> tuple[Tensor, Tensor]:
    """The output, and the state that leaves each span."""
    inputs = inputs.contiguous()
    y, states = _new_outputs(inputs, inside, edges, position, state_size)
    spans, heads, _, _ = states.shape
    _carry(inputs, inputs, edges, states, state_size, reverse=False)
    group = math.gcd(heads, 8)
    constants = _constants(inputs, edges, state_size) | {"GROUP": group}
    tensors = inputs, inside, edges, position, states, y
    launch(scan_kernels.output, ((spans * heads, group),), *tensors, len(inputs), **constants)
    return y, states


@torch.library.custom_op("hchunk::scan_backward", mutates_args=())
def backward_operator(
    grad: Tensor, inputs: Tensor, inside: Tensor, edges: Tensor, position: Tensor, states: Tensor, state_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    grad, inputs = grad.contiguous(), inputs.contiguous()
    spans, heads, padded, _ = states.shape
    group, tile, span = math.gcd(heads, 8), _tile(inputs, state_size), edges.shape[3]
    grad_inputs, grad_inside, grad_states = (tensor.new_empty(tensor.shape) for tensor in (inputs, inside, states))
    # Programs that share a result each write their own part of its sum.
    grad_bc = edges.new_empty(spans, heads // group, span, span)
    grad_edges = edges.new_empty(padded // tile, *edges.shape)
    _carry(inputs, grad, edges, grad_states, state_size, reverse=True)

    constants = _constants(inputs, edges, state_size)
    of_heads = inputs, inside, edges, position, grad, grad_states, grad_inputs, grad_inside, grad_bc
    launch(scan_kernels.head_gradients, ((spans * heads, group),), *of_heads, len(inputs), GROUP=group, **constants)
    shared = inputs, edges, states, grad, grad_states, grad_bc.sum(1), grad_inputs, grad_edges
    launch(
        scan_kernels.shared_gradients, ((spans * padded, tile),), *shared, len(inputs), spans, TILE=tile, **constants
    )
    return grad_inputs, grad_inside, grad_edges.sum(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.state_size = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[1])


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *backward_operator(grad, *ctx.saved_tensors, ctx.state_size), None, None


operator.register_fake(_new_outputs)
backward_operator.register_fake(_new_gradients)
operator.register_autograd(_backward, setup_context=_save)
