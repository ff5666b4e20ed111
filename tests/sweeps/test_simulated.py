"""Whole studies on simulated H100s. Every time here is a model's."""

import pytest

import hchunk
from hchunk import HchunkError
from hchunk.sweeps import pace, rounds
from tests.sweeps.simulated import Machine, PowerCut, Worker

HOURS = 8
SHORT = ("flops=1e16",)


def test_eight_hours_on_one_card_reach_a_large_budget_and_take_about_the_estimate(monkeypatch, tmp_path):
    machine = Machine(cards=1, cores=8)
    result = machine.study(monkeypatch, tmp_path / "out", hours=HOURS)
    assert result.budgets[-1].flops >= 1.6e17
    assert result.seconds_estimated == pytest.approx(machine.now, rel=0.15)
    assert machine.now <= 3600 * HOURS


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_eight_cards_take_training_steps_for_three_quarters_of_the_hours(monkeypatch, tmp_path, seed):
    machine = Machine(cards=8, cores=64, seed=seed)
    result = machine.study(monkeypatch, tmp_path / "out", hours=HOURS)
    assert machine.stepping >= 0.75 * 8 * max(machine.now, 3600 * HOURS)
    assert result.seconds_estimated == pytest.approx(machine.now, rel=0.15)
    assert result.budgets[-1].flops >= 1.25e18
    assert max(machine.trained.values()) == 1
    assert machine.compiles == len(machine.shapes)  # No card compiles what another has.
    assert sum("trial=best" in point.folder for point in result.points) == sum(
        run.trial.startswith("seed") for run in result.runs if run.arm == "hnet"
    )


def test_a_plan_compiles_each_arm_at_most_twice_and_allows_for_few_cores(monkeypatch, tmp_path):
    machines = [Machine(cards=1, cores=cores) for cores in (8, 2)]
    many, few = (machine.study(monkeypatch, tmp_path / "out", hours=HOURS, plan=True) for machine in machines)
    assert max(machine.compiles for machine in machines) <= 4
    assert few.budgets[-1].flops < many.budgets[-1].flops


@pytest.mark.slow
def test_a_short_study_gives_up_its_fourth_budget_and_says_what_a_little_more_time_would_buy(monkeypatch, tmp_path):
    machine = Machine(cards=1, cores=8)
    result = machine.study(monkeypatch, tmp_path / "out", hours=1.8)
    assert (len(result.budgets), result.budgets[-1].flops >= 2.5e14) == (3, True)
    assert result.seconds_estimated == pytest.approx(machine.now, rel=0.15)
    assert "Four times the budgets would take" in result.notes[0]


@pytest.mark.parametrize(("cards", "slowdown"), [(1, 2.75), pytest.param(8, 2.75, marks=pytest.mark.slow)])
def test_the_time_left_follows_a_machine_that_is_slower_than_it_was_timed(monkeypatch, tmp_path, cards, slowdown):
    machine, seen = Machine(cards=cards, cores=8 * cards, slowdown=slowdown, tick=1000), []
    monkeypatch.setattr(pace, "write_json", lambda _, progress, __: seen.append((machine.now, progress)))
    result = machine.study(monkeypatch, tmp_path / "out", hours=HOURS)
    assert machine.now > 2.4 * result.seconds_estimated
    ends = [now + progress.seconds_left for now, progress in seen if now > 0.2 * machine.now]
    assert ends == pytest.approx([machine.now] * len(ends), rel=0.15)
    last = seen[-1][1]
    assert (seen[0][1].done, last.done, last.finished, last.total) == (0, 1, *[len(result.points)] * 2)


def test_status_gives_the_progress_that_the_study_last_showed(monkeypatch, tmp_path, caplog):
    machine = Machine(cards=2, cores=8, lifetime=1500)
    caplog.set_level("INFO", "hchunk")
    monkeypatch.setattr(pace, "SECONDS_BETWEEN_LINES", -1)
    with pytest.raises(PowerCut):
        machine.study(monkeypatch, tmp_path / "out", *SHORT, hours=HOURS)
    found = hchunk.status(tmp_path / "out")
    assert repr(found).splitlines()[0] == f"The study is stopped: {caplog.messages[-1]}"
    assert 0 < found.finished == sum(run.is_finished for run in machine.runs.values()) < found.total


def models(machine):
    return {folder.name: (run.identity.keys(), run.is_finished) for folder, run in machine.runs.items()}


def test_the_points_depend_neither_on_the_order_in_which_jobs_end_nor_on_a_power_cut(monkeypatch, tmp_path):
    steady = Machine(cards=1, cores=8, best={"tokens": 1, "hnet": -2})
    first = steady.study(monkeypatch, tmp_path / "out", *SHORT, hours=HOURS)
    # The other machine takes over the stored plan, with none of the runs.
    other = Machine(cards=5, cores=8, seed=1, best=steady.best)
    for other.lifetime in (500, 1100):
        with pytest.raises(PowerCut):
            other.study(monkeypatch, tmp_path / "out", *SHORT, hours=HOURS)
    assert 0 < len(other.ended) < len(steady.ended)
    other.lifetime = 1e9
    second = other.study(monkeypatch, tmp_path / "out", *SHORT, hours=HOURS)
    assert other.ended != steady.ended
    assert (second.points, models(other)) == (first.points, models(steady))
    assert max(other.trained.values()) == 1


def test_a_budget_whose_arm_always_fails_holds_up_no_other(monkeypatch, tmp_path):
    machine = Machine(cards=2, cores=8, failing=lambda job: (job.point.config.flops, job.arm) == (1e16, "hnet"))
    result = machine.study(monkeypatch, tmp_path / "out", *SHORT, hours=HOURS)
    failed = [point.folder for point in result.points if point.error]
    assert failed == [f"flops=1e+16,size={size:+d}" for size in (-1, 0, 1)]
    assert sum("trial=best" in point.folder for point in result.points) == 2 * (len(result.budgets) - 1)


def test_if_a_round_cannot_be_planned_the_running_jobs_may_save_before_they_are_killed(monkeypatch, tmp_path):
    machine, events, advance = Machine(cards=2, cores=8), [], rounds.Rounds._advance

    def fail_later(*given):
        if machine.ended:
            events.clear()
            raise HchunkError("out of memory")
        advance(*given)

    monkeypatch.setattr(rounds.Rounds, "_advance", fail_later)
    for name in ("stop", "wait", "close"):
        monkeypatch.setattr(Worker, name, lambda _, name=name: events.append(name))
    with pytest.raises(HchunkError, match="out of memory"):
        machine.study(monkeypatch, tmp_path / "out", *SHORT, hours=HOURS)
    assert events == ["stop", "stop", "wait", "wait", "close", "close"]
