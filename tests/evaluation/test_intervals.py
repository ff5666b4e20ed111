import numpy as np
import pytest

from hchunk.data.corpus.documents import Document
from hchunk.evaluation import intervals
from hchunk.evaluation.intervals import Estimates, clusters, student_t
from hchunk.evaluation.pools import Pool
from tests.data.helpers import windows_of
from tests.evaluation.helpers import margin


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (9, 2.262), (19, 2.093), (10_000, 1.960)])
def test_students_t_agrees_with_the_tables(freedom, tabled):
    assert student_t(0.975, freedom) == pytest.approx(tabled, abs=2e-3)


def test_equal_documents_give_the_textbook_paired_interval():
    differences = np.random.default_rng(0).normal(size=20)
    expected = 2.093 * differences.std(ddof=1) / 20**0.5
    assert margin(100 * differences, np.full(20, 100), np.arange(20)) == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("unevenness", [0.3, 1.2])
def test_the_interval_covers_the_truth_95_times_in_100_when_a_documents_windows_are_alike(unevenness, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 200)
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        group = np.repeat(np.arange(12), 1 + random.lognormal(2.5, unevenness, 12).astype(int))
        sizes = np.full(len(group), 100)
        bits = sizes * (0.1 + random.normal(0, 0.05, 12)[group] + random.normal(0, 0.02, len(group)))
        covered += abs(bits.sum() / sizes.sum() - 0.1) <= margin(bits, sizes, group)
    assert 0.92 <= covered / 400 <= 0.98


def groups(*sizes, group=lambda number: None):
    texts = [b"%0*d" % (size, number) for number, size in enumerate(sizes)]
    windows = windows_of([Document("", text, group(number)) for number, text in enumerate(texts)], 10)
    return clusters(windows, np.arange(len(windows)))


def test_documents_are_resampled_whole_and_blocks_stand_in_for_under_ten():
    assert groups(*[30] * 10).tolist() == np.repeat(np.arange(10), 3).tolist()
    assert groups(1000).tolist() == np.repeat(np.arange(20), 5).tolist()
    assert groups(990, 5, 5).tolist()[-3:] == [19, 20, 21]


def test_ten_groups_or_more_are_resampled_whole():
    found = groups(*[5] * 30, group=lambda number: str(number % 10))
    assert (sorted(found[:10]), found.tolist()) == (list(range(10)), found[:10].tolist() * 3)
    assert groups(*[5] * 30, group=lambda number: str(number % 9)).tolist() == list(range(30))


def test_one_window_gives_no_interval():
    assert margin(np.ones(1), np.ones(1), groups(5)) is None


@pytest.mark.parametrize(
    ("steps", "settings", "spread"), [(10**6, {}, 0.004), (500, {}, 0.008), (500, {"tokenizer.kind": "bpe"}, 0.004)]
)
def test_with_one_seed_the_interval_allows_for_the_spread_of_seeds(steps, settings, spread):
    """Every window is alike, so the sample adds nothing. A model from elsewhere, c, has no other seeds."""
    bits = {name: np.full(20, 100 * score) for name, score in {"a": 2.0, "b": 1.5, "c": 1.0}.items()}
    pools = {name: Pool(name, settings, {0: name}, steps=steps) for name in "ab"}
    estimates = Estimates(bits, np.full(20, 100), np.arange(20), pools)
    assert estimates.difference("a", "b").high == pytest.approx(0.5 + 1.96 * spread * 2.5)
    assert estimates.difference("a", "c").high == pytest.approx(1 + 1.96 * spread * 2)
    assert estimates.difference("a", "b").covers == "held-out sample and an allowance for seeds"
