import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hchunk.model.blocks import attention, mamba
from hchunk.model.blocks.base import Shape
from hchunk.model.sequences import pack
from tests.helpers import arm_keys, prose, random_model


def pairs(lengths, window):
    return sum(t - s < window for length in lengths for t in range(length) for s in range(t + 1))


@pytest.mark.parametrize("window", [1, 5, 100])
@pytest.mark.parametrize("sliding", [False, True])
def test_attention_costs_four_times_the_width_for_each_visible_pair(window, sliding):
    lengths = np.array([1, 5, 6, 40])
    layer = (attention.SlidingAttention if sliding else attention.Attention)(Shape(16, 2, 64, window, 8))
    projections = 4 * 2 * 16 * 16 * 52
    assert layer.flops(lengths) - projections == 4 * 16 * pairs(lengths, window if sliding else 1000)


@pytest.mark.parametrize("block", "TWmMC")
@pytest.mark.parametrize("stages", [2, *(pytest.param(count, marks=pytest.mark.slow) for count in (0, 1, 3))])
@pytest.mark.parametrize("keys", [{}, {"recipe": "paper"}, pytest.param({"chunker": "space"}, marks=pytest.mark.slow)])
def test_a_model_counts_what_torch_counts_in_its_linear_layers(block, stages, keys, monkeypatch):
    # With the two mixers out of the way, every product that torch sees is a linear layer's.
    monkeypatch.setattr(attention, "attend", lambda q, k, v, *_: q + k + v)
    monkeypatch.setattr(mamba, "scan", lambda inputs, step, *rest: inputs[:, : -2 * rest[3]] * step[:, :1])
    model = random_model(**arm_keys(block, stages, **keys))
    with FlopCounterMode(display=False) as counter:
        output = model.network(pack(model.tokenizer.encode([prose(1).encode()[:80], b"short one"])))
        loss = output.logits.sum() + sum(chunks.p.sum() for chunks in output.chunks)
        forward = counter.get_total_flops()
        loss.backward()
    assert counter.get_total_flops() == 3 * forward

    mixing = 0
    for level, (lengths, width) in enumerate(zip(output.levels, model.arm.width, strict=True)):
        state = 2 * 2 * (2 * width) * 8 + 2 * 4 * (2 * width + 2 * 8)
        each = {
            "T": 4 * width * pairs(lengths, 1000),
            "W": 4 * width * pairs(lengths, 5),
            "m": state * sum(lengths),
            "M": state * sum(lengths),
            "C": 2 * 4 * width * sum(lengths),
        }[block]
        mixing += each * (1 if level == stages else 2)
    assert model.network.training_flops(output.levels) == 3 * (forward + mixing)


@pytest.mark.parametrize("keys", [{"copy_orders": [2]}, {"recipe": "paper"}])
def test_each_part_has_the_flops_and_the_weights_of_its_modules(keys, monkeypatch):
    monkeypatch.setattr(attention, "attend", lambda q, k, v, *_: q + k + v)
    model = random_model(**arm_keys("T", 2, **keys))
    with FlopCounterMode(display=False) as counter:
        levels = model.network(pack(model.tokenizer.encode([prose(1).encode()[:80], b"short one"]))).levels
    paths = {
        "embedding and tables": ["embedding"],
        "copying": ["copier"],
        "encoder": ["stage.encoder"],
        "router": ["stage.chunker"],
        "stage 2 encoder": ["stage.inner.encoder"],
        "stage 2 router": ["stage.inner.chunker"],
        "main network": ["stage.inner.inner"],
        "stage 2 decoder": ["stage.inner.decoder"],
        "projections": [
            f"{stage}.{name}" for stage in ("stage", "stage.inner") for name in ("widen", "narrow", "skip")
        ],
        "decoder": ["stage.decoder"],
        "head": ["head"],
    }
    mixing = [4 * width * pairs(lengths, 1000) for lengths, width in zip(levels, model.arm.width, strict=True)]
    unseen = {"encoder": mixing[0], "decoder": mixing[0], "stage 2 encoder": mixing[1], "stage 2 decoder": mixing[1]}
    unseen |= {"main network": mixing[2], "copying": 2 * 16 * 89 * bool(model.network.copier)}
    counted, weights = counter.get_flop_counts(), dict(model.network.named_parameters())
    flops, parameters = model.network.flops_by_part(levels), model.network.parameters_by_part()
    for part, own in paths.items():
        seen = sum(sum(counted.get(f"Network.{path}", {}).values()) for path in own)
        assert flops[part] == 3 * (seen + unseen.get(part, 0)), part
        inside = tuple(f"{path}." for path in own)
        assert parameters[part] == sum(weight.numel() for name, weight in weights.items() if name.startswith(inside))
    assert flops.total() == 3 * (counter.get_total_flops() + sum(unseen.values()))
    assert model.sizes().parameters == sum(weight.numel() for weight in weights.values())


def test_the_head_of_a_token_model_is_counted_and_its_embeddings_are_not():
    bytes_, tokens = (random_model(**arm_keys("T", 0, **keys)).network for keys in ({}, {"tokenizer": {}}))
    levels = [torch.tensor([10, 3]).numpy()]
    assert tokens.training_flops(levels) - bytes_.training_flops(levels) == 3 * 2 * 16 * (320 - 256) * 13
