"""Tells which of a data set's splits a file is named for, and which split a source stands for."""

import re
from collections.abc import Collection, Iterable

from hchunk.config.data import SCORED, SPLITS, Source
from hchunk.data.stats import ReadStats
from hchunk.errors import HchunkError

# The words by which `datasets` knows a split, and those of CoNLL, FLORES, WMT and the One Billion Word benchmark.
_WORDS = {
    "train": "train|training",
    "validation": "validation|validate|valid|val|dev|newsdev|(?-i:testa)",
    "test": "test|testing|eval|evaluation|devtest|newstest|heldout|holdout|testb",
}
_ANY = "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items())
_NAMED = re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:(?:{_ANY})(?:set|data)?)(?![a-z])")
_PROGRAM = re.compile(r"\.(pyc?|ipynb|sh|[jt]sx?|cc?|cpp|cs|h|go|rs|java|kt|rb|php|pl|lua|swift|ya?ml|toml)$")
MAX_WORDS = 2  # between spaces. "The Great Train Robbery" is a title.
# A word behind a split's name, as in train_sft, names a split of its own, unless it only numbers the files.
_VARIANT = re.compile(r"[_-](?!(?:parts?|shards?|chunks?|batch|split|set|data)(?![a-z]))[a-z]{3,}", re.IGNORECASE)


def split_of(path: str) -> str | None:
    found = _naming(path)
    return found.lastgroup if found else None


def _naming(path: str) -> re.Match[str] | None:
    """The split's name, in the outermost part of a relative path that names just one split.

    Of a program, only the top folder counts: train/a.py is of a split, but neither train.py nor src/test/a.py is.
    """
    parts = path.split("/") if _NAMED.search(path) else []
    for part in parts[:-1][:1] if _PROGRAM.search(path) else parts:
        if len({found.lastgroup for found in _NAMED.finditer(part)}) == 1 and len(part.split()) <= MAX_WORDS:
            return _NAMED.search(part)
    return None


def are_titles(paths: Iterable[str]) -> bool:
    """Whether each split's name stands among words that no other's does, as in night_train.txt and the_test.txt."""
    words: dict[str | None, set[str]] = {}
    for found in filter(None, map(_naming, paths)):
        if not found.string.endswith((".txt", ".md")):
            return False
        own = re.findall(r"[^\W\d_]+", _NAMED.sub(" ", found.string).rpartition(".")[0])
        words.setdefault(found.lastgroup, set()).add(" ".join(own).lower())
    together = [title for titles in words.values() for title in titles]
    return all(together) and len(set(together)) == len(together)


def variant_of(path: str) -> str:
    """The word behind a split's name, with its joint: "_sft" for train_sft. It is empty for a plain split."""
    found = _naming(path)
    variant = found and _VARIANT.match(found.string, found.end())
    return variant[0] if variant else ""


def check_one_split(paths: Iterable[str], source: Source) -> None:
    """Refuse files of splits such as train_sft and train_gen, unless each is to get a verdict of its own."""
    variants: dict[str, set[str]] = {}
    for path in paths:
        if split := split_of(path):
            variants.setdefault(split, set()).add(variant_of(path))
    for split, own in variants.items():
        if len(own) > 1 and source.group not in ("file", "folder"):
            raise HchunkError(
                f"{source.path}: holds the splits {', '.join(split + variant for variant in sorted(own))}, which are "
                f"not merged unasked. Leave some out, as with data.exclude='*{max(own)}*', or use a glob."
            )


def note_mixed(paths: Iterable[str], source: Source, stats: ReadStats) -> None:
    """Warn if a file that is named for a held-out split is read with training files. In a run, any others are such."""
    named = {split_of(path): path for path in paths}
    if held := named.get("test") or named.get("validation"):
        is_trained_on = source.splits[:1] == ("train",) and source.format != "text" and not _PROGRAM.search(held)
        if other := named.get("train") or (is_trained_on and named.get(None)):
            stats.add("mixed", f"{other} and {held}")


def choose_split(source: Source, splits: Collection[str], stats: ReadStats, others_by: str) -> str:
    """Which of a folder's splits the source stands for. `others_by` tells the user how to read another.

    Outside a run, text to score is held-out text if there is any, and other text is the training split.
    """
    is_scored = source.splits == (SCORED,)
    wanted = SPLITS[::-1] if is_scored else source.splits[:1] or ("train", "test", "validation")
    if not (chosen := next((split for split in wanted if split in splits), None)):
        raise HchunkError(
            f"{source.path}: has no {wanted[0]} split (it has: {', '.join(splits)}). Name the files that you mean."
        )
    others = [split for split in SPLITS if split in splits and split not in (chosen, *source.splits)]
    if others and (is_scored or chosen == "train" or "train" not in splits):  # Else the training source tells.
        stats.add("split", f"{chosen} split, and left out its {' and '.join(others)} files. To read those, {others_by}")
    return chosen
