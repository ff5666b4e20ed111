"""Muon for the hidden matrices, AdamW for the rest, and their schedule."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from hchunk.config import TrainingConfig
from hchunk.kernels.backend import fast_gpu
from hchunk.models.chunkers import Chunker
from hchunk.models.embedding import Embedding
from hchunk.models.network import Network

MOMENTUM = 0.95


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised (Jordan et al., 2024).

    torch's own goes one matrix at a time and always in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                alike[weight.shape].append(weight)
            for (rows, columns), weights in alike.items():
                updates = orthogonalise(torch.stack([self._momentum(weight) for weight in weights]))
                if group["weight_decay"]:
                    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * max(1, rows / columns) ** 0.5)

    def _momentum(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)


def orthogonalise(matrices: Tensor) -> Tensor:
    """[n, rows, columns] -> the same, with singular values near 1, by five Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(torch.bfloat16 if fast_gpu(x.device) else torch.float32)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype).contiguous()


def build_optimizers(network: Network, settings: TrainingConfig, by_level: list[float] | None) -> list[Optimizer]:
    """Each group's `peak` is its learning rate where the schedule is at 1."""
    muon, adamw = defaultdict(list), defaultdict(list)
    for path, module in network.named_modules():
        level = by_level[path.split(".").count("inner")] if by_level else 1
        for weight in module.parameters(recurse=False):
            if isinstance(module, nn.Linear) and module is not network.head:
                muon[settings.muon_lr * level].append(weight)
            elif isinstance(module, Embedding):
                adamw[settings.adamw_lr * level * settings.embedding_multiplier].append(weight)
            elif isinstance(module, Chunker):
                adamw[settings.adamw_lr * level * settings.router_multiplier].append(weight)
            else:
                adamw[settings.adamw_lr * level].append(weight)

    def groups(by_rate: dict[float, list[nn.Parameter]], decay: float) -> list[dict[str, Any]]:
        return [{"params": each, "lr": rate, "peak": rate, "weight_decay": decay} for rate, each in by_rate.items()]

    return [
        Muon(groups(muon, settings.weight_decay)),
        AdamW(groups(adamw, 0), betas=(0.9, 0.95), eps=1e-10, fused=True),
    ]


def schedule(share: float, settings: TrainingConfig) -> float:
    """Warm-up, stable, linear decay to zero, over the share of the FLOP budget that is spent."""
    rising = share / settings.warmup if settings.warmup else 1
    falling = (1 - share) / settings.decay if settings.decay else 1
    return max(0, min(1, rising, falling))
