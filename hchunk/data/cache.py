"""Folders that are built once, by one process, and appear whole or not at all. Nothing in them is pickled."""

import atexit
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock, Timeout

from hchunk.errors import HchunkError
from hchunk.version import __version__

log = logging.getLogger("hchunk")

VARIABLE = "HCHUNK_CACHE"
LAYOUT = 2  # Raise it when the same inputs come to give another entry.
MANIFEST = "manifest.json"

Facts = dict[str, Any]
Kind = Literal[
    "texts", "text", "reach", "split", "windows", "overlap", "tokenizer", "ids", "ngrams", "hub", "check", "timing"
]
# The names of what hchunk puts in the cache's folder, which may also hold the user's own files.
ENTRY = re.compile(rf"({'|'.join(get_args(Kind))})-[0-9a-f]{{32}}(\.lock|\.json|\.arrow|\.[0-9a-f]{{32}}\.partial)?")


def holds_texts(path: str) -> bool:
    """Whether this is one of the Arrow files that keep texts from Python."""
    return bool(ENTRY.fullmatch(name := os.path.basename(path))) and name.startswith("texts-")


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

    def find(self, kind: Kind, inputs: object) -> Entry | None:
        """The entry, or None if it is missing or one of its files has been deleted or cut short."""
        folder = self._folder(kind, inputs)
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
            return Entry(folder, manifest["facts"]) if whole else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def get(self, kind: Kind, inputs: object, build: Callable[[Path], Facts]) -> Entry:
        """Find the entry, or have `build` fill an empty folder with it. `inputs` is all that it depends on, as JSON."""
        while not (entry := self.find(kind, inputs)):
            folder = self._folder(kind, inputs)
            try:
                with _locked(folder.with_suffix(".lock"), kind):
                    if not self.find(kind, inputs):
                        _build(folder, build)
            except OSError as error:
                raise HchunkError(
                    f"{self.root}: the cache cannot be written ({error}). "
                    f"Make room, or set {VARIABLE if self.root == cache_folder() else 'TMPDIR'} to another folder."
                ) from error
        return entry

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


@contextmanager
def _locked(path: Path, kind: Kind) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    lock = FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process, which is preparing the same %s", kind)
        held = lock.acquire()
    with held:
        yield


def _build(folder: Path, build: Callable[[Path], Facts]) -> None:
    for stale in (folder, *folder.parent.glob(f"{folder.name}.*.partial")):
        shutil.rmtree(stale, ignore_errors=True)
    # A name of its own, since a killed builder's workers may write for a moment longer.
    scratch = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    scratch.mkdir()
    try:
        facts = build(scratch)
        sizes = {str(file.relative_to(scratch)): file.stat().st_size for file in scratch.rglob("*") if file.is_file()}
        (scratch / MANIFEST).write_text(json.dumps({"sizes": sizes, "facts": facts}))
        for name in (*sizes, MANIFEST):  # Else a machine that loses power could keep the name and not the bytes.
            with (scratch / name).open("rb+") as stream:
                os.fsync(stream.fileno())
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
