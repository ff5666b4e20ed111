"""The references, against plain loops."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from hchunk.kernels import loss
from hchunk.kernels.attention import attend, flash
from hchunk.kernels.convolution import convolve
from hchunk.kernels.cosine import route
from hchunk.kernels.pool import pool
from hchunk.kernels.scan import scan
from hchunk.kernels.spread import spread
from tests.helpers import positions
from tests.kernels.cases import SHAPES, assert_same, attention_loop, routing

LENGTHS = [[1], [64], [65, 63, 1, 2], [5, 300, 64, 20]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_routing_is_half_of_one_minus_the_cosine():
    position = positions([4, 1, 6])

    def loop(q, k):
        return torch.stack(
            [(1 - F.cosine_similarity(q[t - 1], k[t], 0)) / 2 if position[t] else torch.tensor(1.0) for t in range(11)]
        )

    assert_same(lambda q, k: route(q, k, position), loop, [torch.randn(11, 7), torch.randn(11, 7)])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mode", ["select", "mean", "max"])
def test_pooling_covers_the_positions_up_to_each_start(mode, shape):
    lengths, share, width = SHAPES[shape]
    p, starts, position = routing(lengths, share)

    def loop(x):
        rows, waiting = [], []
        for t in range(len(x)):
            waiting = [*waiting, x[t]] if position[t] else [x[t]]
            if p[t] > 0.5:
                block = torch.stack(waiting)
                rows.append({"select": x[t], "mean": block.mean(0), "max": block.amax(0)}[mode])
                waiting = []
        return torch.stack(rows)

    assert_same(lambda x: pool(x, starts, position, mode), loop, [torch.randn(len(p), width).round()])


@pytest.mark.parametrize("shape", SHAPES)
def test_smoothing_and_spreading_agree_with_a_plain_loop(shape):
    lengths, share, width = SHAPES[shape]
    p, starts, position = routing(lengths, share)

    def loop(z, p):
        rows, chunks, s = [], iter(z), 0
        for t in range(len(p)):
            if p[t] > 0.5:
                weight = p[t].clamp(1e-4, 1 - 1e-4)
                s = weight * next(chunks) + (1 - weight) * (s if position[t] else 0)
            confidence = max(p[t], 1 - p[t])
            rows.append(s * (confidence + (1 - confidence).detach()))
        return torch.stack(rows)

    assert_same(lambda z, p: spread(z, p, starts, position), loop, [torch.randn(len(starts), width), p])


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("strength", [0.002, 3])
def test_the_mamba_scan_agrees_with_a_plain_loop(lengths, strength):
    position, total = positions(lengths), sum(lengths)

    def loop(inputs, step, rate, direct):
        rows, state = [], 0
        for t in range(total):
            x, b, c = inputs[t, :6].view(2, 3), inputs[t, 6:11], inputs[t, 11:]
            decayed = (-step[t] * rate).exp()[:, None, None] * (state if position[t] else 0)
            state = decayed + step[t, :, None, None] * x[..., None] * b
            rows.append((state @ c + direct[:, None] * x).flatten())
        return torch.stack(rows)

    inputs = [torch.randn(total, 16), torch.rand(total, 2), strength * torch.tensor([0.5, 1]), torch.randn(2)]
    assert_same(lambda *a: scan(*a, position, 5, max(lengths)), loop, [tensor.double() for tensor in inputs], 1e-8)


@pytest.mark.parametrize("lengths", [[1], [2, 1, 3, 4, 5, 1, 20]])
@pytest.mark.parametrize(("gated", "bias"), [(False, False), (False, True), (True, False)])
def test_the_convolution_agrees_with_a_plain_loop(lengths, gated, bias):
    position = positions(lengths)

    def loop(x, taps):
        u, rows = x[:, :5] * x[:, 5:10] if gated else x, []
        for t in range(len(x)):
            total = sum(taps[j] * u[t - j] for j in range(4) if j <= position[t]) + (taps[4] if bias else 0)
            rows.append(x[t, 10:] * total if gated else total * total.sigmoid())
        return torch.stack(rows)

    inputs = [torch.randn(sum(lengths), 15 if gated else 5), torch.randn(4 + bias, 5)]
    assert_same(lambda *a: convolve(*a, position, gated=gated), loop, inputs)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("window", [None, 1, 7, 64])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-4),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 0.1, marks=pytest.mark.gpu),
    ],
)
def test_attention_agrees_with_a_plain_loop(lengths, window, device, dtype, tolerance):
    position = positions(lengths).to(device)
    offsets = torch.tensor([0, *lengths, 0, 0], device=device).cumsum(0).int()
    inputs = [torch.randn(sum(lengths), 2, 8, device=device, dtype=dtype) for _ in range(3)]
    assert_same(
        lambda *a: attend(*a, offsets, position, max(lengths), window),
        attention_loop(position, window),
        inputs,
        tolerance,
    )


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("form", [loss.reference, loss.fused])
def test_the_loss_agrees_with_torchs_distributions(form, with_entropy):
    logits, targets = 30 * torch.randn(9, 11), torch.tensor([0, 10, 3, 3, -2, 7, 1, -2, -2])

    def plain(logits):
        return -Categorical(logits=logits[targets >= 0]).log_prob(targets[targets >= 0]).sum()

    assert_same(lambda logits: form(logits, targets, with_entropy)[0], plain, [logits])
    assert_close(form(logits, targets, with_entropy)[1], Categorical(logits=logits).entropy() if with_entropy else None)


@pytest.mark.parametrize(("window", "behind"), [(None, -1), (4, 3)])
def test_flash_attention_is_asked_for_a_causal_window(window, behind):
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keys=None):
            if "varlen" in operator.name():
                calls.append(dict(zip((formal.name for formal in operator._schema.arguments), arguments, strict=False)))
            return operator(*arguments, **(keys or {}))

    q = torch.empty(10, 2, 8, device="meta", dtype=torch.bfloat16, requires_grad=True)
    with Spy():
        flash(q, q, q, torch.empty(3, device="meta", dtype=torch.int32), 7, window).sum().backward()
    assert [(list(call["window_size"]), call["max_q"]) for call in calls] == [([behind, 0], 7)] * 2
