"""Folders with splits, cards, and files that are about their data."""

import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import yaml

from hchunk import HchunkError
from hchunk.config import DataConfig
from hchunk.data.corpus.corpus import read_corpus, with_own_splits
from tests.data.helpers import read, read_with_warning, write, write_records
from tests.helpers import prose


def folder_of(root, names):
    for name in names:
        write(root / name, (f">x\n{name}" if name.endswith(".fa") else name).encode())
    return root


def with_card(root, *configs):
    configs = [{"config_name": "default"} | config for config in configs]
    write(root / "README.md", f"---\r\n{yaml.safe_dump({'configs': configs})}---\r\n# Words".encode())
    return root


@pytest.mark.parametrize(
    ("names", "kept", "warning"),
    [
        ("train.txt valid.txt test.txt README.md LICENSE", "train.txt", "left out its validation and test files"),
        ("wiki.train.raw wiki.test.raw", "wiki.train.raw", "its train split"),
        ("Train/a Train/test_b dev/c", "Train/a Train/test_b", "its train split"),
        ("de/train_0 en/train_0 en/testset", "de/train_0 en/train_0", "its train split"),
        ("val.txt test.txt", "test.txt", "its test split"),
        ("train.py test.py x/test/a.c README.md", "README.md test.py train.py x/test/a.c", None),
        ("constraint latest README.md", "README.md constraint latest", None),
        ("test-0 test-1", "test-0 test-1", None),
        ("a-long-book another-book one-more test train", "a-long-book another-book one-more test train", "as one"),
        ("a-00000-of-00003 a-00002-of-00003", "a-00000-of-00003 a-00002-of-00003", r"lacks 1 shards.* a-\*-of-00003"),
        ("MyTrain.txt MyValid.txt newstest2014.en", "MyTrain.txt", "its validation and test"),
        ("train/a.py test/b.py", "train/a.py", "its train split"),
        ("a.php docs/dev.md test/a.txt test/b.txt", "a.php docs/dev.md test/a.txt test/b.txt", None),
        ("words.dict a.txt", "a.txt words.dict", None),
    ],
)
def test_a_folder_gives_one_split(tmp_path, names, kept, warning):
    assert read_with_warning(warning, folder_of(tmp_path, names.split())) == kept.encode().split()


def test_a_glob_gives_every_split_with_a_warning(tmp_path):
    folder_of(tmp_path, ["test", "train", "x"])
    assert read_with_warning("train and test, and they were read as one", tmp_path / "t*") == [b"test", b"train"]
    warnings = []
    assert read(tmp_path, warnings=warnings) == [b"train", b"x"]
    assert warnings[1].endswith("named for none of its splits as training text: x.")


def test_titles_and_a_repositorys_own_data_are_no_splits(tmp_path):
    books = ["A", "The Great Train Robbery.txt", "The Turing Test.txt"]
    assert len(read_with_warning(None, folder_of(tmp_path / "books", books))) == 3
    repository = folder_of(tmp_path / "code", ["a.py", "b.py", "c.py", "much-data/train.txt", "much-data/test.txt"])
    assert len(read_with_warning("read as one", repository, format="text")) == 5


def test_a_run_is_told_of_a_held_out_file_among_others_and_never_validates_on_its_test_split(tmp_path):
    for seed, name in enumerate(["one/shard", "one/test", "two/train", "two/test"]):
        write(tmp_path / name, prose(seed).encode())
    assert "shard and test, and they" in read_corpus(DataConfig(train=tmp_path / "one"), 64).warnings[0]
    assert with_own_splits(DataConfig(train=tmp_path / "two")).test
    assert not with_own_splits(DataConfig(train=tmp_path / "two", validation=tmp_path / "two/test")).test


def test_plain_text_among_records_is_named(tmp_path):
    write_records(folder_of(tmp_path, ["urls.txt"]) / "a.jsonl", [{"text": "a"}])
    assert read_with_warning(r"one plain text each: .*urls\.txt", tmp_path) == [b"a", b"urls.txt"]


def test_a_card_that_plays_no_part_is_named(tmp_path):
    root = with_card(folder_of(tmp_path / "set", ["data/a.txt"]), {"data_files": "data/a.txt", "sample_by": "line"})
    assert read_with_warning(r"settings in .*set/README\.md played no part", root / "data/a.txt") == [b"data/a.txt"]
    with_card(root, {"data_files": "not-downloaded/*"})
    warnings = []
    assert read(root, warnings=warnings) == [b"data/a.txt"]
    assert any("its card does not fit" in warning for warning in warnings)


def test_files_about_the_data_are_no_documents(tmp_path):
    write(tmp_path / "genome/g.fna", b">a\nACGT")
    folder_of(tmp_path / "genome", ["g.fna.fai", "g.dict", "g.1.bt2", "g.gff.gz", "md5sums.txt", "README"])
    assert read_with_warning("left out 6 files that are about its data", tmp_path / "genome") == [b"ACGT"]
    assert read_with_warning(r"g\.fna\.fai", tmp_path / "genome/g.fna*") == [b"ACGT"]
    write_records(folder_of(tmp_path / "shards", ["README.md", "load.py"]) / "a.jsonl", [{"text": "a"}])
    assert read_with_warning(r"README\.md, .*load\.py", tmp_path / "shards") == [b"a"]
    write(folder_of(tmp_path / "clone", ["a.txt"]) / "README.md", b"---\nlicense: mit\n---\n")
    assert read_with_warning(r"README\.md", tmp_path / "clone") == [b"a.txt"]


