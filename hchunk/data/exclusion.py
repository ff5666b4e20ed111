"""The globs of `data.exclude`."""

import os
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePath


def excluder(globs: Sequence[str], root: Path) -> Callable[[str], bool]:
    """Tests a path relative to `root`. A glob matches a file or a folder, at any depth."""
    patterns = [_below(PurePath(os.path.expanduser(each)).parts, root) for each in globs]
    return lambda relative: any(matches(pattern, relative.split("/")) for pattern in patterns if pattern)


def _below(pattern: tuple[str, ...], root: Path) -> tuple[str, ...]:
    """A glob may also be written as the shell would want it, with the source's own path in front."""
    above = PurePath(os.path.abspath(root)).parts
    for count in range(min(len(pattern) - 1, len(above)), 0, -1):
        if pattern[:count] == above[-count:] and (pattern[0] == os.sep or not (root / pattern[0]).exists()):
            # All of a source is never meant: that glob is there to keep it out of another, which contains it.
            return () if set(pattern[count:]) <= {"*", "**"} else pattern[count:]
    return ("**", *pattern) if pattern else ()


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
