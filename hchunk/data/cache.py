"""Folders that are built once, by one process, and appear whole or not at all. Nothing in them is pickled."""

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
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from hchunk.data.claims import claim
from hchunk.data.manifest import MANIFEST, checked_facts, checksum, write_manifest
from hchunk.data.manifest import Facts as Facts
from hchunk.errors import HchunkError
from hchunk.locks import Lock
from hchunk.version import __version__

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
class Entry:
    folder: Path
    facts: Facts  # what its builder returned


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

    def find(self, kind: Kind, inputs: object) -> Entry | None:
        """The entry, or None if it is missing or one of its files has been deleted or changed."""
        folder = self.claim(self._folder(kind, inputs).name)
        return None if (facts := checked_facts(folder)) is None else Entry(folder, facts)

    def get(self, kind: Kind, inputs: object, build: Callable[[Path], Facts], label: str = "") -> Entry:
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


def _build(folder: Path, build: Callable[[Path], Facts], label: str) -> None:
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
