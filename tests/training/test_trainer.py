"""Every way of taking a step gives the plain way's result."""

import itertools

import numpy as np
import pytest
import torch
from torch.backends.cuda import cudnn_sdp_enabled

from hchunk import Model
from hchunk.kernels.attention import without_cudnn
from hchunk.model.blocks import attention
from hchunk.model.embedding import hashes
from hchunk.model.sequences import PADDING, Capacity, pack
from hchunk.training.objective import Objective
from hchunk.training.paths import regions
from tests.helpers import CONTROLLED, Dtypes, arm_keys, random_model
from tests.training.trainers import batches, trainer

ARMS = {
    "tokens": arm_keys("T", 0, tokenizer={}),
    "attention": arm_keys("T", 1, pooling="max"),
    "mamba": arm_keys("m", 2, recipe="paper"),
    "convolution": arm_keys("C", 2, pooling="mean"),
    "space": arm_keys("W", 1, "space"),
    "controlled": CONTROLLED,
    "default": arm_keys("C", 1, recipe="lean-lookup"),
    "entropy": arm_keys("C", 1, "entropy"),
}
MIXED = {"layout": ["C1", ["m1", ["T1"], "W1"], "C1"], "width": [16, 24, 24], "chunker": {"bytes_per_chunk": 4}}
SMALL = {"layout": ["C1", ["T1"], "C1"], "width": [16, 16], "chunker": {"bytes_per_chunk": 3}}


def assert_same_step(ours, plain):
    """Two steps that leave the weights alone, so that the second shows what the chunkers learned from the first."""
    for windows in itertools.islice(batches(plain.model), 2):
        a, b = ours.step(windows, 0), plain.step(windows, 0)
        assert (a.bits, a.flops, a.positions) == (pytest.approx(b.bits, rel=1e-5), b.flops, b.positions)
        for x, y in zip(ours.objective.parameters(), plain.objective.parameters(), strict=True):
            assert y.grad.any()
            torch.testing.assert_close(x.grad, y.grad, rtol=1e-3, atol=1e-3 * y.grad.abs().max().item())


@pytest.mark.parametrize("arm", ARMS)
def test_padding_to_a_capacity_changes_no_gradient_and_costs_no_flops(arm, fixed):
    roomy = fixed(ARMS[arm])
    roomy.buckets.recent = [[1.0] * roomy.buckets.stages]
    assert_same_step(roomy, trainer(ARMS[arm]))
    assert roomy.redone == 0


@pytest.mark.parametrize("arm", list(ARMS)[1:])
def test_a_step_that_overflows_is_redone_and_gives_the_same_gradients(arm, fixed):
    cramped = fixed(ARMS[arm], training={"micro_batch": 2})
    cramped.buckets.recent = [[0.01] * cramped.buckets.stages]
    assert_same_step(cramped, trainer(ARMS[arm]))
    assert cramped.redone >= 1


