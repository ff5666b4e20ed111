"""The training loss under transformers' Trainer.

However Trainer cuts an optimiser's step into micro-batches, their losses and gradients add up to those of one batch.
"""

from dataclasses import dataclass, field
from functools import cache
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from hchunk.model.chunkers.control import Controller
from hchunk.model.network import Body, Network
from hchunk.training.objective import Objective

IGNORED = -100
# A controller's gain follows the learning rate, which is not known here. This share of the peak is a run's last.
CONTROLLER_SCHEDULE = 0.05


@dataclass
class _StepTotals:
    """Sums over the micro-batches that the current step has had so far."""

    batches: int = 0
    labels: int = 0  # as Trainer counts them, with any start tokens
    scored: int = 0
    nats: float = 0
    routed: list[Tensor] = field(default_factory=list)  # each stage's positions, chunks and then statistics

    @property
    def correction(self) -> float:
        """The factor from a mean over Trainer's count of labels to a mean over those that are scored. Usually 1."""
        return self.labels / self.scored if self.scored else 1


# The totals are not attributes of a network, so that a copy of the network starts with none.
_unfinished: WeakKeyDictionary[Network, _StepTotals] = WeakKeyDictionary()


def loss_of(
    network: Network, logits: Tensor, labels: Tensor, real: Tensor, body: Body | None, total: Tensor | int | None
) -> Tensor:
    """Return this micro-batch's share of the step's mean cross-entropy.

    `logits` is [batch, length, vocabulary]. `labels` and `real`, the mask, are [batch, length]. `total` is Trainer's
    count of the labels in the whole step, or None if this batch is the whole step.
    """
    targets, start_token = labels[:, 1:], logits.shape[2]
    scored = real[:, 1:] & real[:, :-1] & (targets != start_token) & (targets != IGNORED)
    nats = F.cross_entropy(logits[:, :-1][scored], targets[scored], reduction="sum")
    training = network.training and torch.is_grad_enabled()
    step = _StepTotals()
    if training and total is not None:
        _watch_optimisers()
        step = _unfinished.setdefault(network, step)
    if body and training:
        nats = nats + _auxiliary_gradient(network, body, step)
    if total is None:
        _observe(network, step)
        return nats / scored.sum().clamp(min=1)
    earlier_nats, earlier = step.nats, step.correction
    step.batches += 1
    step.labels += int((targets != IGNORED).sum())
    step.scored += int(scored.sum())
    step.nats += nats.item()
    # Later micro-batches are not known in advance, so each one puts right the loss and gradient of those before it.
    if step.batches > 1 and step.correction != earlier:
        for gradient in (weight.grad for weight in network.parameters() if weight.grad is not None):
            gradient.mul_(step.correction / earlier)
    return (nats * step.correction + earlier_nats * (step.correction - earlier)) / max(1, float(total))


def _auxiliary_gradient(network: Network, body: Body, step: _StepTotals) -> Tensor | float:
    """Return a zero that has the gradient of the auxiliary losses, and add the routers' statistics to `step`."""
    if not (body.chunks or network.loss_weights):
        return 0
    _, terms, statistics = Objective(network).loss(*body, body.sequences.ids.roll(-1))
    routed = [
        torch.cat([torch.tensor([len(chunks.p), int(chunks.count)]), seen.double().cpu()])
        for chunks, seen in zip(body.chunks, statistics, strict=True)
    ]
    step.routed = [new + old for new, old in zip(routed, step.routed, strict=True)] if step.routed else routed
    return sum(term - term.detach() for term in terms.values())


def _observe(network: Network, step: _StepTotals) -> None:
    """Give each chunker the statistics of a finished step."""
    for stage, routed in zip(network.stages(), step.routed, strict=False):
        # A saved adapter holds no thresholds, so a frozen chunker must keep its own.
        if isinstance(controller := getattr(stage.chunker, "controller", None), Controller):
            controller.frozen = not all(weight.requires_grad for weight in stage.chunker.parameters())
        stage.chunker.observe(int(routed[0]), int(routed[1]), routed[2:].numpy(), CONTROLLER_SCHEDULE)


@cache
def _watch_optimisers() -> None:
    """End the step when any optimiser steps, since Trainer does not tell a model which micro-batch is the last."""

    def finish(*_: object) -> None:
        while _unfinished:
            _observe(*_unfinished.popitem())

    register_optimizer_step_post_hook(finish)
