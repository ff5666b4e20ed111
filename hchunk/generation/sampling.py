"""Draws one unit a row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hchunk.errors import HchunkError
from hchunk.generation.settings import Settings


def choose(logits: Tensor, draws: Sequence[float], settings: Settings) -> list[int]:
    """logits: [B, choices], with -inf for what is ruled out; draws: one a row, uniform in [0, 1)

    The temperature applies first, then top-k, then top-p. A row depends on its own draw alone, on any device.
    """
    best, chosen = logits.max(dim=1, keepdim=True)
    check_finite(best)
    if settings.temperature == 0:
        return chosen[:, 0].tolist()
    order = None
    if settings.top_k or settings.top_p < 1:
        logits, order = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))
    totals = ((logits - best).double() / settings.temperature).exp().cumsum(1)
    # The fewest choices whose share reaches top_p.
    kept = totals.gather(1, torch.searchsorted(totals, settings.top_p * totals[:, -1:]))
    chosen = torch.searchsorted(totals, totals.new_tensor([[1 - draw] for draw in draws]) * kept)
    return (chosen if order is None else order.gather(1, chosen))[:, 0].tolist()


def check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise HchunkError("The model's predictions are not finite: its weights are damaged, or training diverged.")
