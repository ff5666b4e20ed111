import json
import shutil

import pytest

import hchunk
from hchunk import HchunkError
from hchunk.runs.claim import RECORDS, holding
from hchunk.runs.folder import RunFolder
from hchunk.support.files import write_json
from hchunk.training.metrics import StepRecord, recording
from tests.helpers import FORMATS, SMALL, STORED, metrics_of, snapshot


def made_up(folder, **arms):
    """An unfinished run of 100 steps. Each arm has its steps, the seconds of one, and its validation scores by step."""
    stored = json.loads((STORED / "format-11-unfinished/unfinished.json").read_text())
    keys = {"flops": 1000, "arms": dict.fromkeys(arms, stored["arms"]["bpe"])}
    (folder / "unfinished.json").write_text(json.dumps(stored | keys))
    for name, (steps, seconds, scores) in arms.items():
        (folder / name).mkdir()
        (folder / name / f"checkpoint-{steps:010}.safetensors").touch()
        with recording(folder / name, 0, []) as metrics:
            for step in range(1, steps + 1):
                metrics.record(StepRecord(step, 10 * step, step, seconds * step, 1, 3, 4, scores.get(step)), {})
    return folder


def test_arms_are_compared_at_an_equal_share_of_the_budget(tmp_path):
    """The first arm's latest score is the best, but it was behind when it had spent what the second has."""
    found = hchunk.status(
        made_up(tmp_path, a=(90, 1, {25: 3, 50: 2.5, 75: 2}), b=(60, 2, {25: 2.9, 50: 2.4}), c=(0, 0, {}))
    )
    assert [(row.arm, row.budget, row.bits_per_byte) for row in found.standings] == [("b", 500, 2.4), ("a", 500, 2.5)]
    assert (found.done, found.seconds_left) == pytest.approx((0.5, 10 * 1 + 40 * 2 + 100 * 2))
    assert "no verdict" in repr(found)


def test_arms_with_no_point_of_the_curve_in_common_have_no_standings(tmp_path):
    assert hchunk.status(made_up(tmp_path, a=(100, 1, {100: 2}), b=(60, 1, {50: 3}))).standings == []


def test_a_half_written_row_and_steps_that_no_checkpoint_saved_do_not_count(tmp_path):
    folder = made_up(tmp_path, a=(60, 1, {})) / "a"
    next(folder.glob("checkpoint*")).rename(folder / "checkpoint-0000000040.safetensors")
    with (folder / "metrics.csv").open("a") as file:
        file.write("61,610,6")
    found = hchunk.status(tmp_path)
    assert (found.arms["a"].steps, found.arms["a"].steps_unsaved, found.seconds_left) == (40, 20, pytest.approx(60))


@pytest.mark.parametrize(
    ("held", "states"),
    [
        ([RECORDS, "a", "b", "c"], ["training", "waiting", "waiting"]),  # a resumed or continued run
        (["b", "c"], ["waiting", "training", "preparing"]),  # two jobs of a sweep
        ([], ["stopped", "stopped", "waiting"]),
    ],
)
def test_only_the_arms_that_are_being_worked_on_are_training(tmp_path, held, states):
    with holding(RunFolder(made_up(tmp_path, a=(20, 1, {}), b=(20, 1, {}), c=(0, 0, {}))), held):
        assert [arm.state for arm in hchunk.status(tmp_path).arms.values()] == states


def test_a_diverged_run_is_not_told_to_resume(tmp_path):
    (made_up(tmp_path, a=(20, 1, {})) / "a/checkpoint-0000000020-diverged.safetensors").touch()
    found = hchunk.status(tmp_path)
    assert (found.failed, found.arms["a"].state, "resume" in repr(found)) == (1, "diverged", False)


def test_a_run_is_followed_while_it_trains_and_nothing_is_written(config, tmp_path, before_step, no_figures):
    out, seen = tmp_path / "out", []

    def look():
        before = snapshot(out)
        seen.append(hchunk.status(out))
        assert snapshot(out) == before

    before_step(4, look)
    results = hchunk.train(config, SMALL, out=out)
    (live,), over = seen, hchunk.status(out)
    assert (live.state, [arm.state for arm in live.arms.values()]) == ("running", ["training", "waiting"])
    assert live.done == pytest.approx(float(metrics_of(out / "bpe")[2]["flops"]) / 1e8 / 2)
    assert (over.state, over.seconds_left) == ("finished", 0)
    scores = sorted((arm.bits_per_byte, name) for name, arm in results.arms.items())
    assert [(row.bits_per_byte, row.arm) for row in over.standings] == scores


@pytest.mark.parametrize("version", FORMATS)
def test_runs_of_every_format_have_a_status(version):
    finished, stopped = (hchunk.status(STORED / f"format-{version}{suffix}") for suffix in ("", "-unfinished"))
    assert (finished.state, finished.finished) == ("finished", len(finished.standings))
    assert (stopped.state, stopped.finished, 0 < stopped.arms["hnet"].done < 1) == ("stopped", 1, True)


def test_a_stored_study_has_a_status_whether_it_was_finished_or_not(tmp_path):
    found = hchunk.status(STORED / "study-1")
    assert (found.kind, found.state, found.finished, found.total) == ("study", "finished", 8, 8)
    assert [row.arm for row in found.standings] == ["tokens", "hnet"]
    plan = json.loads((STORED / "study-1/study.json").read_text())
    write_json(tmp_path / "study.json", {key: plan[key] for key in ("budgets", "runs")}, 1)
    shutil.copytree(STORED / "format-2", tmp_path / "flops=1,size=0")
    shutil.copytree(STORED / "format-2-unfinished", tmp_path / "flops=1,size=1")
    found = hchunk.status(tmp_path)
    assert (found.state, found.finished, found.total, found.seconds_left) == ("stopped", 1, 8, None)
    assert {row.point for row in found.standings} == {"flops=1,size=0"}


def test_another_folder_or_a_damaged_record_is_refused_by_name(tmp_path):
    for folder, message in ((tmp_path, "holds no run, sweep or study"), (tmp_path / "typo", "typo: no such folder")):
        with pytest.raises(HchunkError, match=message):
            hchunk.status(folder)
    (tmp_path / "unfinished.json").write_text("{")
    with pytest.raises(HchunkError, match=r"unfinished\.json: cannot be read"):
        hchunk.status(tmp_path)


def test_the_command_prints_json(cli):
    assert json.loads(cli("status", STORED / "format-9-unfinished", "--json").stdout)["arms"]["hnet"]["steps"] == 10
