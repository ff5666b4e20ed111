"""The benchmark's bookkeeping. No test depends on how long anything takes."""

import json
from types import SimpleNamespace

import pytest
import torch

import hchunk
from hchunk import HchunkError
from hchunk.bench import generation, operations, steps
from hchunk.bench.benchmark import KERNEL_POSITIONS, Benchmark, _kernel_shape
from hchunk.bench.operations import CASES, Case, CaseShape
from hchunk.bench.steps import Dense
from hchunk.evaluation.scoring import tally
from hchunk.model.blocks.base import Shape
from hchunk.model.sequences import pack
from hchunk.report.views import bench_sections
from hchunk.training import timing
from hchunk.training.timing import model_at_target_rate
from hchunk.training.trainer import Trainer
from tests.helpers import TINY_BPE, arm_keys, plan_of, random_model

SMALL = [
    "data.max_bytes=20000",
    "arms.bpe.layout=[T1]",
    "arms.hnet.layout=[C1, [T1], W1]",
    "arms.hnet.chunker.bytes_per_chunk=4",
]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "MEDIAN_SECONDS", 0)
    monkeypatch.setattr(timing, "MIN_CALLS", 1)
    monkeypatch.setattr(steps, "ARM_SECONDS", 0)
    monkeypatch.setattr(steps, "DENSE_SECONDS", 0)
    monkeypatch.setattr(generation, "GENERATION_SECONDS", 0)
    monkeypatch.setattr(generation, "STEPS_A_ROUND", 4)


@pytest.mark.parametrize("keys", [["compile=false"], pytest.param(["device=cuda"], marks=pytest.mark.gpu)], ids=str)
def test_bench_reports_every_arm_and_kernel(config, keys, cli, monkeypatch):
    monkeypatch.setattr(timing, "MIN_CALLS", 10)  # One step has too few bytes to show the rate.
    done = cli("bench", str(config), *keys, *SMALL, "--json")
    assert done.exit_code == 0, done.output
    figures = json.loads(done.stdout)
    bpe, hnet = figures["arms"].values()
    assert hnet["bytes_per_unit"] == pytest.approx(4, rel=0.1)
    # The weights, their gradients and two moments of the n-gram table alone.
    assert hnet["peak_memory"] > 4 * 4 * 2048 * 16
    assert 0.2 < sum(hnet["profile"].values()) <= 1
    assert "speed_over_dense" in bpe
    assert list(figures["kernels"]) == list(CASES)
    assert all((kernel["kernel_ms"] is None) == ("compile=false" in keys) for kernel in figures["kernels"].values())
    arms, generated, kernels, *profiles = (table.rows for _, table in bench_sections(Benchmark.parse(figures)))
    assert [len(row) for row in generated if all(row)] == [3] * 4
    assert (arms[0], kernels[0][1:], len(profiles)) == (["", "bpe", "hnet"], list(CASES), 2)


@pytest.mark.slow
def test_an_arm_that_is_three_times_slower_for_a_flop_is_reported_so(config, monkeypatch):
    """The clock is a fake. It runs a second for every 3e9 FLOPs of the BPE arm, and every 1e9 of the H-Net."""
    clock, step = SimpleNamespace(now=0.0), Trainer.step

    def perf_counter():
        clock.now += 1e-12  # Nothing may take no time at all.
        return clock.now

    def slow_step(trainer, *arguments):
        outcome = step(trainer, *arguments)
        clock.now += outcome.flops / (1e9 if trainer.model.arm.chunker else 3e9)
        return outcome

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=perf_counter))
    monkeypatch.setattr(timing, "MIN_CALLS", 2)
    monkeypatch.setattr(Trainer, "step", slow_step)
    bpe, hnet = hchunk.benchmark(config, ["compile=false", *SMALL]).arms.values()
    assert (bpe.flops_per_second, hnet.flops_per_second) == pytest.approx((3e9, 1e9))
    assert (bpe.time_over_first, hnet.time_over_first) == pytest.approx((1, 3))
    planned = hchunk.plan(config, SMALL, timed=False).arms["hnet"]
    assert hnet.bytes_per_second == pytest.approx(1e9 / planned.flops_per_byte, rel=0.1)
    assert hnet.step_ms == pytest.approx(1000 * 8 * 64 * planned.flops_per_byte / 1e9, rel=0.2)  # 8 windows of 64 bytes


