"""Times an arm's training steps, and the steps of a plain Transformer to compare with."""

import math
import os
from collections import Counter
from contextlib import closing
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import profile

from hchunk.config import TrainingConfig
from hchunk.kernels.cpu import library
from hchunk.model.blocks.base import Shape
from hchunk.model.language_model import LanguageModel
from hchunk.support.results import Result
from hchunk.training.arm import ArmPlan
from hchunk.training.optimizer import build_optimizers
from hchunk.training.paths.setup import Setup
from hchunk.training.timing import StepTimer, median_seconds
from hchunk.training.trainer import Trainer
from hchunk.training.world import World

ARM_SECONDS = 6.0  # An arm's steps are warmed up for this long, and then timed for as long.
DENSE_SECONDS = 3.0
PROFILE_ROWS = 8


class StepFigures(Result):
    """One arm's training steps. Memory is in bytes."""

    layout: str
    bytes_per_unit: float
    micro_batch: int
    steps: int
    steps_redone: int
    step_ms: float
    optimizer_ms: float
    bytes_per_second: float
    flops_per_second: float
    peak_memory: int
    reserved_memory: int | None  # None on a CPU.
    first_step_seconds: float
    profile: dict[str, float]  # The share of a step that each of the costliest operators takes.
    # Only an arm whose blocks are all `T` is compared with the plain Transformer.
    dense_flops_per_second: float | None = None
    speed_over_dense: float | None = None


def time_arm(plan: ArmPlan, device: torch.device, setup: Setup) -> StepFigures:
    """Warm up the arm, time its steps, and profile one more."""
    torch.compiler.reset()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with closing(plan.batches()) as batches:
        timer = StepTimer(plan, World(device), setup, batches)
        trainer, first = timer.trainer, timer.step()
        timer.steps(ARM_SECONDS)
        totals = timer.steps(ARM_SECONDS)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log to standard error.
        for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
            group["lr"] = 0.0  # The step would free a tensor that the profiler has not seen, which it warns of.
        if device.type == "cpu":
            trainer.make_room()  # for the same reason
        if setup.fused:
            library.take_peak_bytes()
        with profile(profile_memory=device.type == "cpu", acc_events=True) as profiled:
            timer.step()
    return StepFigures(
        layout=str(plan.model.arm.layout),
        bytes_per_unit=totals.bytes / totals.units,
        micro_batch=trainer.micro_batch,
        steps=totals.steps,
        steps_redone=totals.redone,
        step_ms=1000 * totals.seconds / totals.steps,
        optimizer_ms=1000 * median_seconds(timer.update, device, graph=False),
        bytes_per_second=totals.bytes / totals.seconds,
        flops_per_second=totals.flops / totals.seconds,
        peak_memory=_peak_memory(trainer, profiled),
        reserved_memory=torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None,
        first_step_seconds=timer.seconds_to_start + first.seconds,
        profile=_shares(profiled, device),
    )


def _peak_memory(trainer: Trainer, profiled: Any) -> int:
    """Return the peak bytes in tensors. A CPU has no counter, so there add one step's peak to the lasting state."""
    if trainer.world.device.type == "cuda":
        return torch.cuda.max_memory_allocated(trainer.world.device)
    states = [state for optimizer in trainer.optimizers for state in optimizer.state.values()]
    moments = [moment for state in states for moment in state.values()]
    weights = list(trainer.objective.parameters())
    gradients = [weight.grad for weight in weights]
    lasting = sum(tensor.nbytes for tensor in [*weights, *moments, *gradients] if tensor is not None)
    lasting += library.take_peak_bytes() if trainer.fused else 0
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return lasting + max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _shares(profiled: Any, device: torch.device) -> dict[str, float]:
    """Return the share of a step that each of the costliest GPU kernels, or CPU operators, takes."""
    spent: Counter[str] = Counter()
    for event in profiled.key_averages():
        if device.type == "cpu":
            spent["generated code" if "CompiledFxGraph" in event.key else event.key] += event.self_cpu_time_total
        elif event.device_type.name == "CUDA" and not event.is_user_annotation:
            spent[event.key[:60]] += event.self_device_time_total
    return {key: microseconds / spent.total() for key, microseconds in spent.most_common(PROFILE_ROWS)}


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
    """A plain Transformer on a dense batch. It shares no code with the arms, so it shows what their packing costs."""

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
        """[batch, length + 1] -> the mean cross-entropy"""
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
        with setup.autocast():
            loss = model(ids)
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient

    def update() -> None:
        nn.utils.clip_grad_norm_(weights, settings.clip)
        for optimizer in optimizers:
            optimizer.step()

    step = passes * median_seconds(forward_and_backward, device, seconds=DENSE_SECONDS) + median_seconds(update, device)
    plain = LanguageModel.build(loaded.arm.model_copy(update={"frequent_units": None}), loaded.bpe, length, "meta")
    return passes * plain.network.training_flops([np.full(rows, length)]) / step
