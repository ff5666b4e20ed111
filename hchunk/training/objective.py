"""The training loss: next-unit cross-entropy, and whatever the chunkers add."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.models.network import Network
from hchunk.tokenizers import Ids


class Objective(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the cross-entropy alone, in nats a unit."""
        output = self.network(ids)
        log_p = output.logits.float().log_softmax(-1)
        loss = nats = F.nll_loss(log_p, targets)
        self._levels, self._routed = output.levels, []
        if output.chunks:
            entropy = -(log_p.exp() * log_p).sum(-1).detach()
            # A sequence's start is forced, so it takes its place among the steepest rises.
            rise = torch.where(output.sequences.position == 0, torch.inf, entropy - entropy.roll(1))
            for stage, chunks in zip(self.network.stages(), output.chunks, strict=True):
                loss = loss + stage.chunker.loss(chunks, rise)
                self._routed.append((stage.chunker, chunks, rise))
                rise = rise[chunks.starts]
        return loss, nats.detach()

    def end_step(self) -> list[Ids]:
        """Let the chunkers see the last forward pass, and give the sequences' lengths at each of its levels."""
        for chunker, chunks, rise in self._routed:
            chunker.observe(chunks, rise)
        return self._levels
