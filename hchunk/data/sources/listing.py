"""The list of a source's files, and the globs of `data.exclude` that shorten it."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import dropwhile
from pathlib import Path, PurePath

from pathspec import GitIgnoreSpec

from hchunk.config.data import Source
from hchunk.data.stats import ReadStats
from hchunk.data.streams import SourceFile
from hchunk.errors import HchunkError

Pattern = tuple[str, ...]  # a glob, split at its slashes


def compile_globs(patterns: Iterable[Pattern]) -> GitIgnoreSpec:
    """Return a matcher for the relative paths that a pattern matches from their start, and for all below them."""
    lines = ["/" + "/".join(pattern) for pattern in patterns]
    return GitIgnoreSpec.from_lines(lines, backend="simple")


def exclusion(glob: str, root: Path) -> GitIgnoreSpec:
    """Return a matcher for a glob of `data.exclude`. It takes paths relative to `root`, and matches at any depth.

    The working directory plays no part, since a stored run reads its corpus again from anywhere.
    """
    pattern = tuple(dropwhile(os.pardir.__eq__, PurePath(os.path.normpath(os.path.expanduser(glob))).parts))
    try:
        return compile_globs([("**", *pattern), *_without_root(pattern, root)] if pattern else [])
    except (ValueError, re.error) as error:
        raise HchunkError(f'data.exclude: "{glob}" is not a valid glob ({error}).') from None


def _without_root(pattern: Pattern, root: Path) -> Iterator[Pattern]:
    """Yield what is left of a glob that starts with the source's own path, as a glob in a shell would."""
    if pattern[0] != os.sep and (root / pattern[0]).exists():
        return
    reached: set[int] = set()  # How many of the glob's parts the root's folders so far can have matched.
    for name in PurePath(os.path.abspath(root)).parts:
        stay = {at for at in reached if pattern[at] == "**"}
        fit = {at for at in reached | {at + 1 for at in stay} if at < len(pattern) and _fits(name, pattern[at])}
        reached = stay | {at + 1 for at in fit} | ({1} if name == pattern[0] else set())
        reached = (reached | {at for at in fit if pattern[at] == "**"}) - {len(pattern)}
    # A glob never excludes a whole source. Such a glob is there to keep the source out of another, which contains it.
    yield from (pattern[at:] for at in reached if not set(pattern[at:]) <= {"*", "**"})


def _fits(name: str, part: str) -> bool:
    return name == part or fnmatchcase(name, part)


def glob_warnings(tried: Iterable[tuple[str, bool]]) -> list[str]:
    """Return a warning for each glob that matched in no source. `tried` joins the `globs` of all listings."""
    tried = set(tried)
    return [
        f'data.exclude: "{glob}" matches no file, so it left nothing out.'
        for glob, _ in sorted(tried)
        if (glob, True) not in tried
    ]


@dataclass(frozen=True)
class Listing:
    """A source, and the files that it stands for."""

    source: Source
    files: list[SourceFile]
    stats: ReadStats
    splits: list[str]  # all the splits of the source's folder; `files` are those of one

    @property
    def globs(self) -> list[tuple[str, bool]]:
        """Each glob of `exclude` that was tried, and whether it matched a file or an archive's member."""
        stats, globs = self.stats, self.source.exclude or ()
        return [(glob, bool(stats[f"matched {glob}"])) for glob in globs if stats[f"tried {glob}"]]
