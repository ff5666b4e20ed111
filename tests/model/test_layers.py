import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hchunk import Model
from hchunk.model.blocks.attention import SlidingAttention
from hchunk.model.blocks.base import Shape
from hchunk.model.blocks.mamba import Mamba
from hchunk.model.copying import Copier
from hchunk.model.sequences import START, Chunks, Sequences, pack
from tests.helpers import arm_keys, positions, random_model


def sequences(*lengths):
    position = positions(lengths)
    return Sequences.of(torch.zeros_like(position), position == 0, max(lengths))


def randomised(layer):
    torch.manual_seed(0)
    torch.nn.init.normal_(layer.out.weight, std=0.2)
    return layer


def test_a_mamba_layer_agrees_with_stepping_through_it():
    layer, packed = randomised(Mamba(Shape(48, 1, 64, 4, 8))), sequences(70, 3, 66)
    x, rows = torch.randn(139, 48), []
    for row, position in zip(x, packed.position, strict=True):
        if position == 0:
            history, state = [], torch.zeros(3, 32, 8)
        history = [layer.inputs(row), *history][:4]
        u, b, c = F.silu(sum(tap * old for tap, old in zip(layer.convolution.taps, history, strict=False))).split(
            [96, 8, 8]
        )
        step = F.softplus(layer.step(row) + layer.step_bias)[:, None, None]
        state = (-step * layer.log_rate.exp()[:, None, None]).exp() * state + step * u.view(3, 32, 1) * b
        y = (state @ c + layer.direct[:, None] * u.view(3, 32)).flatten() * F.silu(layer.gate(row))
        rows.append(layer.out(y / (y.square().mean() + 1e-6).sqrt() * layer.norm.weight))
    assert_close(layer(x, packed), torch.stack(rows), rtol=1e-3, atol=1e-4)


def test_rotary_attention_sees_order_and_distance_but_not_absolute_position():
    layer = randomised(SlidingAttention(Shape(16, 2, 64, 4, 8)))
    x = torch.randn(30, 16)
    assert_close(layer(x, sequences(30))[-5:], layer(x[11:], sequences(19))[-5:])
    assert not torch.allclose(layer(x[[0, 1, 2]], sequences(3))[2], layer(x[[1, 0, 2]], sequences(3))[2], atol=1e-3)


def test_ngram_rows_follow_the_stored_hash():
    embedding = random_model(**arm_keys("T", 0, ngrams=[2, 3])).network.embedding
    ids = torch.tensor([-1, 104, 105, 255])
    for t, row in enumerate(embedding(Sequences.of(ids, ids == -1, 4))):
        expected, hashed = embedding.units[ids[t] + 1], 0
        for back in range(3):
            hashed = (hashed + (int(ids[t - back]) + 1 if back <= t else 0) + 1) * 1_540_483_477 % (2**31 - 1)
            expected = expected + (embedding.ngrams[hashed % 97] if back else 0)
        assert_close(row, expected)


def boundaries(text, stages, **chunker):
    return Model(random_model(**arm_keys("C", stages) | {"chunker": chunker}), "float32").boundaries(text, shift=0)


def test_space_starts_a_chunk_at_the_first_byte_after_a_word():
    assert boundaries("You would,  go 2x 中文", 2, kind="space") == [[0, 3, 9, 14, 17, 21], [0, 9, 17]]


def test_stride_holds_a_fractional_rate():
    # The start symbol is position 0, so byte i is position i + 1.
    assert boundaries("x" * 12, 1, kind="stride", bytes_per_chunk=2.5) == [[0, 2, 4, 7, 9]]
    assert boundaries("x" * 12, 2, kind="stride", bytes_per_chunk=4) == [[0, 1, 3, 5, 7, 9, 11], [0, 3, 7, 11]]


def learned(**keys):
    arm = arm_keys("C", 1) | {"chunker": {"bytes_per_chunk": 4, **keys}}
    return random_model(**arm).network.stage.chunker


@pytest.mark.parametrize(("starts", "direction"), [(1, -1), (2, 0), (6, 1)])
def test_the_ratio_loss_is_the_papers_and_pushes_towards_the_target(starts, direction):
    chunker = learned(ratio_weight=1, guidance=0)
    p = torch.tensor([0.9] * starts + [0.2] * (8 - starts), requires_grad=True)
    chunks, increase = Chunks.where(p, sequences(8)), torch.zeros(8)
    chunker.observe(8, int(chunks.count), chunker.statistics(chunks, increase).numpy())
    loss = sum(chunker.losses(chunks, increase).values()).sum() / 8
    f, g = starts / 8, p.mean().item()
    assert loss.item() == pytest.approx(4 / 3 * (3 * f * g + (1 - f) * (1 - g)))
    assert torch.autograd.grad(loss, p)[0].sign().tolist() == [direction] * 8


def test_guidance_raises_p_where_entropy_increases_most():
    chunker = learned(ratio_weight=0, guidance=1)
    p = torch.tensor([0.6] + [0.4] * 7, requires_grad=True)
    chunks, increase = Chunks.where(p, sequences(8)), torch.tensor([torch.inf, -1, 0.5, 0.1, 2, 0, -3, 0.4])
    chunker.observe(8, int(chunks.count), chunker.statistics(chunks, increase).numpy())
    loss = sum(chunker.losses(chunks, increase).values()).sum() / 8
    assert (torch.autograd.grad(loss, p)[0] < 0).nonzero().flatten().tolist() == [0, 4]
    assert loss.item() == pytest.approx(-(7 * math.log(0.6) + math.log(0.4)) / 8, abs=1e-3)


@pytest.mark.parametrize("spread", [1e-3, 0.1, 1.5])
def test_the_guidance_threshold_is_the_quantile_of_the_increases(spread):
    chunker = learned()
    increase = spread * torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    halves = [
        chunker.statistics(Chunks.where(torch.ones(10_000), sequences(10_000)), half) for half in increase.chunk(2)
    ]
    chunker.observe(20_000, 5000, sum(halves).numpy())
    assert chunker.threshold.item() == pytest.approx(increase.quantile(0.75).item(), rel=0.005)


def searched(read, orders):
    """The rank and the guess, after a start symbol and then `read`."""
    for rank, order in reversed(list(enumerate(orders, 1))):
        for end in range(len(read) - 1, order - 1, -1):
            if read[end - order : end] == read[-order:]:
                return rank, read[end]
    return 0, START


@pytest.mark.parametrize("seed", range(10))
def test_a_match_is_the_latest_occurrence_of_the_longest_ngram_in_its_own_window(seed):
    draw = random.Random(seed)
    orders = sorted(draw.sample(range(1, 9), draw.randint(1, 4)))
    windows = [draw.choices([0, 1, 70_000], k=draw.randint(1, 90)) for _ in range(3)] * 2
    ids = pack([np.array(window) for window in windows])
    match = Copier(8, orders).find(ids, Sequences.of(ids, ids == START, 99).position)
    expected = [searched(window[:at], orders) for window in windows for at in range(len(window))]
    assert list(zip(match.rank.tolist(), match.guess.tolist(), strict=True)) == expected


def test_trust_moves_the_logit_of_the_guess_and_no_other():
    network, ids = (
        random_model(**arm_keys("C", 1, copy_orders=[2])).network,
        pack([np.frombuffer(b"abcabd.", np.uint8)]),
    )
    with torch.no_grad():
        trusting = network(ids).logits
        network.copier.trust.zero_()
        assert (trusting - network(ids).logits).nonzero().tolist() == [[5, ord("c")]]
