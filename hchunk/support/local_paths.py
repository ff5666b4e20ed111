"""Keep this machine's folders out of pages, which are made to be shared. Results and the terminal keep whole paths.

A path is cut to its last part, or to as many parts as tell it from the other paths on the page. A relative
path is known by its first two parts, which exist.
"""

import copy
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

Content = TypeVar("Content")
Parts = tuple[str, ...]

# Where a word begins: a root, which the two slashes of an address are not, or else the start of a relative path.
_START = re.compile(
    r"""(?<![^\s"'`(\[{=,:])
    (?: (?:(?:file://)?/ | (?P<windows>[A-Za-z]:[\\/] | \\\\)) (?=[^\s/\\]) | (?=(?P<relative>[\w.~-]+/[^\s/,:]+)) )""",
    re.VERBOSE,
)
_STEP, _WINDOWS_STEP = re.compile(r"([^/\n]*)/"), re.compile(r"([^/\\\n]*)[/\\]")
# Any other text before a slash may be a folder's name, or may be the rest of the sentence.
_SURELY_A_FOLDER = re.compile(r"""[^\s:]*(?<!["'`(\[{=,])""")
_LAST_PART = re.compile(r"""[(\[{@]?[^\s"'`()\[\]{},;:@]*(?<!\.)""")
_BEHIND_A_PATH = re.compile(r"""["'`)\]};@#].*|\.$""")
# Marks a shortened path that would otherwise equal another name on the page.
CUT = "…/"


def shortest_ends(paths: Iterable[Parts], taken: Collection[Parts] = ()) -> dict[Parts, Parts]:
    """For each path, the fewest last parts that tell it from the others, and from the ends that are `taken`."""
    lengths = dict.fromkeys(paths, 1)
    while True:
        ends = {path: path[-length:] for path, length in lengths.items()}
        uses = Counter([*ends.values(), *taken])
        if len(uses) == len(ends) + len(taken):
            return ends
        lengths = {path: length + (uses[ends[path]] > 1) for path, length in lengths.items()}


def shareable(content: Content) -> Content:
    """A copy of a string, or of results, lists and tuples of them, with each path shortened.

    The keys of a dict stay distinct. The fields that a result lists in `_quoted` are users' text, and stay as they are.
    """
    texts, keys = set[str](), set[str]()

    def note(text: str, is_key: bool) -> str:
        (keys if is_key else texts).add(text)
        return text

    rewritten(content, note)
    texts |= keys
    # A key is a name and no sentence, so its folders are known even if they are gone.
    folders = {folder for key in keys for folder in _folders_in(key)}
    found = {text: paths for text in texts if (paths := list(_paths(text, folders)))}
    ends = shortest_ends(path.parts for paths in found.values() for path in paths)

    def shortened(text: str, marked: Collection[Parts] = ()) -> str:
        for start, end, parts in reversed(found.get(text, ())):
            text = text[:start] + CUT * (parts in marked) + "/".join(ends[parts]) + text[end:]
        return text

    clashing = {path.parts for text, paths in found.items() if shortened(text) in texts for path in paths}
    return rewritten(content, lambda text, _: shortened(text, clashing))


class _Path(NamedTuple):
    start: int
    end: int
    parts: Parts


def _folders_in(name: str) -> Iterator[str]:
    """Yield each parent folder of the path in a name such as `PATH` or `PATH: GROUP`."""
    if root := _START.search(name):
        path = name[root.start() :].partition(": ")[0]
        yield from (path[: step.start()] for step in re.finditer(r"[/\\]", path))


def _is_local(start: str) -> bool:
    """Whether these first parts of a relative path exist, here or under the root, where a group's name may start."""
    return os.path.exists(os.path.expanduser(_BEHIND_A_PATH.sub("", start))) or os.path.isdir(f"/{start}")


def _paths(text: str, folders: Collection[str]) -> Iterator[_Path]:
    """Yield each path in `text`. A folder with spaces in its name counts only if it exists or is in `folders`."""
    end = 0
    for root in _START.finditer(text):
        if root.start() < end or (root["relative"] and not _is_local(root["relative"])):
            continue
        (start, end), parts = root.span(), re.findall("[A-Za-z]:", root["windows"] or "")
        while step := (_WINDOWS_STEP if root["windows"] else _STEP).match(text, end):
            folder = text[start : step.end(1)]
            if not (
                _SURELY_A_FOLDER.fullmatch(step[1])
                or folder in folders
                or any(map(os.path.exists, (folder, f"/{folder}")))
            ):
                break
            end = step.end()
            parts.append(step[1])
        if (last := _LAST_PART.match(text, end)) and last[0]:
            end = last.end()
            parts.append(last[0])
        elif parts:  # It ends in a slash, which stays.
            end -= 1
        else:
            continue
        yield _Path(start, end, tuple(posixpath.normpath("/".join(parts).lstrip("/")).split("/")))


def rewritten(value: Any, rewrite: Callable[[str, bool], str], is_key: bool = False) -> Any:
    """A copy with `rewrite` applied to each string. It is also told whether that string is a key."""
    if isinstance(value, str):
        return rewrite(value, is_key)
    if isinstance(value, dict):
        quoted, result = getattr(value, "_quoted", ()), copy.copy(value)
        result.clear()
        for key, item in value.items():
            name = rewritten(key, rewrite, is_key=True)
            while name in result:  # One path, spelled in two ways.
                name += " "
            result[name] = item if key in quoted else rewritten(item, rewrite)
        return result
    if isinstance(value, list | tuple):
        items = [rewritten(item, rewrite) for item in value]
        return getattr(value, "_make", type(value))(items)  # A named tuple has `_make`.
    return value
