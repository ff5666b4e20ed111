import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hchunk.kernels import cosine, pool, spread
from hchunk.models.sequences import pack
from hchunk.training.objective import Objective
from tests.helpers import arm_keys, prose, random_reader
from tests.kernels.cases import OPERATIONS, SHAPES, case, routing, values_and_gradients

pytest.importorskip("triton")

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton compiles instead")
DEVICES = [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
# The interpreter gets bfloat16 arithmetic wrong.
TYPES = [
    pytest.param("cpu", torch.float32, 2e-5, marks=interpreted),
    pytest.param("cpu", torch.float16, 4e-3, marks=interpreted),
    pytest.param("cuda", torch.float32, 2e-5, marks=pytest.mark.gpu),
    pytest.param("cuda", torch.bfloat16, 3e-2, marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **keys):
        fresh = new_empty(*arguments, **keys)
        return fresh.fill_(torch.nan) if fresh.is_floating_point() else fresh

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def on_both_paths(monkeypatch, compute):
    results = []
    for path in ("triton", "reference"):
        monkeypatch.setenv("HCHUNK_KERNELS", path)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results.append(compute())
        assert any(event.name.startswith("hchunk::") for event in profile.events()) == (path == "triton")
    return zip(*results, strict=True)


@pytest.mark.parametrize(("device", "dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_kernels_match_their_references(name, shape, device, dtype, tolerance, monkeypatch):
    function, inputs = case(name, *SHAPES[shape], dtype, device)
    for ours, reference in on_both_paths(monkeypatch, lambda: values_and_gradients(function, inputs)):
        torch.testing.assert_close(
            ours, reference, rtol=tolerance, atol=tolerance * max(1, reference.abs().max().item())
        )


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 1536])
@pytest.mark.parametrize("name", OPERATIONS)
def test_kernels_match_their_references_at_training_sizes(name, width, monkeypatch):
    function, inputs = case(name, [4096, 4001] * 8, 0.22, width, device="cuda")
    for ours, reference in on_both_paths(monkeypatch, lambda: values_and_gradients(function, inputs)):
        torch.testing.assert_close(ours, reference, rtol=1e-4, atol=1e-4 * reference.abs().max().item())


@pytest.mark.parametrize("device", DEVICES)
def test_operators_pass_opcheck(device):
    torch.manual_seed(0)
    p, starts, position = (each.to(device) for each in routing([7, 4], 0.4))
    x, y, z, weight = (torch.rand(shape, device=device) for shape in ((11, 6), (11, 6), (len(starts), 6), len(starts)))
    bounds = torch.cat([starts, starts.new_tensor([11])])
    smoothing = [z, weight, weight / 2, p, bounds]
    for operator, arguments in [
        (cosine.backward_operator, (p, x, y, position)),
        (pool.backward_operator, (z, x, starts, bounds[1:] - 1, True)),
        (spread.backward_operator, (x, *smoothing, z)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    for operator, arguments in [
        (cosine.operator, (x, y, position)),
        (pool.operator, (x, starts, bounds[1:] - 1, False)),
        (pool.operator, (x, starts, bounds[1:] - 1, True)),
        (spread.operator, smoothing),
    ]:
        leaves = [a.clone().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a for a in arguments]
        assert set(torch.library.opcheck(operator, tuple(leaves)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
def test_a_whole_model_has_the_same_gradients_on_both_paths(device, monkeypatch):
    reader = random_reader(**arm_keys("C", 2, pooling="mean"))
    (ids,) = reader.tokenizer.encode([prose(1).encode()[:90]])
    objective = Objective(reader.network).to(device)

    def compute():
        loss, _ = objective(pack([ids[:50], ids[50:]]).to(device), torch.from_numpy(ids).to(device))
        return [loss, *torch.autograd.grad(loss, list(objective.parameters()))]

    for ours, reference in on_both_paths(monkeypatch, compute):
        torch.testing.assert_close(ours, reference, rtol=1e-3, atol=1e-5)


def python(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_ahead_of_time(capability):
    lines = [line.split() for line in python("-m", "tests.kernels.ahead_of_time", str(capability)).splitlines()]
    assert {name for name, *_ in lines} == {
        "cosine._kernel",
        "pool._kernel",
        "spread._forward",
        "spread._spread_backward",
        "spread._smooth_backward",
    }
    for _, target, shared, binary in lines:
        assert target.startswith(f"sm_{capability}")
        assert int(shared) <= 48 * 1024
        assert int(binary) > 0


def test_the_references_run_without_triton():
    script = """
import sys; sys.modules["triton"] = None
import torch
from hchunk.kernels.cosine import route
print(route(torch.ones(2, 4), -torch.ones(2, 4), torch.arange(2)).tolist())
"""
    assert python("-c", script).strip() == "[1.0, 1.0]"
