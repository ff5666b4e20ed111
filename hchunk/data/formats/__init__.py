"""The table of file formats, each with its reader. No reader changes a byte of a document's text."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hchunk.config.data import Source
from hchunk.data.cache import holds_texts
from hchunk.data.formats.base import DocumentPart, OpenFile
from hchunk.data.formats.columns import read_arrow, read_parquet
from hchunk.data.formats.fasta import read_fasta, read_fastq
from hchunk.data.formats.records import read_json, read_json_lines
from hchunk.data.formats.tables import read_csv, read_tsv
from hchunk.data.formats.text import read_lines, read_text, read_wet
from hchunk.data.streams import SourceFile, suffixes
from hchunk.errors import HchunkError


class Format(NamedTuple):
    read: Callable[[OpenFile], Iterator[DocumentPart]]
    suffixes: tuple[str, ...]
    binary: bool = False


_ALIGNED = (".a2m", ".a3m", ".afa")
FORMATS = {
    "text": Format(read_text, ()),
    "lines": Format(read_lines, ()),
    "jsonl": Format(read_json_lines, (".jsonl", ".ndjson", ".jsonlines")),
    "json": Format(read_json, (".json",)),
    "csv": Format(read_csv, (".csv",)),
    "tsv": Format(read_tsv, (".tsv",)),
    "parquet": Format(read_parquet, (".parquet",), binary=True),
    "arrow": Format(read_arrow, (".arrow",), binary=True),
    "wet": Format(read_wet, (".wet", ".warc"), binary=True),
    "fasta": Format(read_fasta, (".fa", ".fasta", ".fna", ".faa", ".fas", ".ffn", ".frn", ".fsa", ".mfa", *_ALIGNED)),
    "fastq": Format(read_fastq, (".fq", ".fastq")),
}
# Scoring these as text would give a plausible number for the wrong bytes.
CONTAINERS = re.compile(r"\.(zip|7z|rar|lz4|lzma|br|pdf|epub|docx|xlsx)")
RAW_BYTES_HINT = "take its exact bytes with data.format=text or --data-format text"


def suffix_format(file: SourceFile) -> str:
    """Return the format that a file's suffix names, or "text"."""
    suffix, _ = suffixes(file)
    return next((name for name, known in FORMATS.items() if suffix in known.suffixes), "text")


def format_of(file: SourceFile, source: Source) -> str:
    """Return the format that the source sets, or else that of the file's suffix. Containers are refused."""
    if source.format != "auto" and not holds_texts(file.path):
        return source.format
    suffix, _ = suffixes(file)
    if CONTAINERS.fullmatch(suffix):
        raise HchunkError(
            f"{file.path}: hchunk does not read {suffix} files. Unpack or convert it, leave it out with data.exclude, "
            f"or {RAW_BYTES_HINT}."
        )
    return suffix_format(file)
