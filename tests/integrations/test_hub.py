import json
import shutil

import pytest

import hchunk
from hchunk import HchunkError
from tests.cli.test_cli import cli
from tests.integrations.conftest import STORED

TEXT = "some text to score"


def bits(source):
    return hchunk.load(source).score(TEXT).bits.tolist()


def test_a_hub_name_gives_the_model_and_nothing_else_is_fetched(hub, tmp_path):
    folder = shutil.copytree(STORED / "hnet", tmp_path / "upload")
    (folder / "modeling.py").write_text("raise SystemExit")
    (folder / "pytorch_model.bin").write_text("a pickle")
    hub.add("ann/model", folder)
    assert bits("ann/model") == bits(STORED / "hnet")
    assert sorted(hub.fetched) == ["config.json", "model.safetensors", "tokenizer.json"]

    (tmp_path / "a.txt").write_text(TEXT)
    assert cli("boundaries", "ann/model", "a.txt").stdout == cli("boundaries", folder, "a.txt").stdout != ""

    hub.down = True
    assert bits("ann/model") == bits(STORED / "hnet")


def test_a_revision_and_an_arm_can_be_named(hub):
    commit = hub.add("ann/model", STORED / "bpe", "v1")
    hub.add("ann/model", STORED / "hnet")
    hub.add("ann/run", STORED)
    assert bits("ann/model@v1") == bits(f"ann/model@{commit}") == bits(STORED / "bpe") != bits("ann/model")
    hub.fetched.clear()
    with pytest.raises(HchunkError, match=r"Name one of its models: ann/run:bpe, ann/run:hnet\."):
        hchunk.load("ann/run")
    assert bits("ann/run:hnet") == bits(STORED / "hnet")
    assert [file for file in hub.fetched if "safetensors" in file] == ["hnet/model.safetensors"]


@pytest.mark.parametrize("path", ["hnet", "runs/frist", "run/first/hnet", "./ann/model", "/ann/model", "ann b/c"])
def test_a_mistyped_path_never_waits_for_the_hub(hub, tmp_path, path):
    (tmp_path / "runs").mkdir()
    with pytest.raises(HchunkError, match=r"no such folder\.$"):
        hchunk.load(path)
    assert not hub.requests


def test_a_folder_wins_over_the_hub(hub, tmp_path):
    hub.add("ann/model", STORED / "bpe")
    shutil.copytree(STORED / "hnet", tmp_path / "ann/model")
    assert bits("ann/model") == bits(STORED / "hnet")
    assert not hub.requests


@pytest.mark.parametrize(("down", "cause"), [(False, "404"), (True, "no route")])
def test_a_name_that_is_nowhere_costs_one_request_with_a_time_limit(hub, down, cause):
    hub.down = down
    with pytest.raises(HchunkError, match=f"^first/hnet: no such folder, and the Hub did not give it .*{cause}"):
        hchunk.load("first/hnet")
    (request,) = hub.requests
    assert request.extensions["timeout"]["connect"] is not None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "ann/other: is a transformers model.*hchunk eval hf:ann/other"),
        ({"format_version": 99}, r"Upgrade hchunk\.$"),
        (None, "has no config.json"),
    ],
)
def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, config, message):
    (folder := tmp_path / "upload").mkdir()
    (folder / "model.safetensors").write_text("huge")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    hub.add("ann/other", folder)
    with pytest.raises(HchunkError, match=message):
        hchunk.load("ann/other")
    assert "model.safetensors" not in hub.fetched
    with pytest.raises(HchunkError, match="only `hchunk eval`"):
        hchunk.load("hf:ann/other")


def test_eval_takes_hub_names_and_never_reads_the_paths_in_them(hub, tmp_path, monkeypatch):
    hub.add("ann/run", STORED)
    hub.add("ann/model", STORED / "hnet")
    (tmp_path / "a.txt").write_text(TEXT)
    expected = hchunk.evaluate(STORED, "a.txt")["arms"]
    monkeypatch.setattr("hchunk.runs.stored_text.read_split", lambda *_: pytest.fail("Its paths were read."))
    found = json.loads(cli("eval", "ann/run", "ann/model", "--data", "a.txt", "--json").stdout)["arms"]
    assert found == {"ann/run:bpe": expected["bpe"], "ann/run:hnet": expected["hnet"], "ann/model": expected["hnet"]}
    assert "Give --words" in " ".join(hchunk.evaluate("ann/model", "a.txt", by="frequency")["warnings"])
    with pytest.raises(HchunkError, match=r"ann/model: has no held-out text .* --data"):
        hchunk.evaluate("ann/model")
