"""Times whole training steps of one arm, on the run's own windows."""

import os
import time
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import profile

from hchunk.bench.timing import seconds
from hchunk.support.results import Result
from hchunk.training.arm import ArmPlan
from hchunk.training.paths.setup import Setup
from hchunk.training.timing import held_model, repeat, timed_step
from hchunk.training.trainer import Trainer
from hchunk.training.world import World

SECONDS = 6.0  # of warming up, and again of timing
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
    # Only an arm whose blocks are all `T` is compared with the dense one.
    dense_flops_per_second: float | None = None
    speed_over_dense: float | None = None


def time_arm(plan: ArmPlan, device: torch.device, setup: Setup) -> StepFigures:
    """Warm up the arm, time its steps, and profile one more."""
    torch.compiler.reset()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    started, model = time.perf_counter(), held_model(plan)
    trainer = Trainer(model, plan.settings, World(device), setup)
    with closing(plan.batches()) as batches:
        step = partial(timed_step, trainer, batches)
        trainer.rehearse(next(batches))
        step()
        first_step = time.perf_counter() - started
        repeat(step, SECONDS)
        redone, timed = trainer.redone, repeat(step, SECONDS)
        redone = trainer.redone - redone
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the profiler announces itself on standard error.
        for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
            group["lr"] = 0.0  # The step would free a tensor that the profiler has not seen, which it warns of.
        with profile(profile_memory=device.type == "cpu") as profiled:
            step()
    spent, read = sum(taken.seconds for taken in timed), sum(taken.size for taken in timed)
    return StepFigures(
        layout=str(model.arm.layout),
        bytes_per_unit=read / sum(taken.outcome.positions[-1] for taken in timed),
        micro_batch=trainer.micro_batch,
        steps=len(timed),
        steps_redone=redone,
        step_ms=1000 * spent / len(timed),
        optimizer_ms=1000 * seconds(lambda: trainer.updates(torch.tensor([0.0, 1.0])), device, captured=False),
        bytes_per_second=read / spent,
        flops_per_second=sum(taken.outcome.flops for taken in timed) / spent,
        peak_memory=_peak_memory(trainer, profiled),
        reserved_memory=torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None,
        first_step_seconds=first_step,
        profile=_shares(profiled, device),
    )


def _peak_memory(trainer: Trainer, profiled: Any) -> int:
    """The peak bytes in tensors. A CPU has no counter, so there it is the lasting state plus one step's peak."""
    if trainer.world.device.type == "cuda":
        return torch.cuda.max_memory_allocated(trainer.world.device)
    states = [state for optimizer in trainer.optimizers for state in optimizer.state.values()]
    moments = [moment for state in states for moment in state.values()]
    weights = list(trainer.objective.parameters())
    gradients = [weight.grad for weight in weights]
    lasting = sum(tensor.nbytes for tensor in [*weights, *moments, *gradients] if tensor is not None)
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return lasting + max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _shares(profiled: Any, device: torch.device) -> dict[str, float]:
    """The share of a step that each of the costliest GPU kernels, or CPU operators, takes."""
    spent: Counter[str] = Counter()
    for event in profiled.key_averages():
        if device.type == "cpu":
            spent["generated code" if "CompiledFxGraph" in event.key else event.key] += event.self_cpu_time_total
        elif event.device_type.name == "CUDA" and not event.is_user_annotation:
            spent[event.key[:60]] += event.self_device_time_total
    return {key: microseconds / spent.total() for key, microseconds in spent.most_common(PROFILE_ROWS)}
