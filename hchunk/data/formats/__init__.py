"""One reader for each file format. None of them changes a byte of a document's text."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hchunk.data.cache import holds_texts
from hchunk.data.formats.base import Input, Part
from hchunk.data.formats.columns import read_arrow, read_parquet
from hchunk.data.formats.fasta import read_fasta
from hchunk.data.formats.records import read_json, read_json_lines
from hchunk.data.formats.tables import read_csv, read_tsv
from hchunk.data.formats.text import read_text
from hchunk.data.sources import File
from hchunk.data.streams import suffixes
from hchunk.errors import HchunkError


class Format(NamedTuple):
    read: Callable[[Input], Iterator[Part]]
    suffixes: tuple[str, ...]
    binary: bool = False


# A suffix that has been read as text stays so, since stored runs find their held-out text again by its hash.
FORMATS = {
    "text": Format(read_text, ()),
    "jsonl": Format(read_json_lines, (".jsonl", ".ndjson")),
    "json": Format(read_json, (".json",)),
    "csv": Format(read_csv, (".csv",)),
    "tsv": Format(read_tsv, (".tsv",)),
    "parquet": Format(read_parquet, (".parquet",), binary=True),
    "arrow": Format(read_arrow, (".arrow",), binary=True),
    "fasta": Format(read_fasta, (".fa", ".fasta", ".fna")),
}
# Scoring these as text would give a plausible number for the wrong bytes.
CONTAINERS = re.compile(r"\.(zip|tar|tgz|7z|rar|lz4|lzma|br|pdf|epub|docx|xlsx)")


def format_of(file: File, asked: str) -> str:
    if asked != "auto" and not holds_texts(file.path):
        return asked
    suffix, _ = suffixes(file)
    if CONTAINERS.fullmatch(suffix):
        raise HchunkError(
            f"{file.path}: hchunk does not read {suffix} files. Unpack or convert it, leave it out with data.exclude, "
            "or take its exact bytes with data.format=text or --data-format text."
        )
    return next((name for name, known in FORMATS.items() if suffix in known.suffixes), "text")
