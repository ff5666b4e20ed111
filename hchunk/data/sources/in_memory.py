"""Texts that a Python program holds, as a source like any other.

They are written to the cache, under their own hash. So a run can be resumed, scored again and swept, as with a file.
"""

import filecmp
import hashlib
import json
import math
import os
import re
import reprlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from hchunk.config.data import Reading, Source
from hchunk.data.cache import Cache, seal_texts
from hchunk.data.formats.base import MISSING, label, look_up, text_of, to_bytes
from hchunk.errors import ArgumentError, HchunkError
from hchunk.support.files import PathLike
from hchunk.support.workers import batched

# A path, or several. Or texts: strings, bytes or records, in a list, an iterable, a Dataset or a DataFrame.
Data = PathLike | Iterable[Any]

LOOKED_AT = 1000  # items, to tell texts from paths
LONGEST_FILE_NAME = 255
BATCH_BYTES = 2**23

_LIKE_A_PATH = re.compile(r"^(hub|builtin):\S|\S(\.[A-Za-z*][\w*]{0,7}|/\**)$")


def as_sources(data: Any, how: Reading, name: str, *, strings_are_texts: bool = False) -> list[Any]:
    """The paths that `data` gives, or else that of a file with its texts. `name` is the argument's, for messages.

    A list of strings is one of texts if some string cannot be a path. If they all could be, `strings_are_texts`
    decides, unless one of them exists or they all look like paths.
    """
    if isinstance(data, str | os.PathLike) or _is_source(data):
        return [os.fspath(data) if isinstance(data, os.PathLike) else data]
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        hint = " Give one of its splits." if isinstance(data, Mapping) else ""
        raise ArgumentError(f"{name} should be a path, or a list of paths or texts, not a {type(data).__name__}.{hint}")
    is_table = hasattr(data, "column_names") or hasattr(data, "columns")
    items = _records(data) if is_table else iter(data)
    first = list(islice(items, LOOKED_AT))
    if is_table or are_texts(first, strings_are_texts):
        return [_stored(chain(first, items), how, name)]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in chain(first, items)]


def _is_source(item: Any) -> bool:
    return isinstance(item, Mapping) and "path" in item and item.keys() <= Source.model_fields.keys()


def are_texts(items: Sequence[Any], by_default: bool = False) -> bool:
    if any(isinstance(item, os.PathLike) or _is_source(item) for item in items):
        return False
    if not all(isinstance(item, str) for item in items):
        return True
    if any("\n" in item or max(map(len, item.split("/"))) > LONGEST_FILE_NAME for item in items):
        return True
    return by_default and not (items and (any(map(os.path.exists, items)) or all(map(_LIKE_A_PATH.search, items))))


def _records(table: Any) -> Iterator[Any]:
    """The rows of a table of datasets', pandas' or Arrow's."""
    if hasattr(table, "with_format"):  # A Dataset's own format could turn text into arrays.
        return iter(table.with_format(None))
    if hasattr(table, "to_pylist"):
        return iter(table.to_pylist())
    return (dict(zip(table.columns, row, strict=True)) for row in table.itertuples(index=False))


def _stored(items: Iterable[Any], how: Reading, name: str) -> str:
    import pyarrow

    fields = [(how.field, pyarrow.large_binary()), ("id", pyarrow.string())]
    schema = pyarrow.schema(fields + [(how.group, pyarrow.string())] * (how.group not in (None, "id", how.field)))
    cache, digest, size = Cache.shared(), hashlib.sha256(json.dumps(schema.names).encode()), 0
    with tempfile.TemporaryDirectory(dir=cache.root, prefix=".texts-") as scratch:
        with open(file := os.path.join(scratch, "texts"), "wb") as sink, pyarrow.ipc.new_file(sink, schema) as writer:
            for rows in batched(_rows(items, how, name), BATCH_BYTES, lambda row: 100 + len(row[0])):
                for text, *labels in rows:
                    digest.update(json.dumps([len(text), *labels]).encode() + text)
                    size += len(text)
                writer.write_batch(pyarrow.record_batch(list(zip(*rows, strict=True))[: len(schema)], schema=schema))
        if not size:
            raise HchunkError(f"{name}: holds no text. An iterator is empty once it has been read.")
        # The other entries go by this file's time, so one that is there stays.
        path = cache.claim(f"texts-{digest.hexdigest()[:32]}.arrow")
        if not (path.exists() and filecmp.cmp(path, file, shallow=False)):
            os.replace(file, path)
        seal_texts(path)
    return str(path)


def _rows(items: Iterable[Any], how: Reading, name: str) -> Iterator[tuple[bytes, str, str | None]]:
    """Each text, with its id and its group. It stops once past `max_bytes`, since an iterable may have no end."""
    size = 0
    for number, item in enumerate(items):
        record = dict(item) if isinstance(item, Mapping) else {how.field: item}
        if (text := text_of(record, how)[0]) is MISSING:
            fields = ", ".join(map(str, record))
            raise HchunkError(f'{name}[{number}]: no field "{how.field}" (it has: {fields}). Set data.field.')
        if isinstance(text, float) and math.isnan(text):  # It is how pandas says None.
            text = None
        if not isinstance(text, str | bytes | bytearray | None):
            raise ArgumentError(f"{name}[{number}] should be a string or bytes, not {reprlib.repr(text)}.")
        own_id, group = record.get("id"), look_up(record, how.group) if how.group else None
        if group is MISSING:
            raise HchunkError(f'{name}[{number}]: no field "{how.group}" to group by.')
        text = to_bytes(text) if isinstance(text, str) else bytes(text or b"")
        yield text, label(number if own_id is None else own_id), None if group is None else label(group)
        if how.max_bytes and (size := size + len(text)) > how.max_bytes:
            return
