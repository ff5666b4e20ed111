"""Real workers. This module imports little, since each of them imports it to find its job."""

import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock

from hchunk import HchunkError
from hchunk.support import workers

log = logging.getLogger("hchunk")


def ignore(_):
    pass


def run_apart(job, advance):
    with closing(workers.Worker()) as worker:
        return worker.run(job, advance)


def run_python(*arguments, **options):
    """Workers share the standard error of their parent, so this returns only once they too have ended."""
    environment = os.environ | {"HCHUNK_WORKERS": "2", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-W", "error", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, **options)


@pytest.fixture(scope="module")
def worker():
    with closing(workers.Worker()) as started:
        yield started


def square(number, advance):
    time.sleep(0.1 * (number == 0))
    advance(number)
    return number**2, os.getpid()


def test_results_come_in_order_and_only_a_few_jobs_run_ahead(monkeypatch):
    monkeypatch.setenv("HCHUNK_WORKERS", "2")
    numbers, meter = iter(range(100)), workers.Meter("", 0)
    with closing(workers.run((partial(square, number) for number in numbers), meter, parallel=True)) as results:
        squares, pids = zip(*(next(results) for _ in range(6)), strict=True)
    assert (squares, len(set(pids) - {os.getpid()}), next(numbers)) == ((0, 1, 4, 9, 16, 25), 2, 9)
    assert sum(range(6)) <= meter.done <= sum(range(9))
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)


def be_killed(advance):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_is_an_error_that_names_the_corpus_only_for_a_data_job(monkeypatch):
    monkeypatch.setenv("HCHUNK_WORKERS", "2")
    with pytest.raises(HchunkError, match=r"^Preparing the corpus failed.*status -9.*HCHUNK_WORKERS"):
        list(workers.run([be_killed], workers.Meter("", 1), parallel=True))
    with pytest.raises(HchunkError, match=r"^A worker process ended with status -9, [a-z ]* memory ran out\.$"):
        run_apart(be_killed, ignore)


def crash_beside_a_child(advance):
    if not (child := os.fork()):
        time.sleep(600)
    advance(child)
    os._exit(7)


def test_a_crash_gives_its_status_though_a_child_of_the_job_lives_on():
    children = []
    with pytest.raises(workers.Ended) as caught:
        run_apart(crash_beside_a_child, children.append)
    os.kill(children[0], signal.SIGKILL)
    assert caught.value.status == 7


class Odd(Exception):
    """It cannot be unpickled."""

    def __init__(self, *, reason):
        super().__init__(reason)


def fail(kind, _):
    if kind == "nested":
        run_apart(sys.exit, ignore)
    if kind == "file":
        Path("no/such/file").read_text()
    if kind == "result":
        return lambda: None
    raise Odd(reason="first line\nsecond line") if kind == "odd" else HchunkError("key: is wrong.")


@pytest.mark.parametrize(
    ("kind", "error", "message", "source"),
    [
        ("odd", workers.JobError, "^Odd: first line$", "raise Odd"),
        ("ours", HchunkError, r"^key: is wrong\.$", "raise Odd"),
        ("file", FileNotFoundError, "no/such/file", ".read_text()"),
        ("result", workers.JobError, "local object", "pickle.dumps"),
        ("nested", HchunkError, "ended with status 1", "run_apart(sys.exit"),
    ],
)
def test_an_error_comes_with_its_traceback_and_the_worker_goes_on(worker, kind, error, message, source):
    with pytest.raises(error, match=message) as caught:
        worker.run(partial(fail, kind), ignore)
    assert (type(caught.value), source in "".join(traceback.format_exception(caught.value))) == (error, True)
    assert worker.run(partial(square, 3), ignore) == (9, worker.process.pid)


def talk(advance):
    print("from a library")
    log.warning("%d%% odd", 5)
    for step in range(1000):
        log.info("step", extra={"task": "training", "done": step / 1000})
    log.info("window", extra={"task": "scoring", "done": 0.5})
    advance(4)


def test_the_log_is_relayed_with_progress_thinned_and_prints_stay_out_of_the_results(caplog, capfd):
    counts = []
    with caplog.at_level(logging.INFO, "hchunk"):
        run_apart(talk, counts.append)
    first, *steps, last = caplog.records
    assert (first.levelname, first.getMessage(), last.task, last.done) == ("WARNING", "5% odd", "scoring", 0.5)
    assert (steps[0].done, len(steps) < 500, counts) == (0, True, [4])
    assert capfd.readouterr() == ("", "from a library\n")


def variable(name, _):
    return os.environ[name]


def test_a_worker_has_one_thread_unless_told_otherwise(worker, monkeypatch):
    names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "HCHUNK_WORKERS"]
    assert [worker.run(partial(variable, name), ignore) for name in names] == ["1"] * 5
    monkeypatch.setenv("RAYON_NUM_THREADS", "3")
    with closing(workers.Worker(one_thread=False)) as free:
        assert free.run(partial(variable, "RAYON_NUM_THREADS"), ignore) == "3"


@pytest.mark.parametrize("graceful", [False, True])
def test_from_its_first_moment_a_worker_ignores_ctrl_c_and_only_a_graceful_one_heeds_sigterm(graceful):
    with closing(workers.Worker(graceful=graceful)) as started:
        for number in (signal.SIGINT, signal.SIGHUP, *([] if graceful else [signal.SIGTERM])):
            started.process.send_signal(number)
        assert started.run(callable, ignore) is True
        started.process.terminate()
        if not graceful:
            assert started.run(callable, ignore) is True
            started.stop()
        assert started.process.wait(60) == -(signal.SIGTERM if graceful else signal.SIGKILL)


@pytest.mark.parametrize("form", ["file", "-c", "-"])
def test_a_script_with_no_main_guard_runs_once(tmp_path, form):
    script = "from hchunk.support import workers\n"
    script += "print('began'); worker = workers.Worker(); print(worker.run(callable, print))"
    script += "; worker.close()"
    (tmp_path / "file").write_text(script)
    done = run_python(form, script, cwd=tmp_path, input=script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "began\nTrue\n", "")


def test_workers_end_quietly_when_their_parent_is_killed():
    script = (
        "import itertools, os; from hchunk.support import workers\n"
        "results = workers.run(itertools.repeat(callable), workers.Meter('', 0), parallel=True)\n"
        "next(results); os.kill(os.getpid(), 9)"
    )
    done = run_python("-c", script)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, "")


def save_when_stopped(lock, advance):
    # As in training, the handler itself logs nothing: it may have interrupted a message, whose lock is still held.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        run_apart(hang, advance)
    finally:
        log.info("Nobody hears this.")
        with FileLock(lock, timeout=30):
            print("saved")


def hang(advance):
    advance(1)
    time.sleep(600)


def test_a_killed_parents_lock_is_free_while_its_worker_saves_and_a_hung_grandchild_ends(tmp_path):
    script = (
        "import functools, os, filelock; from hchunk.support import workers; from tests.support import test_workers\n"
        "with filelock.FileLock('lock'):\n"
        "    job = functools.partial(test_workers.save_when_stopped, 'lock')\n"
        "    workers.Worker(graceful=True).run(job, lambda _: os.kill(os.getpid(), 9))"
    )
    done = run_python("-c", script, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, "saved\n")
