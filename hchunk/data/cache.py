"""The cache on disk. An entry is a folder that one process builds, and that appears whole or not at all.

An entry's manifest has the hash of each of its files, so a damaged entry is noticed and built again. A process pins
each entry that it uses, so that pruning spares the entry while the process lives. Nothing is pickled.
"""

import atexit
import functools
import json
import logging
import math
import os
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from hchunk.errors import HchunkError
from hchunk.support.hashing import file_hash, json_hash
from hchunk.support.locks import Lock
from hchunk.version import __version__

log = logging.getLogger("hchunk")

VARIABLE = "HCHUNK_CACHE"
LAYOUT = 5  # Raise this when the same inputs come to give another entry.
MANIFEST = "manifest.json"  # Its time is when the entry was last used.
METADATA = "metadata.json"
CHECKED = "checked"  # Its time is when all of the entry's files were last hashed.
# A larger file takes long to hash, so it is hashed only if it was written to or copied, or after SECONDS_TRUSTED.
ALWAYS_CHECKED_BYTES = 2**28
SECONDS_TRUSTED = 7 * 86_400

Metadata = dict[str, Any]
Kind = Literal[
    "texts", "text", "members", "reach", "split", "windows", "overlap", "tokenizer", "ids", "ngrams", "hub", "check",
    "timing", "scores",
]  # fmt: skip
# The names of all that hchunk puts in the cache's folder, which may also hold the user's own files.
CACHE_NAME = re.compile(
    rf"({'|'.join(get_args(Kind))}|pins)-[0-9a-f]{{32}}(\.lock(\.soft)?|\.json|\.arrow|\.[0-9a-f]{{32}}\.partial)?"
)


def cache_folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hchunk")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(VARIABLE) or default)))


def fingerprint(inputs: object) -> str:
    """Return a hash of JSON data that is short enough for a file's name."""
    return json_hash(inputs)[:32]


def holds_texts(path: str) -> bool:
    """True if this is an Arrow file in which hchunk saved texts that were passed from Python."""
    return bool(re.fullmatch(r"texts-[0-9a-f]{32}\.arrow", os.path.basename(path)))


@dataclass(frozen=True)
class StoredEntry:
    """A cache entry that is whole: its folder, and the metadata that its builder returned."""

    folder: Path
    facts: Metadata


@dataclass(frozen=True)
class Cache:
    """A folder of entries, each named for its kind and for a hash of all that it depends on."""

    root: Path

    @classmethod
    def shared(cls) -> "Cache":
        """Return the user's cache. If the default folder cannot be written, a temporary one stands in for it."""
        root = cache_folder()
        try:
            # It holds copies of the text, so only a folder that the user chose may be open to others.
            root.mkdir(0o777 if os.environ.get(VARIABLE) else 0o700, parents=True, exist_ok=True)
            if not os.environ.get(VARIABLE):
                tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            if os.environ.get(VARIABLE):
                raise HchunkError(f"{VARIABLE}: {root} cannot be used as a folder ({error.strerror}).") from error
            return cls(_temporary_root(root))
        return cls(root)

    @classmethod
    @contextmanager
    def temporary(cls) -> Iterator["Cache"]:
        """Yield a cache that is deleted afterwards, for text that is read only once."""
        with tempfile.TemporaryDirectory(prefix="hchunk-", ignore_cleanup_errors=True) as folder:
            yield cls(Path(folder))

    def pin(self, name: str) -> Path:
        """Keep an entry from being pruned while this process lives, and return its path. Call this before using it."""
        if self.root == cache_folder():
            key = self.root, os.getpid()
            with _pinning, suppress(OSError):  # A cache may be read-only.
                if not (key in _pin_lists and _pin_lists[key].path.exists()):  # The folder may have been emptied.
                    _pin_lists[key] = _PinList(self.root)
                _pin_lists[key].add(name.partition(".")[0])
        return self.root / name

    def find(self, kind: Kind, inputs: object) -> StoredEntry | None:
        """Return the entry, or None if it is missing or one of its files has been deleted or changed."""
        return open_entry(self.pin(self._folder(kind, inputs).name))

    def get(self, kind: Kind, inputs: object, build: Callable[[Path], Metadata], label: str = "") -> StoredEntry:
        """Return the entry. If it is missing or damaged, `build` first fills an empty folder and returns its metadata.

        `inputs` is all that the entry depends on, as JSON. `label` is shown beside it when the cache is listed.
        """
        while not (entry := self.find(kind, inputs)):
            folder = self._folder(kind, inputs)
            try:
                with _lock(folder.with_suffix(".lock"), kind):
                    if not self.find(kind, inputs):
                        _build(folder, build, label)
            except OSError as error:
                raise HchunkError(
                    f"{self.root}: the cache cannot be written ({error}). "
                    f"Make room, or set {VARIABLE if self.root == cache_folder() else 'TMPDIR'} to another folder."
                ) from error
        return entry

    def name_of(self, folder: Path) -> str:
        """Return the name of a folder in the cache, for use among another entry's inputs."""
        return str(folder.relative_to(self.root))

    def forget(self, kind: Kind, inputs: object) -> None:
        """Delete the entry, so that the next `get` builds it again."""
        shutil.rmtree(self._folder(kind, inputs), ignore_errors=True)

    def _folder(self, kind: Kind, inputs: object) -> Path:
        # Stored runs name their texts by path, so that path is the texts' own hash, and outlasts the release.
        return self.root / f"{kind}-{inputs if kind == 'texts' else fingerprint([LAYOUT, __version__, inputs])}"


