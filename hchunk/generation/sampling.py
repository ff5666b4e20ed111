"""The settings of generation, and sampling one unit for each row of logits."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from hchunk.config.base import Count, Section, Weight, Whole
from hchunk.errors import HchunkError


class Settings(Section):
    """The arguments of `Model.generate` and `Model.stream`, with their limits."""

    max_bytes: Annotated[Whole, Field(ge=0)]
    temperature: Weight = 1
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    seed: Annotated[Whole, Field(ge=0)] | None = None
    stop: list[Annotated[bytes, Field(min_length=1)]] = Field(default_factory=list)
    batch_size: Count = 32


# Weights are added up as integers: float32 would lose the rare choices, and Apple's GPUs have no float64.
RESOLUTION = 2**32
MIN_TEMPERATURE = 1e-30  # float32 can still divide by it


def choose(logits: Tensor, draws: Sequence[float], settings: Settings) -> list[int]:
    """Return an index for each row of `logits` [B, choices], given one uniform draw in [0, 1) for each row.

    The temperature applies first, then top-k, then top-p. A logit of -inf is never chosen. A row's choice depends on
    no other row, on any device.
    """
    best, chosen = logits.max(dim=1, keepdim=True)
    check_finite(best)
    if settings.temperature == 0:
        return chosen[:, 0].tolist()
    order = None
    if settings.top_k or settings.top_p < 1:
        logits, order = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))
    temperature = min(max(settings.temperature, MIN_TEMPERATURE), 1 / MIN_TEMPERATURE)
    weights = ((logits - best).float() / temperature).exp()
    totals = (weights * RESOLUTION).long().cumsum(1)
    # The weight of the fewest choices whose share reaches top_p.
    nucleus = totals.gather(1, _reaching(totals, totals[:, -1], [settings.top_p] * len(draws)))
    chosen = _reaching(totals, nucleus[:, 0], [1 - draw for draw in draws])
    return (chosen if order is None else order.gather(1, chosen))[:, 0].tolist()


def _reaching(totals: Tensor, wholes: Tensor, shares: Sequence[float]) -> Tensor:
    """[B, 1]: the index at which each row's running total first reaches `share * whole`."""
    thresholds = [[math.ceil(share * whole)] for share, whole in zip(shares, wholes.tolist(), strict=True)]
    return torch.searchsorted(totals, totals.new_tensor(thresholds))


def check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise HchunkError("The model's predictions are not finite: its weights are damaged, or training diverged.")
