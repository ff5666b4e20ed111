"""The rate controller, the cap on a chunk's length, and the entropy chunker."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import HchunkError, Model
from hchunk.config import Config
from hchunk.data.corpus.token_ids import Encoded
from hchunk.model.chunkers.control import Controller, capped
from hchunk.model.chunkers.router import entropy_increase
from hchunk.model.language_model import BYTES, LanguageModel
from hchunk.model.sequences import pack
from hchunk.training.optimizer import schedule
from hchunk.training.trainer import Trainer
from hchunk.training.world import World
from tests.helpers import REFERENCE, TINY_BPE, arm_keys, positions, prose, random_model


@given(st.lists(st.text("a é中🙂", min_size=1, max_size=12), min_size=1, max_size=3), st.integers(0, 99))
def test_guidance_by_character_compares_the_summed_entropies_of_whole_characters(windows, seed):
    targets = torch.tensor(list("".join(windows).encode()))
    entropy = torch.rand(len(targets), generator=torch.Generator().manual_seed(seed))
    expected, entropies = [], iter(entropy.tolist())
    for window in windows:
        before = -np.inf
        for size in (len(character.encode()) for character in window):
            total = sum(next(entropies) for _ in range(size))
            expected, before = [*expected, total - before, *[-30] * (size - 1)], total
    position = positions([len(window.encode()) for window in windows])
    found = entropy_increase(entropy, targets, position, "character")
    torch.testing.assert_close(found, torch.tensor(expected, dtype=torch.float32))


@given(st.lists(st.sampled_from([0.1, 0.5, 0.2, 0.7]), max_size=40), st.integers(2, 6))
def test_the_cap_agrees_with_counting(rest, longest):
    expected, length = [], 0
    for p in [0.9, *rest]:
        expected.append(1.0 if p <= 0.5 and length == longest else p)
        length = 1 if expected[-1] > 0.5 else length + 1
    assert capped(torch.tensor([0.9, *rest]), longest).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["learned", "space", "entropy"])
def test_no_chunk_of_a_long_run_outgrows_the_cap(kind):
    def longest(**keys):
        arm = arm_keys("C", 1, kind)
        model = random_model(**arm | {"chunker": arm["chunker"] | {"controller": True} | keys})
        if kind != "space":
            model.network.stage.chunker.controller.threshold.fill_(20)
        return np.diff([*Model(model, "float32").boundaries("a" * 90)[0], 90]).max()

    assert (longest(), longest(max_length=7)) == (90, 7)


def counts(controller, scores):
    return controller.statistics(scores, SimpleNamespace(continues=torch.ones(len(scores)))).numpy()


@pytest.mark.parametrize("spread", [0.01, 3])
def test_the_controller_follows_scores_that_drift(spread):
    controller, generator, shares = Controller(5), torch.Generator().manual_seed(0), []
    for step in range(300):
        scores = 2 + spread * (torch.randn(2000, generator=generator) + step / 50)
        shares.append((scores > controller.threshold).float().mean().item())
        controller.observe(2000, round(2000 * shares[-1]), counts(controller, scores), 1)
    np.testing.assert_allclose(np.reshape(shares, (10, -1)).mean(1)[1:], 1 / 5, rtol=0.02)


def test_a_rate_that_cannot_be_reached_does_not_wind_the_controller_up():
    controller, scores = Controller(5), torch.linspace(-1, 1, 100)
    for _ in range(200):  # Half the positions are forced starts.
        chunks = 100 + int((scores > controller.threshold).sum())
        controller.observe(200, chunks, counts(controller, scores), 1)
    assert controller.threshold.item() == pytest.approx(1, abs=0.05)


def runs(chance):
    return (prose(chance.random(), 9)[:44] + chance.choice("=0 ") * 20).encode()


def han(chance):
    return "".join(chr(0x4E00 + 97 * int(chance.paretovariate(0.6) % 200)) for _ in range(21)).encode()


def dna(chance):
    return "".join(chance.choices("ACGT", k=64)).encode()


@pytest.mark.parametrize(
    ("kind", "text", "steps"),
    [
        ("learned", runs, 200),
        pytest.param("learned", han, 200, marks=pytest.mark.slow),
        *(pytest.param(*case, 400, marks=pytest.mark.slow) for case in [("learned", dna), ("entropy", han)]),
    ],
)
def test_training_holds_the_rate_within_three_percent_after_its_first_tenth(kind, text, steps):
    chunker = {"kind": kind, "bytes_per_chunk": 4, "controller": True, "max_length": 12}
    arm = {"layout": ["C1", ["C1"], "C1"], "width": [16, 16], "mlp_width": [8, 8], "ngram_rows": 512}
    arm["recipe"] = "hashed"
    config = Config.model_validate({"data": {"train": "x"}, "flops": 1, "arms": {"a": arm | {"chunker": chunker}}})
    torch.manual_seed(0)
    trainer = Trainer(
        LanguageModel.build(config.arms["a"], TINY_BPE, 64, "cpu"),
        config.training,
        World(torch.device("cpu")),
        REFERENCE,
    )
    chance, counts = random.Random(0), []
    for step in range(steps):
        windows = [Encoded(len(ids), ids) for ids in BYTES.encode([text(chance) for _ in range(12)])]
        counts.append(trainer.step(windows, schedule((step + 0.5) / steps, config.training)).positions)
    tenths = np.reshape(counts, (10, -1, 2)).sum(1)[1:]
    np.testing.assert_allclose(tenths[:, 0] / tenths[:, 1], 4, rtol=0.03)


def test_the_entropy_chunker_starts_where_a_byte_model_is_unsure_and_pays_for_that_model():
    model, stride = (random_model(**arm_keys("C", 1, kind)) for kind in ("entropy", "stride"))
    chunker, plain = model.network.stage.chunker, random_model(layout=["C1"], width=8).network
    for ours, theirs in [("embedding",) * 2, ("stack", "stage.stack"), ("head",) * 2]:
        plain.get_submodule(theirs).load_state_dict(chunker.get_submodule(ours).state_dict())
    windows = BYTES.encode([prose(1).encode()[:60], b"two"])
    logits = plain(pack(windows)).logits
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    chunker.controller.threshold.fill_(entropy.sort()[0][30:32].mean().item())
    output = model.network(pack(windows))
    assert set(output.chunks[0].starts.tolist()) == {0, 60, *entropy.argsort()[31:].tolist()}

    # A window's last byte is not read, so nothing is learned from it.
    nats = -logits.log_softmax(-1)[range(63), np.concatenate(windows)]
    assert chunker.losses(output.chunks[0], entropy)["entropy_model"].sum().item() == pytest.approx(
        (nats.sum() - nats[[59, 62]].sum()).item()
    )
    paid = model.network.training_flops(output.levels) - stride.network.training_flops(output.levels)
    assert paid == plain.training_flops(output.levels[:1])
    output.logits.sum().backward()
    assert all(weight.grad is None for weight in chunker.parameters())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["chunker={bytes_per_chunk: 5, max_length: 4}"], "max_length: chunks of at most 4 positions cannot average 5"),
        (["chunker.entropy_model.width=8"], "needs chunker.kind=entropy"),
        (["chunker={kind: entropy, entropy_model: {layout: [T*]}}"], "one stack with real counts"),
        (["chunker.kind=entropy", "layout=[C1, [C1, [T1], C1], C1]", "width=[8, 8, 8]"], "makes one stage"),
    ],
)
def test_a_chunker_that_cannot_work_is_refused(config, overrides, message):
    with pytest.raises(HchunkError, match=message):
        hchunk.plan(config, [f"arms.hnet.{key}" for key in overrides])
