"""tests/stored holds a tiny run for each released format, with what it gave then. Never regenerate one."""

import json
import shutil

import pytest
import yaml

import hchunk
from hchunk.config.resolve import resolve
from tests.helpers import FORMATS, STORED, metrics_of, router_starts


@pytest.mark.parametrize("version", FORMATS)
def test_a_run_stored_by_an_earlier_release_gives_the_same_numbers(version, tmp_path):
    run = STORED / f"format-{version}"
    expected = json.loads((run / "expected.json").read_text())
    (tmp_path / "text").write_bytes(expected["text"].encode())
    scored = hchunk.evaluate(run, tmp_path / "text", device="cpu")["arms"]
    assert list(scored) == list(resolve(run / "config.yaml").arms) == list(expected["arms"])
    for name, arm in expected["arms"].items():
        assert scored[name]["bits_per_byte"] * scored[name]["bytes_scored"] == pytest.approx(arm["bits"], rel=1e-5)
        assert router_starts(hchunk.load(run / name, device="cpu"), expected["text"]) == arm["starts"]


@pytest.mark.usefixtures("no_plots")
def test_a_seeded_run_whose_config_names_every_key_gives_the_losses_of_the_previous_release(tmp_path):
    stored = STORED / "format-9-unfinished"
    hchunk.train(stored / "config.yaml", {"data.train": stored / "corpus.jsonl"}, out=tmp_path)
    for arm, steps in {"bpe": 27, "hnet": 12}.items():  # The stored run was stopped in its second arm.
        before, now = metrics_of(stored / arm), metrics_of(tmp_path / arm)[:steps]
        assert len(before) == steps
        for old, new in zip(before, now, strict=True):
            assert (new["flops"], new["bytes_trained"]) == (old["flops"], old["bytes_trained"])
            # Another CPU rounds differently.
            assert new | {"seconds": 0} == pytest.approx(old | {"seconds": 0}, rel=1e-4)


def test_a_converted_model_of_format_6_gives_the_same_numbers():
    folder = STORED / "format-6-converted"
    expected = json.loads((folder / "expected.json").read_text())
    model, arm = hchunk.load(folder / "official", device="cpu"), expected["arms"]["official"]
    assert model.score(expected["text"]).bits.sum() == pytest.approx(arm["bits"], rel=1e-5)
    assert router_starts(model, expected["text"]) == arm["starts"]


@pytest.mark.parametrize("name", ["ours", "for-transformers"])
def test_a_model_of_format_7_keeps_its_checksums_and_its_accepted_edit(name, tmp_path):
    stored = STORED / "format-7-edited"
    expected, folder = (
        json.loads((stored / "expected.json").read_text()),
        shutil.copytree(stored / name, tmp_path / name),
    )
    model = hchunk.load(hchunk.convert(folder, out=tmp_path / "copy"), device="cpu")
    assert model.score(expected["text"]).bits.sum() == pytest.approx(expected["bits"], rel=1e-5)
    shutil.copy(stored.with_name("format-7") / "hnet/model.safetensors", folder)
    with pytest.raises(hchunk.HchunkError, match="hchunk accept"):
        hchunk.convert(folder, out=tmp_path / "other")


def test_a_plug_in_whose_letter_is_now_a_built_in_block_is_never_scored_as_that_block(tmp_path):
    folder = shutil.copytree(STORED / "format-5/bpe", tmp_path / "bpe")
    config = json.loads((folder / "config.json").read_text())
    config["arm"]["layout"] = ["C1t1"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(hchunk.HchunkError, match='"t" in the layout was a plug-in'):
        hchunk.load(folder)


@pytest.mark.parametrize(("version", "table"), [(7, "hashed"), (10, "selected")])
def test_a_key_that_a_saved_config_lacks_has_the_default_of_its_time(version, table):
    tree = yaml.safe_load((STORED / f"format-{version}/config.yaml").read_text())
    del tree["arms"]["hnet"]["ngram_table"]
    assert resolve(tree).arms["hnet"].ngram_table == table


@pytest.mark.usefixtures("no_plots")
def test_a_stored_run_is_continued_from_its_kept_checkpoints(tmp_path, count_steps):
    stored, taken = STORED / "format-11", count_steps()
    keys = {"flops": 1.1 * resolve(stored / "config.yaml").flops, "data.train": f"{stored}-unfinished/corpus.jsonl"}
    arms = hchunk.train(shutil.copytree(stored, tmp_path / "first"), keys, out=tmp_path / "new").arms
    assert 0 < len(taken) < 0.75 * sum(arm.steps for arm in arms.values())
    for name, arm in json.loads((stored / "results.json").read_text())["arms"].items():
        assert arms[name].bits_per_byte == pytest.approx(arm["bits_per_byte"], rel=0.05)
