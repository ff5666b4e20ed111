"""What `hchunk bench` gives."""

from hchunk.bench.generation import GenerationFigures
from hchunk.bench.operations import KernelFigures
from hchunk.bench.steps import StepFigures
from hchunk.model.devices import Hardware
from hchunk.support.results import Result, Versioned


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
    positions: int
    width: int
    state_size: int


class Benchmark(Versioned):
    config: str
    hardware: BenchHardware
    arms: dict[str, ArmFigures]
    kernel_shape: KernelShape
    kernels: dict[str, KernelFigures]
