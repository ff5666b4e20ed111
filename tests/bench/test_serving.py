"""What `hchunk bench` says of trained models. No test depends on how long anything takes."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import hchunk
from hchunk import HchunkError
from hchunk.bench import generation, serving
from hchunk.cli.bench import is_config
from hchunk.model.sequences import pack
from hchunk.training import timing
from tests.helpers import STORED_RUN, arm_keys, prose, random_model

TEXT = prose(0, 60).encode()


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "MIN_CALLS", 1)
    monkeypatch.setattr(generation, "GENERATION_SECONDS", 0)
    monkeypatch.setattr(generation, "STEPS_A_ROUND", 2)
    monkeypatch.setattr(serving, "ROUNDS", 1)
    monkeypatch.setattr(serving, "PROMPT_SECONDS", 0)
    monkeypatch.setattr(serving, "SAMPLE_BYTES", 300)


@settings(max_examples=10)
@given(st.integers(1, 95))
def test_a_transformers_cache_is_its_keys_and_values(size):
    model = random_model(layout=["T2W1"], width=[16], ngrams=[], tokenizer={})
    positions = 1 + len(model.tokenizer.encode([TEXT[:size]])[0])
    with serving.generating(model, "float32"):
        found, _ = serving.state_bytes(model, TEXT[:size])
    # The window is 5, and 8 bytes count the positions.
    assert found == 2 * 16 * 4 * (2 * positions + min(positions, 5)) + 8


@pytest.mark.parametrize(("layout", "growth"), [("T2", 2 * 2 * 16 * 4), ("W1M1", 0)])
def test_the_growth_of_the_cache_leaves_out_fixed_states_and_the_hashes_for_copying(layout, growth, monkeypatch):
    monkeypatch.setattr(serving, "time_generation", lambda *_: {})
    plain, copying = (
        serving.measure(random_model(layout=[layout], width=[16], copy_orders=orders), [TEXT[:41]], "float32")
        for orders in ([], [2, 3])
    )
    assert plain.cache_bytes_per_kilobyte == copying.cache_bytes_per_kilobyte == 1000 * growth
    assert plain.cache_bytes == copying.cache_bytes > 41 * growth
    # Each of the 42 positions has two hashes and an id, and the last two ids are kept again.
    assert (plain.copying_bytes, copying.copying_bytes) == (0, 8 * (42 * 3 + 2))


@pytest.mark.parametrize(("precision", "number"), [("float32", 4), ("bfloat16", 2)])
def test_an_hnets_cache_grows_by_the_chunks_that_its_router_starts(precision, number):
    model = random_model(**arm_keys("C", 1) | {"layout": ["C1", ["T2"], "C1"]})
    with serving.generating(model, precision):
        caches = [serving.state_bytes(model, TEXT[:size])[0] for size in (10, 90)]
        chunks = [
            int((model.start_probabilities([model.tokenizer.encode([TEXT[:n]])[0]])[0] > 0.5).sum()) for n in (10, 90)
        ]
    assert 0 < chunks[1] - chunks[0] < 80
    assert caches[1] - caches[0] == (chunks[1] - chunks[0]) * 2 * 2 * 24 * number


def test_flops_are_those_that_torch_counts_for_the_prompts():
    model, prompts = random_model(**arm_keys("C", 1)), [TEXT[:90], TEXT[90:130]]
    with FlopCounterMode(display=False) as counter:
        output = model.network(pack(model.tokenizer.encode(prompts)))
    found, chunks = serving.measure(model, prompts, "float32"), output.levels[1].sum()
    assert found.bytes_per_unit == 130 / chunks
    # torch does not count the convolutions' four taps, which the reference computes with no matrix product.
    taps = 2 * 4 * (2 * 16 * 130 + 24 * chunks)
    assert 130 * found.forward_flops_per_byte == pytest.approx(counter.get_total_flops() + taps, rel=0.02)


def test_every_arm_generates_from_the_same_places(monkeypatch):
    fed = []
    monkeypatch.setattr(generation, "_decoding_seconds", lambda _, rows, cache: fed.append(rows) or 1)
    monkeypatch.setattr(generation, "STEPS_A_ROUND", 1)
    units = []
    for keys in ({}, {"tokenizer": {}}):
        model = random_model(**arm_keys("C", 0, **keys))
        generation.time_generation(model, [TEXT], 64, "float32")
        units.append([model.tokenizer.pieces[unit] for unit in np.ravel(fed[-1])])
    assert len(set(units[0])) > 5
    assert all(byte in token for byte, token in zip(*units, strict=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_times_each_arm_of_a_run_on_the_same_prompts(run, device, cli, monkeypatch):
    seen, measure = [], serving.measure
    monkeypatch.setattr(serving, "measure", lambda *given: seen.append(given[1]) or measure(*given))
    monkeypatch.setattr(serving, "timed", lambda call, _: (0.5, call()))
    done = cli("bench", run, "--device", device, "--json")
    assert done.exit_code == 0, done.output
    costs = serving.Serving.parse(json.loads(done.stdout))
    assert list(costs.arms) == ["bpe", "hnet"]
    assert seen[0] == seen[1]
    assert [arm.prompt_ms for arm in costs.arms.values()] == pytest.approx([500 / len(seen[0])] * 2)
    bpe, hnet = costs.arms.values()
    ratio = hnet.forward_flops_per_byte / bpe.forward_flops_per_byte
    assert repr(costs).startswith(f"Against bpe, hnet needs {ratio:.2f} times the FLOPs")


def test_one_slow_round_does_not_change_an_arms_time(monkeypatch):
    times, fixed = iter([1, 2, 90, 2, 1, 70]), serving.ServingFigures({"cpu_kernels": False})
    monkeypatch.setattr(serving, "ROUNDS", 3)
    monkeypatch.setattr(serving, "measure", lambda *_: fixed.replace(prompt_ms=next(times)))
    costs = hchunk.serving_costs(STORED_RUN, data=[b"to be"], device="cpu")
    assert [arm.prompt_ms for arm in costs.arms.values()] == [1, 2]


def test_a_model_outside_its_run_is_timed_on_the_given_text(tmp_path):
    model = shutil.copytree(STORED_RUN / "hnet", tmp_path / "flops=1")
    (tmp_path / "text.txt").write_text("to be or not")
    costs = hchunk.serving_costs([model], data=tmp_path / "text.txt", device="cpu")
    assert (list(costs.arms), costs.prompts, costs.prompt_bytes) == (["flops=1"], 1, 12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([STORED_RUN, "device=cpu"], "takes no KEY=VALUE"),
        (["quickstart", "--device", "cpu"], "are for trained models"),
        ([STORED_RUN, "--precision", "float16"], "precision"),
        ([STORED_RUN / "gone"], "no such folder"),
        (["configs/gone.yaml"], "no such config file"),
        (["hf:gpt2"], "only `hchunk eval`"),
        ([STORED_RUN.with_name("format-6-converted") / "official"], "Give --data"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message, cli):
    done = cli("bench", *arguments)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_a_preset_comes_before_a_folder_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("small", "mine"):
        (tmp_path / name).mkdir()
    assert [is_config(name) for name in ("small", "./small", "mine")] == [True, False, False]
    with pytest.raises(HchunkError, match="no such config file or preset"):
        hchunk.benchmark("smal")
