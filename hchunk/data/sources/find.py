"""Finds the files that a path, a folder, a glob or a Hub name stands for."""

import glob
import os
import re
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path, PurePath

from hchunk.config.data import PYTHON, SPLITS, DataConfig, Source
from hchunk.data.cache import CACHE_NAME, Cache, cache_folder, holds_texts
from hchunk.data.sources import hub, layouts
from hchunk.data.sources.data_sets import files_by_card, files_by_name, front_matter, note_unread_card, without_metadata
from hchunk.data.sources.layouts import note_mixed
from hchunk.data.sources.listing import Listing, compile_globs, exclusion
from hchunk.data.stats import ReadStats
from hchunk.data.streams import STDIN, SourceFile, is_stdin
from hchunk.errors import HchunkError

# Installed packages, tests that only some builds ship, and generated tables that nearly repeat each other.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_ESCAPED = re.compile(r"\[([*?[])\]")


class AllExcluded(HchunkError):
    """`data.exclude` leaves none of a source's files."""


def absolute(source: str) -> str:
    """Rewrite a source so that it means the same from any working directory."""
    if source == PYTHON or is_stdin(source):
        return source
    if name := hub.parse(source):
        return str(name.absolute())
    path = os.path.expanduser(source)
    return os.path.abspath(path if os.path.exists(path) else os.path.join(glob.escape(os.getcwd()), path))


def anchored(data: DataConfig) -> DataConfig:
    """Return the config with every source made absolute."""

    def anchor(entry: str | Source) -> str | Source:
        return absolute(entry) if isinstance(entry, str) else entry.model_copy(update={"path": absolute(entry.path)})

    splits = {key: getattr(data, key) for key in SPLITS}
    return data.model_copy(update={key: entries and list(map(anchor, entries)) for key, entries in splits.items()})


def list_sources(
    sources: Sequence[Source],
    leave_out: Sequence[Path] = (),
    reach: Callable[[Listing], int] = lambda listing: len(listing.files),
) -> list[Listing]:
    """List each source's files in sorted order. A file that two sources name belongs to the first that reads it.

    Folders in `leave_out` are skipped. `reach` counts the files that a source reads before its `max_bytes`, and is
    called only where that matters.
    """
    listings = [Listing(source, [], ReadStats(), []) for source in sources]
    roots, found = (
        zip(*(_find_files(listing, leave_out) for listing in listings), strict=True) if listings else ((), ())
    )
    owners: dict[Hashable, tuple[int, int]] = {}  # The source, and the file's place in it.
    reached: dict[int, int] = {}

    def gets_to(owner: int, place: int) -> bool:
        if place and sources[owner].max_bytes and owner not in reached:
            reached[owner] = reach(listings[owner])
        return not place or place < reached.get(owner, place + 1)

    for number, (listing, files, origin) in enumerate(
        zip(listings, found, _group_prefixes(sources, roots), strict=True)
    ):
        for file in files:
            identity = identity_of(file, listing.source)
            if identity in owners and owners[identity][0] == number:
                listing.stats.add("repeated", file.path)
            elif identity in owners and gets_to(*owners[identity]):
                listing.stats.add("taken", file.path)
            else:
                owners[identity] = number, len(listing.files)
                listing.files.append(replace(file, origin=origin) if origin else file)
    return listings


def identity_of(file: SourceFile, source: Source) -> Hashable:
    """Return a key that is equal for two paths to the same text of the same file."""
    return file.path if file.is_remote else os.path.realpath(file.path), source.field, file.members


def _without_held_out(files: list[SourceFile], listing: Listing, leave_out: Sequence[Path]) -> list[SourceFile]:
    """Leave out the files of a training source that a held-out split also names."""
    source, held = listing.source, set()
    for other in source.held_out:
        with suppress(HchunkError):  # A held-out source that is gone names no training file.
            own = _find_files(Listing(other, [], ReadStats(), []), leave_out)[1]
            held |= {(identity_of(file, other), file.card.filters) for file in own}
    if not held:
        return files
    is_held = [(identity_of(file, source), file.card.filters) in held for file in files]
    if files and all(is_held):
        raise HchunkError(f"{source.path}: data.validation or data.test names all of its files. Train on other text.")
    listing.stats.add_each("held out", (file.path for file in compress(files, is_held)))
    return [file for file, skipped in zip(files, is_held, strict=True) if not skipped]


def _group_prefixes(sources: Sequence[Source], roots: Sequence[Path | None]) -> list[str]:
    """Return each source's `SourceFile.origin`: its folder below the one that all share, or else its name."""
    named = [at for at, source in enumerate(sources) if source.group in ("file", "folder")]
    folders = {at: os.path.abspath(root) for at in named if (root := roots[at])}
    origins = {at: sources[at].path for at in named if len(named) > 1 and not is_stdin(sources[at].path)}
    common = os.path.commonpath(list(folders.values())) if folders else ""
    origins |= {at: "/".join(PurePath(folder).relative_to(common).parts) for at, folder in folders.items()}
    return [origins.get(at, "") for at in range(len(sources))]


