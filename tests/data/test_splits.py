"""Which text is trained on, and which is held out."""

import gzip

import pytest

import hchunk
from hchunk import HchunkError
from hchunk.config import DataConfig
from hchunk.data.corpus.corpus import read_corpus, read_split, with_own_splits
from tests.data.helpers import corpus_of, read, tar, write, write_records
from tests.helpers import prose


def texts_in(folder, names):
    """A text of its own for each name, as a file in `folder` if there is one."""
    texts = {name: prose(1000 + number, 600).encode() for number, name in enumerate(names)}
    for name, text in texts.items() if folder else ():
        write(folder / name, text)
    return texts


def splits_of(train, **keys):
    """The bytes that a run trains or validates on, and its test text."""
    corpus = read_corpus(with_own_splits(DataConfig(train=str(train), **keys)), 64)
    return corpus.train.total_bytes + corpus.validation.total_bytes, b"".join(corpus.test or ())


@pytest.mark.parametrize("held", ["later", "later/c.txt", "*/c.*", "link.txt"])
def test_held_out_files_inside_a_training_source_are_not_trained_on(tmp_path, held):
    a, b, c = texts_in(tmp_path, ["a.txt", "b.txt", "later/c.txt"]).values()
    (tmp_path / "link.txt").symlink_to(tmp_path / "later/c.txt")
    assert splits_of(tmp_path, test=str(tmp_path / held)) == (len(a + b), c)
    data = DataConfig(train=str(tmp_path), test=str(tmp_path / held))
    corpus = read_corpus(data, 64)
    assert [read_split(data, split, 64).hash for split in corpus.splits] == [s.hash for s in corpus.splits.values()]


def test_a_training_source_that_is_all_held_out_is_refused(tmp_path):
    texts_in(tmp_path, ["a.txt"])
    with pytest.raises(HchunkError, match="names all of its files"):
        corpus_of(tmp_path / "a.txt", validation=tmp_path)


def test_titles_are_no_splits_and_text_beside_real_splits_is_trained_on(tmp_path):
    books = texts_in(tmp_path / "books", ["night_train.txt", "the_test.txt", "moby.txt"])
    assert splits_of(tmp_path / "books") == (sum(map(len, books.values())), b"")
    train, test, more = texts_in(tmp_path / "set", ["wiki.train.txt", "wiki.test.txt", "moby.txt"]).values()
    assert splits_of(tmp_path / "set") == (len(train + more), test)


@pytest.mark.parametrize("top", ["", "testdata/"])
@pytest.mark.parametrize("source", ["set.tar.gz", "."])
def test_the_splits_inside_an_archive_are_told_apart(tmp_path, top, source):
    texts = texts_in(None, [f"{top}train.txt", f"{top}test.txt", f"{top}README.md"])
    write(tmp_path / "set.tar.gz", gzip.compress(tar(texts)))
    train, test, _ = texts.values()
    assert splits_of(tmp_path / source) == (len(train), test)
    assert read(tmp_path / source) == [train]


@pytest.mark.parametrize("names", [["train_sft.txt", "train_gen.txt"], ["train_sft/a", "train_gen/a", "test_sft/a"]])
def test_two_training_splits_are_not_merged_unasked(tmp_path, names):
    sft, gen, *_ = texts_in(tmp_path / "set", names).values()
    for source in tmp_path / "set", write(tmp_path / "set.tar", tar(texts_in(None, names))):
        with pytest.raises(HchunkError, match="holds the splits train_gen, train_sft"):
            read(source)
        assert read(source, exclude="*train_gen*") == [sft]
    assert read(tmp_path / "set/train_*") == read(tmp_path / "set", group="file") == [gen, sft]


@pytest.mark.parametrize(
    "names",
    [
        ["eng.train", "eng.testa", "eng.testb"],
        ["sft_train.txt", "sft_val.txt", "sft_test.txt"],
        ["train_sft/a.txt", "val_sft/a.txt", "test_sft/a.txt"],
    ],
)
def test_held_out_splits_stay_out_under_the_names_that_the_field_gives_them(tmp_path, names):
    texts = list(texts_in(tmp_path, names).values())
    corpus = read_corpus(with_own_splits(DataConfig(train=str(tmp_path))), 64)
    assert [corpus.train.total_bytes, corpus.validation.total_bytes, corpus.test.total_bytes] == list(map(len, texts))


