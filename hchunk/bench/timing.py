"""Times a call on a device, and finds the device's peak speeds."""

import statistics
import time
from collections.abc import Callable

import torch

from hchunk.training.paths.graphs import Recorder

SECONDS = 0.3  # for each figure, once it has MIN_REPEATS
MIN_REPEATS = 5
# Larger than any GPU's cache, so that writing it leaves the inputs out of the cache, as they are in a real step.
CACHE_BYTES = 2**28
# Dense bfloat16 FLOP/s, from NVIDIA's data sheets. The first key found in the card's name is used.
DATA_SHEETS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


def seconds(call: Callable[[], object], device: torch.device, *, captured: bool = True, least: float = 0) -> float:
    """The median seconds of `call`, repeated for at least `least` seconds.

    On a GPU, a `captured` call is replayed as a CUDA graph, so that the time excludes launching its kernels.
    """
    if device.type == "cuda" and captured:
        recorder = Recorder()
        with recorder.warming_up():
            call()
        with recorder.capturing() as graph:
            call()
        call = graph.replay
    call()
    times: list[float] = []
    deadline = time.perf_counter() + max(SECONDS, least)
    while len(times) < MIN_REPEATS or time.perf_counter() < deadline:
        times.append(_on_gpu(call, device) if device.type == "cuda" else _on_cpu(call))
    return statistics.median(times)


def _on_cpu(call: Callable[[], object]) -> float:
    """Not with `timeit`, which switches off the garbage collector. A training step is timed with it on."""
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _on_gpu(call: Callable[[], object], device: torch.device) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(CACHE_BYTES, dtype=torch.uint8, device=device)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def copy_seconds(traffic: int, device: torch.device) -> float:
    """The seconds of a copy that reads and writes `traffic` bytes in all."""
    source, target = torch.rand(2, traffic // 8, device=device)
    return seconds(lambda: target.copy_(source), device)


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """The device's peak FLOP/s, and where the figure comes from."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        for card, rate in DATA_SHEETS.items():
            if card in torch.cuda.get_device_name(device):
                return rate, "data sheet"
    size = 8192 if device.type == "cuda" else 1024
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    return 2 * size**3 / seconds(lambda: a @ b, device), "measured matrix product"