def _find_files(listing: Listing, leave_out: Sequence[Path]) -> tuple[Path | None, list[SourceFile]]:
    """Return the local folder that a source starts from, if there is one, and its files."""
    source = listing.source
    if is_stdin(source.path):
        return None, [SourceFile(STDIN, STDIN)]
    if holds_texts(source.path):
        Cache(cache_folder()).pin(os.path.basename(source.path))
        if not os.path.isfile(source.path):
            raise HchunkError(f"{source.path}: held texts from Python, and has left the cache. Pass them again.")
        return None, [SourceFile(source.path, os.path.basename(source.path))]
    path, name = Path(os.path.expanduser(source.path)), hub.parse(source.path)
    is_folder = os.path.isdir(path)
    card = front_matter(path) if is_folder else b""
    if name or b"config_name" in card:
        try:
            root, files = Path(name.name) if name else path, files_by_card(listing, name)
            files = _without_held_out(_without_excluded(files, root, listing), listing, leave_out)
            return None if name and not name.is_local else root, files
        except hub.NotOpened as error:  # As where only a part of a data set was downloaded.
            if name:
                raise
            listing.stats.add("broken card", error)
    root, paths = _local_paths(source.path, listing.stats)
    files = [SourceFile(str(path), _relative(path, root)) for path in _without_runs_and_cache(paths, leave_out)]
    if source.path != PYTHON:
        note_unread_card(root, files, listing.stats)
    if os.path.isfile(path):  # A file that is named outright is wanted.
        return root, _without_held_out(files_by_name(files, listing, False), listing, leave_out)
    if is_folder:
        layouts.note_missing_shards(files, listing.stats)
    files = _without_excluded(files, root, listing)
    if source.path == PYTHON:
        return root, _without_held_out(files, listing, leave_out)
    files = without_metadata(files_by_name(files, listing, is_folder), listing, has_card=bool(card))
    files = _without_held_out(files, listing, leave_out)
    note_mixed((file.relative for file in files), source, listing.stats)
    return root, files


def _relative(path: Path, root: Path) -> str:
    return "/".join(path.parts[len(root.parts) :])


def _without_runs_and_cache(paths: list[Path], runs: Sequence[Path]) -> Iterator[Path]:
    """Yield the paths that are neither in one of the runs nor in an entry of the cache."""
    cache, *inside = (os.path.join(os.path.realpath(folder), "") for folder in (cache_folder(), *runs))
    for path in paths:
        real = os.path.realpath(path)
        is_entry = real.startswith(cache) and CACHE_NAME.fullmatch(real.removeprefix(cache).partition(os.sep)[0])
        if not (is_entry or real.startswith(tuple(inside))):
            yield path


def _without_excluded(files: list[SourceFile], root: Path, listing: Listing) -> list[SourceFile]:
    excluded: set[SourceFile] = set()
    for pattern in listing.source.exclude or ():
        matcher = exclusion(pattern, root)
        matched = [file for file in files if matcher.match_file(file.relative)]
        listing.stats.add(f"tried {pattern}")
        listing.stats.add(f"matched {pattern}", count=len(matched))
        excluded.update(matched)
    listing.stats.add("excluded", next((file.path for file in files if file in excluded), ""), len(excluded))
    remaining = [file for file in files if file not in excluded]
    if files and not remaining:
        raise AllExcluded(
            f"{listing.source.path}: data.exclude leaves none of its {len(files):,} files. "
            "To exempt one source, write it as {path: ..., exclude: null}."
        )
    return remaining


def _local_paths(source: str, stats: ReadStats) -> tuple[Path, list[Path]]:
    """Return the folder that a source starts from, and its files. A path that exists is never read as a glob."""
    if source == PYTHON:
        root = Path(sysconfig.get_path("stdlib"))
        return root, sorted(file for file in _walk(root, set(), _NOT_STDLIB) if file.suffix == ".py")
    path = os.path.expanduser(source)
    skipped: set[Path] = set()
    if os.path.exists(path):
        root, found = Path(path) if os.path.isdir(path) else Path(path).parent, [Path(path)]
    else:
        root, found = _glob(path, skipped)
    if not found:
        hint = " If it is a text, give it to Python as bytes, in a list." * (len(source.split()) > 1)
        shown = f"{source[:60]}..." if "\n" in source or len(source) > 1000 else source
        raise HchunkError(f"{shown}: no such file or folder, and no file matches it as a glob.{hint}")
    files = {file for match in found for file in (_walk(match, skipped) if match.is_dir() else [match])}
    stats.add("hidden", min(skipped, default=""), len(skipped))
    return root, sorted(files)


def _glob(pattern: str, skipped: set[Path]) -> tuple[Path, list[Path]]:
    """Return the folder before the first wildcard, and the matches."""
    parts = PurePath(pattern).parts
    fixed = next((at for at, part in enumerate(parts) if glob.has_magic(_ESCAPED.sub("", part))), len(parts) - 1)
    root = Path(*(_ESCAPED.sub(r"\1", part) for part in parts[:fixed]))
    # `**` follows links. The system ends one loop after 40 turns, but two make 2**40 paths.
    if "**" in parts and _count_loops(root) > 1:
        matcher = compile_globs([parts[fixed:]])
        return root, [file for file in _walk(root, skipped) if matcher.match_file(_relative(file, root))]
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
