import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from hchunk.bench.operations import CASES, CaseShape, _mamba_ssm
from tests.kernels.cases import Operators, shorten_strips, values_and_gradients

SIZES = CaseShape(20, 10, 8, 4, 3.0, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("name", CASES)
def test_a_case_keeps_its_reference_apart_from_its_kernel(name, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("HCHUNK_KERNELS", "triton")
    shorten_strips(monkeypatch, 2)
    case = CASES[name](replace(SIZES, device=torch.device("cuda")) if torch.cuda.is_available() else SIZES)
    results = []
    for call in (case.kernel, case.reference):
        with Operators() as seen, torch.no_grad():
            results.append(call(*case.inputs))
        assert seen.ours == (call is case.kernel)
    torch.testing.assert_close(*results)


def test_the_least_traffic_counts_each_tensor_once_a_pass():
    rows, taps = 20 * 8 * 4, 4 * 8 * 4
    assert CASES["gated convolution"](SIZES).least_bytes == (3 + 1) * rows + (3 + 1 + 3) * rows + 3 * taps


def stand_in_for_mamba_ssm():
    """transformers has a replacement for its scan, with the same arguments but for one sequence at a time."""
    pytest.importorskip("transformers", minversion="5.15")  # Earlier ones have the scan only inside the mixer.
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    def combined(x, dt, A, B, C, chunk_size, D, seq_idx):
        assert (seq_idx.dtype, seq_idx.shape) == (torch.int32, x.shape[:2])
        lengths = seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
        sequences = zip(*(tensor.split(lengths, dim=1) for tensor in (x, dt, B, C)), strict=True)
        return torch.cat([mamba2_chunk_scan(x, dt, A, b, c, chunk_size, D=D) for x, dt, b, c in sequences], dim=1)

    return SimpleNamespace(mamba_chunk_scan_combined=combined)


@pytest.mark.parametrize(
    ("sizes", "tolerance"),
    [
        (replace(SIZES, width=24), 1e-4),
        pytest.param(
            CaseShape(4096, 1000, 256, 128, 3.0, torch.bfloat16, torch.device("cuda")), 0.03, marks=pytest.mark.gpu
        ),
    ],
)
def test_the_adapter_for_mamba_ssm_computes_the_same_scan(sizes, tolerance, monkeypatch):
    """mamba-ssm itself needs a GPU, and is no dependency: it is used where both are at hand."""
    if sizes.device.type == "cpu" or not find_spec("mamba_ssm"):
        monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.ssd_combined", stand_in_for_mamba_ssm())
    case = CASES["scan"](sizes)
    results = (values_and_gradients(call, case.inputs) for call in (case.kernel, _mamba_ssm(sizes)))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).float().norm() < tolerance * theirs.float().norm()
    assert (case.peer is None) == (sizes.device.type == "cpu")
