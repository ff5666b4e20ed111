"""Which of a data set's files a source stands for: those of one split, by its card or else by their names."""

import os

from hchunk.data import folders, hub
from hchunk.data.card import Card
from hchunk.data.file import File
from hchunk.data.listing import Listing
from hchunk.data.splits import choose_split, note_mixed, split_of
from hchunk.errors import HchunkError, naming


def files_by_name(files: list[File], listing: Listing, is_folder: bool, *, has_card: bool) -> list[File]:
    """Of a folder, one split. A glob is taken at its word, but neither gives the files that are about the data."""
    source = listing.source
    files = _of_one_split(files, listing) if is_folder else files
    if source.format in ("auto", "arrow"):
        files = folders.without_bookkeeping(files)
    is_data_set = has_card or bool(listing.splits)
    if source.detect and (is_data_set or source.format != "text"):
        files = folders.without_side_files(files, listing.stats, is_data_set=is_data_set)
    note_mixed((file.relative for file in files), source, listing.stats)
    return files


def files_by_card(listing: Listing, name: hub.HubName | None) -> list[File]:
    """The files that a card gives for a split. With no `name`, the source is the data set's folder."""
    source, stats = listing.source, listing.stats
    place = name or hub.HubName(os.path.abspath(os.path.expanduser(source.path)))
    found = hub.resolve(place)
    split = (name.split or "train") if name else _own_split(list(found.splits), listing)
    if split not in found.splits:
        lacks = f'has no split "{split}"' if split else "has other splits than train, validation and test"
        raise HchunkError(
            f"{source.path}: {lacks} (it has: {', '.join(found.splits) or 'none'}). Write hub:NAME:CONFIG:SPLIT."
        )
    with naming(source.path):
        card = Card.of(found.settings, found.defaults) if source.detect else Card()
    stats.add("script", found.script, bool(found.script))
    files = [File(address, hub.relative(address, place), card=card) for address in found.splits[split]]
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
    others_by = f"write {hub.PREFIX}{listing.source.path}::SPLIT"
    return named[choose_split(listing.source, named, listing.stats, others_by)]


def _of_one_split(files: list[File], listing: Listing) -> list[File]:
    if not (splits := folders.by_split(files, may_be_code=listing.source.format == "text")):
        return files
    listing.splits.extend(splits)
    unnamed = (file for file in files if not (split_of(file.relative) or folders.is_about_data(file)))
    listing.stats.add_each("no split", (file.path for file in unnamed))
    return splits[choose_split(listing.source, splits, listing.stats, "name them")]
