"""The file that marks an entry of the cache as whole, and holds the checksums that tell whether it still is."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

MANIFEST = "manifest.json"  # Its time is when the entry was last used.
CHECKED = "checked"  # Its time is when every file was last read.
# A larger file takes long to read, so it is read only if it was written to or copied, or after this many seconds.
ALWAYS_CHECKED_BYTES = 2**28
SECONDS_TRUSTED = 7 * 86_400

Facts = dict[str, Any]


def write_manifest(folder: Path, facts: Facts, label: str) -> None:
    files = {str(file.relative_to(folder)): checksum(file) for file in folder.rglob("*") if file.is_file()}
    content = {"files": files, "facts": facts, "label": label}
    (folder / MANIFEST).write_text(json.dumps(content | {"checksum": _of_json(json.loads(json.dumps(content)))}))
    for name in (*files, MANIFEST):  # Else a machine that loses power could keep the name and not the bytes.
        with (folder / name).open("rb+") as stream:
            os.fsync(stream.fileno())
    (folder / CHECKED).touch()


def checked_facts(folder: Path) -> Facts | None:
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
