"""`hchunk bench CONFIG`: times steps, generation and kernels in one process, and works out their ratios."""

import gc
import logging
from dataclasses import replace
from itertools import chain

import torch

from hchunk.bench.generation import GenerationFigures, time_generation
from hchunk.bench.operations import CASES, CaseShape, KernelFigures, time_operation
from hchunk.bench.steps import StepFigures, dense_flops_per_second, time_arm
from hchunk.config.layout import blocks
from hchunk.config.resolve import ConfigSource
from hchunk.errors import HchunkError
from hchunk.model.devices import Hardware, describe, explaining_failures, pick_device
from hchunk.report.display import view
from hchunk.report.views import bench_sections
from hchunk.runs.arguments import Overrides
from hchunk.runs.cards import card_named
from hchunk.runs.check import config_for_machine
from hchunk.runs.planning import make_plan
from hchunk.support.arguments import public
from hchunk.support.results import Result, Versioned
from hchunk.training.arm import ArmPlan
from hchunk.training.loop import LESS_MEMORY, REFERENCE_PATH
from hchunk.training.memory import check_fits
from hchunk.training.paths.choice import choose_setup
from hchunk.training.paths.setup import Setup, setup_for
from hchunk.training.timing import median_seconds, model_at_target_rate
from hchunk.training.trainer import first_micro_batch
from hchunk.training.world import World

log = logging.getLogger("hchunk")

READ_STREAM = "route", "pool"  # They read the residual stream, which is float32 unless it is compiled in bfloat16.
CHUNKING = (*READ_STREAM, "spread")
# The most positions that a kernel is timed on. They fill a GPU, and the scan's reference needs some 20 GB for them.
KERNEL_POSITIONS = 2**18


class BenchHardware(Hardware):
    """The machine, the path that training takes on it, and its peak FLOP/s."""

    device_type: str
    path: str
    precision: str
    torch: str
    peak_flops: float
    peak_source: str


class ArmFigures(GenerationFigures, StepFigures):
    """One arm's steps and generation, and its ratios to the device's peak and to the first arm."""

    share_of_peak: float
    time_over_first: float
    memory_over_first: float
    chunking_share: float | None = None  # Of a step. Only the first arm with a chunker has it.


class KernelShape(Result):
    """The sizes at which the kernels were timed."""

    positions: int
    width: int
    state_size: int


class Benchmark(Versioned):
    """All the figures of `hchunk bench CONFIG`."""

    config: str
    hardware: BenchHardware
    arms: dict[str, ArmFigures]
    kernel_shape: KernelShape
    kernels: dict[str, KernelFigures]


view.register(Benchmark, lambda figures: chain.from_iterable(bench_sections(figures)))


@public
def benchmark(config: ConfigSource | None = None, overrides: Overrides = ()) -> Benchmark:
    """Time each arm's steps, its generation and each kernel at a config's shapes. `serving_costs` takes trained models.

    Args:
        config: As for `train`. The default is `small` on a GPU, and `quickstart` on a CPU.
        overrides: As for `train`.

    Returns:
        The figures that `hchunk bench CONFIG --json` prints.

    Raises:
        HchunkError: If the config is invalid or does not fit the device, or a kernel gives wrong results.
    """
    config_name, settings = config_for_machine(config, overrides)
    if (device := pick_device(settings.device)).type == "mps":
        raise HchunkError('device: bench has no timer for "mps".')
    plan = make_plan(settings)
    check_fits(plan.arms.values(), World(device))
    setup = choose_setup(list(plan.arms.values()), World(device))
    dtype = getattr(torch, setup.precision)
    with (
        setup.applied(),
        explaining_failures("bench", LESS_MEMORY, REFERENCE_PATH),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        torch.manual_seed(settings.seed)
        peak, source = _peak_flops(device, dtype)
        timed = {name: _time_steps_and_generation(arm, device, setup) for name, arm in plan.arms.items()}
        chunking = next((name for name, arm in plan.config.arms.items() if arm.chunker), None)
        sizes = _kernel_shape(plan.arms[chunking or next(iter(plan.arms))], device, dtype)
        kernels = {}
        for name in CASES:
            log.info("Timing %s", name)
            torch.compiler.reset()
            in_float32 = name in READ_STREAM and not (setup.compiled and dtype == torch.bfloat16)
            typed = replace(sizes, dtype=torch.float32) if in_float32 else sizes
            kernels[name] = time_operation(name, typed, compiled=setup.compiled)
        hardware = BenchHardware(
            **describe(device, fused=setup.fused),
            **setup.model_dump(),
            torch=str(torch.__version__),
            peak_flops=peak,
            peak_source=source,
        )

    first, _ = next(iter(timed.values()))
    arms = {
        name: ArmFigures(
            **steps,
            **generation,
            share_of_peak=steps.flops_per_second / peak,
            time_over_first=first.flops_per_second / steps.flops_per_second,
            memory_over_first=steps.peak_memory / first.peak_memory,
        )
        for name, (steps, generation) in timed.items()
    }
    if chunking and not setup.fused:  # The CPU's kernels do not run these operations one by one.
        ms = sum(kernels[name].ms_in_a_step for name in CHUNKING)
        arms[chunking].chunking_share = ms * plan.arms[chunking].batch_bytes / sizes.positions / arms[chunking].step_ms
    shape = KernelShape(positions=sizes.positions, width=sizes.width, state_size=sizes.state_size)
    return Benchmark(config=config_name, hardware=hardware, arms=arms, kernel_shape=shape, kernels=kernels)


def _time_steps_and_generation(
    plan: ArmPlan, device: torch.device, setup: Setup
) -> tuple[StepFigures, GenerationFigures]:
    log.info("Timing the steps of %s", plan.name)
    gc.collect()  # The last arm's tensors would count towards this one's memory.
    figures, model = time_arm(plan, device, setup), plan.model
    if not model.arm.layout.stages and set(blocks(model.arm.layout.stacks[0])) == {"T"}:
        gc.collect()
        length = max(8, round(plan.run.context / figures.bytes_per_unit / 8) * 8)
        dense = dense_flops_per_second(model, plan.settings, (figures.micro_batch, length), device, setup)
        figures.dense_flops_per_second, figures.speed_over_dense = dense, figures.flops_per_second / dense
    log.info("Timing generation by %s", plan.name)
    gc.collect()
    model = model_at_target_rate(plan)
    model.network.to(device)
    eager = setup_for("reference", plan.run, device)
    return figures, time_generation(model, plan.corpus.sample, model.network.context, eager.precision)


def _kernel_shape(plan: ArmPlan, device: torch.device, dtype: torch.dtype) -> CaseShape:
    """Return the sizes of the arm's outermost level, in one micro-batch or in as much of one as is timed."""
    arm, context = plan.model.arm, plan.run.context
    rate = (plan.bytes_per_unit / arm.bytes_per_position) ** (1 / max(1, arm.layout.stages))
    windows = min(first_micro_batch(plan.settings, World(device)), max(1, KERNEL_POSITIONS // context))
    return CaseShape(windows * context, context, arm.width[0], arm.at_level("state_size", 0), rate, dtype, device)


def _peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Return the device's peak FLOP/s, and where the figure comes from."""
    if device.type == "cuda" and dtype != torch.float32 and (card := card_named(torch.cuda.get_device_name(device))):
        return 1e12 * card.teraflops, "data sheet"
    size = 8192 if device.type == "cuda" else 1024
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    return 2 * size**3 / median_seconds(lambda: a @ b, device), "measured matrix product"
