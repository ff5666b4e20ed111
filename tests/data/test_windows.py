from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hchunk import HchunkError
from hchunk.config import DataConfig
from hchunk.data.corpus import hold_out, read_corpus
from hchunk.data.documents import Document
from hchunk.data.windows import Windows, batched, pieces
from tests.helpers import prose, write_jsonl


@given(st.binary(max_size=300) | st.lists(st.sampled_from([b" ", b"\x80", b"a"])).map(b"".join), st.integers(8, 40))
def test_windows_join_back_to_the_document(text, limit):
    windows = pieces(text, limit)
    assert b"".join(windows) == text
    assert all(0 < len(window) <= limit for window in windows)


@given(st.text(max_size=200), st.integers(8, 40))
def test_no_character_is_cut(text, limit):
    assert "".join(window.decode() for window in pieces(text.encode(), limit)) == text


def test_a_window_ends_before_whitespace_near_its_end():
    assert pieces(b"aaaaaaaaaaaaaa bbbbbb", 16) == [b"aaaaaaaaaaaaaa", b" bbbbbb"]
    assert pieces(b"aa aaaaaaaaaaaaabbb", 16) == [b"aa aaaaaaaaaaaaa", b"bbb"]


def test_batches_are_filled_by_bytes():
    assert list(batched([b"aa", b"b", b"c", b"ddddd", b"e"], 4)) == [[b"aa", b"b", b"c"], [b"ddddd"], [b"e"]]


def documents(count, words):
    return [Document(seed, prose(seed, words).encode()) for seed in range(count)]


def test_each_epoch_holds_every_window_once_in_a_new_order():
    windows = Windows(documents(5, 100), 64)
    n = len(windows)
    order = list(islice(windows.shuffled(3), 2 * n))
    assert sorted(order[:n]) == sorted(order[n:]) == sorted(windows)
    assert order[:n] != order[n:]
    assert order[:n] != list(islice(windows.shuffled(4), n))
    assert list(islice(windows.shuffled(3, skip=n - 2), 5)) == order[n - 2 : n + 3]


def test_a_sample_is_seeded_and_within_its_size():
    windows = Windows(documents(5, 100), 64)
    assert windows.sample(500) == windows.sample(500) != windows.sample(500, seed=1)
    assert 500 - 64 < sum(map(len, windows.sample(500))) <= 500
    assert sorted(windows.sample(10**9)) == sorted(windows)


def test_many_documents_are_held_out_whole_with_their_copies():
    corpus = documents(300, 40) * 2
    train, validation = hold_out(corpus, 10**9)
    assert sorted(each.id for each in train + validation) == sorted(each.id for each in corpus)
    assert not {each.text for each in train} & {each.text for each in validation}
    assert 10 <= len(validation) <= 70


@pytest.mark.parametrize("count", [1, 3])
def test_few_documents_give_contiguous_blocks_and_lose_no_byte(count):
    corpus = documents(count, 40_000)
    train, validation = hold_out(corpus, 10**9)
    for document in corpus:
        parts = [each.text for each in train + validation if each.id == document.id]
        assert b"".join(sorted(parts, key=document.text.index)) == document.text
    held, total = (sum(len(each.text) for each in split) for split in (validation, corpus))
    assert 0.05 <= held / total < 0.06
    assert 10 <= len(validation) <= 22


def test_a_corpus_too_small_to_split_is_an_error():
    with pytest.raises(HchunkError, match="too little distinct text"):
        hold_out([Document("", b"tiny")], 1000)


def test_held_out_documents_that_are_also_trained_on_are_flagged(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ["one", "two"])
    validation = write_jsonl(tmp_path / "validation.jsonl", ["three"])
    assert not read_corpus(DataConfig(train=tmp_path / "train.jsonl", validation=validation), 64).warnings
    (warning,) = read_corpus(DataConfig(train=tmp_path, validation=validation), 64).warnings
    assert warning.startswith("1 of 1 validation documents are also in the training text")


def test_a_test_file_inside_the_training_folder_is_flagged_also_when_blocks_are_held_out(tmp_path):
    for seed, name in enumerate(["train.txt", "test.txt"]):
        (tmp_path / name).write_text(prose(seed, 3000))
    (warning,) = read_corpus(DataConfig(train=tmp_path, test=tmp_path / "test.txt"), 64).warnings
    assert warning.startswith("1 of 1 test documents")
