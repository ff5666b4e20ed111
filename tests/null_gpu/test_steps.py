"""Real compiled steps in CUDA graphs, at full size and with no values."""

import gc
import random
import string
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from hchunk.data.corpus.token_ids import Encoded
from tests.helpers import plan_of, write_jsonl
from tests.null_gpu.device import H100, Counts, skip_reason
from tests.null_gpu.roofline import trace_step, trainer_and_batches
from tests.null_gpu.steps import made_up_counts

REASON = skip_reason(values=False)
pytestmark = pytest.mark.skipif(bool(REASON), reason=str(REASON))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Made-up text with enough words for a large vocabulary, in documents of many lengths."""
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 8))) for _ in range(20_000)]
    zipf = list(accumulate(1 / rank for rank in range(1, 1 + len(words))))
    texts = (" ".join(generator.choices(words, cum_weights=zipf, k=generator.randint(50, 4000))) for _ in range(250))
    return f"data.train={write_jsonl(tmp_path_factory.mktemp('corpus') / 'corpus.jsonl', texts)}"


@pytest.fixture(scope="module")
def arms(corpus):
    return plan_of("auto", corpus, "flops=1e17", "arms.bpe.width=512", "arms.hnet.width=[192, 512]").arms


@pytest.fixture(autouse=True)
def empty_card():
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def take_steps(trainer, batches, count=12):
    """Warm up, and take steps. Assert that none faults, breaks a graph or compiles, and that a replay waits once."""
    start, replayed = Counts.now(), []
    counters.clear()
    with made_up_counts(trainer):
        trainer.warm_up(next(batches))
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(count):
                before, warm = Counts.now(), len(trainer.passes.warm)
                trainer.step(next(batches), 0.5)
                if not before.since().captures and len(trainer.passes.warm) == warm:
                    replayed.append(before.since())
    assert not start.since().faults
    assert not counters["graph_break"]
    assert len(replayed) >= count // 2
    # The chunkers' first `observe` reads their state once.
    assert [step.waits for step in replayed[1:]] == [1] * len(replayed[1:])
    return replayed


def test_the_null_gpu_refuses_what_a_real_one_would():
    before, x = Counts.now(), torch.ones(2**16, 1, 8, dtype=torch.bfloat16, device=H100)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(10**11, device=H100)
    with pytest.raises(torch.AcceleratorError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        (x + 1).sum().item()
    offsets = torch.arange(len(x) + 1, dtype=torch.int32, device=H100)
    with pytest.raises(torch.AcceleratorError):
        torch.nn.attention.varlen.varlen_attn(x, x, x, offsets, offsets, 1, 1)
    assert before.since().faults >= 2


# The limits are a few percent above what the pinned versions give. A change that needs more has made steps slower.
@pytest.mark.parametrize(("name", "peak_gb", "moved_gb"), [("bpe", 12.2, 91), ("hnet", 19.4, 156)])
def test_an_arm_replays_its_steps_within_bounds_on_memory_and_bytes(name, peak_gb, moved_gb, arms):
    trainer, batches = trainer_and_batches(arms[name])
    assert max(step.launches for step in take_steps(trainer, batches)) < 40  # outside the graphs
    peak = torch.cuda.max_memory_allocated() / 1e9
    with made_up_counts(trainer):
        kernels, _ = trace_step(trainer, next(batches))
    moved = sum(kernel.bytes for kernel in kernels) / 1e9
    assert 0.8 * peak_gb < peak < peak_gb
    assert 0.8 * moved_gb < moved < moved_gb
    # Only the router's histograms may use atomic additions, and they add one number for each position.
    assert sum(kernel.bytes for kernel in kernels if kernel.kind == "atomic") < 100 * arms[name].batch_bytes


def test_the_next_batch_is_read_while_the_device_works(arms):
    trainer, batches = trainer_and_batches(arms["bpe"])
    windows, seen = next(batches), []
    take_steps(trainer, iter(lambda: windows, None), 4)
    with made_up_counts(trainer):
        before = Counts.now()
        trainer.step(windows, 0.5, None, lambda: seen.append(before.since()) or windows)
    assert [(counts.replays, counts.waits) for counts in seen] == [(1, 0)]


def test_a_card_that_is_too_small_gets_smaller_passes(arms):
    trainer, batches = trainer_and_batches(arms["hnet"])
    torch.cuda.set_per_process_memory_fraction(8e9 / torch.cuda.get_device_properties().total_memory)
    assert take_steps(trainer, batches)[-1].replays == 1 + 4  # the update, and the passes
    assert trainer.micro_batch == arms["hnet"].settings.batch_size / 4


@pytest.mark.parametrize(("size", "passes", "peak_gb"), [(100, 1, 19), (5, 3, 13.5)])
def test_short_documents_fit_in_memory_and_in_cudas_grid(size, passes, peak_gb, arms):
    trainer, _ = trainer_and_batches(arms["hnet"])
    windows = [Encoded(size, np.zeros(size, np.uint8))] * (arms["hnet"].batch_bytes // size)
    assert take_steps(trainer, iter(lambda: windows, None), 4)[-1].replays == 1 + passes
    assert torch.cuda.max_memory_allocated() / 1e9 < peak_gb


@pytest.mark.parametrize("name", ["hnet", pytest.param("bpe", marks=pytest.mark.slow)])
def test_a_grouped_head_and_an_output_table_replay_their_steps(name, corpus):
    arm = plan_of("auto", corpus, "flops=1e15").arms[name]
    assert arm.model.network.groups
    take_steps(*trainer_and_batches(arm))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ["small", "arms.hnet.layout=[m2, [T2], m1W1]"],
        ["small-2stage"],
        ["small", "arms.hnet.chunker={kind: entropy}"],
        ["small", "training.activation_checkpointing=true", "arms.hnet.chunker.pooling=max"],
    ],
    ids=["mamba-2", "two stages", "entropy", "recomputed"],
)
def test_other_kinds_of_arm_replay_their_steps(keys, corpus):
    *_, arm = plan_of(keys[0], corpus, *keys[1:]).arms.values()
    assert arm.model.arm.chunker
    take_steps(*trainer_and_batches(arm), 24)
