"""Splits held-out text off the training text, by hashes, so that it is the same for every seed."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hchunk.config.data import DataConfig
from hchunk.data.arrays import Ints, Keys, Rows, slabs, write_columns
from hchunk.data.cache import Cache, Facts
from hchunk.data.cutting import divide
from hchunk.data.groups import FEW_DOCUMENTS, SLACK, Groups, totals
from hchunk.data.table import DOCUMENT, Documents, key_of
from hchunk.errors import HchunkError
from hchunk.parallel import Meter

HOLDOUT_SHARE = 0.05
HOLDOUT_BLOCKS = 20
# The share of the split that may come from other sources than the mixture says, with no warning.
MAX_MISPLACED = 0.1
# The largest groups each give their share of the split, and all others give theirs together.
MAX_STRATA = 256
PARTS = ("train", "held")

Mask = NDArray[np.bool_]


def hold_out(
    documents: Documents, split: str, data: DataConfig, cache: Cache, warnings: list[str]
) -> tuple[Documents, Documents]:
    """Return the training text and `split`, divided by groups, by documents, or by long blocks if documents are few.

    With weights or groups, each source gives its share, so that the verdict is about the mixture.
    """
    sources = data.sources("train")
    apart = bool(data.shares) or any(source.group for source in sources)
    pools = [documents.of_source(number) for number in range(len(sources))] if apart else [documents]
    sizes = [pool.total_bytes for pool in pools]
    shares = data.shares or [size / sum(sizes) for size in sizes]
    # The source that is smallest for its share sets the size, since none gives more than HOLDOUT_SHARE of itself.
    room, smallest = min((sizes[at] / shares[at], at) for at in range(len(pools)) if sizes[at])
    wanted = min(data.holdout_bytes, int((room if data.shares else sum(sizes)) * HOLDOUT_SHARE))
    targets = [int(wanted * share) for share in shares]
    # Sources that are grouped alike and have no weights draw their groups together.
    labels = [
        source.group and (f"data.group, in {source.path}" if data.shares else f"data.group={source.group}")
        for source in sources[: len(pools)]
    ]
    inputs = [cache.name_of(documents.folder), split, data.holdout_bytes, data.holdout_groups, data.shares, labels]
    entry = cache.get("split", inputs, partial(_build, pools, targets, labels, split, data))
    warnings += entry.facts["notices"]
    train, held = (Documents.open(documents.store, entry.folder / name) for name in PARTS)
    if SLACK * wanted < min(data.holdout_bytes, int(sum(sizes) * HOLDOUT_SHARE)):
        warnings.append(
            f"data.train: {split} is only {held.total_bytes:,} bytes, since it follows the weights and takes "
            f"about {HOLDOUT_SHARE:.0%} of {sources[smallest].path} at most. For more, give data.{split}."
        )
    if len(pools) > 1:
        warnings += _share_warnings(held, split, [source.path for source in sources], shares)
    return train, held


def _share_warnings(held: Documents, split: str, names: Sequence[str], shares: Sequence[float]) -> Iterator[str]:
    given = np.array([held.of_source(at).total_bytes for at in range(len(names))]) / held.total_bytes
    missing = (np.array(shares) - given).clip(min=0)
    if missing.sum() > MAX_MISPLACED:
        at = int(missing.argmax())
        yield (
            f"data.train: {names[at]} is {shares[at]:.0%} of the mixture but {given[at]:.0%} of {split}, which "
            f"takes whole documents or groups. Read each source's own verdict, or give data.{split}."
        )


def _build(
    pools: list[Documents], targets: list[int], labels: list[str | None], split: str, data: DataConfig, folder: Path
) -> Facts:
    """A text or a group that is drawn from one pool is held out of the others too."""
    filled, sources = [at for at, pool in enumerate(pools) if len(pool)], data.sources("train")
    groupings, whole = [], set[int]()  # the pools that give whole groups
    for label in dict.fromkeys(filter(None, (labels[at] for at in filled))):
        members = [at for at in filled if labels[at] == label]
        grouping = Groups(label, [pools[at] for at in members], sum(targets[at] for at in members))
        if grouping.are_alike(sources[members[0]].group or "") if data.holdout_groups is None else data.holdout_groups:
            groupings.append(grouping)
            whole.update(members)
    groups = texts = np.zeros(0, np.uint64)
    for grouping in groupings:
        groups = grouping.draw(groups)
    parts = list(pools)
    for at in (at for at in filled if at not in whole):
        parts[at], keys = (_by_group if labels[at] else _by_text)(pools[at], targets[at], folder / f"blocks-{at}")
        texts = np.union1d(texts, keys)

    def is_held(at: int, rows: Rows) -> Mask:
        if at in whole:
            return np.isin(rows["groups"], groups)
        own = pools[at].keys[pools[at].starts.searchsorted(rows["starts"], "right") - 1]
        return np.isin(rows["keys"], texts) | np.isin(own, texts)

    for at in filled:
        _write(parts[at], pools[at].starts, partial(is_held, at), folder)
        shutil.rmtree(folder / f"blocks-{at}", ignore_errors=True)
    if not all((folder / name / "sizes").stat().st_size for name in PARTS):
        raise HchunkError(
            f"data.train: its {sum(pool.total_bytes for pool in pools):,} bytes hold too little distinct text to "
            f"split off a {split} set. Add text, or set data.{split}."
        )
    return {"notices": [warning for grouping in groupings for warning in grouping.warnings(groups, split)]}


def _by_group(documents: Documents, target: int, scratch: Path) -> tuple[Documents, Keys]:
    """`_by_text` within each group, so that every group is trained on, and gets a verdict."""
    groups, strata, drawn = Groups("", [documents], target), [], []
    largest = groups.keys[np.argsort(-groups.sizes, kind="stable")[:MAX_STRATA]]
    scratch.mkdir()
    for number, keys in enumerate(np.split(largest, range(1, len(largest) + 1))):
        for which in slabs(len(documents)):
            rows = documents.rows(which)
            own = np.isin(rows["groups"], keys) if len(keys) else ~np.isin(rows["groups"], largest)
            write_columns(scratch / f"group-{number}", DOCUMENT, [rows[own]])
        if len(stratum := Documents.open(documents.store, scratch / f"group-{number}")):
            share = target * stratum.total_bytes // documents.total_bytes
            parts, held = _by_text(stratum, share, scratch / f"blocks-{number}")
            strata.append(parts)
            drawn.append(held)
    for which in slabs(len(documents)):
        span = [documents.starts[which.start], documents.starts[which.stop - 1] + documents.sizes[which.stop - 1]]
        rows = np.concatenate([parts.rows(slice(*parts.starts.searchsorted(span))) for parts in strata])
        write_columns(scratch, DOCUMENT, [rows[rows["starts"].argsort()]])
    return Documents.open(documents.store, scratch), np.concatenate(drawn)


def _by_text(documents: Documents, target: int, scratch: Path) -> tuple[Documents, Keys]:
    """The documents or their blocks, and the keys to hold out. Copies of a text have one key, so stay on one side."""
    parts = documents
    keys, sizes = _draw(parts, target, FEW_DOCUMENTS)
    if len(keys) < FEW_DOCUMENTS or sizes.sum() > SLACK * target:
        write_columns(scratch, DOCUMENT, _blocks(documents, max(target // HOLDOUT_BLOCKS, 64)))
        parts = Documents.open(documents.store, scratch)
        keys, sizes = _draw(parts, target, 1)
    return parts, keys if sizes.sum() < documents.total_bytes else keys[:0]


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


def _draw(parts: Documents, min_bytes: int, min_count: int) -> tuple[Keys, Ints]:
    """The lowest keys, as few as give that many bytes and distinct texts, and the bytes that each stands for."""
    keys, sizes = np.zeros(0, np.uint64), np.zeros(0, np.int64)
    for rows in slabs(len(parts)):
        keys, sizes = totals([keys, parts.keys[rows]], [sizes, parts.sizes[rows]])
        count = max(min_count, int(sizes.cumsum().searchsorted(min_bytes)) + 1)
        keys, sizes = keys[:count], sizes[:count]
    return keys, sizes


def _write(parts: Documents, document_starts: Ints, is_held: Callable[[Rows], Mask], folder: Path) -> None:
    """Neighbouring parts of a document that fall on the same side become one document."""
    train, held_out = (partial(write_columns, folder / name, DOCUMENT) for name in PARTS)
    last, last_held = np.zeros(0, DOCUMENT), np.zeros(0, bool)  # The next slab may carry it on.
    for which in slabs(len(parts)):
        fresh = parts.rows(which)
        rows, held = np.concatenate([last, fresh]), np.concatenate([last_held, is_held(fresh)])
        owners = document_starts.searchsorted(rows["starts"], "right")
        firsts = np.flatnonzero(np.append(True, (owners[1:] != owners[:-1]) | (held[1:] != held[:-1])))
        joined, held = rows[firsts], held[firsts]
        joined["sizes"] = np.add.reduceat(rows["sizes"], firsts)
        train([joined[:-1][~held[:-1]]])
        held_out([joined[:-1][held[:-1]]])
        last, last_held = joined[-1:], held[-1:]
    train([last[~last_held]])
    held_out([last[last_held]])
