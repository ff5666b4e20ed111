import json
import shutil

import pytest

import hchunk
from hchunk import HchunkError
from tests.helpers import STORED_RUN, prose


def test_against_tells_a_model_on_the_hub_from_another_makers_tokenizer(hub, tmp_path):
    (other := tmp_path / "upload").mkdir()
    shutil.copy(STORED_RUN / "hnet/tokenizer.json", other)
    (other / "config.json").write_text('{"model_type": "gpt2"}')
    for name, folder in {"ann/model": STORED_RUN / "hnet", "ann/run": STORED_RUN, "ann/other": other}.items():
        hub.add(name, folder)
    (tmp_path / "a.txt").write_text(prose(0, 50))
    against = ["ann/model", "ann/run:hnet", "ann/other@main", "bpe"]
    rows = hchunk.compare_boundaries(hchunk.load(STORED_RUN / "hnet"), "a.txt", against=against)["agreement"]
    model, arm, tokenizer, own = (row["exact"]["f1"] for row in rows)
    assert model == arm == 1 > tokenizer == own


def test_a_model_from_the_hub_never_has_its_corpus_paths_read(hub, tmp_path):
    hub.add("ann/model", STORED_RUN / "hnet")
    with pytest.raises(HchunkError, match="from the Hub comes without its training text"):
        hchunk.train_tokenizer(from_model="ann/model")
    (tmp_path / "a.txt").write_text(prose(0, 200))
    assert hchunk.train_tokenizer("a.txt", ["vocab_size=260"], from_model="ann/model").vocab_size == 260


def test_distilling_an_arm_on_the_hub_can_replace_an_earlier_file(hub, tmp_path):
    hub.add("ann/run", STORED_RUN)
    (tmp_path / "a.txt").write_text(prose(0, 200))
    (tmp_path / "out.json").write_text("earlier")
    hchunk.train_tokenizer("a.txt", ["vocab_size=260"], from_model="ann/run:hnet", out="out.json", overwrite=True)
    assert hchunk.load_tokenizer("out.json").vocab_size == 260


def test_an_export_never_looks_at_the_corpus_that_a_model_on_the_hub_names(hub, tmp_path):
    (out := tmp_path / "out.jsonl").write_text("earlier")
    folder = shutil.copytree(STORED_RUN / "hnet", tmp_path / "upload")
    config = json.loads((folder / "config.json").read_text())
    config["origin"]["data"]["train"] = [str(out)]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(hchunk.HchunkError, match="a model's corpus"):
        hchunk.export_boundaries(hchunk.load(folder), [b"some text"], out=out, overwrite=True)
    hub.add("ann/model", folder)
    hchunk.export_boundaries(hchunk.load("ann/model"), [b"some text"], out=out, overwrite=True)
    assert json.loads(out.read_text())["length"] == 9
