"""The loss under transformers. However an optimiser's step is cut into micro-batches, they add up to one batch."""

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
# A controller's gain follows the learning rate, which is not known here. This is that of a run's last steps.
CONTROLLER_SCHEDULE = 0.05


@dataclass
class _StepTotals:
    """Sums over the micro-batches so far."""

    batches: int = 0
    labels: int = 0  # as Trainer counts them, with any start tokens
    scored: int = 0
    nats: float = 0
    routed: list[Tensor] = field(default_factory=list)  # each stage's positions, chunks and then statistics

    @property
    def correction(self) -> float:
        """Turns a mean over Trainer's count into one over the labels that are scored. Usually it is 1."""
        return self.labels / self.scored if self.scored else 1


# Kept apart from the networks, so that a copy of one starts with no step.
_unfinished: WeakKeyDictionary[Network, _StepTotals] = WeakKeyDictionary()


def loss_of(
    network: Network, logits: Tensor, labels: Tensor, real: Tensor, body: Body | None, total: Tensor | int | None
) -> Tensor:
    """This batch's share of the mean cross-entropy. `total` is Trainer's count of the labels in the whole step."""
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
    """Zero, with the gradient of the auxiliary losses, summed over positions. The step notes the routers' choices."""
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
    for stage, routed in zip(network.stages(), step.routed, strict=False):
        # A saved adapter holds no thresholds, so a frozen chunker must keep its own.
        if isinstance(controller := getattr(stage.chunker, "controller", None), Controller):
            controller.frozen = not all(weight.requires_grad for weight in stage.chunker.parameters())
        stage.chunker.observe(int(routed[0]), int(routed[1]), routed[2:].numpy(), CONTROLLER_SCHEDULE)


@cache
def _watch_optimisers() -> None:
    """Trainer does not tell a model which micro-batch is a step's last, so the optimiser's step ends it."""

    def finish(*_: object) -> None:
        while _unfinished:
            _observe(*_unfinished.popitem())

    register_optimizer_step_post_hook(finish)
