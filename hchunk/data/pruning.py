"""Lists what the cache holds, and removes what no live process uses."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hchunk.data.cache import CACHE_NAME, MANIFEST, METADATA, cache_folder, pinned
from hchunk.errors import HchunkError
from hchunk.report.display import view
from hchunk.report.views import cache_view
from hchunk.support.arguments import public
from hchunk.support.locks import Lock
from hchunk.support.results import Result

DAY = 86_400


class CacheEntry(Result):
    """One entry of the cache, as `list_cache` describes it."""

    name: str
    kind: str
    bytes: int
    last_used: float  # in seconds since 1970
    in_use: bool
    source: str  # of an entry that holds a corpus's text


class CacheContents(Result):
    """The cache's entries, and after `prune_cache` those that were removed."""

    _main_table = "entries"

    folder: str
    entries: list[CacheEntry]  # the largest first
    removed: list[CacheEntry] | None = None


view.register(CacheContents, cache_view)


@public
def list_cache() -> CacheContents:
    """List what the cache holds.

    Returns:
        The cache's `folder` and its `entries`, each with its kind, its size, its last use, and whether it is in use.
    """
    root = cache_folder()
    in_use = pinned(root, drop_dead=True)
    entries = [_describe(name, paths, name in in_use) for name, paths in _by_entry(root).items()]
    return CacheContents(folder=str(root), entries=sorted(filter(None, entries), key=lambda entry: -entry.bytes))


@public
def prune_cache(*, older_than: float = 0, keep_bytes: float = 0, texts: bool = False) -> CacheContents:
    """Remove cache entries, the least recently used first. Entries that a live process has used are spared.

    Args:
        older_than: Spare the entries that were used within this many days.
        keep_bytes: Stop once the cache is no larger than this.
        texts: Also remove texts that came from Python. The cache may have their only copy.

    Returns:
        What `list_cache` returns afterwards, with the entries that were `removed`.

    Raises:
        HchunkError: If `older_than` or `keep_bytes` is negative.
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
    """Return the paths of each entry, with what killed builders left of it. The user's own files are skipped."""
    found: dict[str, list[Path]] = {}
    for path in root.glob("*"):
        if CACHE_NAME.fullmatch(path.name) and ".lock" not in path.suffixes and not path.name.startswith("pins-"):
            found.setdefault(path.name.partition(".")[0], []).append(path)
    return found


def _describe(name: str, paths: list[Path], in_use: bool) -> CacheEntry | None:
    found = list(_sizes_and_times(paths))
    if not found:
        return None
    return CacheEntry(
        name=name,
        kind=name.partition("-")[0],
        bytes=sum(count for count, _ in found),
        last_used=max(when for _, when in found),
        in_use=in_use,
        source=_label(paths[0].with_name(name)),
    )


def _label(folder: Path) -> str:
    try:
        return str(json.loads((folder / METADATA).read_bytes())["label"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def _sizes_and_times(paths: list[Path]) -> Iterator[tuple[int, float]]:
    """Yield the size and the modification time of everything in the paths."""
    for path in paths:
        with suppress(FileNotFoundError):  # A builder's scratch comes and goes.
            for inside in (path, *path.rglob("*")):
                status = inside.lstat()
                yield status.st_size * inside.is_file(), status.st_mtime


def _remove(root: Path, name: str, paths: list[Path]) -> bool:
    """Delete an entry unless it is pinned or being built, and return whether it was deleted.

    A process pins an entry and then reads its manifest. So this hides the manifest first, and then looks for pins.
    """
    manifest, hidden = root / name / MANIFEST, root / name / f"{MANIFEST}.hidden"
    try:
        if not (lock := Lock.take(root / f"{name}.lock")):
            return False
        with lock:
            with suppress(FileNotFoundError):
                manifest.rename(hidden)
            if name in pinned(root):
                with suppress(FileNotFoundError):
                    hidden.rename(manifest)
                return False
            for path in paths:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
            (root / f"{name}.lock").unlink(missing_ok=True)
    except (PermissionError, FileNotFoundError):  # The entry is another user's, or was just removed.
        return False
    return True
