"""Locks between processes, through filelock."""

import errno
import functools
import logging
import math
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

log = logging.getLogger("hchunk")

# What `flock` fails with on NFS without its lock daemon, and on Lustre without its `flock` option. filelock's own
# fallback knows only ENOSYS, and would take an empty lock file from any earlier `flock` for a lock that is held.
NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


class Lock:
    """A lock that is held until `release`, or until the end of a `with` block.

    The system frees the lock of a killed process. On a file system without `flock`, the lock is a file that names its
    holder. Only a process on the same machine can see that this holder has died, so others say which file to delete.
    """

    def __init__(self, held: BaseFileLock) -> None:
        self._held = held

    @classmethod
    def take(cls, path: Path, patience: float = 0) -> "Lock | None":
        """Take the lock, or return None if another holder still has it after `patience` seconds."""
        try:
            return cls._acquire(FileLock(path, thread_local=False, fallback_to_soft=False), patience)
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
        soft = SoftFileLock(f"{path}.soft", thread_local=False)
        if not (lock := cls._acquire(soft, 0)) and not soft.is_lock_held_by_us:
            _warn_once(soft.lock_file)
        return lock or cls._acquire(soft, patience)

    @classmethod
    def _acquire(cls, lock: BaseFileLock, patience: float) -> "Lock | None":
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


@functools.cache
def _warn_once(file: str) -> None:
    log.warning("Another process has the lock %s. If that process was killed, delete this file.", file)