@functools.cache
def _temporary_root(root: Path) -> Path:
    log.warning("%s cannot be written, so nothing prepared is kept. Set %s to a folder that can.", root, VARIABLE)
    folder = tempfile.mkdtemp(prefix="hchunk-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _lock(path: Path, kind: Kind) -> Lock:
    if not (lock := Lock.take(path)):
        log.info("Waiting for another process, which is preparing the same %s", kind)
        lock = Lock.take(path, math.inf)
    assert lock
    return lock


def _build(folder: Path, build: Callable[[Path], Metadata], label: str) -> None:
    if (folder / MANIFEST).exists():
        log.warning("%s in the cache is damaged, so it is made again.", folder)
    for stale in (folder, *folder.parent.glob(f"{folder.name}.*.partial")):
        shutil.rmtree(stale, ignore_errors=True)
    # The scratch folder has a unique name, since a killed builder's workers may write for a moment longer.
    scratch = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    scratch.mkdir()
    try:
        (scratch / METADATA).write_text(json.dumps({"facts": build(scratch), "label": label}))
        _write_manifest(scratch)
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_manifest(folder: Path) -> None:
    hashes = {file.relative_to(folder).as_posix(): file_hash(file) for file in folder.rglob("*") if file.is_file()}
    (folder / MANIFEST).write_text(json.dumps(hashes))
    for name in (*hashes, MANIFEST):  # Else a machine that loses power could keep the name and not the bytes.
        with (folder / name).open("rb+") as stream:
            os.fsync(stream.fileno())
    (folder / CHECKED).touch()


def open_entry(folder: Path) -> StoredEntry | None:
    """Check an entry against its manifest, and mark it as used. Return None if it is missing or damaged."""
    try:
        hashes = dict(json.loads((folder / MANIFEST).read_bytes()))
        checked = (folder / CHECKED).stat().st_mtime if (folder / CHECKED).exists() else 0
        due = [name for name in hashes if _needs_check(folder / name, checked)]
        if METADATA not in hashes or any(file_hash(folder / name) != hashes[name] for name in due):
            (folder / CHECKED).unlink(missing_ok=True)
            return None
        facts = json.loads((folder / METADATA).read_bytes())["facts"]
    except (OSError, ValueError, TypeError):
        return None
    with suppress(OSError):  # A cache may be read-only.
        os.utime(folder / MANIFEST)
        if len(due) == len(hashes):
            (folder / CHECKED).touch()
    return StoredEntry(folder, facts)


def _needs_check(file: Path, checked: float) -> bool:
    found = file.stat()
    return found.st_size <= ALWAYS_CHECKED_BYTES or not max(found.st_ctime, time.time() - SECONDS_TRUSTED) < checked


class _PinList:
    """A file that names the entries that this process uses. The lock beside it shows that the process is alive."""

    def __init__(self, root: Path) -> None:
        self.path, self.names, self.process = root / f"pins-{uuid.uuid4().hex}", set[str](), os.getpid()
        self.lock = Lock.take(self.path.with_suffix(".lock"))
        atexit.register(self.drop)

    def add(self, name: str) -> None:
        if name not in self.names:
            with self.path.open("a") as file:
                file.write(f"{name}\n")
            self.names.add(name)

    def drop(self) -> None:
        if self.lock and self.process == os.getpid():
            _remove_pin_list(self.path, self.lock)


_pin_lists: dict[tuple[Path, int], _PinList] = {}  # by the cache's folder and the process
_pinning = threading.Lock()


def pinned(root: Path, *, drop_dead: bool = False) -> set[str]:
    """Return the names of the pinned entries. `drop_dead` first removes the lists that killed processes left."""
    names: set[str] = set()
    for path in root.glob("pins-" + "[0-9a-f]" * 32):
        with suppress(OSError):  # Another user's list counts as alive.
            if drop_dead and (lock := Lock.take(path.with_suffix(".lock"))):
                _remove_pin_list(path, lock)
        with suppress(FileNotFoundError):
            names.update(path.read_text().split())
    return names


def _remove_pin_list(path: Path, lock: Lock) -> None:
    with suppress(OSError), lock:
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
