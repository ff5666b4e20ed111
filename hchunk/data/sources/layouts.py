"""Tells from the names in a data set's folder which split each file belongs to, and which files are metadata."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import filterfalse
from pathlib import Path

from hchunk.config.data import SCORED, SPLITS, Source
from hchunk.data.formats import suffix_format
from hchunk.data.formats.detection import NUMBERS
from hchunk.data.stats import ReadStats
from hchunk.data.streams import SourceFile, suffixes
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
_METADATA = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|citation|notice|changelog|(md5|sha\d+|check)sums?)(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_infos?|dataset_dict|metadata)\.json|[^/]*\.(md5|sha1|sha256))$",
    re.IGNORECASE,
)
_SCRIPT = re.compile(r"\.(py|sh)$")
# What comes with a genome: the indexes of samtools, Picard, BWA, Bowtie, BLAST and ffindex, and its annotation.
_GENOME_COMPANION = re.compile(
    r"(\.(fai|gzi|fxi|dict|sizes|genome|amb|ann|bwt|pac|sa|bt2l?|ebwt|mmi|n[dhijost][bfhnoqrs]|bed|g[ft]f3?|gbff|vcf|agp|ffindex)"
    r"|_assembly_(report|stats)\.txt)(\.gz)?$"
)
_TOKENIZER_FILE = re.compile(r"(^|/)(\w*(tokenizer|tokens_map|config)|vocab|merges|meta|encoder|dict|index)\b[^/]*$")
ARCHIVES = (".tar", ".tgz")
_SHARD = re.compile(r"(.*?)(?<!\d)\d{4,6}-of-(\d{4,6})(?!\d)")


def split_of(path: str) -> str | None:
    """Return the split that a relative path is named for, or None."""
    found = _find_split_name(path)
    return found.lastgroup if found else None


def _find_split_name(path: str) -> re.Match[str] | None:
    """Find a split's name in the outermost part of a relative path that names just one split.

    For source code, only the top folder counts: train/a.py is in a split, but neither train.py nor src/test/a.py is.
    """
    parts = path.split("/") if _NAMED.search(path) else []
    for part in parts[:-1][:1] if _PROGRAM.search(path) else parts:
        if len({found.lastgroup for found in _NAMED.finditer(part)}) == 1 and len(part.split()) <= MAX_WORDS:
            return _NAMED.search(part)
    return None


def are_titles(paths: Iterable[str]) -> bool:
    """True if the files only seem to be named for splits, as night_train.txt and the_test.txt do.

    Real splits share the other words of their names, or have none.
    """
    words: dict[str | None, set[str]] = {}
    for found in filter(None, map(_find_split_name, paths)):
        if not found.string.endswith((".txt", ".md")):
            return False
        own = re.findall(r"[^\W\d_]+", _NAMED.sub(" ", found.string).rpartition(".")[0])
        words.setdefault(found.lastgroup, set()).add(" ".join(own).lower())
    together = [title for titles in words.values() for title in titles]
    return all(together) and len(set(together)) == len(together)


def variant_of(path: str) -> str:
    """Return what follows a split's name: "_sft" for train_sft, and "" for a plain split."""
    found = _find_split_name(path)
    variant = found and _VARIANT.match(found.string, found.end())
    return variant[0] if variant else ""


def check_one_split(paths: Iterable[str], source: Source) -> None:
    """Refuse to merge splits such as train_sft and train_gen, unless each is a group with its own verdict."""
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
    """Warn if a file named for a held-out split is read together with training files.

    In a run's training source, a file that is named for no split counts as a training file.
    """
    named = {split_of(path): path for path in paths}
    if held := named.get("test") or named.get("validation"):
        is_trained_on = source.splits[:1] == ("train",) and source.format != "text" and not _PROGRAM.search(held)
        if other := named.get("train") or (is_trained_on and named.get(None)):
            stats.add("mixed", f"{other} and {held}")


def choose_split(source: Source, splits: Collection[str], stats: ReadStats, others_by: str) -> str:
    """Return which of a folder's splits the source stands for. `others_by` tells the user how to read another.

    Outside a run, text to score is a held-out split if there is one, and any other text is the training split.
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


def by_split(files: list[SourceFile], *, may_be_code: bool) -> dict[str, list[SourceFile]]:
    """Return the files of each split, or {} if the folder has no splits.

    A folder has splits if most of it is a training split and another, or if all of it is held-out splits.
    """
    splits: dict[str, list[SourceFile]] = {}
    unnamed = []
    for file in files:
        if split := split_of(file.relative):
            splits.setdefault(split, []).append(file)
        elif not is_metadata(file):
            unnamed.append(file)
    if len(splits) < 2:
        return {}
    if not unnamed:
        return splits
    named = [file for own in splits.values() for file in own]
    are_most = len(named) > len(unnamed) if may_be_code else _are_most(named, named + unnamed)
    return splits if "train" in splits and are_most else {}


def is_metadata(file: SourceFile) -> bool:
    """True for a README, a licence, a list of checksums or the like."""
    return bool(_METADATA.search(file.relative))


def may_be_corpus_text(file: SourceFile) -> bool:
    """True unless the file is metadata or a script."""
    return not (is_metadata(file) or _SCRIPT.search(file.relative))


def is_genome_companion(file: SourceFile) -> bool:
    """True if the file is named like a genome's index or annotation."""
    return bool(_GENOME_COMPANION.search(file.relative))


