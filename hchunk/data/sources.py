"""Finds the files that a path, a folder, a glob or a Hub name stands for."""

import glob
import json
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from hchunk.config.data import STDLIB, DataConfig, Source
from hchunk.data import hub
from hchunk.data.cache import cache_folder
from hchunk.data.exclusion import excluder, matches
from hchunk.data.notes import Notes
from hchunk.errors import HchunkError

STDIN = "-"

# Installed packages, tests that only some builds ship, and generated tables that nearly repeat each other.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_ESCAPED = re.compile(r"\[([*?[])\]")


@dataclass(frozen=True, slots=True)
class File:
    path: str  # or an address on the Hub, or STDIN
    relative: str  # to its source's folder

    @property
    def is_stdin(self) -> bool:
        return is_stdin(self.path)

    @property
    def is_remote(self) -> bool:
        return "://" in self.path  # A Path never keeps two slashes in a row.


@dataclass(frozen=True)
class Listing:
    source: Source
    files: list[File]
    notes: Notes


def is_stdin(source: str) -> bool:
    return source == STDIN and not os.path.exists(source)


def absolute(source: str) -> str:
    """The same source, from any working directory."""
    if source == STDLIB or is_stdin(source):
        return source
    if name := hub.parse(source):
        return str(name.absolute())
    path = os.path.expanduser(source)
    return os.path.abspath(path if os.path.exists(path) else os.path.join(glob.escape(os.getcwd()), path))


def anchored(data: DataConfig) -> DataConfig:
    """With every source absolute."""

    def anchor(entry: str | Source) -> str | Source:
        return absolute(entry) if isinstance(entry, str) else entry.model_copy(update={"path": absolute(entry.path)})

    splits = {key: getattr(data, key) for key in ("train", "validation", "test")}
    return data.model_copy(update={key: entries and list(map(anchor, entries)) for key, entries in splits.items()})


def list_sources(sources: Sequence[Source], leave_out: Path | None = None) -> list[Listing]:
    """Each source's files, in sorted order. A file that two sources read alike belongs to the first."""
    seen: set[tuple[str, str]] = set()
    listings = []
    for source in sources:
        listing = Listing(source, [], Notes())
        for file in _files(source, listing.notes, leave_out):
            identity = (file.path if file.is_remote else os.path.realpath(file.path), source.field)
            if identity in seen:
                listing.notes.add("repeated", file.path)
            else:
                seen.add(identity)
                listing.files.append(file)
        listings.append(listing)
    return listings


def _files(source: Source, notes: Notes, leave_out: Path | None) -> list[File]:
    if is_stdin(source.path):
        return [File(STDIN, STDIN)]
    if name := hub.parse(source.path):
        root, files = Path(name.name), [File(*each) for each in hub.resolve(name)]
    else:
        root, paths = _local(source.path, notes)
        for folder in filter(None, (leave_out, cache_folder())):
            if os.path.exists(inside := os.path.join(os.path.realpath(folder), "")):
                paths = [path for path in paths if not os.path.realpath(path).startswith(inside)]
        files = [File(str(path), "/".join(path.parts[len(root.parts) :])) for path in paths]
    if source.exclude and not os.path.isfile(os.path.expanduser(source.path)):  # A file named outright is wanted.
        excluded, kept = excluder(source.exclude, root), []
        for file in files:
            if excluded(file.relative):
                notes.add("excluded", file.path)
            else:
                kept.append(file)
        if files and not kept:
            raise HchunkError(
                f"{source.path}: data.exclude leaves none of its {len(files):,} files. "
                "To exempt one source, write it as {path: ..., exclude: null}."
            )
        files = kept
    return _without_bookkeeping(files) if source.format in ("auto", "arrow") else files


def _local(source: str, notes: Notes) -> tuple[Path, list[Path]]:
    """The folder that a source starts from, and its files. A path that exists is never read as a glob."""
    if source == STDLIB:
        root = Path(sysconfig.get_path("stdlib"))
        return root, sorted(file for file in _walk(root, set(), _NOT_STDLIB) if file.suffix == ".py")
    path = os.path.expanduser(source)
    skipped: set[Path] = set()
    if os.path.exists(path):
        root, found = Path(path) if os.path.isdir(path) else Path(path).parent, [Path(path)]
    else:
        root, found = _glob(path, skipped)
    if not found:
        raise HchunkError(f"{source}: no such file or folder, and no file matches it as a glob.")
    files = {file for each in found for file in (_walk(each, skipped) if each.is_dir() else [each])}
    notes.add("hidden", min(skipped, default=""), len(skipped))
    return root, sorted(files)


def _glob(pattern: str, skipped: set[Path]) -> tuple[Path, list[Path]]:
    """The folder before the first wildcard, and the matches."""
    parts = PurePath(pattern).parts
    fixed = next((at for at, part in enumerate(parts) if glob.has_magic(_ESCAPED.sub("", part))), len(parts) - 1)
    root = Path(*(_ESCAPED.sub(r"\1", part) for part in parts[:fixed]))
    # `**` follows links. The system ends one loop after 40 turns, but two make 2**40 paths.
    if "**" in parts and _count_loops(root) > 1:
        return root, [file for file in _walk(root, skipped) if matches(parts[fixed:], file.parts[len(root.parts) :])]
    return root, list(map(Path, glob.glob(pattern, recursive=True)))


def _count_loops(root: Path) -> int:
    count = 0
    for folder, names, _ in os.walk(root):
        names[:] = [name for name in names if not name.startswith(".")]
        links = [link for name in names if (link := Path(folder, name)).is_symlink()]
        count += sum(link.parent.resolve().is_relative_to(link.resolve()) for link in links)
    return count


def _walk(folder: Path, skipped: set[Path], unwanted: set[str] | None = None) -> Iterator[Path]:
    for entry in folder.iterdir():
        if unwanted and entry.name in unwanted:
            continue
        if entry.name.startswith("."):
            skipped.add(entry)
        elif entry.is_file():
            yield entry
        elif entry.is_dir() and not entry.is_symlink():  # A link to a folder can make a loop.
            yield from _walk(entry, skipped, unwanted)
        else:
            skipped.add(entry)


def _without_bookkeeping(files: list[File]) -> list[File]:
    """Of a folder that `datasets` saved, only the data files that its state.json lists."""
    unwanted: set[str] = set()
    for path in (Path(file.path) for file in files if file.path.endswith(("state.json", "dataset_dict.json"))):
        if path.name == "dataset_dict.json" and (splits := _listed_in(path, "splits")):
            if len(splits) > 1:
                raise HchunkError(
                    f"{path.parent}: holds the splits {', '.join(map(str, splits))}, which must not be mixed. "
                    f"Name one, such as {path.parent / str(splits[0])}."
                )
            unwanted.add(str(path))
        elif path.name == "state.json" and (entries := _listed_in(path, "_data_files")):
            data = {path.parent / str(entry.get("filename")) for entry in entries if isinstance(entry, dict)}
            if missing := [each for each in data if not each.exists()]:
                raise HchunkError(f"{min(missing)}: is missing, though {path} lists it.")
            others = {path, path.with_name("dataset_info.json"), *path.parent.glob("*.arrow")} - data
            unwanted.update(map(str, others))
    return [file for file in files if file.path not in unwanted]


def _listed_in(path: Path, key: str) -> list[object]:
    """Nothing, if the file is some other program's."""
    try:
        with path.open("rb") as stream:
            entries = json.loads(stream.read(2**24))[key]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    return entries if isinstance(entries, list) else []