@pytest.mark.parametrize("card", [False, True])
def test_a_run_takes_a_folders_own_splits_unless_its_config_says_otherwise(tmp_path, card):
    names = {"train": "a", "validation": "b", "test": "c"} if card else {"train": "train", "validation": "dev"}
    texts = {split: prose(seed, 400) for seed, split in enumerate(names)}
    for split, name in names.items():
        write_records(tmp_path / f"{name}.jsonl", [{"text": texts[split]}])
    if card:
        with_card(tmp_path, {"data_files": [{"split": split, "path": f"{name}.*"} for split, name in names.items()]})
    corpus = read_corpus(with_own_splits(DataConfig(train=tmp_path)), 64)
    assert {split: b"".join(windows).decode() for split, windows in corpus.splits.items()} == texts
    assert corpus.warnings == []
    corpus = read_corpus(with_own_splits(DataConfig(train=tmp_path, validation=None, test=None)), 64)
    assert corpus.train.total_bytes + corpus.validation.total_bytes == len(texts["train"])
    assert "left out its validation" in corpus.warnings[0]
    if not card:
        with pytest.raises(HchunkError, match=r"has no test split \(it has: validation, train\)"):
            read_corpus(DataConfig(train=tmp_path, test=tmp_path), 64)


ROWS = [{"text": f"é{number}", "lang": "xyz"[number % 3], "n": number} for number in range(9)]
TEXT = "é one\r\ntwo\n\nthree\n\n\nfour"


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.parquet", ROWS, {"filters": [["lang", "in", ["x", "y"]], ["n", ">", 2]]}),
        ("a.parquet", ROWS, {"filters": [[["lang", "==", "z"]], [["n", "<", 1]]], "columns": ["text"]}),
        ("a.txt", TEXT.encode("cp1252"), {"sample_by": "line", "encoding": "cp1252"}),
        ("a.txt", b"a\nb\n", {"keep_linebreaks": True}),
        ("a.txt", TEXT.replace("\r", "").encode(), {"sample_by": "paragraph"}),
        ("a.json", json.dumps({"version": 1, "rows": ROWS}).encode(), {"field": "rows"}),
        ("a.csv", b"n,m,k:text\n1:a", {"delimiter": ":", "quotechar": '"', "a_note": "of no loader's"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_cards_settings_give_the_rows_that_datasets_gives(tmp_path, name, content, settings):
    root = with_card(tmp_path / "set", {"data_files": name} | settings)
    if isinstance(content, list):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), root / name, row_group_size=2)
    else:
        write(root / name, content)
    if "filters" in settings:  # Earlier releases of `datasets` take only tuples, which a card cannot hold.
        rows = pyarrow.parquet.read_table(root / name, filters=settings["filters"]).to_pylist()
    else:
        rows = datasets.load_dataset(str(root), split="train", streaming=True, cache_dir=str(tmp_path / "cache"))
    expected = [row["text"].encode() for row in rows if row["text"]]
    assert read(root) == read(f"hub:{root}") == expected


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("a.csv", {"skiprows": 2}, 'setting "skiprows: 2", which hchunk does not follow'),
        ("a.txt", {"sample_by": "word"}, '"sample_by: word"'),
        ("a.txt", {"encoding": "nope"}, '"encoding: nope"'),
        ("a.jsonl", {"filters": [["n", "==", 1]]}, '"filters: .* does not apply'),
        ("a.jsonl", {"field": "rows"}, 'no key "rows", which its card'),
        ("a.parquet", {"filters": [["n", "~", 1]]}, '"filters: '),
        ("a.parquet", {"filters": [["m", "==", 1]]}, 'no column "m"'),
        ("a.parquet", {"filters": [["n", "==", "x"]]}, "do not fit its columns"),
        ("../a.jsonl", {}, "outside the folder"),
        ("a.txt", {"data_files": [{"split": split, "path": "a.txt"} for split in ("de", "en")]}, "it has: de, en"),
    ],
)
def test_a_setting_that_is_not_followed_is_named(tmp_path, name, settings, message):
    root = with_card(tmp_path / "set", {"data_files": name} | settings)
    write_records(root / name, ROWS)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), root / name)
    with pytest.raises(HchunkError, match=message):
        read(root)


def test_a_script_is_never_run_and_the_data_beside_it_is_read(tmp_path):
    write(tmp_path / "set/set.py", f"open({str(tmp_path / 'ran')!r}, 'w')".encode())
    with pytest.raises(HchunkError, match=r"loading script, set\.py, .* no data files"):
        read(f"hub:{tmp_path}/set")
    for split in ("train", "test"):
        write_records(tmp_path / f"set/data/{split}.jsonl", [{"text": split}])
    assert read_with_warning("set.py, which was not run", f"hub:{tmp_path}/set::test") == [b"test"]
    assert not (tmp_path / "ran").exists()
    write(tmp_path / "set/README.md", b"---\ndataset_info:\n- config_name: de\n- config_name: en\n---\n")
    for name in ("de", "en"):
        write_records(tmp_path / f"set/data/{name}_train.jsonl", [{"text": name}])
    assert read(f"hub:{tmp_path}/set:en") == [b"en"]
    with pytest.raises(HchunkError, match=r"several configs.*de, en"):
        read(f"hub:{tmp_path}/set")
