"""Sweeps through submitit, on its local executor."""

import os
import signal
import sys
import threading
import time
from functools import partial

import pytest

import hchunk
from hchunk import HchunkError
from hchunk.support.workers import JobError
from hchunk.sweeps import cluster
from hchunk.sweeps.cluster import Cluster, ClusterWorker
from hchunk.training.signals import deferring_signals
from tests.helpers import SMALL


@pytest.fixture
def worker(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "POLL_SECONDS", 0.05)
    return ClusterWorker(Cluster("local", [], tmp_path, "cpu", 1))


@pytest.mark.usefixtures("no_plots")
@pytest.mark.end_to_end
def test_a_sweep_on_the_local_executor_gives_a_plain_runs_score(config, tmp_path):
    keys = [*SMALL, "arms.hnet=null"]
    (row,) = hchunk.sweep(config, keys, out=tmp_path / "sweep", cluster="local", submit=["timeout_min=9"]).ranking
    assert row.bits_per_byte == pytest.approx(
        hchunk.train(config, keys, out=tmp_path / "run").arms["bpe"].bits_per_byte
    )
    assert "Training on" in next(tmp_path.glob("sweep/.cluster/*.err")).read_text()


def fail(error, advance):
    raise error


def run_out_of_time(folder, advance):
    """The first try is told in mid-step that its time is up."""
    if not (folder / "saved").exists():
        with deferring_signals():
            os.kill(os.getpid(), signal.SIGUSR2)
            (folder / "saved").write_text("a step")
    return (folder / "saved").read_text()


def wait_for_ever(folder, advance):
    (folder / "pid").write_text(str(os.getpid()))
    time.sleep(600)


@pytest.mark.slow
def test_a_job_that_runs_out_of_time_saves_first_and_is_run_again(worker, tmp_path):
    assert worker.run(partial(run_out_of_time, tmp_path), None) == "a step"


@pytest.mark.slow
def test_a_mistake_keeps_its_message_and_a_crash_names_its_log(worker):
    with pytest.raises(HchunkError, match=r"^no such corpus$"):
        worker.run(partial(fail, HchunkError("no such corpus")), None)
    with pytest.raises(JobError, match=r"Its log is .*\.err"):
        worker.run(partial(fail, ZeroDivisionError()), None)


@pytest.mark.slow
def test_stopping_cancels_the_job(worker, tmp_path):
    def stop():
        while not (tmp_path / "pid").exists():
            time.sleep(0.1)
        worker.stop()

    threading.Thread(target=stop, daemon=True).start()
    with pytest.raises(HchunkError, match="was cancelled"):
        worker.run(partial(wait_for_ever, tmp_path), None)
    while os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}"):  # The test's time limit is the assertion.
        time.sleep(0.1)


def test_a_wrong_parameter_and_a_missing_extra_are_named_before_anything_is_written(config, tmp_path, monkeypatch):
    with pytest.raises(HchunkError, match=r"--submit: .*timeout_mins"):
        hchunk.sweep(config, SMALL, out=tmp_path / "out", cluster="local", submit=["timeout_mins=9"])
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(HchunkError, match=r"hchunk\[slurm\]"):
        hchunk.sweep(config, SMALL, out=tmp_path / "out", cluster="slurm")
    assert not (tmp_path / "out").exists()
