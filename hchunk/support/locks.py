"""Locks between processes, through filelock."""

import errno
import functools
import logging
import math
import os
import socket
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

log = logging.getLogger("hchunk")

# What `flock` fails with on NFS without its lock daemon, and on Lustre without its `flock` option. filelock's own
# fallback knows only ENOSYS, and would take an empty lock file from any earlier `flock` for a lock that is held.
NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
LOOK_SECONDS = 5  # the longest wait for an `is_locked` of another process


class Lock:
    """A lock that is held until `release`, or until the end of a `with` block.

    The system frees the lock of a killed process. On a file system without `flock`, the lock is a file that names its
    holder. Only a process on the same machine can see that this holder has died, so others say which file to delete.
    A SLURM job also knows that its own earlier tries have ended, so a requeued job takes over their locks on any node.
    """

    def __init__(self, held: BaseFileLock) -> None:
        self._held = held
        self._receipt: Path | None = None  # a copy of the lock's file, named for the try of the job that holds it

    @classmethod
    def take(cls, path: Path, patience: float = 0, *, quietly: bool = False) -> "Lock | None":
        """Take the lock, or return None if another holder still has it after `patience` seconds.

        `quietly` leaves out the warning that names another holder's file.
        """
        try:
            hard = FileLock(path, thread_local=False, fallback_to_soft=False)
            # Someone who only looks whether the lock is held has it for an instant, and must not keep a holder out.
            return cls._acquire(hard, patience) or (None if is_locked(path) else cls._acquire(hard, LOOK_SECONDS))
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
        file = Path(f"{path}.soft")
        receipts = _receipts(file)
        for earlier in receipts[:-1]:
            with suppress(FileNotFoundError):
                holder = earlier.read_bytes()
                earlier.unlink()  # Of a job's several processes, only one gets past this.
                if file.read_bytes() == holder:
                    file.unlink()
        soft = SoftFileLock(file, thread_local=False)
        if not (lock := cls._acquire(soft, 0)) and not (quietly or soft.is_lock_held_by_us):
            _warn_once(soft.lock_file)
        if (lock := lock or cls._acquire(soft, patience)) and receipts:
            lock._receipt = receipts[-1]
            lock._receipt.write_bytes(file.read_bytes())
        return lock

    @classmethod
    def _acquire(cls, lock: BaseFileLock, patience: float) -> "Lock | None":
        try:
            lock.acquire(timeout=-1 if patience == math.inf else patience)
        except Timeout:
            return None
        return cls(lock)

    def release(self) -> None:
        if self._receipt:
            self._receipt.unlink(missing_ok=True)
        self._held.release()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release()


def is_locked(path: Path) -> bool:
    """Return True if a process holds the lock. This writes nothing, and keeps nobody from taking the lock."""
    try:
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except ImportError:  # Windows
        return path.exists()
    except OSError as error:
        if error.errno not in (errno.ENOENT, *NO_FLOCK):
            raise
    try:
        pid, host, *_ = Path(f"{path}.soft").read_text().split()
        if host == socket.gethostname():  # A holder on another machine is taken to be alive.
            with suppress(PermissionError):
                os.kill(int(pid), 0)
    except (OSError, ValueError):
        return False
    return True


def _receipts(file: Path) -> list[Path]:
    """Return a path for each try of this SLURM job, with this try's last. Outside a job there are none."""
    job, restarts = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return [Path(f"{file}.{job}-{number}") for number in range(restarts + 1)] if job else []


@functools.cache
def _warn_once(file: str) -> None:
    log.warning("Another process has the lock %s. If that process was killed, delete this file.", file)
