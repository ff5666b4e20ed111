"""Folders that are built once, by one process, and appear whole or not at all. Nothing in them is pickled.

Each process lists the entries of the cache that it uses, so that pruning spares them for as long as it lives.

The file that marks an entry of the cache as whole, and holds the checksums that tell whether it still is.
"""

import atexit
import functools
import hashlib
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

import xxhash

from hchunk.errors import HchunkError
from hchunk.support.locks import Lock
from hchunk.version import __version__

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


MANIFEST = "manifest.json"  # Its time is when the entry was last used.
CHECKED = "checked"  # Its time is when every file was last read.
# A larger file takes long to read, so it is read only if it was written to or copied, or after this many seconds.
ALWAYS_CHECKED_BYTES = 2**28
SECONDS_TRUSTED = 7 * 86_400

Metadata = dict[str, Any]


def write_manifest(folder: Path, facts: Metadata, label: str) -> None:
    files = {str(file.relative_to(folder)): checksum(file) for file in folder.rglob("*") if file.is_file()}
    content = {"files": files, "facts": facts, "label": label}
    (folder / MANIFEST).write_text(json.dumps(content | {"checksum": _of_json(json.loads(json.dumps(content)))}))
    for name in (*files, MANIFEST):  # Else a machine that loses power could keep the name and not the bytes.
        with (folder / name).open("rb+") as stream:
            os.fsync(stream.fileno())
    (folder / CHECKED).touch()


def checked_facts(folder: Path) -> Metadata | None:
    """What the entry's builder returned, or None if the entry is missing or damaged."""
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if _of_json({key: content[key] for key in ("files", "facts", "label")}) != content["checksum"]:
            return None
        checked = (folder / CHECKED).stat().st_mtime if (folder / CHECKED).exists() else 0
        due = {name: total for name, total in content["files"].items() if _is_due(folder / name, checked)}
        if any(checksum(folder / name) != total for name, total in due.items()):
            (folder / CHECKED).unlink(missing_ok=True)
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):  # A cache may be read-only.
        os.utime(folder / MANIFEST)
        if len(due) == len(content["files"]):
            (folder / CHECKED).touch()
    return content["facts"]


def label_of(folder: Path) -> str:
    try:
        return str(json.loads((folder / MANIFEST).read_bytes())["label"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def _is_due(file: Path, checked: float) -> bool:
    found = file.stat()
    return found.st_size <= ALWAYS_CHECKED_BYTES or not max(found.st_ctime, time.time() - SECONDS_TRUSTED) < checked


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


def _of_json(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


log = logging.getLogger("hchunk")

VARIABLE = "HCHUNK_CACHE"
LAYOUT = 4  # Raise it when the same inputs come to give another entry.

Kind = Literal[
    "texts", "text", "members", "reach", "split", "windows", "overlap", "tokenizer", "ids", "ngrams", "hub", "check",
    "timing",
]  # fmt: skip
# The names of what hchunk puts in the cache's folder, which may also hold the user's own files.
ENTRY = re.compile(
    rf"({'|'.join(get_args(Kind))}|claims)-[0-9a-f]{{32}}(\.lock(\.lease)?|\.json|\.arrow|\.[0-9a-f]{{32}}\.partial)?"
)


def holds_texts(path: str) -> bool:
    """Whether this is one of the Arrow files that keep texts from Python."""
    return bool(ENTRY.fullmatch(name := os.path.basename(path))) and name.startswith("texts-")


def seal_texts(path: Path) -> None:
    """Record the checksum of such a file beside it."""
    path.with_suffix(".json").write_text(json.dumps(checksum(path)))


def check_texts(path: str) -> None:
    """They cannot be made again, so damage is an error. Those of earlier releases have no checksum."""
    sealed = Path(path).with_suffix(".json")
    if sealed.exists() and sealed.read_bytes() not in (b"", json.dumps(checksum(Path(path))).encode()):
        raise HchunkError(f"{path}: held texts from Python, and is damaged. Pass them again.")


def cache_folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hchunk")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(VARIABLE) or default)))


def fingerprint(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    facts: Metadata  # what its builder returned


@dataclass(frozen=True)
class Cache:
    root: Path

    @classmethod
    def shared(cls) -> "Cache":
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
        """A cache for text that is read only once."""
        with tempfile.TemporaryDirectory(prefix="hchunk-", ignore_cleanup_errors=True) as folder:
            yield cls(Path(folder))

    def claim(self, name: str) -> Path:
        """The path of an entry, which is not pruned for as long as this process lives."""
        if self.root == cache_folder():
            claim(self.root, name.partition(".")[0])
        return self.root / name

    def find(self, kind: Kind, inputs: object) -> CacheEntry | None:
        """The entry, or None if it is missing or one of its files has been deleted or changed."""
        folder = self.claim(self._folder(kind, inputs).name)
        return None if (facts := checked_facts(folder)) is None else CacheEntry(folder, facts)

    def get(self, kind: Kind, inputs: object, build: Callable[[Path], Metadata], label: str = "") -> CacheEntry:
        """Find the entry, or have `build` fill an empty folder with it.

        `inputs` is all that it depends on, as JSON. `label` stands beside it when the cache is listed.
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
        """A folder inside an entry, as an input of another."""
        return str(folder.relative_to(self.root))

    def forget(self, kind: Kind, inputs: object) -> None:
        shutil.rmtree(self._folder(kind, inputs), ignore_errors=True)

    def _folder(self, kind: Kind, inputs: object) -> Path:
        return self.root / f"{kind}-{fingerprint([LAYOUT, __version__, inputs])}"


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
    # A name of its own, since a killed builder's workers may write for a moment longer.
    scratch = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    scratch.mkdir()
    try:
        write_manifest(scratch, build(scratch), label)
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
