"""The intervals and the verdict on tasks, from made-up answers."""

import numpy as np
import pytest
import scipy.stats

from hchunk.evaluation import intervals
from hchunk.evaluation.pools import Pool
from hchunk.evaluation.task_verdicts import ACCURACY, BITS, Items, Metric, judge_tasks
from hchunk.report.display import as_text
from hchunk.report.tasks import tasks_view


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 1000)


def metric(task, values, *, kind=ACCURACY, guess=0.25, labels=None, name="acc"):
    values = {model: np.asarray(own, float) for model, own in values.items()}
    count = len(next(iter(values.values())))
    labels = np.arange(count) + 10_000 * ord(task[0]) if labels is None else labels
    items = Items(kind, values, np.full(count, guess), np.ones(count), labels)
    return Metric(task, name, count, {model: own.mean() for model, own in values.items()}, items)


def judged(*metrics, causes=()):
    """A model's name is its arm's letter, and then its seed."""
    arms = {}
    for model in metrics[0].scores:
        arms.setdefault(model[0], []).append(model)
    pools = {arm: Pool(arm, {}, dict(enumerate(models))) for arm, models in arms.items()}
    return judge_tasks(metrics, arms, pools, list(causes))


def hits(seed, share, count=400):
    return np.random.default_rng(seed).random(count) < share


def half_width(row):
    return (row.comparisons[0].high - row.comparisons[0].low) / 2


def test_one_seed_gets_the_paired_t_interval_and_a_point_for_each_arm():
    a, b = hits(0, 0.6), hits(0, 0.6) & hits(1, 0.8)
    verdict = judged(metric("t", {"a0": a, "b0": b}))
    low, high = scipy.stats.ttest_rel(a.astype(float), b.astype(float)).confidence_interval()
    assert half_width(verdict.mean) == pytest.approx(np.hypot((high - low) / 2, 1.96 * 0.01 * 2**0.5), rel=0.04)
    assert verdict.winner == "a"
    assert as_text(tasks_view(verdict)).startswith(
        f"Winner: a, with {a.mean():.4f} accuracy on t. b has {b.mean():.4f}."
    )


def test_seeds_that_disagree_leave_no_winner():
    a = {f"a{seed}": hits(0, share) for seed, share in enumerate([0.5, 0.7, 0.9])}
    verdict = judged(metric("t", a | {f"b{seed}": hits(0, 0.55) for seed in range(3)}))
    assert verdict.mean.scores["a"] == pytest.approx(np.mean(list(a.values())))
    assert half_width(verdict.mean) > 4.3 * np.std([own.mean() for own in a.values()], ddof=1) / 3**0.5
    assert verdict.winner is None
    assert as_text(tasks_view(verdict)).startswith("No clear winner: a is first")


def test_an_unfair_run_gets_no_winner_and_shows_no_interval():
    verdict = judged(metric("t", {"a0": hits(0, 0.9), "b0": hits(1, 0.4)}), causes=["a had more FLOPs."])
    shown = as_text(tasks_view(verdict))
    assert (verdict.winner, shown.splitlines()[0]) == (None, "No verdict: a had more FLOPs.")
    assert " to -0." not in shown


def test_five_arms_fit_on_the_screen():
    shown = as_text(tasks_view(judged(metric("t", {f"{arm}0": hits(ord(arm), 0.6) for arm in "abcde"}))))
    assert shown.count(" to +") + shown.count(" to -") == 4
    assert max(map(len, shown.splitlines()[1:])) <= 100


def test_always_giving_the_commoner_answer_wins_nothing():
    yes = hits(0, 0.62)
    verdict = judged(metric("t", {"a0": yes, "b0": ~yes}, guess=yes.mean()))
    assert (verdict.winner, verdict.mean, verdict.tasks[0].inconclusive) == (None, None, "near chance")


def test_the_mean_weighs_each_task_alike_and_takes_its_first_accuracy():
    small, large = {"a0": hits(0, 0.9, 50), "b0": hits(1, 0.7, 50)}, {"a0": hits(2, 0.5), "b0": hits(3, 0.6)}
    verdict = judged(
        metric("small", small),
        metric("small", {"a0": small["b0"], "b0": small["a0"]}, name="acc_norm"),
        metric("large", large),
        metric("chance", {"a0": hits(4, 0.25), "b0": hits(5, 0.2)}),
        metric("read", {"a0": [2] * 20, "b0": [1] * 20}, kind=BITS, guess=8),
    )
    assert [row.in_mean for row in verdict.tasks] == [True, False, True, False, False]
    assert verdict.mean.scores["a"] == pytest.approx((small["a0"].mean() + large["a0"].mean()) / 2)


def test_fewer_bits_win_where_no_task_has_an_accuracy():
    assert judged(metric("read", {"a0": [2] * 20, "b0": [1] * 20}, kind=BITS, guess=8)).winner == "b"


def test_copies_of_an_item_are_no_new_evidence():
    values = {"a0": hits(0, 0.7, 40), "b0": hits(1, 0.6, 40)}
    copied = metric("t", {model: np.tile(own, 9) for model, own in values.items()}, labels=np.tile(np.arange(40), 9))
    assert half_width(judged(copied).mean) == pytest.approx(half_width(judged(metric("t", values)).mean))
    few = metric("t", {"a0": [1] * 99, "b0": [0] * 99}, labels=np.arange(99) % 9)
    assert (judged(few).winner, judged(few).tasks[0].inconclusive) == (None, "too few items")


@pytest.mark.slow
def test_equal_arms_seldom_get_a_winner_however_many_tasks_there_are(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 100)
    random, winners, rows = np.random.default_rng(0), 0, 0
    for _ in range(60):
        answers = random.random((8, 2, 50)) < np.linspace(0.25, 0.6, 8)[:, None, None]
        verdict = judged(*(metric(task, {"a0": a, "b0": b}) for task, (a, b) in zip("abcdefgh", answers, strict=True)))
        winners += verdict.winner is not None
        rows += any(row.comparisons[0].low * row.comparisons[0].high > 0 for row in verdict.tasks)
    assert winners <= 6 < rows
