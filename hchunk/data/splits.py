"""Tells which of a data set's splits a file is named for, and which split a source stands for."""

import re
from collections.abc import Collection, Iterable

from hchunk.config.data import SPLITS, Source
from hchunk.data.stats import ReadStats
from hchunk.errors import HchunkError

# The words by which `datasets` knows a split, and FLORES's name for its test split.
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation|devtest",
}
_ANY = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_NAMED = re.compile(rf"(?<![a-z])(?:{_ANY})(?:set|data)?(?![a-z])", re.IGNORECASE)
# train.py and test_x.c are programs, whatever lies beside them.
_PROGRAM = re.compile(r"\.(py|pyc|ipynb|sh|js|ts|c|cc|cpp|h|go|rs|java|rb|ya?ml|toml)$")


def split_of(path: str) -> str | None:
    """By the outermost part of a relative path that names just one split."""
    if _NAMED.search(path) and not _PROGRAM.search(path):
        for part in path.split("/"):
            if len(named := {found.lastgroup for found in _NAMED.finditer(part)}) == 1:
                return named.pop()
    return None


def note_mixed(paths: Iterable[str], stats: ReadStats) -> None:
    """Warn if files that are read as one split are named for a training split and for a held-out one."""
    named = {split_of(path): path for path in paths}
    if "train" in named and (held := named.get("test") or named.get("validation")):
        stats.add("mixed", f"{named['train']} and {held}")


def choose_split(source: Source, splits: Collection[str], stats: ReadStats) -> str:
    """Which of a folder's splits the source stands for. Outside a run, it is the training split if there is one."""
    wanted = source.splits[:1] or ("train", "test", "validation")
    if not (chosen := next((split for split in wanted if split in splits), None)):
        raise HchunkError(
            f"{source.path}: has no {wanted[0]} split (it has: {', '.join(splits)}). Name the files that you mean."
        )
    if others := [split for split in SPLITS if split in splits and split not in (chosen, *source.splits)]:
        stats.add("split", f"{chosen} split, and left out its {' and '.join(others)} files")
    return chosen
