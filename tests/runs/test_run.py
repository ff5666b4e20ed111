import json
import math
import os
from collections import Counter, defaultdict

import pytest
import yaml

import hchunk
from hchunk.model.sequences import pack
from hchunk.training.trainer import Trainer
from tests.helpers import metrics_of, prose, write_jsonl

pytestmark = pytest.mark.usefixtures("no_plots")


def results_of(run):
    return json.loads((run / "results.json").read_text())


def test_a_run_holds_what_the_contract_lists(run):
    assert sorted(entry.name for entry in run.iterdir()) == [
        "bpe",
        "bpe.before-decay.safetensors",
        "bpe.paths.json",
        "commands.jsonl",
        "config.yaml",
        "hnet",
        "hnet.before-decay.safetensors",
        "hnet.history.jsonl",
        "hnet.paths.json",
        "report.html",
        "results.json",
    ]
    results = results_of(run)
    assert (results["format_version"], json.loads((run / "hnet/config.json").read_text())["format_version"]) == (1, 13)
    assert {"comparisons", "warnings", "corpus", "versions", "hardware"} < set(results)
    assert results["hardware"].items() >= {"device_type": "cpu", "path": "kernels", "precision": "float32"}.items()
    for arm in results["arms"].values():
        assert {"bytes_per_unit", "bytes_trained", "epochs", "seconds", "parameters", "vocab_size"} < set(arm)
        assert arm["flops"] == pytest.approx(1e10, rel=0.002)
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
    overrides += ["recipe=hashed", "arms.hnet.ngram_rows=2048"]  # This recipe has no controller to hold the rate.
    results = hchunk.train(config, overrides, out=tmp_path / "run")
    assert results["arms"]["hnet"]["bytes_per_unit"] == pytest.approx(target, rel=0.05)
    assert results["warnings"] == []


def test_eval_repeats_the_runs_numbers(run):
    again, results = hchunk.evaluate(run, device="cpu"), results_of(run)
    assert again["comparisons"] == results["comparisons"]
    assert all(arm.items() <= results["arms"][name].items() for name, arm in again["arms"].items())


def test_the_saved_config_is_resolved_and_reads_back(run):
    planned, trained = hchunk.plan(run / "config.yaml", timed=False).arms["hnet"], results_of(run)["arms"]["hnet"]
    saved = yaml.safe_load((run / "config.yaml").read_text())["arms"]["hnet"]
    assert (planned.layout, planned.parameters) == (trained["layout"], trained["parameters"])
    assert saved["chunker"]["bytes_per_chunk"] == trained["target_bytes_per_unit"]
    assert ("*" in str(saved["layout"]), type(saved["ngram_rows"])) == (False, int)


def test_arms_read_the_same_windows_and_are_charged_for_the_positions_that_they_had(config, tmp_path, monkeypatch):
    seen, charged, step = defaultdict(list), Counter(), Trainer.step

    def spy(trainer, windows, *others):
        name, network = "bpe" if trainer.model.arm.tokenizer else "hnet", trainer.model.network
        seen[name] += [trainer.model.tokenizer.decode(window.ids) for window in windows]
        charged[name] += network.training_flops(network(pack([window.ids for window in windows])).levels)
        return step(trainer, windows, *others)

    monkeypatch.setattr(Trainer, "step", spy)
    arms = hchunk.train(config, ["arms.hnet.training.batch_size=3", "flops=1e9"], out=tmp_path / "run")["arms"]
    common = min(map(len, seen.values()))
    assert common > 100
    assert seen["bpe"][:common] == seen["hnet"][:common]
    for name, arm in arms.items():
        assert (arm["flops"], arm["bytes_trained"]) == (charged[name], sum(map(len, seen[name])))
        rows = metrics_of(tmp_path / "run" / name)
        assert [row["step"] for row in rows] == list(range(1, arm["steps"] + 1))
        assert sum("validation_bits_per_byte" in row for row in rows) == 3


def test_the_test_split_gives_the_verdict_and_touches_nothing_else(config, tmp_path):
    test = write_jsonl(tmp_path / "test.jsonl", ["zq " * 3000])
    results = hchunk.train(config, ["arms.hnet=null", "flops=3e8", f"data.test={test}"], out=tmp_path / "with")
    hchunk.train(config, ["arms.hnet=null", "flops=3e8"], out=tmp_path / "without")
    assert (results["split"], results["arms"]["bpe"]["bytes_scored"]) == ("test", 9000)
    for name in ("tokenizer.json", "model.safetensors"):
        assert (tmp_path / "with/bpe" / name).read_bytes() == (tmp_path / "without/bpe" / name).read_bytes()


def test_the_tokenizer_never_sees_validation_text(config, tmp_path):
    validation = write_jsonl(tmp_path / "validation.jsonl", ["zq " * 9000])
    hchunk.train(config, ["arms.hnet=null", "flops=1e8", f"data.validation={validation}"], out=tmp_path / "run")
    assert hchunk.load(tmp_path / "run/bpe").boundaries("zq") == [[0, 1]]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(["device=cpu"], marks=pytest.mark.slow),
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
    results = hchunk.train(config, [*overrides, "flops=2e9", *settings], out=tmp_path / "run")
    assert len(results["comparisons"]) == 15
    assert all(arm["bits_per_byte"] < 5 for arm in results["arms"].values())
    assert results["arms"]["bytes"]["bytes_per_unit"] == 1
    assert results["hardware"]["kernels"] == ("triton" if "device=cuda" in settings else "reference")


def test_a_run_on_a_folder_whose_name_is_not_utf8_is_scored_on_its_test_split(config, tmp_path):
    corpus = tmp_path / os.fsdecode(b"caf\xe9")
    corpus.mkdir()
    texts = {"train": [prose(seed, 60) for seed in range(40)], "test": [prose(seed, 30) for seed in range(90, 95)]}
    for split, own in texts.items():
        write_jsonl(corpus / os.fsdecode(b"\xff-%s.jsonl" % split.encode()), own)
    overrides, out = [f"data.train={corpus}", "flops=4e8", "curve.points=1"], tmp_path / os.fsdecode(b"\xfc")
    results = hchunk.train(config, overrides, out=out)
    assert (results.split, results.corpus.test.bytes) == ("test", len("".join(texts["test"])))
    assert results.corpus.train.bytes + results.corpus.validation.bytes == len("".join(texts["train"]))
    assert hchunk.train(out / "config.yaml", out=out) == hchunk.train(config, overrides, out=out) == results
    assert not any("left out" in warning for warning in hchunk.evaluate(out, split="validation").warnings)
    assert hchunk.evaluate(out).arms["hnet"].bits_per_byte == pytest.approx(results.arms["hnet"].bits_per_byte)
