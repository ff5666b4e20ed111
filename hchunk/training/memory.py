"""Estimates whether an arm fits in memory, for devices that give no error when it does not."""

import ctypes
import platform
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from hchunk.errors import HchunkError
from hchunk.model.devices import memory
from hchunk.training.arm import ArmPlan
from hchunk.training.world import World

# In float32: the weight, its gradient and at least one moment.
BYTES_PER_PARAMETER = 12
# A pass's peak, over what it saves for the backward pass.
PEAK_OVER_SAVED = 2
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def check_fits(arms: Iterable[ArmPlan], world: World) -> None:
    """Raise `HchunkError` if an arm's weights cannot fit in memory.

    An operating system may promise memory that it lacks, and kill the process later with no message.
    """
    for arm in arms:
        needed = weight_bytes(arm.model.network, world)
        if needed > (available := memory(world.device)):
            raise HchunkError(
                f"{arm.name}: out of memory. Lower its ngram_rows, width or depth, or use strategy=fsdp: weights, "
                f"gradients and optimiser take {needed / 1e9:,.0f} GB, and the device has {available / 1e9:,.0f} GB."
            )


def copies_that_fit(network: nn.Module, world: World, run_pass: Callable[[int], object]) -> float:
    """Return how many copies of a window fit in one pass. `run_pass` runs a pass over a given number of copies.

    Every process must call this, and gets the same answer.
    """
    one, two = (saved_bytes(partial(run_pass, copies)) for copies in (1, 2))
    # Processes on a CPU may all share one machine.
    room = memory(world.device) / (world.size if world.device.type == "cpu" else 1) - weight_bytes(network, world)
    return float(world.gather([1 + (room / PEAK_OVER_SAVED - one) / max(1, two - one)]).min())


def saved_bytes(run_pass: Callable[[], object]) -> int:
    """Return the bytes that a forward pass saves for the backward pass, less the weights."""
    saved: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        if not isinstance(tensor._base if tensor._is_view() else tensor, nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        run_pass()
    return sum(saved.values())


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory. Otherwise every step pays a page fault for each 4 kB of its tensors."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)
        mallopt(M_MMAP_THRESHOLD, 2**25)  # The most that glibc would raise it to by itself.


def weight_bytes(network: nn.Module, world: World) -> float:
    """Return the bytes of the weights, their gradients and the optimiser's state, in one process."""
    return (
        BYTES_PER_PARAMETER
        * sum(weight.numel() for weight in network.parameters())
        / (world.size if world.sharded else 1)
    )
