"""Finds the ids of stored documents. The cache keeps none, so their sources are read again."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hchunk.config.data import Source
from hchunk.data.documents import files_reached, read_parts
from hchunk.data.reading import Span
from hchunk.data.sources import list_sources
from hchunk.data.table import Documents
from hchunk.errors import HchunkError

MAX_SKIPPED = 10**9


def find_ids(documents: Documents, sources: Sequence[Source], leave_out: Sequence[Path]) -> list[tuple[str | int, int]]:
    """For each stored document, the id of the source's document that it comes from, and its offset in that one."""
    if documents.starts[-1] - documents.total_bytes > MAX_SKIPPED:
        raise HchunkError(f"It lies among over {MAX_SKIPPED / 1e9:g} GB of training text.")
    found: list[tuple[str | int, int]] = []
    starts = documents.starts.tolist()
    for name, start, end in _stretches(documents, sources, leave_out):
        while len(found) < len(starts) and starts[len(found)] < end:
            found.append((name, starts[len(found)] - start))
        if len(found) == len(starts):
            return found
    raise HchunkError("It has changed.")


def _stretches(
    documents: Documents, sources: Sequence[Source], leave_out: Sequence[Path]
) -> Iterator[tuple[str | int, int, int]]:
    """For each part read: its document's id and start in the stored text, and its own end."""
    name: str | int = ""
    start = end = 0
    for listing in list_sources(sources, leave_out, files_reached):
        if any(file.is_stdin or not (file.is_remote or os.path.isfile(file.path)) for file in listing.files):
            raise HchunkError("A pipe can be read only once.")
        for part in read_parts(map(Span, listing.files), listing.source, listing.stats, wants_ids=True):
            if not part.continues:
                name, start = part.id, end
            if documents.text[end : end + len(part.text)] != part.text:
                raise HchunkError("It has changed.")
            end += len(part.text)
            yield name, start, end
