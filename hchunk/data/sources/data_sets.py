"""Chooses the files of one split of a data set, by its card or else by their names, and reads the card's settings."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hchunk.config.data import SCORED, Source
from hchunk.data.formats import suffix_format
from hchunk.data.formats.columns import row_filter
from hchunk.data.formats.detection import NUMBER_SUFFIXES
from hchunk.data.sources import hub, layouts
from hchunk.data.sources.layouts import are_titles, check_one_split, choose_split, split_of, variant_of
from hchunk.data.sources.listing import Listing
from hchunk.data.sources.reading import Span, member_sizes, read_span
from hchunk.data.stats import ReadStats
from hchunk.data.streams import CardSettings, SourceFile, suffixes
from hchunk.errors import HchunkError, naming

CARD = "README.md"
MAX_CARD_BYTES = 2**24
MAX_CARD_DISTANCE = 3  # in folders, above a source

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[\r\n](.*?[\r\n])---", re.DOTALL)
_CARD_KEY = re.compile(rb"^(configs|dataset_info|task_categories|size_categories|pretty_name|license|language):", re.M)
_READER_SETTING = re.compile(rb"^[ -]+(filters|sample_by|keep_linebreaks|field|encoding|sep|delimiter):", re.M)
# These settings choose files, name or type columns, or tune the loader's speed, and so change no text.
_HARMLESS = {
    *("config_name", "name", "data_files", "data_dir", "default", "description", "version", "features", "columns"),
    *("batch_size", "block_size", "chunksize", "use_threads", "memory_map", "engine", "newlines_in_values"),
    *("keep_default_na", "na_filter", "on_mixed_types", "on_bad_files", "on_bad_lines", "encoding_errors"),
}

FilesBySplit = dict[str, list[SourceFile]]


def without_metadata(files: list[SourceFile], listing: Listing, *, has_card: bool) -> list[SourceFile]:
    """Leave out the files of a folder or a glob that describe the data and are not part of it."""
    source = listing.source
    if source.format in ("auto", "arrow"):
        files = layouts.without_bookkeeping(files)
    is_data_set = has_card or bool(listing.splits)
    if is_data_set or source.format != "text":
        files = layouts.without_companions(files, listing.stats, is_data_set=is_data_set)
    return files


def files_by_name(files: list[SourceFile], listing: Listing, is_folder: bool) -> list[SourceFile]:
    """Return the files of one split of a folder, or archives limited to one split. A glob keeps all its files."""
    source = listing.source
    if len(files) > 1:
        ids = [file for file in files if _holds_numbers(file, source)]
        files = layouts.without_token_ids(ids, files, listing.stats)
    splits = _split_by_name(files, listing, _has_text) if is_folder else {}
    if not (splits := splits or _split_by_member(files, listing)):
        if is_folder and all(split_of(file.relative) or layouts.is_metadata(file) for file in files):
            check_one_split([file.relative for file in files], source)
        return files
    listing.splits.extend(splits)
    chosen = splits[choose_split(source, splits, listing.stats, "name them")]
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


def _split_by_name(
    files: list[SourceFile], listing: Listing, has_text: Callable[[SourceFile, Source], bool]
) -> FilesBySplit:
    """Divide files into splits. Text that is named for no split is training text; a file with no text is left out."""
    splits = layouts.by_split(files, may_be_code=listing.source.format == "text")
    named = {file for own in splits.values() for file in own}
    if not (splits and (others := [file for file in files if file not in named and layouts.may_be_corpus_text(file)])):
        return splits
    if are_titles(file.relative for file in named):
        return {}
    training = {file for file in others if has_text(file, listing.source)}.union(splits["train"])
    listing.stats.add_each("no split", (file.path for file in others if file not in training))
    return splits | {"train": [file for file in files if file in training]}


def _has_text(file: SourceFile, source: Source, stats: ReadStats | None = None) -> bool:
    parts = read_span(Span(file), source, stats or ReadStats(), lambda count: None, False)
    with suppress(HchunkError), closing(parts):
        return any(part.text for part in parts)
    return False


def _holds_numbers(file: SourceFile, source: Source) -> bool:
    """True if the file holds token ids. Only files with such a suffix are opened; reading finds out any others."""
    stats = ReadStats()
    if NUMBER_SUFFIXES.fullmatch(suffixes(file)[0]):
        _has_text(file, source, stats)
    return bool(stats["binary"])


def _member_has_text(member: SourceFile, source: Source) -> bool:
    """Guess from its name whether an archive's member has text, since opening it would take another pass."""
    return suffix_format(member) in ("text", "fasta", "fastq")


