"""The C++ kernels. Each width and type is a build of its own, so `make test` takes one of each kernel."""

from itertools import product

import pytest
import torch
from torch.testing import assert_close

from hchunk.kernels import attention, convolution
from tests.helpers import positions
from tests.kernels.cases import (
    SHAPES,
    Operators,
    assert_same,
    attention_loop,
    calling_cpp,
    case,
    needs_cpp,
    values_and_gradients,
)

pytestmark = needs_cpp


def builds(quick, *others):
    """Widths, types and tolerances."""
    slow = [(width, torch.float32, 1e-4) for width in others] + [(width, torch.bfloat16, 0.1) for width in others]
    return [(quick, torch.float32, 1e-4), *(pytest.param(*build, marks=pytest.mark.slow) for build in slow)]


@pytest.mark.parametrize(("width", "dtype", "tolerance"), builds(16, 8, 40, 72, 256))
def test_attention_agrees_with_a_plain_loop_and_sees_nothing_later(width, dtype, tolerance):
    torch.manual_seed(0)
    grid = product([[1], [32], [65, 0, 63, 1, 2], [5, 200, 64, 20]], [1, 7, 32, 1000])
    for lengths, window in [*grid, ([65, 0, 63, 1, 2], 65), ([5, 100, 0], 7), ([70], 33), ([32, 70], 33), ([40], 1)]:
        offsets = torch.tensor([0, *lengths]).cumsum(0).int()

        def attend(q, k, v, offsets=offsets, window=window):
            return attention.operator(q, k, v, offsets, window)

        inputs = [torch.randn(sum(lengths), 2, width).to(dtype) for _ in range(3)]
        assert_same(attend, attention_loop(positions(lengths), window), inputs, tolerance)
        # What comes later leaves not even rounding in what comes before.
        changed = [torch.cat([tensor[:-1], 1e4 * tensor[-1:]]) for tensor in inputs]
        assert attend(*changed)[:-1].equal(attend(*inputs)[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 40, 72, 256])
def test_attention_is_a_sound_operator(width, dtype):
    inputs = (torch.randn(9, 2, width, dtype=dtype, requires_grad=True) for _ in range(3))
    checked = torch.library.opcheck(attention.operator, (*inputs, torch.tensor([0, 4, 9]).int(), 3))
    assert set(checked.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("width", "dtype", "tolerance"), builds(12, 1, 48, 328))
@pytest.mark.parametrize("name", ["spread", "gated", "silu", "biased"])
def test_spreading_and_convolutions_agree_with_their_references(name, width, dtype, tolerance, monkeypatch):
    """Under `make test`, a row ends inside a vector. Strips are short, so that sequences cross their edges."""
    monkeypatch.setattr(convolution, "CPU_STRIP", 5)
    for lengths, share, _ in SHAPES.values():
        function, inputs = case(name, lengths, share, width, dtype)
        with calling_cpp(), Operators() as seen:
            found = values_and_gradients(function, inputs)
        assert seen.ours
        exact = [tensor.detach().float().requires_grad_() for tensor in inputs]
        for ours, right in zip(found, values_and_gradients(function, exact), strict=True):
            assert_close(
                ours.float(), right, rtol=tolerance / 5, atol=tolerance / 5 * max(0.1, right.abs().max().item())
            )


@pytest.mark.parametrize("name", ["spread", "gated"])
def test_the_number_of_threads_changes_no_bit(name):
    function, inputs = case(name, [700, 3, 900], 0.3, 12)
    found = []
    with calling_cpp():
        for threads in 3, 1:
            torch.set_num_threads(threads)
            found.append(values_and_gradients(function, inputs))
    assert_close(*found, rtol=0, atol=0)
