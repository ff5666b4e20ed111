"""Finds the files that a path, a folder or a glob stands for."""

import glob
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from hchunk.config import STDLIB
from hchunk.errors import HchunkError

# Installed packages, tests that only some builds ship, and generated tables that nearly repeat each other.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def absolute(source: str) -> str:
    """The same source, from any working directory."""
    if source == STDLIB:
        return source
    path = os.path.expanduser(source)
    return os.path.abspath(path if os.path.exists(path) else os.path.join(glob.escape(os.getcwd()), path))


def find_files(source: str, notices: list[str], leave_out: Path | None = None) -> list[Path]:
    """In sorted order. A path that exists is never read as a glob."""
    if source == STDLIB:
        root = Path(sysconfig.get_path("stdlib"))
        return sorted(file for file in _walk(root, [], _NOT_STDLIB) if file.suffix == ".py")
    path = os.path.expanduser(source)
    matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    if not matches:
        raise HchunkError(f"{source}: no such file or folder, and no file matches it as a glob.")
    skipped: list[Path] = []
    files = {file for match in map(Path, matches) for file in (_walk(match, skipped) if match.is_dir() else [match])}
    if skipped:
        notices.append(
            f"{source}: left out {len(set(skipped))} hidden, linked or special entries, such as {min(skipped)}."
        )
    return sorted(file for file in files if not (leave_out and file.resolve().is_relative_to(leave_out.resolve())))


def _walk(folder: Path, skipped: list[Path], unwanted: set[str] | None = None) -> Iterator[Path]:
    for entry in folder.iterdir():
        if unwanted and entry.name in unwanted:
            continue
        if entry.name.startswith("."):
            skipped.append(entry)
        elif entry.is_file():
            yield entry
        elif entry.is_dir() and not entry.is_symlink():  # A link to a folder can make a loop.
            yield from _walk(entry, skipped, unwanted)
        else:
            skipped.append(entry)
