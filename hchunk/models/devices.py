"""Picks a device and a precision, and describes the hardware."""

import math
import os
import platform
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hchunk.errors import HchunkError
from hchunk.kernels.backend import fast_gpu, uses_triton

_FAST_PATH = re.compile(r"triton|torch\.(_dynamo|_inductor|cuda\.graphs|nn\.attention)|hchunk\.kernels\.backend")


def pick_device(name: str) -> torch.device:
    if (kernels := os.environ.get("HCHUNK_KERNELS")) not in (None, "", "reference", "triton"):
        raise HchunkError(f'HCHUNK_KERNELS: "{kernels}" is neither reference nor triton.')
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise HchunkError(f'device: "{name}" is not one of auto, cpu, cuda and cuda:N.')
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise HchunkError(f'device: "{name}" is not available; torch sees {torch.cuda.device_count()} GPUs.')
    return torch.device("cuda", index)


def pick_precision(name: str, device: torch.device) -> str:
    return name if name != "auto" else "bfloat16" if fast_gpu(device) else "float32"


def pick_compile(choice: bool | None, device: torch.device) -> bool:
    return fast_gpu(device) if choice is None else choice


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "kernels": "triton" if uses_triton(device) else "reference",
    }


def memory(device: torch.device) -> float:
    """In bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


@contextmanager
def explaining_failures(subject: str, out_of_memory: str, reference_path: str) -> Iterator[None]:
    """Turns what the device or the compiler raises into a message with a way on."""
    try:
        yield
    except (HchunkError, OSError):
        raise
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
            raise HchunkError(f"{subject}: out of memory. {out_of_memory}") from error
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if isinstance(error, torch.AcceleratorError) or any(map(_FAST_PATH.match, modules)):
            cause = " ".join([f"{type(error).__name__}:", *str(error).split()])[:300]
            raise HchunkError(
                f"{subject}: a kernel or the compiler failed ({cause}). {reference_path} selects the reference path."
            ) from error
        raise