@pytest.mark.parametrize("training", [{"micro_batch": 1}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.parametrize("arm", ARMS)
def test_saving_memory_changes_no_gradient(arm, training):
    assert_same_step(trainer(ARMS[arm], training=training), trainer(ARMS[arm]))


def test_micro_batches_and_activation_checkpointing_hold_fewer_activations():
    def held(**training):
        subject, passes = trainer(ARMS["attention"], training=training), []
        subject.objective.register_forward_pre_hook(lambda *_: passes.append([]))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (passes[-1].append(x.numel()), x)[1], lambda x: x):
            subject.step(next(batches(subject.model, 8, 96)), 0)
        return max(map(sum, passes))

    assert max(held(micro_batch=2), held(activation_checkpointing=True)) < 0.5 * held()


def test_the_gradient_is_autograds_of_the_mean_loss_clipped():
    subject, model = trainer(ARMS["tokens"], training={"clip": 0.01}), random_model(**ARMS["tokens"])
    windows = next(batches(model))
    ids, table = [window.ids for window in windows], model.network.embedding
    subject.step(windows, 0)

    def embed(sequences):
        rows = hashes(sequences.ids, sequences.position, table.orders) % table.entries
        return table.units[sequences.ids + 1] + table.ngrams[rows].sum(0)

    table.forward = embed
    torch.nn.functional.cross_entropy(model.network(pack(ids)).logits, torch.tensor(np.concatenate(ids))).backward()
    assert torch.nn.utils.clip_grad_norm_(model.network.parameters(), 0.01) > 0.01
    for ours, theirs in zip(subject.objective.parameters(), model.network.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-8)


def curve(subject, steps, **keys):
    stream = itertools.islice(batches(subject.model, **keys), steps)
    outcomes = [subject.step(windows, 0.3 * (1 - step / steps)) for step, windows in enumerate(stream)]
    return np.array([outcome.bits / outcome.positions[0] for outcome in outcomes])


@pytest.mark.parametrize(
    "arm", [arm | {"recipe": "lean-lookup"} for arm in (ARMS["tokens"], MIXED)], ids=["tokens", "two stages"]
)
def test_replayed_graphs_give_exactly_what_running_them_gives(arm, taped):
    training = {"micro_batch": 2, "weight_decay": 0.1}
    replayed, direct = taped(arm, training=training), taped(arm, training=training)
    direct.passes.recorder = direct.updates.recorder = None
    assert curve(replayed, 10, count=4, shortest=90).tolist() == curve(direct, 10, count=4, shortest=90).tolist()
    assert sum(tape.replays for tape in replayed.passes.recorder.tapes) > 8
    assert [tape.replays for tape in replayed.updates.recorder.tapes] == [9]


def test_training_and_scoring_keep_attention_from_cudnn(monkeypatch):
    subject, allowed, attend = trainer(ARMS["tokens"]), [], attention.attend
    monkeypatch.setattr(attention, "attend", lambda *a: allowed.append(cudnn_sdp_enabled()) or attend(*a))
    subject.step(next(batches(subject.model)), 0)
    Model(subject.model, "float32").score(b"text")
    assert (allowed, cudnn_sdp_enabled()) == ([False, False], True)


def test_a_step_makes_no_float64_tensor():
    """Apple's GPUs have none."""
    subject = trainer(ARMS["controlled"])
    with Dtypes() as seen:
        subject.step(next(batches(subject.model)), 1)
    assert torch.float32 in seen.found
    assert torch.float64 not in seen.found


def assert_same_curve(fast, reference, tolerance):
    assert reference[-20:].mean() < 0.6 * reference[:20].mean()
    np.testing.assert_allclose(fast.reshape(-1, 20).mean(1), reference.reshape(-1, 20).mean(1), rtol=tolerance)


@pytest.mark.slow
def test_the_fast_paths_loss_curve_matches_the_reference_paths(taped):
    assert_same_curve(curve(taped(SMALL), 200, shortest=80), curve(trainer(SMALL), 200, shortest=80), 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("arm", [ARMS["tokens"], MIXED], ids=["tokens", "two stages"])
def test_on_a_gpu_the_fast_paths_loss_curve_matches_the_reference_paths(arm, monkeypatch):
    fast = trainer(arm, "cuda:0", path="graphs", precision="bfloat16")
    fast.buckets.recent = [[0.01] * fast.buckets.stages]
    ours = curve(fast, 300, count=32, shortest=80)
    assert fast.passes.captured
    assert fast.updates.captured
    assert fast.redone >= bool(fast.buckets.stages)
    monkeypatch.setenv("HCHUNK_KERNELS", "reference")
    assert_same_curve(ours, curve(trainer(arm, "cuda:0"), 300, count=32, shortest=80), 0.03)


@pytest.mark.parametrize(
    ("arm", "compiled"),
    [
        # The hashes, four kinds of block, a norm of each width, two regions of each stage, and the loss.
        (MIXED | {"layout": ["C2", ["m1", ["T3"], "W1"], "C1"], "chunker": CONTROLLED["chunker"]}, 12),
        pytest.param(ARMS["entropy"], 8, marks=pytest.mark.slow),
    ],
    ids=["learned", "entropy"],
)
def test_the_fast_path_reads_nothing_from_the_device_and_compiles_once_with_no_graph_break(arm, compiled, monkeypatch):
    """A tensor on the meta device has no values, so any attempt to read one raises."""
    pytest.importorskip("triton")
    monkeypatch.setenv("HCHUNK_KERNELS", "triton")
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_(f, backend=backend, fullgraph=True, dynamic=True))
    objective = Objective(random_model(**arm).network)
    # Autocast knows no meta device, so the attention's values are made bfloat16 by hand.
    attend = attention.attend
    monkeypatch.setattr(
        attention, "attend", lambda q, k, v, *rest: attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), *rest).float()
    )
    torch.compiler.reset()
    regions.checkpoint_activations(objective)
    regions.compile_regions(objective.to("meta"))
    counts = []
    for sizes in [(256, (24, 24), 32, 128), (992, (304, 88), 64, 512), (480, (96, 8), 32, 256)]:
        capacity = Capacity(*sizes)
        ids, targets = (torch.full((capacity.positions,), PADDING, device="meta") for _ in range(2))
        with regions.compiler_settings(1024), without_cudnn():
            objective(ids, targets, capacity)[0].backward()
        counts.append(len(graphs))
    assert counts == [compiled] * 3
    called = {str(node.target) for graph in graphs for part in graph.modules() for node in part.graph.nodes}
    kernels = ["hchunk.spread", *(["varlen", "hchunk.route"] if arm["chunker"].get("kind") != "entropy" else [])]
    assert all(any(name in target for target in called) for name in kernels)
