"""Locks between processes. A killed process leaves none behind, even on a file system that has no locks."""

import errno
import logging
import math
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

log = logging.getLogger("hchunk")

LEASE = ".lease"
# A holder renews its lease this often. Another process takes it over when it has seen no renewal for LEASE_SECONDS.
RENEWAL_SECONDS = 2.0
LEASE_SECONDS = 30.0
POLL_SECONDS = 0.1


class Lock:
    """A lock that is held until `release`, or until the end of a `with` block."""

    def __init__(self, held: BaseFileLock) -> None:
        self._held = held

    @classmethod
    def take(cls, path: Path, patience: float = 0) -> "Lock | None":
        """Take the lock, or return None if a live process still has it after `patience` seconds."""
        if not _has_locks(path.parent):
            lease = _lease(path.with_name(path.name + LEASE), patience)
            return cls(lease) if lease else None
        lock = FileLock(path, thread_local=False)
        try:
            lock.acquire(timeout=-1 if patience == math.inf else patience)
        except Timeout:
            return None
        return cls(lock)

    def release(self) -> None:
        self._held.release()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release()


def _has_locks(folder: Path) -> bool:
    """NFS without its lock daemon has none, nor has Lustre that is mounted without `flock`."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
    return True


def _lease(path: Path, patience: float) -> SoftFileLease | None:
    """Only a renewal shows that a holder on another machine is alive, so this waits for one even with no patience."""
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=RENEWAL_SECONDS, thread_local=False)
    started = renewed = time.monotonic()
    last, said = _renewed_at(path), False
    while True:
        with suppress(Timeout):
            lease.acquire(timeout=POLL_SECONDS)
            return lease
        now, before, last = time.monotonic(), last, _renewed_at(path)
        if last != before or last is None:
            if last and now - started >= patience:
                return None
            renewed = now
        elif now - renewed > 2 * LEASE_SECONDS:  # filelock leaves one that was killed before it had been written.
            path.unlink(missing_ok=True)
        elif now - renewed > 2 * RENEWAL_SECONDS and not said:
            log.info("%s seems to be that of a killed process. It is taken over in %.0f s.", path, LEASE_SECONDS)
            said = True


def _renewed_at(path: Path) -> int | None:
    try:
        path.read_bytes()  # Opening a file has NFS fetch its time anew.
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
