"""A finished run that has lost files, or whose corpus has moved."""

import json
import shutil

import pytest

import hchunk
from hchunk import HchunkError
from tests.helpers import STORED, prose, shake, snapshot, write_jsonl

pytestmark = pytest.mark.usefixtures("no_figures")

TEXTS = [prose(seed, 20) for seed in range(3)]
CONFIG = {
    "flops": 8e6,
    "context": 64,
    "device": "cpu",
    "curve": {"points": 1, "max_bytes": 200},
    "training": {"batch_size": 4},
    "arms": {
        "bpe": {"tokenizer": {"vocab_size": 270}, "layout": ["t1"], "width": [8], "ngrams": []},
        "hnet": {"layout": ["w1", ["w1"], "w1"], "width": [8, 8], "ngrams": [], "chunker": {"bytes_per_chunk": 2}},
    },
}


def write_corpus(folder):
    folder.mkdir()
    write_jsonl(folder / "train.jsonl", [prose(seed, 12) for seed in range(200)])
    write_jsonl(folder / "test.jsonl", [prose(seed, 8) for seed in range(900, 912)])
    return folder


def keys(corpus):
    return [f"data.train={corpus}/train.jsonl", f"data.test={{path: {corpus}/test.jsonl}}"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("damage") / "corpus")


@pytest.fixture(scope="module")
def whole(corpus, no_figures):
    hchunk.train(CONFIG, keys(corpus), out=corpus.parent / "whole")
    return corpus.parent / "whole"


@pytest.fixture
def out(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("damage", "names"),
    [
        (remove, ["results.json", "hnet/tokenizer.json"]),
        (remove, ["report.html", "bpe/README.md", "bpe/tokenizer.json", "hnet/tokenizer_config.json"]),
        (cut, ["results.json"]),
        (cut, ["report.html", "hnet/reference_tokenizer.json"]),
    ],
)
def test_train_rebuilds_what_follows_from_the_models(corpus, whole, out, damage, names, caplog):
    for name in names:
        damage(out / name)
    assert hchunk.train(CONFIG, keys(corpus), out=out) == json.loads((whole / "results.json").read_text())
    assert snapshot(out) == snapshot(whole)  # So nothing was trained: the seconds would differ.
    assert all(f"{out / name}: " in caplog.text for name in names)


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (remove, "hnet/model.safetensors"),
        (cut, "hnet/model.safetensors"),
        (remove, "bpe/config.json"),
        (cut, "bpe/config.json"),
        (remove, "config.yaml"),
    ],
)
def test_train_names_what_it_cannot_rebuild_and_changes_nothing(corpus, out, damage, name):
    damage(out / name)
    before = snapshot(out)
    with pytest.raises(HchunkError, match=f"^{out / name}: "):
        hchunk.train(CONFIG, keys(corpus), out=out)
    assert snapshot(out) == before


def test_an_arm_whose_folder_was_removed_is_trained_again_and_lost_records_are_named(corpus, whole, out, caplog):
    remove(out / "bpe")
    cut(out / "hnet/metrics.csv")
    remove(out / "hnet.history.jsonl")
    hchunk.train(CONFIG, keys(corpus), out=out)
    assert (out / "bpe/model.safetensors").read_bytes() == (whole / "bpe/model.safetensors").read_bytes()
    assert all(f"{out / name}: " in caplog.text for name in ("bpe", "hnet/metrics.csv", "hnet.history.jsonl"))


def test_lost_results_are_not_rebuilt_over_other_text_or_another_runs_model(corpus, out, tmp_path):
    remove(out / "results.json")
    other = write_corpus(tmp_path / "other")
    write_jsonl(other / "test.jsonl", TEXTS)
    with pytest.raises(HchunkError, match="differs in: corpus"):
        hchunk.train(CONFIG, keys(other), out=out)
    shutil.copytree(STORED / "format-7/hnet", out / "hnet", dirs_exist_ok=True)
    with pytest.raises(HchunkError, match="hnet: holds a model that is not of this run"):
        hchunk.train(CONFIG, keys(corpus), out=out)


def test_the_results_of_an_edited_model_stay_and_are_said_to_be_older(corpus, whole, out, caplog):
    shake(out / "bpe")
    with pytest.raises(HchunkError, match="hchunk accept"):
        hchunk.train(CONFIG, keys(corpus), out=out)
    hchunk.accept(out / "bpe")
    assert hchunk.train(CONFIG, keys(corpus), out=out) == json.loads((whole / "results.json").read_text())
    assert "its model.safetensors was edited" in caplog.text


