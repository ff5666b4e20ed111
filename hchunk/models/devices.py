"""Picks a device and a precision, and describes the hardware."""

import os
import platform
import re
from typing import Any

import torch

from hchunk.errors import HchunkError
from hchunk.kernels.backend import fast_gpu, uses_triton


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


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "kernels": "triton" if uses_triton(device) else "reference",
    }