def _split_by_member(files: list[SourceFile], listing: Listing) -> FilesBySplit:
    """Divide archives' members into splits. Listing one unpacks it, so this stops if the first has no splits."""
    source = listing.source
    if source.format == "text":
        return {}
    archives = (file for file in files if len(files) == 1 or suffixes(file)[0] in layouts.ARCHIVES)
    divided: dict[SourceFile, FilesBySplit] = {}
    for archive in (file for file in archives if os.path.isfile(file.path) and not file.path.startswith("/dev/")):
        sizes = member_sizes(archive, source)
        top = posixpath.commonpath([posixpath.dirname(name) for name in sizes] or [""])
        members = [SourceFile(name, name[len(top) :].lstrip("/"), size=size) for name, size in sizes.items()]
        if own := _split_by_name(members, listing, _member_has_text):
            divided[archive] = own
        elif not divided:
            check_one_split(sizes if all(map(split_of, sizes)) else (), source)
            return {}
    splits: FilesBySplit = {}
    for file in files if divided else ():
        for split, members in divided.get(file, {"train": []}).items():
            names = frozenset(member.path for member in members) or None
            splits.setdefault(split, []).append(replace(file, members=names))
    return splits


def files_by_card(listing: Listing, name: hub.HubName | None) -> list[SourceFile]:
    """Return the files that a card gives for the source's split. With no `name`, the source is a local folder."""
    source, stats = listing.source, listing.stats
    place = name or hub.HubName(os.path.abspath(os.path.expanduser(source.path)))
    found = hub.resolve(place)
    if name and (name.split or source.splits != (SCORED,)):
        split = name.split or "train"
    else:
        split = _choose_card_split(list(found.splits), listing)
    if split not in found.splits:
        lacks = f'has no split "{split}"' if split else "has other splits than train, validation and test"
        raise HchunkError(
            f"{source.path}: {lacks} (it has: {', '.join(found.splits) or 'none'}). Write hub:NAME:CONFIG:SPLIT."
        )
    with naming(source.path):
        card = _card_settings(found.settings, found.defaults)
    stats.add("script", found.script, bool(found.script))
    files = []
    for address in found.splits[split]:
        checksum, size = found.contents.get(address, ("", 0))
        download = bool(checksum) and size <= (source.max_bytes or size)
        files.append(SourceFile(address, hub.relative(address, place), card=card, checksum=checksum, download=download))
    if not name and (outside := [file for file in files if file.is_remote or file.relative.startswith("../")]):
        raise HchunkError(f"{source.path}: its card names {outside[0].path}, which lies outside the folder.")
    layouts.note_missing_shards(files, stats)
    return layouts.without_reported(set(filter(layouts.is_metadata, files)), files, stats)


def _choose_card_split(splits: list[str], listing: Listing) -> str:
    """Return which of a card's splits the source stands for, or "" if their names do not tell."""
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


def _card_settings(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> CardSettings:
    """Check a card's settings, and refuse any that hchunk cannot follow. `defaults` has all that its loader knows."""
    given = {key: value for key, value in settings.items() if key not in _HARMLESS and value is not None}
    for key in ("sample_by", "field", "filters"):
        if key in given and key not in defaults:
            raise _refusal(key, given[key], "does not apply to its kind of files")
    given = {key: value for key, value in given.items() if key in defaults}  # `datasets` ignores the rest.
    if "delimiter" in given:
        given["sep"] = given.pop("delimiter")
    if given.get("sep") == "\\t":  # pandas takes it for a regular expression.
        given["sep"] = "\t"
    if "keep_linebreaks" in given:
        given.setdefault("sample_by", "line")
    followed = {key: given.pop(key) for key in CardSettings.__dataclass_fields__ if key in given}
    for key, value in given.items():
        if value != defaults[key]:
            raise _refusal(key, value, "hchunk does not follow")
    for key, value in followed.items():
        if not _is_valid(key, value):
            raise _refusal(key, value, "hchunk cannot follow")
    if "filters" in followed:
        followed["filters"] = json.dumps(followed["filters"])
    return CardSettings(**followed)


def _is_valid(key: str, value: Any) -> bool:
    try:
        match key:
            case "encoding":
                return bool("a".encode(value))
            case "sample_by":
                return value in ("document", "line", "paragraph")
            case "sep":
                return isinstance(value, str) and len(value) == 1
            case "filters":
                return bool(row_filter(json.dumps(value)))
        return isinstance(value, bool if key == "keep_linebreaks" else str)
    except (LookupError, TypeError, ValueError, NotImplementedError):
        return False


def _refusal(key: str, value: Any, why: str) -> HchunkError:
    return HchunkError(
        f'its card has the setting "{key}: {value}", which {why}. Save it as JSON Lines with `datasets`, or name its '
        "files yourself to read them without the card."
    )


def front_matter(folder: Path) -> bytes:
    """Return the YAML at the top of a folder's README if that is a data set's card, or else b""."""
    try:
        with (folder / CARD).open("rb") as stream:
            found = _FRONT_MATTER.match(stream.read(MAX_CARD_BYTES))
    except OSError:
        return b""
    return found[1] if found and _CARD_KEY.search(found[1]) else b""


def note_unread_card(root: Path, files: Sequence[SourceFile], stats: ReadStats) -> None:
    """Warn of a card with reader settings that lies above or among files that are read without it."""
    above = [folder := Path(os.path.abspath(root)), *folder.parents[:MAX_CARD_DISTANCE]]
    among = (Path(file.path).parent for file in files if file.path.endswith(CARD))
    for folder in (*above, *among):
        if _READER_SETTING.search(front_matter(folder)):
            stats.add("unread card", folder / CARD)
            return
