import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
from hypothesis import strategies as st

from hchunk.config import DataConfig, Reading
from hchunk.config.data import Source
from hchunk.data.cache import Cache
from hchunk.data.corpus.corpus import read_corpus
from hchunk.data.corpus.documents import read_documents
from hchunk.data.corpus.store import read_store
from hchunk.data.corpus.windows import stored_windows
from hchunk.support.warnings import collecting

# All that UTF-8 can encode. Hypothesis's default is the same set, but it takes seconds to work that out.
CHARACTERS = st.characters(exclude_categories=["Cs"])
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def documents(*sources, warnings=None, **keys):
    with collecting() as collected:
        found = list(read_documents(list(map(str, sources)), Reading(**keys)))
    if warnings is not None:
        warnings += collected
    return found


def read(*sources, **keys):
    return [document.text for document in documents(*sources, **keys)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_records(path, records):
    return write(path, "".join(f"{json.dumps(record)}\n" for record in records).encode())


def windows_of(documents, context):
    """By way of a file and the cache, as the product makes them."""
    cache = Cache(Path(tempfile.mkdtemp(dir=os.environ["HCHUNK_CACHE"])))
    path = write_records(
        cache.root / "a.jsonl", [{"text": document.text.decode(), "group": document.group} for document in documents]
    )
    source = Source(path=str(path), group="group" if documents[0].group else None)
    return stored_windows(read_store([source], cache).documents, context, cache)


def corpus_of(train, context=64, **keys):
    return read_corpus(DataConfig(train=train, **keys), context)


def read_with_warning(expected, *sources, **keys):
    """The texts. There must be just one warning, which `expected` matches, or none if it is None."""
    warnings = []
    texts = read(*sources, warnings=warnings, **keys)
    assert [bool(re.search(expected or "^$", warning)) for warning in warnings] == [True] * bool(expected), warnings
    return texts


def tar(members, **keys):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", **keys) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return stream.getvalue()


def table(rows, **dialect):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue().encode()


def arrow(rows, writer):
    stream, content = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with writer(stream, content.schema) as out:
        out.write_table(content.slice(0, 2))
        out.write_table(content.slice(2))
    return stream.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "\r\n".join(map(json.dumps, rows)).encode(),
    "lines.json": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "array.json": lambda rows: json.dumps(rows, ensure_ascii=False).encode("utf-8-sig"),
    "pretty.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "a.csv": table,
    "excel.csv": lambda rows: b"\xef\xbb\xbf" + table(rows, delimiter=";"),
    "a.tsv": lambda rows: table(rows, delimiter="\t"),
    "a.parquet": lambda rows: arrow(rows, pyarrow.parquet.ParquetWriter),
    "file.arrow": lambda rows: arrow(rows, pyarrow.ipc.new_file),
    "stream.arrow": lambda rows: arrow(rows, pyarrow.ipc.new_stream),
}
