"""Reads files as documents: a text file is one, byte for byte, and JSON Lines hold one a line."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow

from hchunk.config import STDLIB, Reading
from hchunk.data.sources import find_files
from hchunk.errors import HchunkError


@dataclass(frozen=True)
class Document:
    id: str | int
    text: bytes


def to_bytes(text: str) -> bytes:
    """UTF-8. Half an emoji, as scraped JSON often has, becomes its three bytes."""
    return text.encode("utf-8", "surrogatepass")


def read_documents(
    sources: Sequence[str], reading: Reading, notices: list[str], leave_out: Path | None = None
) -> Iterator[Document]:
    """Every document that has text, each file once. What is passed over is counted in `notices`."""
    found = [(source, find_files(source, notices, leave_out)) for source in sources]
    seen: dict[Path, tuple[int, Path]] = {}
    for number, (source, files) in enumerate(found):
        fresh = [file for file in files if seen.setdefault(file.resolve(), (number, file)) == (number, file)]
        kept = empty = 0
        for document in (document for file in fresh for document in _read_file(file, reading)):
            if document.text:
                kept += 1
                yield document
            else:
                empty += 1
        if not kept and len(fresh) == len(files):
            raise HchunkError(f"{source}: is empty: it holds no text.")
        if empty and source != STDLIB:
            notices.append(f"{source}: skipped {empty:,} of {kept + empty:,} documents, which had no text.")


def _read_text(stream: io.BufferedIOBase, path: Path, field: str) -> Iterator[Document]:
    yield Document(str(path), stream.read())


def _read_jsonl(stream: io.BufferedIOBase, path: Path, field: str) -> Iterator[Document]:
    for number, line in enumerate(stream, 1):
        place = f"{path}, line {number}"
        if (record := _parse_line(line, place)) is None:
            continue
        key = field if field in record else next((key for key in record if key.lower() == field.lower()), None)
        if key is None:
            fields = ", ".join(record) or "none"
            raise HchunkError(f'{place}: no field "{field}" (it has: {fields}). Set data.field or --field.')
        text, name = record[key], record.get("id")
        if not isinstance(text, str | None):
            raise HchunkError(f'{place}: the field "{key}" holds a JSON {type(text).__name__}, not a string.')
        name = str(path) if name is None else name if isinstance(name, str | int) else json.dumps(name)
        yield Document(name, to_bytes(text or ""))


def _parse_line(line: bytes, place: str) -> dict[Any, Any] | None:
    try:
        text = line.decode("utf-8-sig")
        if not text.strip():
            return None
        record = json.loads(text.rstrip())
    except UnicodeDecodeError:
        raise HchunkError(f"{place}: not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise HchunkError(f"{place}: not valid JSON ({cause}). JSON Lines has one whole object a line.") from None
    if not isinstance(record, dict):
        raise HchunkError(f'{place}: not a JSON object, such as {{"text": "..."}}.')
    return record


def _open_zstd(path: Path) -> io.BufferedIOBase:
    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


READERS = {"text": _read_text, "jsonl": _read_jsonl}
SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
DECOMPRESSORS: dict[str, Callable[[Path], io.BufferedIOBase]] = {
    ".gz": gzip.GzipFile,
    ".xz": lzma.LZMAFile,
    ".bz2": bz2.BZ2File,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
# Scoring these as text would give a plausible number for the wrong bytes.
CONTAINERS = re.compile(r"\.(csv|tsv|parquet|arrow|fa|fasta|fna|zip|tar|tgz|7z|rar|lz4|lzma|br|pdf|epub|docx|xlsx)")


def _read_file(path: Path, reading: Reading) -> Iterator[Document]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    suffix = (Path(path.stem) if decompress else path).suffix.lower()
    if reading.format == "auto" and CONTAINERS.fullmatch(suffix):
        raise HchunkError(
            f"{path}: hchunk does not read {suffix} files. Convert it to text or JSON Lines, "
            "or take its exact bytes with data.format=text or --data-format text."
        )
    read = READERS[SUFFIXES.get(suffix, "text") if reading.format == "auto" else reading.format]
    try:
        with decompress(path) if decompress else path.open("rb") as stream:
            yield from read(stream, path, reading.field)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise HchunkError(f"{path}: cannot be {'decompressed' if decompress else 'read'} ({error}).") from error
