"""Tells which of a data set's splits a file is named for, and which split a source stands for."""

import re
from collections.abc import Collection, Iterable

from hchunk.config.data import SPLITS, Source
from hchunk.data.stats import ReadStats
from hchunk.errors import HchunkError

# The words by which `datasets` knows a split, and those of FLORES, WMT and the One Billion Word benchmark.
_WORDS = {
    "train": "train|training",
    "validation": "validation|validate|valid|val|dev|newsdev",
    "test": "test|testing|eval|evaluation|devtest|newstest|heldout|holdout",
}
_ANY = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_NAMED = re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:(?:{_ANY})(?:set|data)?)(?![a-z])")
_PROGRAM = re.compile(r"\.(pyc?|ipynb|sh|[jt]sx?|cc?|cpp|cs|h|go|rs|java|kt|rb|php|pl|lua|swift|ya?ml|toml)$")
MAX_WORDS = 2  # between spaces. "The Great Train Robbery" is a title.


def split_of(path: str) -> str | None:
    """By the outermost part of a relative path that names just one split.

    Of a program, only the top folder counts: train/a.py is of a split, but neither train.py nor src/test/a.py is.
    """
    parts = path.split("/") if _NAMED.search(path) else []
    for part in parts[:-1][:1] if _PROGRAM.search(path) else parts:
        if len(named := {found.lastgroup for found in _NAMED.finditer(part)}) == 1 and len(part.split()) <= MAX_WORDS:
            return named.pop()
    return None


def note_mixed(paths: Iterable[str], source: Source, stats: ReadStats) -> None:
    """Warn if a file that is named for a held-out split is read with training files. In a run, any others are such."""
    named = {split_of(path): path for path in paths}
    if held := named.get("test") or named.get("validation"):
        is_trained_on = source.splits[:1] == ("train",) and source.format != "text" and not _PROGRAM.search(held)
        if other := named.get("train") or (is_trained_on and named.get(None)):
            stats.add("mixed", f"{other} and {held}")


def choose_split(source: Source, splits: Collection[str], stats: ReadStats, others_by: str) -> str:
    """Which of a folder's splits the source stands for. Outside a run, it is the training split if there is one.

    `others_by` tells the user how to read another.
    """
    wanted = source.splits[:1] or ("train", "test", "validation")
    if not (chosen := next((split for split in wanted if split in splits), None)):
        raise HchunkError(
            f"{source.path}: has no {wanted[0]} split (it has: {', '.join(splits)}). Name the files that you mean."
        )
    others = [split for split in SPLITS if split in splits and split not in (chosen, *source.splits)]
    if others and (chosen == "train" or "train" not in splits):  # Else the run's training source tells.
        stats.add("split", f"{chosen} split, and left out its {' and '.join(others)} files. To read those, {others_by}")
    return chosen
