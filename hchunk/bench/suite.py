"""The whole benchmark: every figure from one run, and the ratios between them."""

import gc
import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from hchunk.api.arguments import listed
from hchunk.api.preparation import plan_run
from hchunk.bench.cases import CASES, Sizes
from hchunk.bench.dense import dense_flops_per_second
from hchunk.bench.generation import time_generation
from hchunk.bench.operations import time_operation
from hchunk.bench.steps import held_reader, sample_windows, time_arm
from hchunk.bench.timing import peak_flops
from hchunk.config_file import read_config
from hchunk.files import PathLike, versioned
from hchunk.kernels.backend import fast_gpu
from hchunk.layout import blocks
from hchunk.models.devices import describe, explaining_failures, pick_compile, pick_device, pick_precision
from hchunk.training.loop import LESS_MEMORY, REFERENCE_PATH, check_fits
from hchunk.training.planning import Plan
from hchunk.training.team import Team

log = logging.getLogger("hchunk")

READ_THE_RESIDUAL_STREAM = "route", "pool"  # which is float32 at any precision
CHUNKING = (*READ_THE_RESIDUAL_STREAM, "spread")


def benchmark(config: PathLike | None = None, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Time each arm's steps, its generation and each kernel at a config's shapes, as `hchunk bench --json` does.

    With no config, it takes the preset `small` on a GPU, and `quickstart` on a CPU.
    """
    if config is None:
        config = "small" if fast_gpu(pick_device(read_config("small", listed(overrides)).device)) else "quickstart"
    settings = read_config(config, listed(overrides))
    device = pick_device(settings.device)
    precision, plan = pick_precision(settings.precision, device), plan_run(settings)
    dtype = getattr(torch, precision)
    check_fits(plan, plan.arms, Team(device))
    with (
        explaining_failures("bench", LESS_MEMORY, REFERENCE_PATH),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        torch.manual_seed(settings.seed)
        peak, source = peak_flops(device, dtype)
        arms = {name: _arm(plan, name, device, dtype) for name in plan.arms}
        chunking = next((name for name, arm in plan.config.arms.items() if arm.chunker), None)
        sizes = _sizes(plan, chunking or next(iter(arms)), device, dtype)
        kernels = {}
        for name in CASES:
            log.info("Timing %s", name)
            torch.compiler.reset()
            typed = replace(sizes, dtype=torch.float32) if name in READ_THE_RESIDUAL_STREAM else sizes
            kernels[name] = time_operation(name, typed, compiled=settings.compile is not False)

    first = next(iter(arms.values()))
    for arm in arms.values():
        arm["share_of_peak"] = arm["flops_per_second"] / peak
        arm["time_over_first"] = first["flops_per_second"] / arm["flops_per_second"]
        arm["memory_over_first"] = arm["peak_memory"] / first["peak_memory"]
    if chunking:
        ms = sum(kernels[name]["kernel_ms"] or kernels[name]["eager_ms"] or 0 for name in CHUNKING)
        arms[chunking]["chunking_share"] = ms * plan.batch_bytes(chunking) / sizes.positions / arms[chunking]["step_ms"]
    hardware = describe(device) | {"precision": precision, "torch": str(torch.__version__)}
    return versioned(
        {
            "config": str(config),
            "hardware": hardware | {"peak_flops": peak, "peak_source": source},
            "arms": arms,
            "kernel_shape": {key: getattr(sizes, key) for key in ("positions", "width", "state_size")},
            "kernels": kernels,
        }
    )


def _micro_batch(plan: Plan, name: str) -> int:
    settings = plan.config.training_of(plan.config.arms[name])
    return min(settings.micro_batch or settings.batch_size, settings.batch_size)


def _arm(plan: Plan, name: str, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    log.info("Timing the steps of %s", name)
    gc.collect()  # The last arm's tensors would count towards this one's memory.
    figures, reader = time_arm(plan, name, device), plan.arms[name].reader
    if not reader.arm.layout.stages and set(blocks(reader.arm.layout.stacks[0])) == {"T"}:
        gc.collect()
        shape = _micro_batch(plan, name), max(8, round(plan.config.context / figures["bytes_per_unit"] / 8) * 8)
        compiled = pick_compile(plan.config.compile, device)
        dense = dense_flops_per_second(reader, *shape, device, bfloat16=dtype == torch.bfloat16, compiled=compiled)
        in_passes = 1 - figures["optimizer_ms"] / figures["step_ms"]
        figures["speed_over_dense"] = figures["flops_per_second"] / in_passes / dense if in_passes > 0 else None
    log.info("Timing generation by %s", name)
    gc.collect()
    reader = held_reader(plan, name)
    reader.network.to(device)
    return figures | time_generation(reader, sample_windows(plan), str(dtype).removeprefix("torch."))


def _sizes(plan: Plan, name: str, device: torch.device, dtype: torch.dtype) -> Sizes:
    """Those of the arm's outermost level."""
    arm, context = plan.config.arms[name], plan.config.context
    rate = plan.arms[name].bytes_per_unit ** (1 / max(1, arm.layout.stages))
    return Sizes(_micro_batch(plan, name) * context, context, arm.width[0], arm.state_size, rate, dtype, device)
