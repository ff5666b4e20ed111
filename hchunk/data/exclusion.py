"""The globs of `data.exclude`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import dropwhile
from pathlib import Path, PurePath

Pattern = tuple[str, ...]


def excluder(text: str, root: Path) -> Callable[[str], bool]:
    """Tests a path relative to `root`. A glob matches a file or a folder, at any depth.

    The working directory plays no part, since a stored run reads its corpus again from anywhere.
    """
    pattern = tuple(dropwhile(os.pardir.__eq__, PurePath(os.path.normpath(os.path.expanduser(text))).parts))
    patterns = {("**", *pattern), *_below(pattern, root)} if pattern else set()
    return lambda relative: any(matches(each, relative.split("/")) for each in patterns)


def _below(pattern: Pattern, root: Path) -> Iterator[Pattern]:
    """A glob may also be written as the shell would want it. This is what is left of it after the source's own path."""
    if pattern[0] != os.sep and (root / pattern[0]).exists():
        return
    reached: set[int] = set()  # How many of its parts the folders so far can have taken.
    for name in PurePath(os.path.abspath(root)).parts:
        stay = {at for at in reached if pattern[at] == "**"}
        fit = {at for at in reached | {at + 1 for at in stay} if at < len(pattern) and _fits(name, pattern[at])}
        reached = stay | {at + 1 for at in fit} | ({1} if name == pattern[0] else set())
        reached = (reached | {at for at in fit if pattern[at] == "**"}) - {len(pattern)}
    # All of a source is never meant: that glob is there to keep it out of another, which contains it.
    yield from (pattern[at:] for at in reached if not set(pattern[at:]) <= {"*", "**"})


def _fits(name: str, part: str) -> bool:
    return name == part or fnmatchcase(name, part)


def matches(pattern: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the parts of a glob match a path, or a folder on its way."""
    reached = {0}  # How many names the pattern so far can have taken.
    for part in pattern:
        if part == "**":
            reached = set(range(min(reached), len(names)))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
        if not reached:
            return False
    return True


def about_globs(tried: Iterable[tuple[str, bool]]) -> list[str]:
    """Of globs and whether they matched in some source, a notice for each that never did."""
    tried = set(tried)
    return [
        f'data.exclude: "{text}" matches no file, so it left nothing out.'
        for text, _ in sorted(tried)
        if (text, True) not in tried
    ]
