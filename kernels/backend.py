"""Choose between Triton and the PyTorch references, and launch a Triton kernel. cpu/library.py does so for C++.

The kernels' modules take `tl` and `jit` from here, so that they load without Triton.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

__all__ = ["jit", "launch", "power_of_two", "strips", "tile", "tl", "triton"]

VARIABLE = "HCHUNK_KERNELS"
TILE_ELEMENTS = 4096

Work = tuple[tuple[int, int], ...]


def fast_gpu(device: torch.device) -> bool:
    """Whether the device has bfloat16, flash attention and Triton support: Ampere or later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def uses_triton(device: torch.device) -> bool:
    # "triton" on a CPU is for Triton's interpreter.
    choice = os.environ.get(VARIABLE)
    return triton is not None and choice != "reference" and (choice == "triton" or fast_gpu(device))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def uses_packed_attention(device: torch.device) -> bool:
    """Whether attention in half precision takes all sequences in one kernel."""
    return device.type == "cuda" and not references_asked()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_flash(device: torch.device) -> bool:
    return fast_gpu(device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def references_asked() -> bool:
    return os.environ.get(VARIABLE) == "reference"


def jit(function: Callable[..., Any]) -> Any:
    """Apply `triton.jit`, or return the function unchanged if Triton is not installed."""
    if triton is None:
        return function
    # These arguments change with every batch, and Triton would compile again when one happens to be a multiple of 16.
    varying = [name for name in ("length", "chunks", "count", "spans") if name in function.__annotations__]
    return triton.jit(function, do_not_specialize=varying)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def tile(width: int, most_columns: int | None = None) -> tuple[int, int]:
    """Rows and columns of a tile, both powers of two. With no limit on the columns, it spans whole rows."""
    columns = power_of_two(width)
    columns = min(columns, most_columns or columns)
    return min(32, max(1, TILE_ELEMENTS // columns)), columns


def strips(length: int, width: int, strip: int) -> tuple[Work, dict[str, int]]:
    """The grid and the constants for a kernel in which each of 128 threads walks along `strip` rows of 8 columns.

    Such a kernel loops with `num_stages=STAGES`, which prefetches the next rows.
    """
    columns = min(max(power_of_two(width), 16), 256)  # With 8 columns of bfloat16, Triton's compiler fails.
    count = 1024 // columns
    work = (length, count * strip), (width, columns)
    return work, {"WIDTH": width, "STRIP": strip, "STRIPS": count, "COLUMNS": columns}


def launch(kernel: Any, work: Work, *arguments: Tensor | int, **constants: int | str) -> None:
    """Run a kernel over `work`: for each axis of the grid, its extent and how much of it one program takes."""
    grid = tuple(-(-extent // step) for extent, step in work)
    tensors = [argument.contiguous() if isinstance(argument, Tensor) else argument for argument in arguments]
    with torch.cuda.device_of(tensors[0]):
        kernel[grid](*tensors, **constants)
