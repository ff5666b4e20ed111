import numpy as np
import pytest

from hchunk.data.corpus.documents import Document
from hchunk.evaluation import intervals
from hchunk.evaluation.intervals import Estimates, clusters, student_t
from hchunk.evaluation.pools import Pool
from tests.data.helpers import windows_of
from tests.evaluation.helpers import estimates, margin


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


def test_with_like_documents_it_is_the_textbook_paired_interval_over_seeds():
    a, b = [1.52, 1.61, 1.58], [1.50, 1.56, 1.57]
    found = estimates({name: {s: np.full(10, scores[s]) for s in (2, 0, 1)} for name, scores in (("a", a), ("b", b))})
    half = 4.303 * np.std([0.02, 0.05, 0.01], ddof=1) / 3**0.5
    assert found.difference("a", "b") == pytest.approx(
        {
            "difference": 0.08 / 3,
            "low": 0.08 / 3 - half,
            "high": 0.08 / 3 + half,
            "covers": "held-out sample and seeds",
        },
        abs=1e-4,
    )
    assert found.difference("a", "0/b")["covers"] == "held-out sample and an allowance for seeds"


@pytest.mark.parametrize(
    "of_seeds", [0.05, *(pytest.param(spread, marks=pytest.mark.slow) for spread in (0.002, 0.01))]
)
@pytest.mark.parametrize(("ours", "theirs"), [((0, 1), (0, 1)), ((0, 1, 2), (0, 1, 2)), ((0, 1), (1, 2, 3, 4))])
def test_the_interval_covers_the_truth_95_times_in_100_or_more(ours, theirs, of_seeds, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 100)
    random, covered, by_sample_alone = np.random.default_rng(0), 0, 0
    for _ in range(300):
        text, order = random.normal(0, 0.2, 20), random.normal(0, of_seeds / 2, 5)
        figures = {}
        for arm, mean, seeds in (("a", 1.6, ours), ("b", 1.5, theirs)):
            own = mean + text + random.normal(0, 0.03, 20)
            figures[arm] = {s: own + order[s] + random.normal(0, of_seeds) + random.normal(0, 0.01, 20) for s in seeds}
        found = estimates(figures)
        verdict = found.difference("a", "b")
        covered += verdict["low"] <= 0.1 <= verdict["high"]
        by_sample_alone += abs(verdict["difference"] - 0.1) <= found.over_sample({"a": 1, "b": -1})
    assert covered / 300 >= 0.93
    assert of_seeds < 0.05 or by_sample_alone / 300 < 0.6
