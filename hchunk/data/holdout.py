"""Splits a validation set off the training text, by hashes, so that it is the same for every seed."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hchunk.data.arrays import Ints, Keys, Rows, slabs, write_columns
from hchunk.data.cache import Cache, Facts
from hchunk.data.cutting import divide
from hchunk.data.store import Store
from hchunk.data.table import DOCUMENT, Documents, key_of
from hchunk.data.workers import Meter
from hchunk.errors import HchunkError

HOLDOUT_SHARE = 0.05
HOLDOUT_BLOCKS = 20
# An interval over fewer documents than this is too rough, so blocks take their place.
FEW_DOCUMENTS = 10
# Whole documents or groups may come to this many times the text that is wanted.
SLACK = 3
SPLITS = ("train", "validation")

Mask = NDArray[np.bool_]


def hold_out(
    store: Store, max_bytes: int, shares: Sequence[float] | None, cache: Cache, notices: list[str]
) -> tuple[Documents, Documents]:
    """Training and validation: whole groups, whole documents, or long contiguous blocks where documents are few.

    Sources that are mixed by `shares` each give their share, so that the verdict is about the mixture.
    """
    documents = store.documents

    def build(folder: Path) -> Facts:
        if documents.groups.any():
            return {"notices": _by_group(documents, max_bytes, folder)}
        for number, share in enumerate(shares or [1]):
            _by_text(documents.of_source(number) if shares else documents, max(1, int(max_bytes * share)), folder)
        if not (folder / "validation/sizes").stat().st_size:
            raise HchunkError(
                f"data.train: its {documents.total_bytes:,} bytes hold too little distinct text to split off a "
                "validation set. Add text, or set data.validation."
            )
        return {"notices": []}

    entry = cache.get("split", [store.identity, max_bytes, shares], build)
    notices += entry.facts["notices"]
    assert documents.store
    train, validation = (Documents.open(documents.store, entry.folder / name) for name in SPLITS)
    return train, validation


def _target(documents: Documents, max_bytes: int) -> int:
    return min(max_bytes, int(documents.total_bytes * HOLDOUT_SHARE))


def _by_text(documents: Documents, max_bytes: int, folder: Path) -> None:
    """Copies of a text have one key, and so stay on one side."""
    target, parts = _target(documents, max_bytes), documents
    keys, sizes = _draw(parts, target, FEW_DOCUMENTS)
    if len(documents) and (len(keys) < FEW_DOCUMENTS or sizes.sum() > SLACK * target):
        write_columns(folder / "blocks", DOCUMENT, _blocks(documents, max(target // HOLDOUT_BLOCKS, 64)))
        assert documents.store
        parts = Documents.open(documents.store, folder / "blocks")
        keys, sizes = _draw(parts, target, 1)
    leaves_some = sizes.sum() < documents.total_bytes
    _write(parts, documents.starts, lambda rows: leaves_some & (rows["keys"] <= keys[-1]), folder)
    shutil.rmtree(folder / "blocks", ignore_errors=True)


def _blocks(documents: Documents, limit: int) -> Iterator[Rows]:
    text, meter = memoryview(documents.text), Meter("splitting", documents.total_bytes)
    for owners, offsets, sizes in divide(documents, limit):
        rows = documents.rows(owners)
        for at in np.flatnonzero(sizes != rows["sizes"]).tolist():
            rows["keys"][at] = key_of(hashlib.sha256(text[offsets[at] : offsets[at] + sizes[at]]))
            meter.advance(int(sizes[at]))
        rows["starts"], rows["sizes"] = offsets, sizes
        yield rows
    meter.finish()


def _totals(keys: Iterable[Keys], sizes: Iterable[Ints]) -> tuple[Keys, Ints]:
    """Each distinct key, in order, and the sum of its sizes."""
    distinct, which = np.unique(np.concatenate(list(keys)), return_inverse=True)
    return distinct, np.bincount(which, np.concatenate(list(sizes))).astype(np.int64)


def _draw(parts: Documents, min_bytes: int, min_count: int) -> tuple[Keys, Ints]:
    """The lowest keys, as few as give that many bytes and distinct texts, and the bytes that each stands for."""
    keys, sizes = np.zeros(0, np.uint64), np.zeros(0, np.int64)
    for rows in slabs(len(parts)):
        keys, sizes = _totals([keys, parts.keys[rows]], [sizes, parts.sizes[rows]])
        count = max(min_count, int(sizes.cumsum().searchsorted(min_bytes)) + 1)
        keys, sizes = keys[:count], sizes[:count]
    return keys, sizes


def _by_group(documents: Documents, max_bytes: int, folder: Path) -> list[str]:
    """Groups in the order of their keys, less those that are too large. If all are, the smallest."""
    keys, sizes = map(np.concatenate, zip(*_group_totals(documents), strict=True))
    target, total = _target(documents, max_bytes), documents.total_bytes
    # Documents of a source without groups have the key 0, and are trained on.
    keys, sizes = keys[keys > 0], sizes[keys > 0]
    if len(keys) < 2:
        (name,) = documents.group_names(keys.tolist()).values()
        raise HchunkError(
            f'data.group: there is only one group, "{name}", so none can be held out. '
            "Group by another field, or set data.validation."
        )
    chosen, size = list[int](), 0
    for at in map(int, np.flatnonzero(sizes <= SLACK * target)):
        if size >= target and len(chosen) >= FEW_DOCUMENTS:
            break
        if size + sizes[at] <= SLACK * target and len(chosen) + 1 < len(keys):
            chosen.append(at)
            size += sizes[at]
    if size < target / SLACK or not chosen:
        others = np.delete(np.arange(len(keys)), chosen)
        chosen += [int(others[sizes[others].argmin()])] if len(others) > 1 else []
    held = keys[chosen]
    _write(documents, documents.starts, lambda rows: np.isin(rows["groups"], held), folder)
    if len(chosen) >= FEW_DOCUMENTS:
        return []
    names = ", ".join(sorted(documents.group_names(held.tolist()).values()))
    return [
        f"data.group: validation is {len(chosen)} of {len(keys):,} groups ({names}), {sizes[chosen].sum() / total:.1%} "
        "of the text, and the models train on none of them. To score every group, give data.validation."
    ]


def _group_totals(documents: Documents) -> Iterator[tuple[Keys, Ints]]:
    """For one range of keys after another, so that sorting takes little memory even if every document has its own."""
    passes = min(-(-len(documents) // 2**22), 256)
    for number in range(passes):
        found = []
        for rows in slabs(len(documents)):
            keys = documents.groups[rows]
            mine = (keys >> np.uint64(56)) * np.uint64(passes) // np.uint64(256) == number
            found.append(_totals([keys[mine]], [documents.sizes[rows][mine]]))
        yield _totals(*zip(*found, strict=True))


def _write(parts: Documents, document_starts: Ints, is_held: Callable[[Rows], Mask], folder: Path) -> None:
    """Neighbouring parts of a document that fall on the same side become one document."""
    train, validation = (partial(write_columns, folder / name, DOCUMENT) for name in SPLITS)
    last, last_held = np.zeros(0, DOCUMENT), np.zeros(0, bool)  # The next slab may carry it on.
    for which in slabs(len(parts)):
        fresh = parts.rows(which)
        rows, held = np.concatenate([last, fresh]), np.concatenate([last_held, is_held(fresh)])
        owners = document_starts.searchsorted(rows["starts"], "right")
        firsts = np.flatnonzero(np.append(True, (owners[1:] != owners[:-1]) | (held[1:] != held[:-1])))
        joined, held = rows[firsts], held[firsts]
        joined["sizes"] = np.add.reduceat(rows["sizes"], firsts)
        train([joined[:-1][~held[:-1]]])
        validation([joined[:-1][held[:-1]]])
        last, last_held = joined[-1:], held[-1:]
    train([last[~last_held]])
    validation([last[last_held]])
