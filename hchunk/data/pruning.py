"""Lists what the cache holds, and removes what no live process uses."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hchunk.data.cache import ENTRY, MANIFEST, PREFIX, cache_folder, claimed, drop_dead_claims, label_of
from hchunk.errors import HchunkError
from hchunk.report.display import view
from hchunk.report.run_tables import cache_view
from hchunk.support.arguments import public
from hchunk.support.locks import Lock
from hchunk.support.results import Result

DAY = 86_400


class CacheEntry(Result):
    name: str
    kind: str
    bytes: int
    last_used: float  # in seconds since 1970
    in_use: bool
    source: str  # of an entry that holds a corpus's text


class CacheContents(Result):
    _main_table = "entries"

    folder: str
    entries: list[CacheEntry]  # the largest first
    removed: list[CacheEntry] | None = None


view.register(CacheContents, cache_view)


@public
def list_cache() -> CacheContents:
    """The cache's `folder` and its `entries`, each with its kind, its bytes, its last use, and whether it is in use."""
    root = cache_folder()
    drop_dead_claims(root)
    in_use = claimed(root)
    entries = [_described(name, paths, name in in_use) for name, paths in _by_entry(root).items()]
    return CacheContents(folder=str(root), entries=sorted(filter(None, entries), key=lambda entry: -entry.bytes))


@public
def prune_cache(*, older_than: float = 0, keep_bytes: float = 0, texts: bool = False) -> CacheContents:
    """Remove entries, those that were used longest ago first. A process that is alive keeps all that it has used.

    Args:
        older_than: Spare the entries that were used within this many days.
        keep_bytes: Stop once the cache is no larger than this.
        texts: Also remove texts that came from Python. The cache may have their only copy.

    Returns:
        As `list_cache`, with the entries that were `removed`.
    """
    for name, value in {"older_than": older_than, "keep_bytes": keep_bytes}.items():
        if not value >= 0:
            raise HchunkError(f"{name}: should be 0 or more (it is {value}).")
    before, removed = list_cache(), []
    root, total = Path(before.folder), sum(entry.bytes for entry in before.entries)
    paths = _by_entry(root)
    for entry in sorted(before.entries, key=lambda entry: entry.last_used):
        if keep_bytes and total <= keep_bytes:
            break
        is_recent = older_than and time.time() - entry.last_used < older_than * DAY
        spared = entry.in_use or is_recent or (entry.kind == "texts" and not texts)
        if not spared and _remove(root, entry.name, paths.get(entry.name, [])):
            removed.append(entry)
            total -= entry.bytes
    return list_cache().replace(removed=removed)


def _by_entry(root: Path) -> dict[str, list[Path]]:
    """Each entry's folder or file, and what killed builders left of it. The user's own files are not among them."""
    found: dict[str, list[Path]] = {}
    for path in root.glob("*"):
        if ENTRY.fullmatch(path.name) and ".lock" not in path.suffixes and not path.name.startswith(PREFIX):
            found.setdefault(path.name.partition(".")[0], []).append(path)
    return found


def _described(name: str, paths: list[Path], in_use: bool) -> CacheEntry | None:
    found = list(_statuses(paths))
    if not found:
        return None
    return CacheEntry(
        name=name,
        kind=name.partition("-")[0],
        bytes=sum(count for count, _ in found),
        last_used=max(when for _, when in found),
        in_use=in_use,
        source=label_of(paths[0].with_name(name)),
    )


def _statuses(paths: list[Path]) -> Iterator[tuple[int, float]]:
    """The size and the time of all that lies in the paths."""
    for path in paths:
        with suppress(FileNotFoundError):  # A builder's scratch comes and goes.
            for inside in (path, *path.rglob("*")):
                status = inside.lstat()
                yield status.st_size * inside.is_file(), status.st_mtime


def _remove(root: Path, name: str, paths: list[Path]) -> bool:
    """A process claims an entry and then looks for its manifest. So hide the manifest, and then look for claims."""
    manifest, hidden = root / name / MANIFEST, root / name / f"{MANIFEST}.hidden"
    try:
        if not (lock := Lock.take(root / f"{name}.lock")):
            return False
        with lock:
            with suppress(FileNotFoundError):
                manifest.rename(hidden)
            if name in claimed(root):
                with suppress(FileNotFoundError):
                    hidden.rename(manifest)
                return False
            for path in paths:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
            (root / f"{name}.lock").unlink(missing_ok=True)
    except (PermissionError, FileNotFoundError):  # It is another user's, or another process has just removed it.
        return False
    return True
