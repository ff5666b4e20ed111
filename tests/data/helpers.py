import bz2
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
from hypothesis import strategies as st

from hchunk.config import DataConfig, Reading
from hchunk.config.data import Source
from hchunk.data.cache import Cache
from hchunk.data.corpus.corpus import read_corpus
from hchunk.data.corpus.documents import read_documents
from hchunk.data.corpus.store import read_store
from hchunk.data.corpus.windows import stored_windows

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
    return list(read_documents(list(map(str, sources)), Reading(**keys), [] if warnings is None else warnings))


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
