import errno
import os
import socket
import subprocess
import sys
import threading

import pytest

from hchunk.support import locks
from hchunk.support.locks import Lock

fcntl = pytest.importorskip("fcntl")

KILLED = """
import os, pathlib, sys
from hchunk.support import locks
locks._has_locks, locks.RENEWAL_SECONDS, locks.LEASE_SECONDS = lambda folder: False, 0.02, 0.2
held = locks.Lock.take(pathlib.Path(sys.argv[1]))
os.kill(os.getpid(), 9)
"""


def without_locks(monkeypatch, code=errno.ENOLCK):
    def flock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(locks, "POLL_SECONDS", 0.01)


@pytest.mark.parametrize("code", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_lock_has_one_holder_on_any_file_system(tmp_path, monkeypatch, code):
    if code:
        without_locks(monkeypatch, code)
    first = Lock.take(tmp_path / "lock")
    assert first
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


def test_what_a_killed_process_left_is_taken_over(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "lock"], check=False)
    left = (tmp_path / "lock.lease").read_text()
    without_locks(monkeypatch)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    (tmp_path / "lock").write_text("1\nelsewhere\n")  # An earlier release's soft lock.
    for content in (left, left.replace(socket.gethostname(), "elsewhere"), ""):
        (tmp_path / "lock.lease").write_text(content)
        with Lock.take(tmp_path / "lock"):
            assert f"={os.getpid()}\n" in (tmp_path / "lock.lease").read_text()
