"""One file of a source.

The settings for a file reader that a data set's card can carry.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hchunk.errors import HchunkError

# They choose files, name or type columns, or tune the loader's speed, and so change no text.
_HARMLESS = {
    *("config_name", "name", "data_files", "data_dir", "default", "description", "version", "features", "columns"),
    *("batch_size", "block_size", "chunksize", "use_threads", "memory_map", "engine", "newlines_in_values"),
    *("keep_default_na", "na_filter", "on_mixed_types", "on_bad_files", "on_bad_lines", "encoding_errors"),
}
SAMPLES = ("document", "line", "paragraph")


@dataclass(frozen=True)
class Card:
    """Each is named as in `datasets`. The default of each is to read as if there were no card."""

    encoding: str = ""
    sample_by: str = "document"  # what a text file holds
    keep_linebreaks: bool = False
    field: str = ""  # the key of a JSON file that its records lie under
    sep: str = ""  # of a table's cells
    filters: str = ""  # of a Parquet file's rows, as JSON

    @classmethod
    def of(cls, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Card":
        """Follow a config's settings, or refuse one. `defaults` has every setting that its files' loader knows."""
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
        followed = {key: given.pop(key) for key in cls.__dataclass_fields__ if key in given}
        for key, value in given.items():
            if value != defaults[key]:
                raise _refusal(key, value, "hchunk does not follow")
        for key, value in followed.items():
            if not _is_valid(key, value):
                raise _refusal(key, value, "hchunk cannot follow")
        if "filters" in followed:
            followed["filters"] = json.dumps(followed["filters"])
        return cls(**followed)


def _is_valid(key: str, value: Any) -> bool:
    try:
        match key:
            case "encoding":
                return bool("a".encode(value))
            case "sample_by":
                return value in SAMPLES
            case "sep":
                return isinstance(value, str) and len(value) == 1
            case "filters":
                return bool(row_filter(json.dumps(value)))
        return isinstance(value, bool if key == "keep_linebreaks" else str)
    except (LookupError, TypeError, ValueError, NotImplementedError):
        return False


def row_filter(filters: str) -> tuple[Any, set[str]]:
    """Arrow's expression for `Card.filters`, and the columns in it."""
    from pyarrow.parquet import filters_to_expression

    clauses = json.loads(filters)
    clauses = [clauses] if isinstance(clauses[0][0], str) else clauses
    return filters_to_expression(clauses), {column for clause in clauses for column, _, _ in clause}


def _refusal(key: str, value: Any, why: str) -> HchunkError:
    return HchunkError(
        f'its card has the setting "{key}: {value}", which {why}. Save it as JSON Lines with `datasets`, or name its '
        "files yourself to read them without the card."
    )


STDIN = "-"
ON_THE_HUB = re.compile(r"hf://datasets/(?P<name>[^@]+)@(?P<commit>[^/]+)/(?P<path>.+)")
NO_CARD = Card()


@dataclass(frozen=True, slots=True)
class File:
    path: str  # or an address on the Hub, or STDIN, or an archive's path and then its member's
    relative: str  # to its source's folder
    origin: str = ""  # what tells that folder from those of other sources, where files or folders are groups
    card: Card = NO_CARD  # of the data set that it belongs to
    members: frozenset[str] | None = None  # of an archive that has splits, those to read
    size: int | None = None  # of an archive's member
    checksum: str = ""  # of a file on the Hub, which stays the same through commits that change other files
    download: bool = False  # whether such a file is fetched whole and kept, and not streamed

    @property
    def name(self) -> str:
        """For messages."""
        return "standard input" if self.is_stdin else self.path

    @property
    def is_stdin(self) -> bool:
        return is_stdin(self.path)

    @property
    def is_remote(self) -> bool:
        return "://" in self.path  # A Path never keeps two slashes in a row.


def is_stdin(source: str) -> bool:
    return source == STDIN and not os.path.exists(source)