@pytest.mark.parametrize("also", [[], ["results.json"], ["config.yaml"]])
def test_no_run_is_compared_without_an_arm_in_silence(out, also):
    for name in ["hnet/config.json", *also]:
        remove(out / name)
    for folder in (out, out.parent):
        with pytest.raises(HchunkError, match=f"^{out / 'hnet/config.json'}: is missing"):
            hchunk.evaluate(folder, TEXTS)
    remove(out / "hnet")
    assert hchunk.evaluate(out, TEXTS).warnings[0].endswith("whose models are missing: hnet.")
    assert not any("missing" in warning for warning in hchunk.evaluate(out / "bpe", TEXTS).warnings)


def test_an_arm_that_was_not_uploaded_is_missed(out, hub):
    remove(out / "hnet/config.json")
    hub.add("someone/run", out)
    assert hchunk.evaluate("someone/run", TEXTS).warnings[0].endswith("whose models are missing: hnet.")


def test_a_run_follows_its_corpus_when_it_gains_an_arm_and_when_it_is_finished(tmp_path, whole):
    first, out = write_corpus(tmp_path / "first"), tmp_path / "run"
    hchunk.train(CONFIG, [*keys(first), "arms.hnet=null"], out=out)
    expected = json.loads((whole / "results.json").read_text())["comparisons"]
    for name in ("second", "third"):
        first = first.rename(tmp_path / name)
        with pytest.raises(HchunkError, match="If the corpus has moved"):
            hchunk.evaluate(out)
        assert hchunk.train(CONFIG, keys(first), out=out).comparisons == expected
        assert hchunk.evaluate(out).comparisons == expected
    assert hchunk.train(out / "config.yaml", out=out).comparisons == expected


@pytest.mark.slow
def test_a_sweep_follows_its_corpus_rebuilds_its_runs_and_misses_a_lost_one(tmp_path, inline_workers, count_steps):
    first, out, alone = write_corpus(tmp_path / "first"), tmp_path / "out", "arms.hnet=null"
    ranking = hchunk.sweep(CONFIG, [*keys(first), alone, "seed=0,1,2"], out=out).ranking
    runs = sorted(out.glob("flops=*"))
    lost = {path: path.read_bytes() for path in (runs[0] / "results.json", runs[1] / "report.html")}
    for path in (*lost, out / "sweep.json", out / "report/report.json"):
        remove(path)
    taken = count_steps()
    again = [*keys(first.rename(tmp_path / "second")), alone, "seed=0,1"]
    result = hchunk.sweep(CONFIG, again, out=out)
    assert (result.ranking, bool(result.report), sorted(out.glob("flops=*"))) == (ranking, True, runs)
    assert {path: path.read_bytes() for path in lost} == lost
    assert not taken

    remove(runs[2] / "bpe/model.safetensors")
    with pytest.raises(HchunkError, match=r"seed=2/bpe/model\.safetensors: is missing"):
        hchunk.sweep(CONFIG, again, out=out)
    remove(runs[2])
    assert hchunk.evaluate(out).warnings[0].endswith(f"are left out: {runs[2].name}.")


def test_models_and_results_that_do_not_belong_together_are_noticed(corpus, out):
    expected = json.loads((out / "results.json").read_text())
    other = expected | {"arms": {name: arm | {"steps": 1} for name, arm in expected["arms"].items()}}
    for results in (other, {key: value for key, value in expected.items() if key != "comparisons"}):
        (out / "results.json").write_text(json.dumps(results))
        assert hchunk.train(CONFIG, keys(corpus), out=out).arms == expected["arms"]
    for old, new in (("bpe", "x"), ("hnet", "bpe"), ("x", "hnet")):
        (out / old).rename(out / new)
    assert "not the models that its results.json describes: bpe, hnet" in hchunk.evaluate(out).warnings[0]


@pytest.mark.slow
def test_a_ranking_knows_of_an_accepted_edit(corpus, tmp_path, inline_workers):
    grid = [*keys(corpus), "arms.hnet=null", "training.muon_lr=0.01,0.02"]
    (edited,), (kept,) = (row.models for row in hchunk.sweep(CONFIG, grid, out=tmp_path).ranking)
    shake(tmp_path / edited)
    hchunk.accept(tmp_path / edited)
    result = hchunk.sweep(CONFIG, grid, out=tmp_path)
    assert {row.models[0]: row.edited for row in result.ranking} == {edited: [edited], kept: None}
    assert "edited after training" in repr(result).partition("rank")[2]


def test_a_fine_tune_of_an_edited_model_claims_no_earlier_flops(corpus, out, tmp_path):
    shake(out / "bpe")
    hchunk.accept(out / "bpe")
    for name, known in [("bpe", False), ("hnet", True)]:
        tuning = [f"start_from={out / name}", *keys(corpus), "flops=8e6", "training.batch_size=4", "curve.points=1"]
        tuned = hchunk.train("finetune", tuning, out=tmp_path / name).arms["tuned"]
        assert (tuned.earlier_flops is not None) == known
