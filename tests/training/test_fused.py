"""A CPU's `kernels` path, which takes a pass in one C++ call, against the model's own PyTorch code."""

import copy
import itertools
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hchunk.config import TrainingConfig
from hchunk.data.corpus.token_ids import Encoded
from hchunk.model.fused import FusedNetwork, not_covered
from hchunk.model.sequences import pack
from hchunk.tokenizers import Characters
from hchunk.training.micro_batches import MicroBatch
from hchunk.training.trainer import NotFinite, Trainer
from hchunk.training.world import World
from tests.helpers import AWKWARD, CONTROLLED, HANZI, OUTPUTS, REFERENCE, arm_keys, prose, random_model
from tests.kernels.cases import needs_cpp
from tests.training.trainers import batches, trainer

pytestmark = needs_cpp

DEFAULT = arm_keys("C", 1, recipe="lean-lookup")
ARMS = {
    "output table and groups": arm_keys("C", 1, **OUTPUTS),
    "tokens in groups": arm_keys("T", 0, tokenizer={}, **OUTPUTS),
    "output table alone": arm_keys("C", 0, output_rows=40, output_orders=[1]),
    "tokens": arm_keys("T", 0, tokenizer={}, recipe="lean-lookup", width=[40]),
    "default": DEFAULT,
    "controlled in two stages": CONTROLLED,
    "ratio loss in three stages": arm_keys("W", 3),
    "max": arm_keys("T", 1, pooling="max"),
    "mean": arm_keys("w", 2, pooling="mean"),
    "space": arm_keys("C", 2, "space"),
    "stride": arm_keys("t", 1, "stride", recipe="lean-lookup"),
    "paper": arm_keys("T", 2, recipe="paper"),
    "no table": arm_keys("C", 1, recipe="plain"),
}


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def windows_of(model, texts):
    return list(map(Encoded, map(len, texts), model.tokenizer.encode(texts)))


