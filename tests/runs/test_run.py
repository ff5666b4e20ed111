import json
import math
from collections import Counter, defaultdict

import pytest

import hchunk
from hchunk.config.resolve import resolve
from hchunk.model.sequences import pack
from hchunk.training.metrics import read_metrics
from hchunk.training.trainer import Trainer
from tests.helpers import prose, write_jsonl

pytestmark = pytest.mark.usefixtures("no_plots")


def results_of(run):
    return json.loads((run / "results.json").read_text())


def test_a_run_holds_what_the_contract_lists(run):
    assert sorted(entry.name for entry in run.iterdir()) == [
        "bpe",
        "bpe.paths.json",
        "config.yaml",
        "hnet",
        "hnet.history.jsonl",
        "hnet.paths.json",
        "report.html",
        "results.json",
    ]
    results = results_of(run)
    assert (results["format_version"], json.loads((run / "hnet/config.json").read_text())["format_version"]) == (1, 10)
    assert {"comparisons", "warnings", "corpus", "versions", "hardware"} < set(results)
    assert results["hardware"].items() >= {"device_type": "cpu", "path": "reference", "precision": "float32"}.items()
    for arm in results["arms"].values():
        assert {"bytes_per_unit", "bytes_trained", "epochs", "seconds", "parameters", "vocab_size"} < set(arm)
        assert arm["flops"] == pytest.approx(2.5e10, rel=0.002)
        assert arm["bytes_scored"] == results["corpus"]["validation"]["bytes"]
    (comparison,) = results["comparisons"]
    a, b = (results["arms"][comparison[side]]["bits_per_byte"] for side in "ab")
    assert comparison["low"] < comparison["difference"] == a - b < comparison["high"]


def test_both_arms_learn_and_neither_beats_the_sources_entropy(run):
    text = prose(777, 50_000)
    words = Counter(text.split())
    entropy = -sum(count * math.log2(count / 50_000) for count in words.values()) / len(text)
    for arm in results_of(run)["arms"].values():
        assert entropy < arm["bits_per_byte"] < 1.6 * entropy


@pytest.mark.slow
@pytest.mark.parametrize("target", [2, 5])
def test_a_firm_ratio_loss_holds_the_rate_that_is_asked_for(config, tmp_path, target):
    chunker = f"arms.hnet.chunker={{bytes_per_chunk: {target}, ratio_weight: 4}}"
    overrides = ["arms.bpe=null", "arms.hnet.layout=[C1, [T1], C1]", chunker, "flops=1.5e10"]
    results = hchunk.train(config, overrides, out=tmp_path / "run")
    assert results["arms"]["hnet"]["bytes_per_unit"] == pytest.approx(target, rel=0.05)
    assert results["warnings"] == []


def test_eval_repeats_the_runs_numbers(run):
    again, results = hchunk.evaluate(run, device="cpu"), results_of(run)
    assert again["comparisons"] == results["comparisons"]
    assert all(arm.items() <= results["arms"][name].items() for name, arm in again["arms"].items())


def test_the_saved_config_is_resolved_and_reads_back(run):
    arm = resolve(run / "config.yaml").arms["hnet"]
    assert str(arm.layout) == results_of(run)["arms"]["hnet"]["layout"]
    assert arm.chunker.bytes_per_chunk == results_of(run)["arms"]["hnet"]["target_bytes_per_unit"]


def test_arms_read_the_same_windows_and_are_charged_for_the_positions_that_they_had(config, tmp_path, monkeypatch):
    seen, charged, step = defaultdict(list), Counter(), Trainer.step

    def spy(trainer, windows, *others):
        name, network = "bpe" if trainer.model.arm.tokenizer else "hnet", trainer.model.network
        seen[name] += [trainer.model.tokenizer.decode(window.ids) for window in windows]
        charged[name] += network.training_flops(network(pack([window.ids for window in windows])).levels)
        return step(trainer, windows, *others)

    monkeypatch.setattr(Trainer, "step", spy)
    arms = hchunk.train(config, ["arms.hnet.training.batch_size=3"], out=tmp_path / "run")["arms"]
    common = min(map(len, seen.values()))
    assert common > 100
    assert seen["bpe"][:common] == seen["hnet"][:common]
    for name, arm in arms.items():
        assert (arm["flops"], arm["bytes_trained"]) == (charged[name], sum(map(len, seen[name])))
        rows = read_metrics(tmp_path / "run" / name)
        assert [row["step"] for row in rows] == list(range(1, arm["steps"] + 1))
        assert sum("validation_bits_per_byte" in row for row in rows) == 3


def test_the_test_split_gives_the_verdict_and_touches_nothing_else(config, tmp_path):
    test = write_jsonl(tmp_path / "test.jsonl", ["zq " * 3000])
    results = hchunk.train(config, ["arms.hnet=null", f"data.test={test}"], out=tmp_path / "with")
    hchunk.train(config, ["arms.hnet=null"], out=tmp_path / "without")
    assert (results["split"], results["arms"]["bpe"]["bytes_scored"]) == ("test", 9000)
    for name in ("tokenizer.json", "model.safetensors"):
        assert (tmp_path / "with/bpe" / name).read_bytes() == (tmp_path / "without/bpe" / name).read_bytes()


def test_the_tokenizer_never_sees_validation_text(config, tmp_path):
    validation = write_jsonl(tmp_path / "validation.jsonl", ["zq " * 9000])
    hchunk.train(config, ["arms.hnet=null", f"data.validation={validation}"], out=tmp_path / "run")
    assert hchunk.load(tmp_path / "run/bpe").boundaries("zq") == [[0, 1]]


@pytest.mark.parametrize(
    "settings",
    [
        ["device=cpu"],
        pytest.param(["device=cpu", "precision=bfloat16"], marks=pytest.mark.slow),
        pytest.param(["device=cuda"], marks=pytest.mark.gpu),
        pytest.param(["device=cuda", "compile=false", "precision=float32"], marks=pytest.mark.gpu),
    ],
    ids=" ".join,
)
def test_every_kind_of_arm_trains_on_a_corpus_of_one_file(config, tmp_path, settings):
    (tmp_path / "book.txt").write_text(prose(0, 8000))
    small = "ngram_rows: 64, state_size: 8, attention_window: 8"
    overrides = [
        f"data.train={tmp_path / 'book.txt'}",
        f"arms.bytes={{layout: [M1], width: 32, {small}}}",
        f"arms.paper={{layout: [m1, [W1m1, [T1], m1], m1], width: [16, 16, 24], recipe: paper, {small}}}",
        f"arms.stride={{layout: [C1, [T1], C1], width: [24, 16], chunker: {{kind: stride, pooling: mean}}, {small}}}",
        f"arms.space={{layout: [C1, [T1], C1], width: [16, 32], chunker: {{kind: space, pooling: max}}, {small}}}",
    ]
    results = hchunk.train(config, [*overrides, "flops=3e9", *settings], out=tmp_path / "run")
    assert len(results["comparisons"]) == 15
    assert all(arm["bits_per_byte"] < 5 for arm in results["arms"].values())
    assert results["arms"]["bytes"]["bytes_per_unit"] == 1
    assert results["hardware"]["kernels"] == ("triton" if "device=cuda" in settings else "reference")
