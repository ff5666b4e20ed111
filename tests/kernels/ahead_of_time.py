"""Runs every operation with a driver that has no GPU, so that each launch is compiled exactly as it would be."""

import os
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.cases import OPERATIONS, case, values_and_gradients


class NoGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


binaries = set()


def compile_only(kernel, *arguments, warmup, **keywords):
    compiled = launch(kernel, *arguments, warmup=True, **keywords)
    binaries.add(compiled.hash)
    name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
    print(
        name, re.search(r"\.target (\w+)", compiled.asm["ptx"])[1], compiled.metadata.shared, len(compiled.asm["cubin"])
    )


if __name__ == "__main__":
    os.environ["HCHUNK_KERNELS"] = "triton"
    triton.runtime.driver.set_active(NoGpu())
    launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
    for width, dtype in [(1, torch.float32), (256, torch.float32), (1536, torch.bfloat16)]:
        for name in OPERATIONS:
            values_and_gradients(*case(name, [33], 1.0, width, dtype))
            count = len(binaries)
            for lengths in ([1], [40, 24]):
                values_and_gradients(*case(name, lengths, 1.0, width, dtype))
            assert len(binaries) == count, f"{name} was compiled again for another length"
