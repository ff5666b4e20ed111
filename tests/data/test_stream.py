"""The training stream: fetching ahead, and dropout from the cache and in workers."""

import mmap
import signal
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from hchunk.data.cache import Cache
from hchunk.data.corpus import table, token_ids
from hchunk.data.corpus.token_ids import CachedIds, with_dropout
from hchunk.support import workers
from hchunk.tokenizers.dropout import Dropout
from tests.data.helpers import corpus_of, write
from tests.helpers import TINY_BPE, prose

DROPOUT = Dropout(TINY_BPE, 0.2)


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    return corpus_of(write(tmp_path_factory.mktemp("stream") / "a.txt", prose(0, 10_000).encode()), 32).train


@pytest.fixture
def children(monkeypatch):
    started = []

    class Watched(workers.Worker):
        def __init__(self):
            super().__init__()
            started.append(self.process)

    monkeypatch.setattr(workers, "Worker", Watched)
    monkeypatch.setenv("HCHUNK_WORKERS", "2")
    return started


def expected(windows, skip, count):
    texts = list(islice(windows.shuffled(3, skip), count))
    return [(len(text), ids.tolist()) for text, ids in zip(texts, DROPOUT.encode(texts, 3, skip), strict=True)]


def read(stream, count):
    return [(window.size, window.ids.tolist()) for window in islice(stream, count)]


@pytest.mark.parametrize(("budget", "whole"), [(1e3, False), (1e9, True)])
def test_dropout_from_the_cache_is_dropout_of_the_text(windows, tmp_path, monkeypatch, children, budget, whole):
    for name, value in {"MIN_REACH": 1, "ENCODED_AT_ONCE": 9000, "DROPOUT_JOB_BYTES": 9000}.items():
        monkeypatch.setattr(token_ids, name, value)
    CachedIds(windows, TINY_BPE, 3, budget, Cache(tmp_path))  # Plain ids must not be taken for marked ones.
    marked = CachedIds(windows, TINY_BPE, 3, budget, Cache(tmp_path), marked=True)
    assert (len(marked.numbers) == len(windows)) == whole
    for skip in (0, 900, len(windows) - 5):
        assert read(with_dropout(marked, DROPOUT.sampler, skip), 400) == expected(windows, skip, 400)
    assert not children


def test_dropout_goes_on_in_workers_through_a_signal_to_stop_until_it_is_closed(
    windows, tmp_path, monkeypatch, children
):
    monkeypatch.setattr(token_ids, "DROPOUT_JOB_BYTES", 1000)
    marked = CachedIds(windows, TINY_BPE, 3, 1e9, Cache(tmp_path), marked=True)
    with closing(with_dropout(marked, DROPOUT.sampler, 7)) as stream:
        found = read(stream, 1000)
        for child in children:
            child.terminate()
        found += read(stream, 500)
        assert [child.poll() for child in children] == [None, None]
    assert [child.poll() for child in children] == [-signal.SIGKILL] * 2
    assert found == expected(windows, 7, 1500)


def test_ranges_are_fetched_ahead_only_while_the_disk_is_read(monkeypatch):
    asked = []

    class Watched(mmap.mmap):
        def madvise(self, *arguments):
            asked.append(arguments)
            super().madvise(*arguments)

    page, prefetcher = mmap.PAGESIZE, table.Prefetcher(Watched(-1, 3 * mmap.PAGESIZE))

    def fetches(reads):
        asked.clear()
        monkeypatch.setattr(table, "disk_reads", lambda: reads)
        prefetcher.fetch(np.array([page + 5]), np.array([2 * page + 1]))
        return asked == [(mmap.MADV_WILLNEED, page, page + 1)]

    assert all(fetches(reads) for reads in range(100))
    assert [fetches(100) for _ in range(table.MAX_IDLE_FETCHES + 2)][-3:] == [True, False, False]
    assert fetches(101)
