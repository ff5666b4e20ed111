"""The arguments of the public functions that say which text to read, and how.

Texts that a Python program holds become a source like any other. They are saved in the cache under their own hash, so
a run on them can be resumed, scored again and swept.
"""

import json
import math
import os
import re
import reprlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypedDict

from hchunk.config.base import validate
from hchunk.config.data import Reading, Source
from hchunk.data.cache import Cache, Metadata
from hchunk.data.formats.base import MISSING, as_label, look_up, text_of, to_bytes
from hchunk.errors import ArgumentError, HchunkError
from hchunk.support.arguments import OneOrMore, listed
from hchunk.support.files import PathLike
from hchunk.support.hashing import Hasher
from hchunk.support.workers import batched

_CONFIG_KEYS = {"data_format": "format", "fasta_upper": "upper", "fasta_split_at_n": "split_at_n"}


class ReadingOptions(TypedDict, total=False):
    """Each stands for a key of the config's `data` section, and None for its default."""

    field: str | None
    data_format: str | None
    group: str | None
    encoding: str | None
    separator: str | None
    exclude: OneOrMore | None
    max_bytes: int | None
    fasta_upper: bool | None
    fasta_split_at_n: int | None


def given_keys(options: ReadingOptions) -> dict[str, Any]:
    """The options that were given, by the last part of their key in the config."""
    given = options | {"exclude": listed(options.get("exclude") or ()) or None}
    return {_CONFIG_KEYS.get(name, name): value for name, value in given.items() if value is not None}


def reading_of(keys: dict[str, Any]) -> Reading:
    """Validate keys in the form that `given_keys` returns."""
    fasta = {key: keys[key] for key in ("upper", "split_at_n") if key in keys}
    return validate(Reading, {key: keys[key] for key in keys if key not in fasta} | {"fasta": fasta}, "data")


def as_bytes(text: bytes | str) -> bytes:
    return to_bytes(text) if isinstance(text, str) else bytes(memoryview(text))


# A path, or several. Or texts: strings, bytes or records, in a list, an iterable, a Dataset or a DataFrame.
Data = PathLike | Iterable[Any]

ITEMS_INSPECTED = 1000  # items, to tell texts from paths
LONGEST_FILE_NAME = 255
BATCH_BYTES = 2**23

_LIKE_A_PATH = re.compile(r"^(hub|builtin):\S|\S(\.[A-Za-z*][\w*]{0,7}|/\**)$")


def as_sources(data: Any, how: Reading, name: str, *, strings_are_texts: bool = False) -> list[Any]:
    """Return the paths in `data`, or else save its texts and return that file's path. Messages call it `name`."""
    if isinstance(data, str | os.PathLike) or _is_source(data):
        return [os.fspath(data) if isinstance(data, os.PathLike) else data]
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        hint = " Give one of its splits." if isinstance(data, Mapping) else ""
        raise ArgumentError(f"{name} should be a path, or a list of paths or texts, not a {type(data).__name__}.{hint}")
    is_table = hasattr(data, "column_names") or hasattr(data, "columns")
    items = _records(data) if is_table else iter(data)
    first = list(islice(items, ITEMS_INSPECTED))
    if is_table or are_texts(first, strings_are_texts):
        return [_save_texts(chain(first, items), how, name)]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in chain(first, items)]


def _is_source(item: Any) -> bool:
    return isinstance(item, Mapping) and "path" in item and item.keys() <= Source.model_fields.keys()


def are_texts(items: Sequence[Any], by_default: bool = False) -> bool:
    """True if the items are documents, and not paths.

    Strings are documents if one of them cannot be a path. If all could be, `by_default` decides, unless one of them
    exists or all look like paths.
    """
    if any(isinstance(item, os.PathLike) or _is_source(item) for item in items):
        return False
    if not all(isinstance(item, str) for item in items):
        return True
    if any("\n" in item or max(map(len, item.split("/"))) > LONGEST_FILE_NAME for item in items):
        return True
    return by_default and not (items and (any(map(os.path.exists, items)) or all(map(_LIKE_A_PATH.search, items))))


def _records(table: Any) -> Iterator[Any]:
    """Iterate over the rows of a Dataset, a DataFrame or an Arrow table."""
    if hasattr(table, "with_format"):  # A Dataset's own format could turn text into arrays.
        return iter(table.with_format(None))
    if hasattr(table, "to_pylist"):
        return iter(table.to_pylist())
    return (dict(zip(table.columns, row, strict=True)) for row in table.itertuples(index=False))


def _save_texts(items: Iterable[Any], how: Reading, name: str) -> str:
    """Save the texts as an Arrow file in the cache, and return its path."""
    import pyarrow

    fields = [(how.field, pyarrow.large_binary()), ("id", pyarrow.string())]
    schema = pyarrow.schema(fields + [(how.group, pyarrow.string())] * (how.group not in (None, "id", how.field)))
    cache, digest, size = Cache.shared(), Hasher(json.dumps(schema.names).encode()), 0
    with tempfile.TemporaryDirectory(dir=cache.root, prefix=".texts-") as scratch:
        with open(file := os.path.join(scratch, "texts"), "wb") as sink, pyarrow.ipc.new_file(sink, schema) as writer:
            for rows in batched(_rows(items, how, name), BATCH_BYTES, lambda row: 100 + len(row[0])):
                for text, *labels in rows:
                    digest.update(json.dumps([len(text), *labels]).encode() + text)
                    size += len(text)
                writer.write_batch(pyarrow.record_batch(list(zip(*rows, strict=True))[: len(schema)], schema=schema))
        if not size:
            raise HchunkError(f"{name}: holds no text. An iterator is empty once it has been read.")
        key = digest.hexdigest()[:32]
        file_name = f"texts-{key}.arrow"

        def build(folder: Path) -> Metadata:
            os.replace(file, folder / file_name)
            return {}

        return str(cache.get("texts", key, build).folder / file_name)


def _rows(items: Iterable[Any], how: Reading, name: str) -> Iterator[tuple[bytes, str, str | None]]:
    """Yield each text with its id and its group. Stop once past `max_bytes`, since an iterable may have no end."""
    size = 0
    for number, item in enumerate(items):
        record = dict(item) if isinstance(item, Mapping) else {how.field: item}
        if (text := text_of(record, how)[0]) is MISSING:
            fields = ", ".join(map(str, record))
            raise HchunkError(f'{name}[{number}]: no field "{how.field}" (it has: {fields}). Set data.field.')
        if isinstance(text, float) and math.isnan(text):  # pandas has NaN for a missing value.
            text = None
        if not isinstance(text, str | bytes | bytearray | None):
            raise ArgumentError(f"{name}[{number}] should be a string or bytes, not {reprlib.repr(text)}.")
        own_id, group = record.get("id"), look_up(record, how.group) if how.group else None
        if group is MISSING:
            raise HchunkError(f'{name}[{number}]: no field "{how.group}" to group by.')
        text = to_bytes(text) if isinstance(text, str) else bytes(text or b"")
        yield text, as_label(number if own_id is None else own_id), None if group is None else as_label(group)
        if how.max_bytes and (size := size + len(text)) > how.max_bytes:
            return