def without_companions(files: list[SourceFile], stats: ReadStats, *, is_data_set: bool) -> list[SourceFile]:
    """Leave out a genome's indexes and annotation, and a data set's README, licence, checksums and scripts.

    A folder that is mostly shards is a data set even with no card and no splits. Among plain texts, a README is a text.
    """
    sides = set(filter(is_genome_companion, files))
    if sides and not any(
        suffix_format(file) in ("fasta", "fastq") or file.path.endswith((".fai", ".ffdata")) for file in files
    ):
        sides = set()
    about = {file for file in files if is_metadata(file) or _SCRIPT.search(file.relative)}
    data = [file for file in files if file not in about and file not in sides]
    if about and _are_most(data if is_data_set else list(filter(_is_shard, data)), [*data, *about]):
        sides |= about
    return without_reported(sides, files, stats)


def without_token_ids(ids: list[SourceFile], files: list[SourceFile], stats: ReadStats) -> list[SourceFile]:
    """In a folder of token ids, keep only the text beside them. If there is none, keep the ids, to be refused."""
    if not (any(split_of(file.relative) for file in ids) or (ids and _are_most(ids, files))):
        return files
    others = list(filterfalse(set(ids).__contains__, files))
    sides = {file for file in others if not may_be_corpus_text(file) or _TOKENIZER_FILE.search(file.relative)}
    # A token has at most 8 bytes as an id, and at least one as text. Less text than that is a log or a note.
    if 8 * _size([file for file in others if file not in sides]) < _size(ids) or len(sides) == len(others):
        return ids
    stats.add_each("binary", (f"{file.path} ({NUMBERS})" for file in ids))
    return without_reported(sides, others, stats)


def without_reported(sides: set[SourceFile], files: list[SourceFile], stats: ReadStats) -> list[SourceFile]:
    """Leave out the metadata files `sides`, and name them in a warning."""
    stats.add_each("about", (file.path for file in files if file in sides))
    return [file for file in files if file not in sides]


def _is_shard(file: SourceFile) -> bool:
    suffix, compression = suffixes(file)
    return bool(compression) or suffix in ARCHIVES or suffix_format(file) != "text"


def _are_most(some: Sequence[SourceFile], files: Sequence[SourceFile]) -> bool:
    """True if `some` are over half of `files`, by number or by size. Metadata is not counted."""
    some, files = ([file for file in group if not is_metadata(file)] for group in (some, files))
    return 2 * len(some) > len(files) or 2 * _size(some) > _size(files)


def _size(files: Sequence[SourceFile]) -> int:
    return sum(os.path.getsize(file.path) if file.size is None else file.size for file in files)


def note_missing_shards(files: Sequence[SourceFile], stats: ReadStats) -> None:
    """Warn if there are fewer shards than a name such as train-00002-of-00009 says."""
    series = Counter(found.groups() for file in files if "-of-" in file.path and (found := _SHARD.match(file.relative)))
    for (start, total), count in series.items():
        stats.add("missing", f"{start}*-of-{total}", max(0, int(total) - count))


def without_bookkeeping(files: list[SourceFile]) -> list[SourceFile]:
    """In a folder that `datasets` saved, keep only the data files that its state.json lists."""
    unwanted: set[str] = set()
    for path in (Path(file.path) for file in files if file.path.endswith(("state.json", "dataset_dict.json"))):
        if path.name == "dataset_dict.json" and (splits := _listed_in(path, "splits")):
            if len(splits) > 1:
                raise HchunkError(
                    f"{path.parent}: holds the splits {', '.join(map(str, splits))}, which must not be mixed. "
                    f"Name one, such as {path.parent / str(splits[0])}."
                )
            unwanted.add(str(path))
        elif path.name == "state.json" and (entries := _listed_in(path, "_data_files")):
            data = {path.parent / str(entry.get("filename")) for entry in entries if isinstance(entry, dict)}
            if missing := [file for file in data if not file.exists()]:
                raise HchunkError(f"{min(missing)}: is missing, though {path} lists it.")
            others = {path, path.with_name("dataset_info.json"), *path.parent.glob("*.arrow")} - data
            unwanted.update(map(str, others))
    return [file for file in files if file.path not in unwanted]


def _listed_in(path: Path, key: str) -> list[object]:
    """Return the list under a JSON file's key, or [] if the file has no such list."""
    try:
        with path.open("rb") as stream:
            entries = json.loads(stream.read(2**24))[key]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    return entries if isinstance(entries, list) else []
