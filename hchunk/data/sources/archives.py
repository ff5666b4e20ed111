"""The members of a tar archive, in one pass."""

import os
import sys
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from hchunk.config.data import Source
from hchunk.data.cache import Cache, Metadata
from hchunk.data.file import File
from hchunk.data.formats.detection import is_tar
from hchunk.data.sources.folders import is_about_data, is_of_a_genome
from hchunk.data.sources.listing import exclude_patterns, matching
from hchunk.data.sources.splits import note_mixed, split_of
from hchunk.data.stats import ReadStats
from hchunk.data.streams import BLOCK, Stream, buffered, compression_of, decompressed, metered, open_raw
from hchunk.errors import HchunkError


def members(stream: Stream, archive: File, source: Source, stats: ReadStats) -> Iterator[tuple[File, Stream]]:
    """Leave out hidden entries, links, what `exclude` matches, and files about the data, which go by name alone."""
    globs = {glob: exclude_patterns(glob, Path(archive.path)) for glob in source.exclude or ()}
    named: dict[str | None, str] = {}
    with _explained(archive), tarfile.open(fileobj=stream, mode="r|") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # Else it would keep every header.
            name = str(PurePosixPath(member.name)).lstrip("/")
            path, relative = f"{archive.path}/{name}", f"{archive.relative}/{name}"
            file = replace(archive, path=path, relative=relative, members=None, size=member.size)
            if member.isdir():
                continue
            if not member.isfile() or "/." in f"/{name}".replace("/../", "/"):
                stats.add("hidden", file.path)
            elif matched := [glob for glob, patterns in globs.items() if matching(patterns, [name])[0]]:
                stats.add("excluded", file.path)
                for glob in matched:
                    stats.add(f"matched {glob}")
            elif is_about_data(file) or is_of_a_genome(file):
                stats.add_each("about", [file.path])
            elif (archive.members is None or name in archive.members) and (content := tar.extractfile(member)):
                named.setdefault(split_of(name), name)
                yield file, buffered(partial(_read, content, archive))
        _check_end(tar)
    if archive.members is None:
        note_mixed(named.values(), source, stats)


def member_sizes(archive: File, source: Source) -> dict[str, int]:
    """The members of a local archive, if any is named for a split. It takes a pass over the file, so it is cached."""

    def build(folder: Path) -> Metadata:
        found = members(stream, archive, source, ReadStats())
        sizes = {file.path.removeprefix(f"{archive.path}/"): file.size for file, _ in found}
        return {"sizes": sizes if any(map(split_of, sizes)) else {}}

    with suppress(OSError), ExitStack() as stack:  # Reading the file will name the fault.
        stream = metered(stack.enter_context(open_raw(archive)), lambda count: None, sys.maxsize)
        if compression := compression_of(stream.peek()):
            stream = decompressed(stream, compression, archive.name, stack)
        if is_tar(stream.peek()):
            found = os.stat(archive.path)
            stamp = [os.path.abspath(archive.path), found.st_size, found.st_mtime_ns, found.st_ctime_ns, source.exclude]
            return dict(Cache.shared().get("members", stamp, build).facts["sizes"])
    return {}


@contextmanager
def _explained(archive: File) -> Iterator[None]:
    try:
        yield
    except tarfile.TarError as error:
        raise HchunkError(f"{archive.name}: this tar archive is cut short or damaged ({error}).") from error


def _read(content: IO[bytes], archive: File, count: int) -> bytes:
    with _explained(archive):
        return content.read(count)


def _check_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a missing or damaged header for the archive's end, which is really two blocks of zeros."""
    assert tar.fileobj
    if not (rest := tar.fileobj.read(BLOCK)):
        raise tarfile.ReadError("it lacks its end")
    while rest:
        if rest.strip(b"\0"):
            raise tarfile.ReadError("a header cannot be read, or more follows its end")
        rest = tar.fileobj.read(BLOCK)
