"""A cached step against the full forward pass."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hchunk.evaluation.scoring import inference
from hchunk.model.blocks import BLOCKS
from hchunk.model.chunkers import CHUNKERS
from hchunk.model.decoding import DecodingState
from hchunk.model.sequences import pack
from tests.helpers import CONTROLLED, arm_keys, prose, random_model

ARMS = {
    **{f"{block}-{stages}": arm_keys(block, stages) for block in BLOCKS for stages in (0, 1, 2)},
    **{
        f"{chunker}-{how}": arm_keys("C", 1 if chunker == "entropy" else 2, chunker, how)
        for chunker in CHUNKERS
        for how in ("mean", "max")
    },
    "controlled": CONTROLLED,
    "capped entropy": arm_keys("C", 1)
    | {"chunker": {"kind": "entropy", "bytes_per_chunk": 2, "max_length": 2, "entropy_model": {"layout": ["m1W1"]}}},
    "three stages": arm_keys("C", 3),
    "paper": arm_keys("m", 2, recipe="paper"),
    "sizes by level, and no MLP": arm_keys("w", 1, attention_window=[3, 9], rotary_share=[0, 0.5]),
    "tokens": arm_keys("T", 0, tokenizer={}, ngrams=[2], heads=[2]),
    "lookup": arm_keys("C", 1, recipe="lookup"),
    "lookup, with an entropy model": arm_keys("C", 1, "entropy", recipe="lookup"),
    "lookup, with tokens": arm_keys("T", 0, tokenizer={}, recipe="lookup"),
    "a window wider than the cache's first slots": arm_keys("W", 0, attention_window=70),
}
MIXED = {"layout": ["m1C1", ["W1", ["T1M1"], "W1"], "T1"], "width": [16, 24, 32], "chunker": {"bytes_per_chunk": 4}}
# The rows have read this much when the steps begin: nothing, less than any filter looks back, and more than a span.
PROMPTS, STEPS = [0, 1, 2, 9, 58, 75], 20


def both_ways(model, precision="float32"):
    """The logits after the prompt and after each step, and the stages that start a chunk: cached, and in one pass."""
    network, device = model.network, model.device
    texts = model.tokenizer.encode([prose(seed).encode() for seed in range(len(PROMPTS))])
    rows = [ids[: size + STEPS] for ids, size in zip(texts, PROMPTS, strict=True)]
    with inference(model, precision):
        cache = DecodingState.empty(len(rows), device)
        first = network.prefill(pack([ids[:-STEPS] for ids in rows], read_last=True).to(device), cache)
        columns = torch.tensor(np.array([ids[-STEPS:] for ids in rows]), device=device).T
        logits, stages = zip(*(network.advance(ids, cache) for ids in columns), strict=True)
        whole = network(pack(rows, read_last=True).to(device))
    depth, kept = torch.zeros(len(whole.logits), dtype=torch.int64), torch.arange(len(whole.logits))
    for chunks in whole.chunks:
        depth[kept := kept[chunks.starts.cpu()]] += 1
    last = whole.sequences.offsets[1:, None].cpu() + torch.arange(-STEPS - 1, 0)
    cached = torch.stack([first, *logits], 1).cpu(), torch.stack(stages, 1).cpu()
    return cached, (whole.logits.float().cpu()[last], depth[last[:, 1:]])


@pytest.mark.parametrize("arm", ARMS)
def test_cached_logits_and_chunks_equal_the_full_forward_pass(arm):
    model = random_model(**ARMS[arm])
    cached, whole = both_ways(model)
    torch.testing.assert_close(cached, whole, rtol=1e-4, atol=2e-4)
    stages = cached[1]
    assert stages.unique().tolist() == list(range(model.arm.layout.stages + 1))
    assert not model.arm.layout.stages or (stages != stages[0]).any(), "the rows should chunk differently"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_steps_carry_on_from_a_prompt_that_the_triton_kernels_read(monkeypatch):
    pytest.importorskip("triton")
    network, ids = random_model(**arm_keys("m", 1, pooling="max")).network, np.arange(97, 107)
    with torch.inference_mode():
        expected, cache = network(pack([ids], read_last=True)).logits[-1], DecodingState.empty(1, torch.device("cpu"))
        monkeypatch.setenv("HCHUNK_KERNELS", "triton")
        network.prefill(pack([ids[:-2]], read_last=True), cache)
        *_, (logits, _) = (network.advance(unit[None], cache) for unit in torch.tensor(ids[-2:]))
    torch.testing.assert_close(logits[0], expected, rtol=1e-4, atol=2e-4)


@pytest.mark.gpu
def test_the_cache_is_right_on_a_gpu():
    model = random_model(**MIXED)
    model.network.cuda()
    torch.testing.assert_close(*both_ways(model), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bfloat16_a_cached_step_is_as_close_to_float32_as_the_forward_pass_is(device):
    # A fixed chunker, since rounding would flip a router's near-ties.
    model = random_model(**MIXED | {"chunker": {"kind": "space", "pooling": "mean"}})
    model.network.to(device)
    (cached, _), (whole, _) = both_ways(model, "bfloat16")
    _, (exact, _) = both_ways(model)
    assert 0 < (cached - exact).abs().mean() < 1.5 * (whole - exact).abs().mean()


def test_rows_can_be_started_anew_and_copied_without_touching_the_others():
    network, ids = random_model(**MIXED).network, np.frombuffer(prose(0).encode(), np.uint8).astype(np.int64)
    with torch.no_grad():
        cache = DecodingState.empty(2, torch.device("cpu"))
        network.prefill(pack([ids[:80], ids[5:35]], read_last=True), cache)
        network.prefill(pack([ids[40:42]], read_last=True), cache.part(torch.tensor([0])))
        copied = cache.copy([1, 0, 1])
        network.advance(torch.tensor([1, 2]), cache)
        logits, _ = network.advance(torch.tensor([97, 98, 99]), copied)
        rows = [np.append(ids[5:35], 97), np.append(ids[40:42], 98), np.append(ids[5:35], 99)]
        expected = torch.stack([network(pack([row], read_last=True)).logits[-1] for row in rows])
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=2e-4)


def cost_after(network, length):
    """The FLOPs of each of some steps, and the bytes in the cache."""
    cache, flops = DecodingState.empty(1, torch.device("cpu")), []
    with torch.no_grad():
        network.prefill(pack([np.arange(length) % 256], read_last=True), cache)
        for _ in range(8):
            with FlopCounterMode(display=False) as counter:
                network.advance(torch.tensor([97]), cache)
            flops.append(counter.get_total_flops())
    return flops, sum(tensor.nbytes for tensor in cache.tensors.values())


def test_a_byte_costs_the_same_at_any_depth_and_the_inner_stage_runs_only_at_a_start():
    keys = {"width": [16, 64], "chunker": {"kind": "stride", "bytes_per_chunk": 4, "pooling": "mean"}}
    network = random_model(4096, layout=["m1C1", ["M1W1"], "W1"], **keys).network
    flops, memory = cost_after(network, 40)
    assert cost_after(network, 4000) == (flops, memory)
    assert flops == [min(flops)] * 3 + [max(flops)] + [min(flops)] * 3 + [max(flops)]
    assert max(flops) > 3 * min(flops)