@pytest.mark.parametrize("key", ["controller=true", "kind=entropy"])
def test_an_untrained_arm_is_held_to_its_rate(config, key):
    plan = plan_of(config, *SMALL, f"arms.hnet.chunker.{key}")
    found = tally(model_at_target_rate(plan.arms["hnet"]), plan.corpus.train.sample(8000, seed=1))
    assert found.bytes_per_unit == pytest.approx(4, rel=0.1)


def test_generation_is_counted_in_bytes_for_a_token_arm_too(monkeypatch):
    model, word = random_model(64, **arm_keys("T", 0, tokenizer={})), max(TINY_BPE.pieces, key=len)

    def seconds(_, rows, cache):
        """A step takes one second at a window's start, and three at its end."""
        return rows.shape[1] * (1 if cache[model.network.stage].max() == 1 else 3)

    monkeypatch.setattr(generation, "_decoding_seconds", seconds)
    assert generation.time_generation(model, [word] * 9, 64, "float32") == {
        "generated_per_second_1": len(word) / 2,
        "generated_per_second_32": 32 * len(word) / 2,
        "generation_late_over_early_1": 3,
        "generation_late_over_early_32": 3,
    }


def test_a_batch_too_large_to_generate_costs_only_its_own_figures(monkeypatch, caplog):
    def rounds(model, ids, size, length):
        if size > 1:
            raise torch.OutOfMemoryError
        return [8, 1, 1]

    monkeypatch.setattr(generation, "_time_both_ends", rounds)
    figures = generation.time_generation(random_model(**arm_keys("C", 0)), [b"text"], 96, "float32")
    assert figures == {"generated_per_second_1": 8, "generation_late_over_early_1": 1}
    assert "batch 32" in caplog.text


@pytest.mark.parametrize("fault", [lambda x: x * torch.nan, lambda x: x.detach() + 1.01 * (x - x.detach())])
def test_a_kernel_with_a_wrong_result_or_gradient_is_not_timed(fault, monkeypatch):
    monkeypatch.setattr(operations, "uses_triton", lambda device: True)
    monkeypatch.setitem(CASES, "route", lambda _: Case(fault, torch.clone, (torch.rand(9, requires_grad=True),), 64))
    with pytest.raises(HchunkError, match=r"The route kernel is wrong .* HCHUNK_KERNELS=reference"):
        operations.time_operation("route", CaseShape(9, 9, 8, 8, 2, torch.float32, torch.device("cpu")), compiled=False)


def test_the_dense_transformer_computes_what_the_token_arm_computes():
    model = random_model(**arm_keys("T", 0, ngrams=[], heads=[2]))
    network, plain = model.network, Dense(Shape.of(model.arm, 0), 1, 256, 10)
    (block,), (twin,) = network.stage.stack.blocks, plain.blocks
    attention, mlp = block.layers
    for target, sources in [
        (plain.norm, [network.stage.stack.norm]),
        (plain.head, [network.head]),
        (twin.attention_norm, block.norms[:1]),
        (twin.mlp_norm, block.norms[1:]),
        (twin.qkv, [attention.query, attention.key, attention.value]),
        (twin.attention_out, [attention.out]),
        (twin.gate_and_up, [mlp.gate, mlp.up]),
        (twin.mlp_out, [mlp.out]),
    ]:
        target.weight.data = torch.cat([source.weight.data for source in sources])
    plain.embedding.weight.data = network.embedding.units.data.roll(-1, 0)  # The start symbol's row goes last.
    ids = torch.randint(256, (3, 10))
    ours = torch.nn.functional.cross_entropy(network(pack(ids.numpy())).logits, ids.flatten())
    torch.testing.assert_close(plain(torch.nn.functional.pad(ids, (1, 0), value=256)), ours)


def test_kernels_are_timed_on_part_of_a_large_batch(config):
    arm = plan_of(config, *SMALL, "training.batch_size=5000", "flops=1e12").arms["hnet"]
    assert _kernel_shape(arm, torch.device("cpu"), torch.float32).positions == KERNEL_POSITIONS
