import json
import shutil
from random import Random

import numpy as np
import pytest
import yaml

import hchunk
from hchunk.evaluation import intervals
from hchunk.evaluation.labels import NOISES
from hchunk.evaluation.scoring import tally
from hchunk.model.storage.folder import ModelFolder
from tests.evaluation.helpers import forged
from tests.helpers import prose, write_jsonl

TEXTS = [prose(seed, 9)[:45] for seed in range(700, 740)]


@pytest.fixture(scope="module")
def seeds(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    for seed in range(3):
        forged(run, folder / "all" / f"s{seed}", seed)
    write_jsonl(folder / "text.jsonl", TEXTS)
    return folder / "all"


@pytest.fixture(scope="module")
def results(seeds):
    return hchunk.evaluate(seeds, seeds.parent / "text.jsonl", by="noise,kind")


def test_pools_come_after_the_models_whose_entries_stay(seeds, results):
    models = [f"s{seed}/{arm}" for seed in range(3) for arm in ("bpe", "hnet")]
    assert list(results["arms"]) == [*models, "bpe", "hnet"] == list(results["overlap"])
    assert results["overlap"]["hnet"] == results["overlap"]["s0/hnet"] is not None
    covers = [pair.covers.removeprefix("held-out sample and ") for pair in results.comparisons]
    assert covers == ["an allowance for seeds"] * 15 + ["seeds"]
    own = [results["arms"][name]["bits_per_byte"] for name in models[1::2]]
    pool = results["arms"]["hnet"]
    assert (pool["seeds"], pool["models"], pool["bytes_scored"]) == ([0, 1, 2], models[1::2], sum(map(len, TEXTS)))
    assert (pool["bits_per_byte"], pool["seed_deviation"]) == pytest.approx((np.mean(own), np.std(own, ddof=1)))
    (alone,) = hchunk.evaluate(seeds / "s0", seeds.parent / "text.jsonl")["comparisons"]
    assert [results["comparisons"][0][key] for key in ("low", "high")] == pytest.approx([alone["low"], alone["high"]])


def test_a_pool_is_known_again_in_json(results):
    again = type(results).parse(json.loads(json.dumps(results)))
    assert list(again.pools) == list(results.pools) == ["bpe", "hnet"]
    assert again.pools["hnet"].by.noise["typos"].rise == results["arms"]["hnet"]["by"]["noise"]["typos"]["rise"]


def test_the_pooled_intervals_are_those_of_a_plain_bootstrap_and_t(seeds, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 20_000)  # Both bootstraps then have far less noise than the tolerance.
    results = hchunk.evaluate(seeds, seeds.parent / "text.jsonl", by="noise")
    chance = Random(0)
    texts = {"clean": TEXTS, "noisy": [NOISES["typos"](text, chance)[0] for text in TEXTS]}
    models = [[ModelFolder(seeds / f"s{seed}" / arm).load("cpu") for seed in range(3)] for arm in ("hnet", "bpe")]
    drawn = np.vstack([np.arange(40), np.random.default_rng(1).integers(40, size=(20_000, 40))])
    gaps = {}
    for name, documents in texts.items():
        bits = np.array([[tally(model, map(str.encode, documents)).bits for model in arm] for arm in models])
        gaps[name] = (bits[0] - bits[1])[:, drawn].sum(-1) / np.array(list(map(len, documents)))[drawn].sum(-1)
    verdict = results["comparisons"][-1]
    for found, gap in ((verdict, gaps["clean"]), (verdict["by"]["noise"]["typos"], gaps["noisy"] - gaps["clean"])):
        half = np.hypot(2.023 * (40 / 39) ** 0.5 * gap.mean(0)[1:].std(), 4.303 * gap[:, 0].std(ddof=1) / 3**0.5)
        assert found["difference"] == pytest.approx(gap[:, 0].mean(), abs=1e-5)
        assert found["high"] - found["difference"] == pytest.approx(half, rel=0.05)
    rises = [results["arms"][arm]["by"]["noise"]["typos"]["rise"] for arm in ("hnet", "bpe")]
    assert rises[0] - rises[1] == pytest.approx(verdict["by"]["noise"]["typos"]["difference"])


def test_the_terminal_leads_with_the_pooled_verdict(seeds, cli):
    shown = cli("eval", seeds / "s0", seeds / "s2", "--data", seeds.parent / "text.jsonl").stdout
    pools = hchunk.evaluate([seeds / "s0", seeds / "s2"], seeds.parent / "text.jsonl").pools
    rows = [line.split() for line in shown.splitlines() if " tokens " in line or " chunks " in line]
    assert {row[0]: row[3] for row in rows[:2]} == {name: f"{pool.bits_per_byte:.4f}" for name, pool in pools.items()}


def test_a_run_is_known_by_its_folder_and_not_by_its_models_names(seeds, tmp_path):
    text = seeds.parent / "text.jsonl"
    namesake = shutil.copytree(seeds / "s2", tmp_path / "s0") / "hnet"
    found = hchunk.evaluate([seeds / "s0/bpe", namesake, seeds / "s1"], text)
    assert [(pair.a, pair.b) for pair in found.comparisons if pair.same_run] == [("s1/hnet", "s1/bpe")]


def scored(seeds, *others):
    found = hchunk.evaluate([seeds / "s0", seeds / "s1", *others], seeds.parent / "text.jsonl")
    return {name: arm["seeds"] for name, arm in found["arms"].items() if "seeds" in arm}, found


def test_a_copy_of_a_run_is_no_further_seed(seeds, tmp_path):
    pools, found = scored(seeds, shutil.copytree(seeds / "s1", tmp_path / "again"))
    assert pools == {"bpe": [0, 1], "hnet": [0, 1]}
    assert any("again/bpe has the settings and the seed of s1/bpe" in warning for warning in found.warnings)


def test_a_pool_has_the_head_start_of_its_models(seeds, tmp_path):
    for name in ("s0", "s1"):
        path = shutil.copytree(seeds / name, tmp_path / name) / "hnet/config.json"
        config = json.loads(path.read_text())
        config["arm"]["start_from"] = {"model": "earlier", "flops": 5000}
        path.write_text(json.dumps(config | {"checksums": ModelFolder(path.parent).checksums(config)}))
    arms = hchunk.evaluate(tmp_path, seeds.parent / "text.jsonl")["arms"]
    head_starts = {name: arm["earlier_flops"] for name, arm in arms.items() if "earlier_flops" in arm}
    assert head_starts == {"s0/hnet": 5000, "s1/hnet": 5000, "hnet": 5000}


def test_unequal_seeds_all_count(seeds):
    pools, found = scored(seeds, seeds / "s2/hnet")
    assert pools == {"bpe": [0, 1], "hnet": [0, 1, 2]}
    assert found["comparisons"][-1]["covers"] == "held-out sample and seeds"


def test_a_setting_that_only_the_runs_config_holds_keeps_runs_apart(run, seeds, tmp_path):
    slower = {"batch_size": 8, "muon_lr": 0.01}
    others = [forged(run, tmp_path / f"slow{seed}", seed, training=slower) / "bpe" for seed in (2, 3)]
    same = forged(run, tmp_path / "micro", 4, training={"batch_size": 8, "micro_batch": 2}, device="auto") / "bpe"
    pools, _ = scored(seeds, *others, same)
    assert pools == {"bpe training.muon_lr=0.02": [0, 1, 4], "hnet": [0, 1], "bpe training.muon_lr=0.01": [2, 3]}


def test_a_config_that_has_changed_is_read_again(seeds, tmp_path):
    models = [seeds / "s0/bpe", shutil.copytree(seeds / "s1", tmp_path / "s1") / "bpe"]
    assert list(hchunk.evaluate(models, TEXTS).pools) == ["bpe"]
    path = tmp_path / "s1/config.yaml"
    path.write_text(path.read_text().replace("batch_size: 8", "batch_size: 4"))
    assert not hchunk.evaluate(models, TEXTS).pools


def test_a_model_without_its_run_is_not_pooled(seeds, tmp_path):
    pools, found = scored(seeds, shutil.copytree(seeds / "s2/bpe", tmp_path / "loose/bpe"))
    assert pools == {"bpe": [0, 1], "hnet": [0, 1]}
    assert any(warning.startswith("Not pooled") and "loose/bpe" in warning for warning in found.warnings)


def test_the_validation_split_can_be_scored_where_there_is_a_test_split(run, seeds, tmp_path):
    data = yaml.safe_load((run / "config.yaml").read_text())["data"] | {"test": [str(seeds.parent / "text.jsonl")]}
    both = forged(run, tmp_path / "both", 0, shake=0, data=data)
    assert hchunk.evaluate(both, split="validation")["arms"] == hchunk.evaluate(run)["arms"]
    for arguments, message in (({"split": "test"}, "has no data.test"), ({"split": "train"}, "not one of")):
        with pytest.raises(hchunk.HchunkError, match=message):
            hchunk.evaluate(run, **arguments)
