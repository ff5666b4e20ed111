"""Our Mamba-2 against an independent one: the pure PyTorch implementation in transformers."""

import pytest
import torch
from torch.testing import assert_close

from hchunk.kernels.scan import scan
from hchunk.model.blocks.base import Shape
from hchunk.model.blocks.mamba import Mamba
from hchunk.model.sequences import Sequences
from tests.helpers import positions
from tests.kernels.cases import scan_case, values_and_gradients

LENGTHS = [70, 1, 3, 140]


def assert_all_close(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())


def test_the_scan_has_the_values_and_gradients_of_transformers_scan():
    pytest.importorskip("transformers", minversion="5.15")  # Earlier ones have the scan only inside the mixer.
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    heads, head_width, state_size = 3, 16, 5
    _, tensors = scan_case(LENGTHS, heads, head_width, state_size)

    def ours(*tensors):
        return scan(*tensors, positions(LENGTHS), state_size, max(LENGTHS))

    def theirs(inputs, steps, rate, direct):
        rows = []
        for sequence, step in zip(inputs.split(LENGTHS), steps.split(LENGTHS), strict=True):
            x, b, c = sequence[None].split([heads * head_width, state_size, state_size], dim=2)
            x, b, c = x.unflatten(2, (heads, head_width)), b[:, :, None], c[:, :, None]
            rows.append(mamba2_chunk_scan(x, step[None], -rate, b, c, chunk_size=24, D=direct)[0].flatten(1))
        return torch.cat(rows)

    assert_all_close(values_and_gradients(ours, tensors), values_and_gradients(theirs, tensors))


@pytest.mark.parametrize(("width", "heads", "head_width"), [(64, 2, 64), (24, 3, 16)])
def test_the_layer_has_the_values_and_gradients_of_transformers_mixer(width, heads, head_width):
    """The mixer is configured as our layer is: no bias in the convolution, and an epsilon of 1e-6."""
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    torch.manual_seed(0)
    layer = Mamba(Shape(width=width, heads=1, mlp_width=0, attention_window=0, state_size=8))
    for weight in layer.parameters():  # The output layer starts at zero, and others at one.
        weight.data += torch.randn_like(weight) * weight.shape[-1] ** -0.5
    sizes = {"hidden_size": width, "num_heads": heads, "head_dim": head_width, "state_size": 8, "n_groups": 1}
    config = Mamba2Config(**sizes, chunk_size=24, use_conv_bias=False, layer_norm_epsilon=1e-6)
    mixer = Mamba2Mixer(config, layer_idx=0).eval()
    position = positions(LENGTHS)
    sequences = Sequences.of(torch.zeros_like(position), position == 0, max(LENGTHS))

    def theirs(x, *_):
        weights = {
            "in_proj.weight": torch.cat([layer.gate.weight, layer.inputs.weight, layer.step.weight]),
            "conv1d.weight": layer.convolution.taps.flip(0).T[:, None],
            "dt_bias": layer.step_bias,
            "A_log": layer.log_rate,
            "D": layer.direct,
            "norm.weight": layer.norm.weight,
            "out_proj.weight": layer.out.weight,
        }
        return torch.cat(
            [torch.func.functional_call(mixer, weights, rows[None], strict=True)[0] for rows in x.split(LENGTHS)]
        )

    tensors = [torch.randn(sum(LENGTHS), width, requires_grad=True), *layer.parameters()]
    ours = values_and_gradients(lambda x, *_: layer(x, sequences), tensors)
    assert_all_close(ours, values_and_gradients(theirs, tensors))
