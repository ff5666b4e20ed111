"""Which of a data set's files a source stands for: those of one split, by its card or else by their names."""

import os
import posixpath
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from hchunk.config.data import SCORED, Source
from hchunk.data.file import Card, File
from hchunk.data.formats import suffix_format
from hchunk.data.formats.detection import NUMBER_SUFFIXES
from hchunk.data.sources import folders, hub
from hchunk.data.sources.archives import member_sizes
from hchunk.data.sources.listing import Listing
from hchunk.data.sources.reading import Span, read_span
from hchunk.data.sources.splits import are_titles, check_one_split, choose_split, split_of, variant_of
from hchunk.data.stats import ReadStats
from hchunk.data.streams import suffixes
from hchunk.errors import HchunkError, naming

Splits = dict[str, list[File]]
# From a source's files, and whether they are a whole folder's, to those of the split that the source stands for.
Choose = Callable[[list[File], Listing, bool], list[File]]


def without_metadata(files: list[File], listing: Listing, *, has_card: bool) -> list[File]:
    """Neither a folder nor a glob gives the files that are about the data."""
    source = listing.source
    if source.format in ("auto", "arrow"):
        files = folders.without_bookkeeping(files)
    is_data_set = has_card or bool(listing.splits)
    if source.detect and (is_data_set or source.format != "text"):
        files = folders.without_side_files(files, listing.stats, is_data_set=is_data_set)
    return files


def files_by_name(files: list[File], listing: Listing, is_folder: bool) -> list[File]:
    """The files of one split of a folder, or the members of one split of archives. A glob's files are all wanted."""
    source = listing.source
    if len(files) > 1:
        ids = [file for file in files if _holds_numbers(file, source)]
        files = folders.without_token_ids(ids, files, listing.stats)
    splits = _by_name(files, listing, _has_text) if is_folder else {}
    if not (splits := splits or _by_member(files, listing)):
        if is_folder and all(split_of(file.relative) or folders.is_about_data(file) for file in files):
            check_one_split([file.relative for file in files], source)
        return files
    chosen = of_one_split(splits, listing)
    names, training = (
        [name for file in own for name in file.members or [file.relative] * is_folder]
        for own in (chosen, splits.get("train", []))
    )
    # Beside one plain training split, held-out splits such as test_easy and test_hard are all its own.
    if chosen is splits.get("train") or any(map(variant_of, training)):
        check_one_split(names, source)
    if chosen is splits.get("train") and (unnamed := [name for name in names if not split_of(name)]):
        listing.stats.add_each("unnamed", unnamed)
    return chosen


def of_one_split(splits: Splits, listing: Listing) -> list[File]:
    listing.splits.extend(splits)
    return splits[choose_split(listing.source, splits, listing.stats, "name them")]


def _by_name(files: list[File], listing: Listing, has_text: Callable[[File, Source], bool]) -> Splits:
    """Text that is named for no split is training text. A table of labels or the like is left out."""
    splits = folders.by_split(files, may_be_code=listing.source.format == "text")
    named = {file for own in splits.values() for file in own}
    if not (splits and (others := [file for file in files if file not in named and folders.is_text(file)])):
        return splits
    if are_titles(file.relative for file in named):
        return {}
    training = {file for file in others if has_text(file, listing.source)}.union(splits["train"])
    listing.stats.add_each("no split", (file.path for file in others if file not in training))
    return splits | {"train": [file for file in files if file in training]}


def _has_text(file: File, source: Source, stats: ReadStats | None = None) -> bool:
    parts = read_span(Span(file), source, stats or ReadStats(), lambda count: None, False)
    with suppress(HchunkError), closing(parts):
        return any(part.text for part in parts)
    return False


def _holds_numbers(file: File, source: Source) -> bool:
    """Only a file whose name suggests so is looked into here. Any other is found out when it is read."""
    stats = ReadStats()
    if NUMBER_SUFFIXES.fullmatch(suffixes(file)[0]):
        _has_text(file, source, stats)
    return bool(stats["binary"])


def _is_plain(member: File, source: Source) -> bool:
    """An archive's member cannot be looked into without another pass, so it goes by its name."""
    return suffix_format(member) in ("text", "fasta", "fastq")


def _by_member(files: list[File], listing: Listing) -> Splits:
    """Listing an archive unpacks it, so where the first has no splits, the others are taken to have none."""
    source = listing.source
    if not source.detect or source.format == "text":
        return {}
    archives = (file for file in files if len(files) == 1 or suffixes(file)[0] in folders.ARCHIVES)
    divided: dict[File, Splits] = {}
    for archive in (file for file in archives if os.path.isfile(file.path) and not file.path.startswith("/dev/")):
        sizes = member_sizes(archive, source)
        top = posixpath.commonpath([posixpath.dirname(name) for name in sizes] or [""])
        members = [File(name, name[len(top) :].lstrip("/"), size=size) for name, size in sizes.items()]
        if own := _by_name(members, listing, _is_plain):
            divided[archive] = own
        elif not divided:
            check_one_split(sizes if all(map(split_of, sizes)) else (), source)
            return {}
    splits: Splits = {}
    for file in files if divided else ():
        for split, members in divided.get(file, {"train": []}).items():
            names = frozenset(member.path for member in members) or None
            splits.setdefault(split, []).append(replace(file, members=names))
    return splits


def files_by_card(listing: Listing, name: hub.HubName | None) -> list[File]:
    """The files that a card gives for a split. With no `name`, the source is the data set's folder."""
    source, stats = listing.source, listing.stats
    place = name or hub.HubName(os.path.abspath(os.path.expanduser(source.path)))
    found = hub.resolve(place)
    if name and (name.split or source.splits != (SCORED,)):
        split = name.split or "train"
    else:
        split = _own_split(list(found.splits), listing)
    if split not in found.splits:
        lacks = f'has no split "{split}"' if split else "has other splits than train, validation and test"
        raise HchunkError(
            f"{source.path}: {lacks} (it has: {', '.join(found.splits) or 'none'}). Write hub:NAME:CONFIG:SPLIT."
        )
    with naming(source.path):
        card = Card.of(found.settings, found.defaults) if source.detect else Card()
    stats.add("script", found.script, bool(found.script))
    files = []
    for address in found.splits[split]:
        checksum, size = found.contents.get(address, ("", 0))
        download = bool(checksum) and size <= (source.max_bytes or size)
        files.append(File(address, hub.relative(address, place), card=card, checksum=checksum, download=download))
    if not name and (outside := [file for file in files if file.is_remote or file.relative.startswith("../")]):
        raise HchunkError(f"{source.path}: its card names {outside[0].path}, which lies outside the folder.")
    folders.note_missing_shards(files, stats)
    return folders.without(set(filter(folders.is_about_data, files)), files, stats) if source.detect else files


def _own_split(splits: list[str], listing: Listing) -> str:
    """Which of the splits that its card names a folder stands for. It is "" if their names do not tell."""
    if len(splits) == 1:
        return splits[0]
    named = {split_of(split) or "": split for split in splits if split_of(split)}
    if not named or len(named) < sum(bool(split_of(split)) for split in splits):
        return ""
    listing.splits.extend(named)
    listing.stats.add_each("other splits", (split for split in splits if not split_of(split)))
    path = listing.source.path
    others_by = "write hub:NAME:CONFIG:SPLIT" if hub.parse(path) else f"write {hub.PREFIX}{path}::SPLIT"
    return named[choose_split(listing.source, named, listing.stats, others_by)]
