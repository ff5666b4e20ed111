"""The Mamba-2 scan in its chunked matrix form (Dao and Gu, arXiv 2405.21060), afresh in each sequence."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .recurrence import delay, recurrence

SPAN = 64


def scan(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, position: Tensor, longest: int) -> Tensor:
    """x: [T, H, P]; log_decay: [T, H], float32; b, c: [T, N]; position: [T] -> [T, H, P]

    For each head, `state[t] = exp(log_decay[t]) state[t-1] + outer(x[t], b[t])` and `y[t] = state[t] @ c[t]`.
    Positions are cut into spans, indexed by z below; inside a span, l reads and s writes.
    """
    length = x.shape[0]
    x, log_decay, b, c, position = (_spans(each) for each in (x, log_decay, b, c, position))
    slots = torch.arange(SPAN, device=x.device)
    distance = slots[:, None] - slots
    visible = (distance >= 0) & (distance <= position[:, None, :, None])
    total = log_decay.cumsum(1).transpose(1, 2)  # [z, H, l]
    # Masked before the exponential, which would overflow above the diagonal.
    decay = torch.where(visible, total[..., :, None] - total[..., None, :], 0.0).exp() * visible
    within = torch.einsum("zhls,zshp->zlhp", decay * (c @ b.mT)[:, None], x)

    written = torch.einsum("zshp,zsn->zhpn", x * decay[:, :, -1].mT[..., None], b)
    surviving = total.exp() * (position > slots)[:, None]  # What is left at l of the state that entered the span.
    leaving = recurrence(written.float(), surviving[:, :, -1, None, None], longest // SPAN + 2)
    before = torch.einsum("zhpn,zln->zlhp", delay(leaving, 1), c) * surviving.mT[..., None]
    return (within + before).flatten(0, 1)[:length]


def _spans(x: Tensor) -> Tensor:
    """Never fewer than two, because torch.compile would compile again for a size of 1."""
    spans = x.shape[0] // SPAN + 2
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, spans * SPAN - x.shape[0])).unflatten(0, (spans, SPAN))