def assert_same_steps(ours, plain, steps):
    """The steps leave the weights alone, but move the chunkers' thresholds."""
    for windows in steps:
        a, b = ours.step(windows, 0), plain.step(windows, 0)
        assert (a.bits, a.flops, a.positions) == (pytest.approx(b.bits, rel=1e-5), b.flops, b.positions)
        assert a.auxiliary == pytest.approx(b.auxiliary, rel=1e-3)
        for (name, x), y in zip(ours.objective.named_parameters(), plain.objective.parameters(), strict=True):
            assert (x.grad - y.grad).norm() <= 2e-3 * y.grad.norm() + 1e-7, name
        assert_close(dict(ours.objective.named_buffers()), dict(plain.objective.named_buffers()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("arm", ARMS)
def test_every_kind_of_arm_gives_the_references_losses_gradients_and_thresholds(arm):
    ours, plain = trainer(ARMS[arm], path="kernels"), trainer(ARMS[arm])
    assert ours.fused
    awkward = windows_of(plain.model, [text[:96] for text in AWKWARD.values()])
    assert_same_steps(ours, plain, [*itertools.islice(batches(plain.model), 2), awkward])
    assert all(weight.grad.any() for weight in plain.objective.parameters())


def test_an_h_net_that_reads_characters_gives_the_references_step():
    arm = DEFAULT | OUTPUTS | {"alphabet": Characters(HANZI)}
    ours, plain = trainer(arm, path="kernels"), trainer(arm)
    texts = ["".join(random.Random(seed).choices(HANZI + "ab é龘" * 9, k=30)).encode() for seed in range(4)]
    assert_same_steps(ours, plain, [windows_of(plain.model, texts)] * 2)


@pytest.mark.parametrize("seed", range(12))
def test_any_shapes_lengths_and_threads_give_the_references_step(seed, threads):
    draw = random.Random(seed)
    stacks = ["".join(f"{letter}1" for letter in draw.sample("CTWtw", draw.randint(1, 2))) for _ in range(3)]
    widths = sorted(8 * draw.randint(1, 9) for _ in range(2))
    arm = {
        "recipe": draw.choice(["lean-lookup", "lookup", "hashed"]),
        "layout": [stacks[0], [stacks[1]], stacks[2]],
        "width": widths,
        "mlp_width": [8 * draw.randint(1, 30) for _ in range(2)],
        "attention_window": draw.choice([1, 7, 24, 50]),
        "rotary_share": draw.choice([0, 0.25, 1]),
        "ngram_slices": draw.randint(1, 7),
        "ngram_rows": draw.choice([1, 13, 3000]),
        "chunker": {
            "pooling": draw.choice(["select", "mean", "max"]),
            "max_length": draw.choice([None, 8]),
            "bytes_per_chunk": 3,
        },
        "context": 300,
        "output_rows": draw.choice([0, 1, 50, 2000]),
        "output_orders": draw.sample(range(1, 6), draw.randint(1, 3)),
        "output_slots": draw.choice([1, 7, 32]),
        "frequent_units": draw.choice([None, 0, 9, 64, 248]),
    }
    training = {"activation_checkpointing": draw.random() < 0.5, "micro_batch": draw.choice([1, 8])}
    ours, plain = trainer(arm, path="kernels", training=training), trainer(arm)
    sizes = [draw.choice([1, 2, 63, 64, 65, draw.randint(1, 300)]) for _ in range(draw.randint(1, 6))]
    threads(draw.randint(1, 4))
    assert_same_steps(ours, plain, [windows_of(plain.model, [prose(size).encode()[:size] for size in sizes])])


@pytest.mark.parametrize("training", [{"weight_decay": 0.5}, {"optimizer": "adamw", "weight_decay": 0.5}], ids=str)
def test_the_optimisers_move_the_weights_as_the_references_do_and_share_their_state(training):
    """Both get the same gradients. The last step is each one's from the other's state."""
    arm = DEFAULT | {"width": [16, 56], "mlp_width": [8, 104]}
    ours, plain = trainer(arm, path="kernels", training=training), trainer(arm, training=training)
    before = [weight.detach().clone() for weight in plain.objective.parameters()]
    for step in range(4):
        if step == 3:
            states = [[copy.deepcopy(one.state_dict()) for one in subject.optimizers] for subject in (plain, ours)]
            for one, state in zip([*ours.optimizers, *plain.optimizers], itertools.chain(*states), strict=True):
                one.load_state_dict(state)
        ours.gradients.buffer.copy_(plain.gradients.buffer.normal_())
        assert float(ours.gradients.norm()) == pytest.approx(float(plain.gradients.buffer.double().norm()), rel=1e-6)
        for subject in ours, plain:
            subject.updates(torch.tensor([0.7, 0.3]))
    for start, x, y in zip(before, ours.objective.parameters(), plain.objective.parameters(), strict=True):
        assert (x - y).norm() < 1e-3 * (y - start).norm()


def test_the_same_threads_give_the_same_bits_however_the_tasks_fall(threads):
    def weights(_):
        torch.set_num_threads(3)
        subject = subjects.pop()
        for windows in itertools.islice(batches(subject.model, 12, 80), 6):
            subject.step(windows, 0.5)
        return torch.cat([weight.detach().flatten() for weight in subject.objective.parameters()])

    subjects = [trainer(DEFAULT, path="kernels") for _ in range(4)]
    with ThreadPoolExecutor(3) as pool:  # Only one caller at a time gets the helpers, and the others work alone.
        found = [weights(0), *pool.map(weights, range(3))]
    assert all(other.equal(found[0]) for other in found[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_forked_process_can_use_the_threads(threads):
    subject = trainer(DEFAULT, path="kernels")
    rows = MicroBatch([window.ids for window in next(batches(subject.model, 12, 80))]).rows
    threads(3)
    nats = subject.fused.network.score(*rows).nats.numpy()
    if not (child := os.fork()):
        same = np.array_equal(subject.fused.network.score(*rows).nats.numpy(), nats)
        os._exit(int(not (same and len(os.listdir("/proc/self/task")) == 3)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("arm", ["tokens", "default", "max", "controlled in two stages"])
def test_neither_later_units_nor_other_windows_change_a_bit_of_a_score(arm):
    model = random_model(**ARMS[arm])
    fused, (first, second) = (
        FusedNetwork(model.network),
        model.tokenizer.encode([prose(n).encode()[:96] for n in (1, 2)]),
    )
    cut = len(first) // 2
    alone = fused.score(*MicroBatch([first]).rows).nats
    changed = fused.score(*MicroBatch([second, np.append(first[:cut], second[:7]), second]).rows).nats[len(second) :]
    assert changed[:cut].equal(alone[:cut])
    assert not changed[cut : cut + 7].equal(alone[cut : cut + 7])


def test_an_empty_batch_and_a_frozen_weight_get_no_gradient():
    model = random_model(**DEFAULT)
    frozen = model.network.stage.skip.weight.requires_grad_(False)
    subject = Trainer(
        model, TrainingConfig(), World(torch.device("cpu")), REFERENCE.model_copy(update={"path": "kernels"})
    )
    subject._run_micro_batch(MicroBatch([]), None)
    assert not subject.gradients.buffer.any()
    before = frozen.clone()
    subject.step(next(batches(model)), 1)
    assert (subject.gradients.buffer.any(), frozen.grad, frozen.equal(before)) == (True, None, True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_stops_the_step_wherever_it_is(value):
    subject = trainer(arm_keys("T", 1, recipe="lean-lookup"), path="kernels")
    windows = next(batches(subject.model))
    for weight in subject.objective.parameters():
        before = weight.detach().clone()
        weight.data.fill_(value)
        with pytest.raises(NotFinite):
            subject.step(windows, 1)
        weight.data.copy_(before)


@pytest.mark.parametrize(
    ("arm", "part"),
    [
        (arm_keys("m", 1), "Mamba"),
        (arm_keys("C", 1, "entropy"), "Entropy"),
        (arm_keys("C", 0, mlp_width=[12]), "a width of 12"),
        (arm_keys("C", 0, width=[264]), "a width above 256"),
    ],
)
def test_what_the_kernels_lack_is_named(arm, part):
    assert part in not_covered(random_model(**arm).network)


def test_a_fixed_rule_is_applied_on_one_thread_and_the_others_come_back(monkeypatch):
    network, seen = random_model(**arm_keys("C", 1, "stride")).network, []
    apply = network.expected_chunks
    monkeypatch.setattr(network, "expected_chunks", lambda level: seen.append(torch.get_num_threads()) or apply(level))
    torch.set_num_threads(2)
    try:
        FusedNetwork(network).route(pack([np.arange(20)]))
        assert (seen, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(1)
