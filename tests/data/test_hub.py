import shutil

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from hchunk import HchunkError
from hchunk.data.sources.find import absolute
from tests.data.helpers import read, write, write_records

CARD = b"""---
configs:
- config_name: de
  data_files:
  - {split: train, path: de/train-*}
  - {split: test, path: de/held.jsonl}
- config_name: fr
  data_files: fr/*.jsonl
---
A data set.
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "set/README.md", CARD)
    for name, text in {"de/train-0": "2020-01-01", "de/train-1": "zwei\r\n", "de/held": "drei", "fr/a": "un"}.items():
        write_records(tmp_path / f"set/{name}.jsonl", [{"text": text}])
    return tmp_path / "set"


def test_a_name_a_config_and_a_split_choose_the_files(folder, monkeypatch):
    assert read(f"hub:{folder}:de") == [b"2020-01-01", b"zwei\r\n"]
    assert read(f"hub:{folder}:de:test") == [b"drei"]
    assert read(f"hub:{folder}:de", max_bytes=12) == [b"2020-01-01", b"zw"]
    monkeypatch.chdir(folder.parent)
    assert absolute("hub:set:fr") == f"hub:{folder}:fr"
    assert read("hub:set:fr") == [b"un"]


def test_a_clone_of_one_split_of_one_config_is_enough(folder):
    write(
        folder / "README.md", CARD.replace(b"fr/*.jsonl", b"[{split: train, path: fr/a*}, {split: test, path: fr/b*}]")
    )
    shutil.rmtree(folder / "de")
    assert read(f"hub:{folder}:fr") == [b"un"]


def test_a_data_set_with_no_card_is_split_by_its_file_names_and_a_new_file_is_noticed(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("train-00000-of-00002", "test-00000-of-00001", "train-00001-of-00002"):
        pyarrow.parquet.write_table(pyarrow.table({"text": [name]}), tmp_path / f"data/{name}.parquet")
        found = read(f"hub:{tmp_path}")
    assert found == [b"train-00000-of-00002", b"train-00001-of-00002"]
    assert read(f"hub:{tmp_path}::test") == [b"test-00000-of-00001"]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "de.*fr"),
        (":es", "de.*fr"),
        (":de:dev", r"it has: train, test\)"),
        ("-gone", "no such folder"),
        (":::", "write"),
    ],
)
def test_a_wrong_name_lists_the_choices(folder, ending, message):
    with pytest.raises(HchunkError, match=message):
        read(f"hub:{folder}{ending}")


def test_a_saved_folder_gives_its_rows_and_its_splits_are_never_mixed(tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["a", "b\0", "c"]})
    datasets.DatasetDict({"train": rows, "test": rows}).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "a leftover in the folder"})
    assert read(tmp_path / "train") == [b"a", b"b\0", b"c"]
    assert read(tmp_path) == [b"a", b"b\0", b"c"]
    next(tmp_path.glob("train/data-00001*")).unlink()
    with pytest.raises(HchunkError, match=r"data-00001.*is missing"):
        read(tmp_path / "train")
