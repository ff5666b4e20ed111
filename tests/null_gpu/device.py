"""Builds device.cpp, says how to preload it, and reads its counters."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

H100, T4 = "cuda:0", "cuda:1"
ACTIVE, VALUES = "NULL_GPU", "NULL_GPU_VALUES"  # environment variables
SOURCE = Path(__file__).with_name("device.cpp")
LIBRARY = "libcuda.so.1"  # Triton looks for the driver by this name.
# The functions that device.cpp does not define become one of its three general ones, by the first pattern that fits.
GENERAL = {
    "multiply_matrices": r"cublas\w*(?i:gemm|gemv|dot)\w*|cublasLtMatmul",
    "create_handle": r"cublas\w*Create\w*|cuCtxGetCurrent|cuModuleLoad\w*|__cudaGetKernel",
    "succeed": r"(?!cudaGetError|cuFile|cublasLtGetVersion)(__cuda|cuda|cublas|cu)[A-Z]\w*",
}
TRITON_IMPORTS = ["cuInit", "cuCtxGetLimit", "cuCtxSetLimit", "cuDevicePrimaryCtxRetain", "cuCtxGetCurrent"]


def _folder_of(package):
    return Path(find_spec(package).origin).parent


def why_not():
    """Return why the null GPU cannot run here, or None if it can."""
    if sys.platform != "linux" or not (_folder_of("torch") / "lib/libtorch_cuda.so").exists():
        return f"torch {version('torch')} is no CUDA build for Linux"
    if "cuda: Optional[str] = '13." not in (_folder_of("torch") / "version.py").read_text():
        return f"torch {version('torch')} is not built for CUDA 13"
    return None if shutil.which("g++") else "there is no g++"


def skip_reason(*, values):
    """Return why this process cannot run a test that needs the null GPU with or without values, or None if it can."""
    if os.environ.get(ACTIVE) and bool(os.environ.get(VALUES)) == values:
        return None
    return f"needs the null GPU, and {why_not() or 'only `make test-null-gpu` loads that'}"


def environment():
    """Build the library if need be, and return the environment of a process that uses it.

    Every cache is the null GPU's own, so that nothing tuned or checked on it is taken for a real card's.
    """
    key = hashlib.sha256(SOURCE.read_bytes() + Path(__file__).read_bytes() + version("torch").encode()).hexdigest()
    home = Path(sys.prefix) / "null-gpu"
    folder = home / key[:12]
    with FileLock(folder / "lock"):
        if not (folder / LIBRARY).exists():
            _build(folder)
    root = SOURCE.parents[2]
    caches = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HCHUNK_CACHE"
    return (
        os.environ
        | {name: str(home / name.lower()) for name in caches}
        | {ACTIVE: "1", "LD_PRELOAD": str(folder / LIBRARY), "TRITON_LIBCUDA_PATH": str(folder)}
        | {"PYTORCH_KERNEL_CACHE_PATH": str(home), "TORCHINDUCTOR_COMPILE_THREADS": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
        | {"PYTHONPATH": os.pathsep.join([str(root / "tests/startup"), str(root)])}
    )


def _build(folder):
    def symbols(kind, *files):
        listing = subprocess.check_output(["nm", "--format=just-symbols", *kind, *files], text=True)
        return {line.partition("@")[0] for line in listing.split()}

    # The runtime's own headers come first. They lack crt/, which Triton has, if from an older CUDA.
    headers = _folder_of("torch").with_name("nvidia") / "cu13/include", _folder_of("triton") / "backends/nvidia/include"
    includes, compiled = (f"-I{path}" for path in headers), folder / "device.o"
    subprocess.check_call(["g++", "-std=c++17", "-O1", "-fPIC", *includes, "-c", SOURCE, "-o", compiled])
    callers = (
        _folder_of("torch") / f"lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
    )
    missing = symbols(["-D", "--undefined-only"], *callers).union(TRITON_IMPORTS) - symbols(
        ["--defined-only"], compiled
    )
    aliases = []
    for name in sorted(missing):
        if general := next((general for general, pattern in GENERAL.items() if re.fullmatch(pattern, name)), None):
            aliases.append(f"-Wl,--defsym={name}={general}")
    subprocess.check_call(
        ["g++", "-shared", f"-Wl,-soname,{LIBRARY}", compiled, *aliases, "-ldl", "-o", folder / "new"]
    )
    (folder / "new").rename(folder / LIBRARY)


class Counts(NamedTuple):
    """What this process has asked of the null GPU. A fault is anything that a real one would have refused."""

    launches: int
    waits: int
    captures: int
    replays: int
    faults: int

    @classmethod
    def now(cls):
        return cls(*(ctypes.c_long * len(cls._fields)).in_dll(ctypes.CDLL(LIBRARY), "null_counts"))

    def since(self):
        """Return how much each count has grown since this reading."""
        return Counts(*(new - old for new, old in zip(Counts.now(), self, strict=True)))
