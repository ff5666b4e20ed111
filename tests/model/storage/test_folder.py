import json
import shutil

import pytest

import hchunk
from hchunk import HchunkError


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run / "bpe", tmp_path / "elsewhere")


@pytest.mark.parametrize("arm", ["bpe", "hnet"])
def test_a_model_folder_works_alone(run, tmp_path, arm):
    moved = shutil.copytree(run / arm, tmp_path / "moved")
    assert sorted(file.name for file in moved.iterdir()) == [
        "README.md",
        "config.json",
        "metrics.csv",
        "model.safetensors",
        *["reference_tokenizer.json"] * (arm == "hnet"),
        "tokenizer.json",
        *["tokenizer_config.json"] * (arm == "hnet"),
    ]
    assert len({file.stat().st_mode for file in moved.iterdir()}) == 1
    assert (
        hchunk.load(moved).score("some text").bits.tolist() == hchunk.load(run / arm).score(b"some text").bits.tolist()
    )


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:200])
    with pytest.raises(HchunkError, match=name):
        hchunk.load(copy)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda c: c.update(format_version=99), "format_version 99.*Upgrade"),
        ("config.json", lambda c: c["arm"].update(width=[65536]), "does not fit config.json"),
        ("config.json", lambda c: c["arm"].update(layout=["T99999"]), "at most 1024 blocks"),
        ("config.json", lambda c: c["arm"].update(layout=["T*"]), "not filled in"),
        ("tokenizer.json", lambda c: c.update(normalizer={"type": "Lowercase"}), "changes the text"),
    ],
)
def test_an_edit_that_breaks_the_model_cannot_be_accepted(copy, name, change, message):
    content = json.loads((copy / name).read_text())
    change(content)
    (copy / name).write_text(json.dumps(content))
    with pytest.raises(HchunkError, match=message):
        hchunk.accept(copy)
    assert json.loads((copy / "config.json").read_text()).get("accepted", {}) == {}
    with pytest.raises(HchunkError, match=name):
        hchunk.load(copy)


def test_loading_a_run_names_its_models(run):
    with pytest.raises(HchunkError, match=r"Name one of its models: .*bpe, .*hnet"):
        hchunk.load(run)
