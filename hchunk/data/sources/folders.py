"""A folder as people get one: with a card, with splits, and with files that are about its data."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path

from hchunk.data.file import File
from hchunk.data.formats import suffix_format
from hchunk.data.formats.detection import NUMBERS
from hchunk.data.sources.splits import split_of
from hchunk.data.stats import ReadStats
from hchunk.data.streams import suffixes
from hchunk.errors import HchunkError

CARD = "README.md"
MAX_CARD_BYTES = 2**24
MAX_CARD_DISTANCE = 3  # in folders, above a source

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[\r\n](.*?[\r\n])---", re.DOTALL)
_CARD_KEY = re.compile(rb"^(configs|dataset_info|task_categories|size_categories|pretty_name|license|language):", re.M)
_READER_SETTING = re.compile(rb"^[ -]+(filters|sample_by|keep_linebreaks|field|encoding|sep|delimiter):", re.M)
_ABOUT = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|citation|notice|changelog|(md5|sha\d+|check)sums?)(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_infos?|dataset_dict|metadata)\.json|[^/]*\.(md5|sha1|sha256))$",
    re.IGNORECASE,
)
_SCRIPT = re.compile(r"\.(py|sh)$")
# What comes with a genome: the indexes of samtools, Picard, BWA, Bowtie, BLAST and ffindex, and its annotation.
_OF_A_GENOME = re.compile(
    r"(\.(fai|gzi|fxi|dict|sizes|genome|amb|ann|bwt|pac|sa|bt2l?|ebwt|mmi|n[dhijost][bfhnoqrs]|bed|g[ft]f3?|gbff|vcf|agp|ffindex)"
    r"|_assembly_(report|stats)\.txt)(\.gz)?$"
)
_OF_A_TOKENIZER = re.compile(r"(^|/)(\w*(tokenizer|tokens_map|config)|vocab|merges|meta|encoder|dict|index)\b[^/]*$")
ARCHIVES = (".tar", ".tgz")
_SHARD = re.compile(r"(.*?)(?<!\d)\d{4,6}-of-(\d{4,6})(?!\d)")


def front_matter(folder: Path) -> bytes:
    """The YAML at the top of the folder's README, if that is a data set's card."""
    try:
        with (folder / CARD).open("rb") as stream:
            found = _FRONT_MATTER.match(stream.read(MAX_CARD_BYTES))
    except OSError:
        return b""
    return found[1] if found and _CARD_KEY.search(found[1]) else b""


def note_unread_card(root: Path, files: Sequence[File], stats: ReadStats) -> None:
    """Warn of a card with reader settings that lies above or among files that are read without it."""
    above = [folder := Path(os.path.abspath(root)), *folder.parents[:MAX_CARD_DISTANCE]]
    among = (Path(file.path).parent for file in files if file.path.endswith(CARD))
    for folder in (*above, *among):
        if _READER_SETTING.search(front_matter(folder)):
            stats.add("unread card", folder / CARD)
            return


def by_split(files: list[File], *, may_be_code: bool) -> dict[str, list[File]]:
    """The files of each split, or nothing if the folder has no splits.

    It has if it has a training split and another, and they are most of it, or if held-out splits are all of it.
    """
    splits: dict[str, list[File]] = {}
    unnamed = []
    for file in files:
        if split := split_of(file.relative):
            splits.setdefault(split, []).append(file)
        elif not is_about_data(file):
            unnamed.append(file)
    if len(splits) < 2:
        return {}
    if not unnamed:
        return splits
    named = [file for own in splits.values() for file in own]
    are_most = len(named) > len(unnamed) if may_be_code else _are_most(named, named + unnamed)
    return splits if "train" in splits and are_most else {}


def is_about_data(file: File) -> bool:
    """Whether it is a README, a licence, a list of checksums or the like."""
    return bool(_ABOUT.search(file.relative))


def is_text(file: File) -> bool:
    """Whether a file that lies beside a data set's splits is more of its text, and not about it, nor a script."""
    return not (is_about_data(file) or _SCRIPT.search(file.relative))


def is_of_a_genome(file: File) -> bool:
    return bool(_OF_A_GENOME.search(file.relative))


def without_side_files(files: list[File], stats: ReadStats, *, is_data_set: bool) -> list[File]:
    """Leave out what comes with a genome, and a data set's README, licence, checksums and scripts.

    A folder that is mostly shards is a data set even with no card and no splits. In one of texts, a README is a text.
    """
    sides = set(filter(is_of_a_genome, files))
    if sides and not any(
        suffix_format(file) in ("fasta", "fastq") or file.path.endswith((".fai", ".ffdata")) for file in files
    ):
        sides = set()
    about = {file for file in files if is_about_data(file) or _SCRIPT.search(file.relative)}
    data = [file for file in files if file not in about and file not in sides]
    if about and _are_most(data if is_data_set else list(filter(_is_shard, data)), [*data, *about]):
        sides |= about
    return without(sides, files, stats)


def without_token_ids(ids: list[File], files: list[File], stats: ReadStats) -> list[File]:
    """Of a folder of token ids, keep the text that lies beside them. With none, keep the ids, for reading to refuse."""
    if not (any(split_of(file.relative) for file in ids) or (ids and _are_most(ids, files))):
        return files
    others = list(filterfalse(set(ids).__contains__, files))
    sides = {file for file in others if not is_text(file) or _OF_A_TOKENIZER.search(file.relative)}
    # A token has at most 8 bytes as an id, and at least one as text. Less text than that is a log or a note.
    if 8 * _size([file for file in others if file not in sides]) < _size(ids) or len(sides) == len(others):
        return ids
    stats.add_each("binary", (f"{file.path} ({NUMBERS})" for file in ids))
    return without(sides, others, stats)


def without(sides: set[File], files: list[File], stats: ReadStats) -> list[File]:
    """Leave out files that are about the data, and name them in a warning."""
    stats.add_each("about", (file.path for file in files if file in sides))
    return [file for file in files if file not in sides]


def _is_shard(file: File) -> bool:
    suffix, compression = suffixes(file)
    return bool(compression) or suffix in ARCHIVES or suffix_format(file) != "text"


def _are_most(some: Sequence[File], files: Sequence[File]) -> bool:
    """By number or by size. Files that are about the data count for neither."""
    some, files = ([file for file in group if not is_about_data(file)] for group in (some, files))
    return 2 * len(some) > len(files) or 2 * _size(some) > _size(files)


def _size(files: Sequence[File]) -> int:
    return sum(os.path.getsize(file.path) if file.size is None else file.size for file in files)


def note_missing_shards(files: Sequence[File], stats: ReadStats) -> None:
    """A name such as train-00002-of-00009 says how many there should be."""
    series = Counter(found.groups() for file in files if "-of-" in file.path and (found := _SHARD.match(file.relative)))
    for (start, total), count in series.items():
        stats.add("missing", f"{start}*-of-{total}", max(0, int(total) - count))


def without_bookkeeping(files: list[File]) -> list[File]:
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
    """The list under a JSON file's key. It is empty if another program wrote the file."""
    try:
        with path.open("rb") as stream:
            entries = json.loads(stream.read(2**24))[key]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    return entries if isinstance(entries, list) else []
