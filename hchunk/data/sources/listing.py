"""What a source comes to, before any of it is read.

The globs of `data.exclude`.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import dropwhile
from pathlib import Path, PurePath

from pathspec import GitIgnoreSpec

from hchunk.config.data import Source
from hchunk.data.file import File
from hchunk.data.stats import ReadStats

Pattern = tuple[str, ...]  # a glob, split at its slashes

# A set in brackets, or any one character but a wildcard.
_SET_OR_LITERAL = re.compile(r"\[!?+\]?+[^]]*\]|[^*?]")
_FIRST_SYMBOL = 0x10000


def matching(patterns: Iterable[Pattern], paths: Sequence[str]) -> list[bool]:
    """For each relative path, whether a pattern matches it from its start, or matches a folder that it is in.

    Stored runs find their text again by these globs, which are the shell's. In a .gitignore, `!`, `#`, `^`, backslashes
    and trailing spaces mean something else, and `[!a]` can match a slash. So pathspec sees each character of the paths
    as a symbol with no meaning, and each set or literal of a glob as the set of the symbols that it stands for.
    """
    characters = set("".join(paths)) - {"/"}
    symbols = {character: chr(code) for code, character in enumerate(characters, _FIRST_SYMBOL)}

    def as_set(found: re.Match[str]) -> str:
        members = (symbol for character, symbol in symbols.items() if fnmatchcase(character, found[0]))
        return f"[_{''.join(members)}]"  # A set cannot be empty, and `_` is no symbol.

    lines = ["".join(f"/{_SET_OR_LITERAL.sub(as_set, part)}" for part in pattern) for pattern in patterns]
    spec, table = GitIgnoreSpec.from_lines(lines, backend="simple"), str.maketrans(symbols)
    return [spec.match_file(path.translate(table)) for path in paths]


def exclude_patterns(glob: str, root: Path) -> set[Pattern]:
    """What a glob means for paths relative to `root`. It matches a file or a folder, at any depth.

    The working directory plays no part, since a stored run reads its corpus again from anywhere.
    """
    pattern = tuple(dropwhile(os.pardir.__eq__, PurePath(os.path.normpath(os.path.expanduser(glob))).parts))
    return {("**", *pattern), *_below(pattern, root)} if pattern else set()


def _below(pattern: Pattern, root: Path) -> Iterator[Pattern]:
    """A glob may start with the source's own path, as it would in a shell. Yield what can be left of it after that."""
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
    """Warn of each glob that matched in no source. `tried` has each glob, and whether it matched, for each source."""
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
    files: list[File]
    stats: ReadStats
    splits: list[str]  # those that its folder has, of which `files` are one

    @property
    def globs(self) -> list[tuple[str, bool]]:
        """Each glob of `exclude` that was tried, and whether it matched a file or, once they are read, a member."""
        stats, globs = self.stats, self.source.exclude or ()
        return [(glob, bool(stats[f"matched {glob}"])) for glob in globs if stats[f"tried {glob}"]]
