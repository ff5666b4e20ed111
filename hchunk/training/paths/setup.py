"""The ways to take a step, fastest first, and which of them a run may take."""

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple, get_args

import torch

from hchunk.config import RunConfig, Section
from hchunk.errors import HchunkError
from hchunk.kernels import backend
from hchunk.kernels.backend import fast_gpu, references_asked, uses_triton
from hchunk.kernels.cpu import library
from hchunk.model.devices import has_bfloat16, has_only_float16
from hchunk.model.fused import not_covered
from hchunk.training.arm import ArmPlan
from hchunk.training.world import World

PathName = Literal["graphs", "compiled", "kernels", "reference"]
Precision = Literal["float32", "bfloat16", "float16"]
PATHS: tuple[PathName, ...] = get_args(PathName)
DESCRIPTIONS: dict[PathName, str] = {
    "graphs": "compiled code in CUDA graphs",
    "compiled": "compiled code",
    "kernels": "eager PyTorch with fused kernels",
    "reference": "eager PyTorch",
}


class RunLength(NamedTuple):
    flops: float
    steps: float

    def is_reached(self, arms: Sequence[ArmPlan]) -> bool:
        return any(arm.run.flops >= self.flops or arm.bytes_expected / arm.batch_bytes >= self.steps for arm in arms)


# A run repays its compile if it reaches either figure. They are constants and not timings, so that a command makes the
# same choice every time. docs/performance.md has their basis.
REPAYS_ON_GPU = RunLength(3e15, 2_000)
REPAYS_ON_CPU = RunLength(1e13, math.inf)


class Setup(Section):
    """What the keys `device`, `compile` and `precision` were resolved to."""

    device_type: str
    path: PathName
    precision: Precision

    @property
    def compiled(self) -> bool:
        return self.path in ("graphs", "compiled")

    @property
    def fused(self) -> bool:
        """Whether a pass is one call of the CPU's kernels. With HCHUNK_KERNELS=triton, a CPU interprets the GPU's."""
        return (self.device_type, self.path) == ("cpu", "kernels") and not triton_asked()

    @property
    def half_precision(self) -> bool:
        return self.precision != "float32"

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context that a forward pass runs in. It caches no cast weight, which would outlive a capture."""
        dtype = getattr(torch, self.precision) if self.half_precision else None
        return torch.autocast(self.device_type, dtype, enabled=self.half_precision, cache_enabled=False)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """On the reference path, switch the kernels off within the block, so that scoring avoids them too."""
        before = os.environ.get(backend.VARIABLE)
        if self.path == "reference":
            os.environ[backend.VARIABLE] = "reference"
        try:
            yield
        finally:
            if before is None:
                os.environ.pop(backend.VARIABLE, None)
            else:
                os.environ[backend.VARIABLE] = before


def setup_for(path: PathName, run: RunConfig, device: torch.device, begun: Setup | None = None) -> Setup:
    """Choose the precision for a path. `begun` is the setup that a resumed run began with.

    A resumed run keeps its precision where it can. A CPU gains from bfloat16 only in compiled code. The reference path
    is never checked, so `auto` never gives it float16.
    """
    if run.precision == "float16" and device.type != "cuda":
        raise HchunkError(f"precision: float16 needs a CUDA GPU, and the device is {device.type}. Use auto.")
    precision: Precision = "float32"
    if run.precision != "auto":
        precision = run.precision
    elif begun.half_precision if begun else device.type == "cuda" or path == "compiled":
        if has_bfloat16(device):
            precision = "bfloat16"
        elif has_only_float16(device) and path != "reference":
            precision = "float16"
    return Setup(device_type=device.type, path=path, precision=precision)


def unavailable(setup: Setup, arms: Sequence[ArmPlan], world: World) -> str | None:
    """Return why this machine cannot take the path with these arms, or None if it can."""
    device, sharded = world.device, world.sharded
    if setup.path == "reference":
        return None
    if setup.fused:
        return f"the CPU's kernels do not take {setup.precision}" if setup.half_precision else cannot_fuse(arms, world)
    if setup.path == "compiled" and device.type == "cpu":
        compiler = cpp_compiler()
        return None if shutil.which(compiler) else f"there is no C++ compiler ({compiler}; CXX names another)"
    if device.type != "cuda" and not (setup.path == "kernels" and triton_asked()):
        return "it needs a CUDA GPU"
    if (setup.path, setup.precision) == ("kernels", "float16") and has_only_float16(device) and not references_asked():
        return None  # Such a GPU takes torch's packed attention, and no Triton kernel.
    if backend.triton is None:
        return "Triton is not installed"
    if setup.path == "compiled":
        return None
    if references_asked():
        return f"{backend.VARIABLE} is reference"
    if not uses_triton(device) or (setup.path == "graphs" and not fast_gpu(device)):
        return "it needs a GPU of compute capability 8.0 or later"
    if setup.path == "graphs" and setup.precision != "bfloat16":
        return "it needs bfloat16, since float32 attention reads from the device, and float16's loss scale changes"
    if setup.path == "graphs" and sharded:
        return "fsdp communicates in the middle of a pass"
    return None


def cannot_fuse(arms: Sequence[ArmPlan], world: World) -> str | None:
    """Return why a CPU cannot take its kernels for these arms. None means that it can, or that this is no CPU."""
    if world.device.type != "cpu":
        return None
    setup = setup_for("kernels", arms[0].run, world.device)
    if references_asked():
        return f"{backend.VARIABLE} is reference"
    if setup.half_precision or world.sharded:
        return f"the CPU's kernels do not take {'fsdp' if world.sharded else setup.precision}"
    for arm in arms:
        if part := not_covered(arm.model.network):
            return f"{arm.name} has {part}, for which the CPU has no kernel"
    return library.why_not()


def unwanted(path: PathName, arms: Sequence[ArmPlan], world: World, begun: Setup | None = None) -> str | None:
    """Return why the run would not take the path even if it worked, or None if it would.

    A run never steps down from a path that the user asked for.
    """
    asked, device = arms[0].run.compile, world.device
    if path in ("kernels", "reference"):
        if asked:
            return "compile is true"
        if path == "kernels" and begun and begun.device_type == "cpu" and begun.path == "reference":
            return "the run began on the reference path"  # It then resumes bit for bit.
        return f"{backend.VARIABLE} is triton" if path == "reference" and triton_asked() else None
    if asked is not None:
        return None if asked else "compile is false"
    if begun:
        return None if begun.compiled else "the run began without compiling"
    if device.type != "cpu" and not fast_gpu(device):
        return "this device compiles only with compile=true"
    if device.type == "cpu" and not triton_asked() and not cannot_fuse(arms, world):
        return "the CPU's kernels are faster"
    least = REPAYS_ON_CPU if device.type == "cpu" else REPAYS_ON_GPU
    return None if least.is_reached(arms) else "the run is too short to repay a compile"


def triton_asked() -> bool:
    return os.environ.get(backend.VARIABLE) == "triton"


def cpp_compiler() -> str:
    from torch._inductor.config import cpp

    return cpp.cxx[-1]
