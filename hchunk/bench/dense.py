"""A plain Transformer on a dense batch. It shares no code with the arms, so it shows what their own way costs."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.bench.timing import seconds
from hchunk.config import TrainingConfig
from hchunk.model.blocks.base import Shape
from hchunk.model.storage.folder import LanguageModel
from hchunk.training.optimizer import build_optimizers
from hchunk.training.paths.setup import Setup

SECONDS = 3.0


class DenseBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(shape.width, 1e-6), nn.RMSNorm(shape.width, 1e-6)
        self.qkv = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.attention_out = nn.Linear(shape.width, shape.width, bias=False)
        self.gate_and_up = nn.Linear(shape.width, 2 * shape.mlp_width, bias=False)
        self.mlp_out = nn.Linear(shape.mlp_width, shape.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[batch, length, width] -> the same"""
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

        def rotated(heads: Tensor) -> Tensor:
            a, b = F.rms_norm(heads.float(), heads.shape[-1:], eps=1e-6).chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(v.dtype)

        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.attention_out(y.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.mlp_out(F.silu(gate) * up)


class Dense(nn.Module):
    def __init__(self, shape: Shape, depth: int, vocab_size: int, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, shape.width)
        self.blocks = nn.ModuleList(DenseBlock(shape) for _ in range(depth))
        self.norm, self.head = nn.RMSNorm(shape.width, 1e-6), nn.Linear(shape.width, vocab_size, bias=False)
        self.head.optimizer_group = "other"  # type: ignore[assignment]
        half = shape.width // shape.heads // 2
        angle = torch.arange(length)[:, None] * 10_000 ** -(torch.arange(half) / half)
        self.rotation = angle.cos(), angle.sin()

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids[:, :-1])
        for block in self.blocks:
            x = block(x, *self.rotation)
        return self.loss(x, ids[:, 1:])

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), targets.flatten())


def dense_flops_per_second(
    loaded: LanguageModel, settings: TrainingConfig, shape: tuple[int, int], device: torch.device, setup: Setup
) -> float:
    """Time whole training steps of a dense Transformer with the sizes of `loaded`, whose blocks must all be `T`.

    `shape` is a micro-batch's rows and length. The optimisers are those that the arms use. Returns FLOP/s.
    """
    vocab_size, (rows, length) = loaded.tokenizer.vocab_size, shape
    with device:
        model = Dense(Shape.of(loaded.arm, 0), loaded.arm.layout.depth, vocab_size, length)
    ids, weights = torch.randint(vocab_size, (rows, length + 1), device=device), list(model.parameters())
    optimizers, passes = build_optimizers(model, settings, None, setup), math.ceil(settings.batch_size / rows)
    if setup.compiled:
        for block in model.blocks:
            block.compile(dynamic=False)
        model.loss = torch.compile(model.loss, dynamic=False)  # type: ignore[method-assign]

    def forward_and_backward() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=setup.bfloat16, cache_enabled=False):
            loss = model(ids)
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient

    def update() -> None:
        nn.utils.clip_grad_norm_(weights, settings.clip)
        for optimizer in optimizers:
            optimizer.step()

    step = passes * seconds(forward_and_backward, device, least=SECONDS) + seconds(update, device)
    return passes * loaded.network.training_flops([np.full(rows, length)]) / step
