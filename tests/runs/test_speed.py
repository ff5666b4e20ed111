"""A plan's time and memory. The clock is a fake, on which a step takes as long as its FLOPs say."""

import itertools
import time
from types import SimpleNamespace

import pytest

import hchunk
from hchunk.runs import speed
from tests.cli.test_cli import cli


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Each step takes a second for every 1e9 FLOPs. It is the list of the layouts that were timed."""
    timed_step, layouts = speed.timed_step, []

    def fake(trainer, batches):
        step = timed_step(trainer, batches)
        layouts.append(str(trainer.model.arm.layout))
        return step._replace(seconds=step.outcome.flops / 1e9)

    monkeypatch.setenv("HCHUNK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(speed, "timed_step", fake)
    monkeypatch.setattr(speed, "_seconds_to_update", lambda trainer: 0)
    monkeypatch.setattr(speed, "_process_memory", lambda: 0)
    return layouts


def test_the_time_is_the_budget_over_the_speed_and_a_timing_is_reused_for_an_hour(config, timings, monkeypatch):
    plan = hchunk.plan(config, ["flops=5e10"])
    assert [arm.seconds_estimated for arm in plan.arms.values()] == pytest.approx([50, 50])
    assert plan.seconds_estimated > 100
    assert all(12 * arm.parameters < arm.peak_memory <= plan.peak_memory for arm in plan.arms.values())
    steps = len(timings)
    assert "50.0 seconds" in cli("plan", config, "flops=5e10").stdout
    assert len(timings) == steps
    clock = SimpleNamespace(time=itertools.count(time.time() + 3601).__next__, perf_counter=time.perf_counter)
    monkeypatch.setattr(speed, "time", clock)
    hchunk.plan(config, ["flops=5e10"])
    assert len(timings) == 2 * steps


def test_a_smaller_model_stands_in_for_a_large_one_and_gives_about_its_memory(config, timings, monkeypatch, tmp_path):
    deep = ["arms.hnet=null", "arms.bpe.layout=[T6]", "arms.bpe.width=64", "arms.bpe.mlp_ratio=2"]
    whole = hchunk.plan(config, deep)
    monkeypatch.setenv("HCHUNK_CACHE", str(tmp_path / "other"))
    monkeypatch.setitem(speed.LIMITS, "cpu", speed.Limit(parameters=1e5, flops=1e9))
    scaled = hchunk.plan(config, deep)
    assert list(dict.fromkeys(timings)) == ["[T6]", "[T1]"]
    assert [any("scaled up" in note for note in plan.notes) for plan in (whole, scaled)] == [False, True]
    assert scaled.peak_memory == pytest.approx(whole.peak_memory, rel=0.25)


def test_a_run_that_cannot_fit_gets_a_warning(config, timings, monkeypatch):
    monkeypatch.setattr("hchunk.runs.plan.memory", lambda device: 1000)
    assert any("the device has 1.0 kB" in warning for warning in hchunk.plan(config).warnings)


@pytest.mark.parametrize("arguments", [["device=cuda:99"], ["--no-timed"]])
def test_a_plan_for_another_machine_has_no_time(config, timings, arguments):
    shown = cli("plan", config, *arguments).stdout
    assert ("parameters" in shown, "expected" in shown, timings) == (True, False, [])
