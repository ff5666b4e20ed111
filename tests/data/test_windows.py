from itertools import islice
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hchunk.data.corpus import table
from hchunk.data.corpus.documents import Document
from hchunk.data.corpus.windows import mixed, pieces
from hchunk.support.workers import batched
from tests.data.helpers import CHARACTERS, windows_of
from tests.helpers import prose


@given(st.binary(max_size=300) | st.lists(st.sampled_from([b" ", b"\x80", b"a"])).map(b"".join), st.integers(8, 40))
def test_windows_join_back_to_the_document(text, limit):
    windows = pieces(text, limit)
    assert b"".join(windows) == text
    assert all(0 < len(window) <= limit for window in windows)


@given(st.text(CHARACTERS, max_size=200), st.integers(8, 40))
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
    windows = windows_of(documents(5, 100), 64)
    n = len(windows)
    order = list(islice(windows.shuffled(3), 2 * n))
    assert sorted(order[:n]) == sorted(order[n:]) == sorted(windows)
    assert order[:n] != order[n:]
    assert order[:n] != list(islice(windows.shuffled(4), n))
    assert list(islice(windows.shuffled(3, skip=n - 2), 5)) == order[n - 2 : n + 3]


def test_a_sample_is_seeded_and_within_its_size():
    windows = windows_of(documents(5, 100), 64)
    assert windows.sample(500) == windows.sample(500) != windows.sample(500, seed=1)
    assert 500 - 64 < sum(map(len, windows.sample(500))) <= 500
    assert sorted(windows.sample(10**9)) == sorted(windows)


@given(st.lists(st.text(" aé學", min_size=1, max_size=60), min_size=1, max_size=9), st.integers(8, 20))
@settings(max_examples=25)
def test_windows_of_many_documents_are_each_ones_pieces_whatever_the_slab(texts, limit):
    with mock.patch.object(table, "SLAB", 3):
        windows = windows_of([Document("", text.encode()) for text in texts], limit)
        expected = [(number, piece) for number, text in enumerate(texts) for piece in pieces(text.encode(), limit)]
        assert list(zip(windows.owners, windows, strict=True)) == expected


def test_the_order_and_the_sample_are_numpys_permutations():
    windows = windows_of(documents(30, 100), 8)
    n = len(windows)
    order = np.concatenate([np.random.default_rng([5, epoch]).permutation(n) for epoch in range(3)])
    assert list(islice(windows.shuffled(5, 7), 3 * n - 7)) == [windows[at] for at in order[7:]]
    sample = windows.sample(9000)
    assert sample == [windows[at] for at in np.random.default_rng(0).permutation(n)[: len(sample)]]
    assert len(sample) > 1024


@given(st.lists(st.tuples(st.integers(1, 50), st.floats(0.01, 9)), min_size=2, max_size=4), st.integers(0, 3000))
@settings(max_examples=20)
def test_a_mixture_keeps_its_rates_and_can_be_entered_anywhere(sources, skip):
    counts, rates = zip(*sources, strict=True)
    whole, rest = (np.concatenate(list(islice(mixed(counts, rates, 1, at), n))) for at, n in [(0, 5), (skip, 3)])
    assert whole[skip : skip + 1100].tolist() == rest[:1100].tolist()
    for first, count, rate in zip(np.cumsum([0, *counts]), counts, rates, strict=False):
        mine = whole[(first <= whole) & (whole < first + count)]
        assert abs(len(mine) - len(whole) * rate / sum(rates)) <= len(counts)
        for epoch in range(min(3, len(mine) // count)):
            assert sorted(mine[epoch * count :][:count]) == list(range(first, first + count))