def test_a_table_with_no_text_beside_the_splits_is_left_out_and_named(tmp_path):
    for name, content in {"train.csv": b"text\na", "test.csv": b"text\nb", "labels.csv": b"id,label\n1,0"}.items():
        write(tmp_path / name, content)
    assert (read(tmp_path, warnings=(warnings := [])), "labels.csv" in warnings[1]) == ([b"a"], True)


def test_held_out_splits_of_one_kind_are_merged_only_beside_a_plain_training_split(tmp_path):
    train, easy, hard = texts_in(tmp_path, ["train.txt", "test-easy.txt", "test-hard.txt"]).values()
    assert splits_of(tmp_path) == (len(train), easy + hard)
    (tmp_path / "train.txt").rename(tmp_path / "train-easy.txt")
    with pytest.raises(HchunkError, match="holds the splits test-easy, test-hard"):
        splits_of(tmp_path)


def test_numbered_parts_of_one_split_are_merged(tmp_path):
    first, second, _ = texts_in(tmp_path, ["train_part1.txt", "train_part2.txt", "test.txt"]).values()
    assert read(tmp_path) == [first, second]


@pytest.mark.parametrize("held", [["test.txt", "valid.txt"], ["valid.txt"]])
def test_eval_scores_the_held_out_split_of_a_folder_or_an_archive(run, tmp_path, held):
    texts = texts_in(tmp_path / "set", ["train.txt", *held])
    for source in tmp_path / "set", write(tmp_path / "set.tar", tar(texts)):
        assert hchunk.evaluate(run / "bpe", source).arms["bpe"].bytes_scored == len(texts[held[0]])


def groups_of(windows):
    return set(windows.documents.group_names(windows.groups.tolist()).values())


def grouped(tmp_path, field, names, documents, **keys):
    records = [
        {"text": prose(1000 * number + at, 600 // documents), field: name}
        for at in range(documents)
        for number, name in enumerate(names)
    ]
    corpus = corpus_of(write_records(tmp_path / "a.jsonl", records), group=field, **keys)
    assert sum(split.total_bytes for split in corpus.splits.values()) == sum(len(record["text"]) for record in records)
    return corpus


@pytest.mark.parametrize("documents", [1, 30])
@pytest.mark.parametrize("count", [1, 3, 22])
def test_each_of_a_few_groups_is_trained_on_and_held_out(tmp_path, count, documents):
    corpus = grouped(tmp_path, "kind", names := [f"k{number}" for number in range(count)], documents)
    assert groups_of(corpus.train) == groups_of(corpus.validation) == set(names)
    assert 0.04 < corpus.validation.total_bytes / corpus.train.total_bytes < 0.15


def test_many_groups_are_held_out_whole_unless_they_are_languages(tmp_path):
    import iso639

    codes = sorted(language.part3 for language in iso639.ALL_LANGUAGES if language.part1)[:120]
    words = [f"{iso639.Language.from_part3(code).name}.txt".lower() for code in codes]
    numbers = [str(number) for number in range(120)]
    books = grouped(tmp_path, "book", numbers, 1)
    assert groups_of(books.train).isdisjoint(groups_of(books.validation))
    for field, names, keys in [
        ("language", numbers, {}),
        ("kind", codes, {}),
        ("kind", words, {}),
        ("a", numbers, {"holdout_groups": False}),
    ]:
        assert groups_of(grouped(tmp_path, field, names, 1, **keys).validation) == set(names)


@pytest.mark.parametrize("documents", [1, 400])
def test_a_test_split_is_carved_beside_the_same_validation_split(tmp_path, documents):
    path = write_records(tmp_path / "a.jsonl", [{"text": prose(at, 20_000 // documents)} for at in range(documents)])
    plain, carved = corpus_of(path), corpus_of(path, holdout_test=True)
    assert carved.validation.hash == plain.validation.hash
    assert carved.train.total_bytes + carved.test.total_bytes == plain.train.total_bytes
    assert carved.overlaps["test"].bytes == 0 < carved.test.total_bytes
