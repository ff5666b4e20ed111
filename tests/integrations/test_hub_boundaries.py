import shutil

import pytest

import hchunk
from hchunk import HchunkError
from tests.helpers import prose
from tests.integrations.conftest import STORED


def test_against_tells_a_model_on_the_hub_from_another_makers_tokenizer(hub, tmp_path):
    (other := tmp_path / "upload").mkdir()
    shutil.copy(STORED / "hnet/tokenizer.json", other)
    (other / "config.json").write_text('{"model_type": "gpt2"}')
    for name, folder in {"ann/model": STORED / "hnet", "ann/run": STORED, "ann/other": other}.items():
        hub.add(name, folder)
    (tmp_path / "a.txt").write_text(prose(0, 50))
    against = ["ann/model", "ann/run:hnet", "ann/other@main", "bpe"]
    rows = hchunk.compare_boundaries(hchunk.load(STORED / "hnet"), "a.txt", against=against)["agreement"]
    model, arm, tokenizer, own = (row["exact"]["f1"] for row in rows)
    assert model == arm == 1 > tokenizer == own


def test_a_model_from_the_hub_never_has_its_corpus_paths_read(hub, tmp_path):
    hub.add("ann/model", STORED / "hnet")
    with pytest.raises(HchunkError, match="from the Hub comes without its training text"):
        hchunk.train_tokenizer(from_model="ann/model")
    (tmp_path / "a.txt").write_text(prose(0, 200))
    assert hchunk.train_tokenizer("a.txt", ["vocab_size=260"], from_model="ann/model").vocab_size == 260


def test_distilling_an_arm_on_the_hub_can_replace_an_earlier_file(hub, tmp_path):
    hub.add("ann/run", STORED)
    (tmp_path / "a.txt").write_text(prose(0, 200))
    (tmp_path / "out.json").write_text("earlier")
    hchunk.train_tokenizer("a.txt", ["vocab_size=260"], from_model="ann/run:hnet", out="out.json", overwrite=True)
    assert hchunk.load_tokenizer("out.json").vocab_size == 260
