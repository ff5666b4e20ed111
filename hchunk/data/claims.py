"""Each process lists the entries of the cache that it uses, so that pruning spares them for as long as it lives."""

import atexit
import os
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from hchunk.locks import Lock

PREFIX = "claims-"


class _Claims:
    """One process's list. The lock beside it tells others that the process is alive."""

    def __init__(self, root: Path) -> None:
        self.path, self.names, self.process = root / f"{PREFIX}{uuid.uuid4().hex}", set[str](), os.getpid()
        self.lock = Lock.take(self.path.with_suffix(".lock"))
        atexit.register(self.drop)

    def add(self, name: str) -> None:
        if name not in self.names:
            with self.path.open("a") as file:
                file.write(f"{name}\n")
            self.names.add(name)

    def drop(self) -> None:
        if self.lock and self.process == os.getpid():
            _remove(self.path, self.lock)


_own: dict[tuple[Path, int], _Claims] = {}
_one_thread = threading.Lock()


def claim(root: Path, name: str) -> None:
    """Call this before looking for the entry."""
    key = root, os.getpid()
    with _one_thread, suppress(OSError):  # A cache may be read-only.
        if not (key in _own and _own[key].path.exists()):  # The folder may have been emptied meanwhile.
            _own[key] = _Claims(root)
        _own[key].add(name)


def claimed(root: Path) -> set[str]:
    names: set[str] = set()
    for path in _lists(root):
        with suppress(FileNotFoundError):
            names.update(path.read_text().split())
    return names


def drop_dead_claims(root: Path) -> None:
    """Remove the lists that killed processes left."""
    for path in _lists(root):
        with suppress(OSError):  # Another user's list counts as alive.
            if lock := Lock.take(path.with_suffix(".lock")):
                _remove(path, lock)


def _lists(root: Path) -> list[Path]:
    return list(root.glob(PREFIX + "[0-9a-f]" * 32))


def _remove(path: Path, lock: Lock) -> None:
    with suppress(OSError), lock:
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
