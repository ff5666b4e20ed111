import errno
import socket
import subprocess
import sys
import threading

import pytest

from hchunk.support.locks import Lock, is_locked

fcntl = pytest.importorskip("fcntl")

HOLDER = """
import fcntl, pathlib, sys
def flock(*_): raise OSError(int(sys.argv[2]), "no locks")
if sys.argv[2] != "None": fcntl.flock = flock
from hchunk.support.locks import Lock
held = Lock.take(pathlib.Path(sys.argv[1]))
print(bool(held), flush=True)
sys.stdin.read()
"""


def holder(path, code):
    command = [sys.executable, "-c", HOLDER, path, str(code)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "True\n"
    return process


@pytest.mark.parametrize("code", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL])
def test_on_any_file_system_a_lock_has_one_holder_until_it_is_killed_or_releases(tmp_path, code, without_locks):
    if code:
        without_locks(code)
    with holder(tmp_path / "lock", code) as process:
        assert Lock.take(tmp_path / "lock") is None
        process.kill()
    first = Lock.take(tmp_path / "lock")
    assert Lock.take(tmp_path / "lock") is None
    threading.Timer(0.05, first.release).start()
    with Lock.take(tmp_path / "lock", patience=60):
        assert Lock.take(tmp_path / "lock") is None


def test_a_lock_has_one_holder_even_if_the_last_one_removes_the_file(tmp_path, monkeypatch):
    path, removed = tmp_path / "lock", []

    def flock(descriptor, operation, real=fcntl.flock):
        if path.exists() and not removed:
            removed.append(path.unlink())
        return real(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    with Lock.take(path, patience=5):
        assert removed
        assert Lock.take(path) is None


def test_without_flock_a_holder_on_another_machine_keeps_the_lock_and_its_file_is_named(
    tmp_path, caplog, without_locks
):
    with holder(tmp_path / "lock", errno.ENOLCK) as process:
        process.kill()
    left = tmp_path / "lock.soft"
    left.write_text(left.read_text().replace(socket.gethostname(), "elsewhere"))
    without_locks()
    assert [Lock.take(tmp_path / "lock"), Lock.take(tmp_path / "lock", patience=0.1)] == [None, None]
    (message,) = caplog.messages
    assert str(left) in message
    left.unlink()
    with Lock.take(tmp_path / "lock"):
        assert left.exists()


@pytest.mark.parametrize(("job", "restarts", "takes"), [("7", "1", False), ("8", "2", False), ("7", "3", True)])
def test_without_flock_only_a_later_try_of_its_job_takes_over_from_a_holder_on_another_node(
    tmp_path, monkeypatch, without_locks, job, restarts, takes
):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with holder(tmp_path / "lock", errno.ENOLCK) as process:
        process.kill()
    for left in tmp_path.glob("lock.soft*"):
        left.write_text(left.read_text().replace(socket.gethostname(), "elsewhere"))
    without_locks()
    monkeypatch.setenv("SLURM_JOB_ID", job)
    monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
    lock = Lock.take(tmp_path / "lock")
    assert bool(lock) == takes
    if lock:
        with lock:
            assert Lock.take(tmp_path / "lock") is None
        assert not list(tmp_path.glob("lock.soft*"))


def test_a_requeued_job_leaves_a_lock_that_another_process_has_taken_since(tmp_path, monkeypatch, without_locks):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with holder(tmp_path / "lock", errno.ENOLCK) as process:
        process.kill()
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    without_locks()
    with Lock.take(tmp_path / "lock", patience=60):
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        assert Lock.take(tmp_path / "lock") is None


@pytest.mark.parametrize("code", [None, errno.ENOLCK])
def test_looking_tells_a_live_holder_from_a_killed_one(tmp_path, code, without_locks):
    if code:
        without_locks(code)
    path = tmp_path / "lock"
    assert (is_locked(path), list(tmp_path.iterdir())) == (False, [])
    with holder(path, code) as process:
        assert is_locked(path)
        process.kill()
    assert not is_locked(path)


def test_someone_who_looks_keeps_no_holder_out(tmp_path):
    with (tmp_path / "lock").open("w") as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        threading.Timer(0.05, fcntl.flock, [looking, fcntl.LOCK_UN]).start()
        with Lock.take(tmp_path / "lock"):
            assert is_locked(tmp_path / "lock")
