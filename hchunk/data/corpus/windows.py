"""Windows, which are what every arm trains on and scores.

The order in which windows are trained on. An order is an endless stream of blocks of window numbers.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, count, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hchunk.data.cache import Cache, Metadata
from hchunk.data.corpus.cutting import cut, divide, pieces
from hchunk.data.corpus.table import Documents, Ints, Keys, read_columns, slabs, write_columns
from hchunk.support import workers
from hchunk.support.workers import batched

BLOCK = 1024


def permutation(size: int, seed: int | list[int]) -> Ints:
    """`default_rng(seed).permutation(size)`, in half the memory."""
    order = np.arange(size, dtype=np.uint32 if size < 2**32 else np.int64)
    np.random.default_rng(seed).shuffle(order)
    return order  # type: ignore[return-value]


class _Epochs:
    """A fresh permutation for each epoch."""

    def __init__(self, size: int, seed: int, *stream: int) -> None:
        self.size, self.seed, self.stream = size, seed, stream
        self.epoch, self.order = -1, np.zeros(0, np.int64)

    def between(self, start: int, stop: int) -> Ints:
        parts = [np.zeros(0, np.int64)]
        while start < stop:
            epoch, at = divmod(start, self.size)
            if epoch != self.epoch:
                del self.order  # Before the next is made, so that there is never more than one.
                self.epoch, self.order = epoch, permutation(self.size, [self.seed, epoch, *self.stream])
            parts.append(self.order[at : at + stop - start].astype(np.int64))
            start += len(parts[-1])
        return np.concatenate(parts)


def shuffled(size: int, seed: int, skip: int) -> Iterator[Ints]:
    epochs = _Epochs(size, seed)
    return (epochs.between(start, start + BLOCK) for start in count(skip, BLOCK))


def mixed(counts: Sequence[int], rates: Sequence[float], seed: int, skip: int) -> Iterator[Ints]:
    """Sources of `counts` windows, each shuffled by itself, and interleaved evenly in proportion to `rates`.

    A source's j-th window falls due at the time `(j + 0.5) / rate`. That gives any place in the order at once.
    """
    share, firsts = np.array(rates) / sum(rates), np.cumsum([0, *counts])
    sources = [_Epochs(size, seed, number + 1) for number, size in enumerate(counts)]

    def due(block: int) -> Ints:
        return np.floor(block * BLOCK * share + 0.5).astype(np.int64)

    first = max(0, skip - len(counts)) // BLOCK
    skip -= int(due(first).sum())
    for block in count(first):
        spans = list(zip(due(block).tolist(), due(block + 1).tolist(), strict=True))
        times = np.concatenate([(np.arange(*span) + 0.5) / share[at] for at, span in enumerate(spans)])
        windows = np.concatenate([firsts[at] + sources[at].between(*span) for at, span in enumerate(spans)])
        if skip < len(windows):
            yield windows[times.argsort(kind="stable")][skip:]
        skip = max(0, skip - len(windows))


__all__ = ["SAMPLE_BYTES", "WINDOW", "Windows", "batched", "cut", "pieces", "stored_windows"]

# Enough text to estimate a rate from.
SAMPLE_BYTES = 1_000_000
WINDOW = np.dtype([("owners", "<i8"), ("offsets", "<i8"), ("sizes", "<i8")])


class Windows:
    """Documents, and for each window the document that owns it, its offset in their whole text, and its size."""

    def __init__(self, documents: Documents, context: int, shares: Sequence[float] | None, folder: Path) -> None:
        """`shares` mix the sources by bytes. `folder` holds the windows, cut already."""
        self.documents, self.context, self.shares, self.folder = documents, context, shares, folder
        columns = read_columns(folder, WINDOW)
        self.owners: Ints = columns["owners"]
        self.offsets: Ints = columns["offsets"]
        self.sizes: Ints = columns["sizes"]
        self.total_bytes = int(self.sizes.sum())
        self.hash = (folder / "hash").read_text()

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self.documents, self.context, self.shares, self.folder)

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, index: int) -> bytes:
        start = self.offsets[index]
        return self.documents.text[start : start + self.sizes[index]]

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(map(self.take, slabs(len(self))))

    def take(self, which: Ints | slice) -> Iterator[bytes]:
        starts, text = self.offsets[which], self.documents.text
        return (text[a:b] for a, b in zip(starts.tolist(), (starts + self.sizes[which]).tolist(), strict=True))

    @property
    def groups(self) -> Keys:
        """Each window's group, which `documents.group_names` names. It is 0 without `data.group`."""
        return self.documents.groups[self.owners]

    @property
    def sources(self) -> Ints:
        return self.documents.sources[self.owners]

    def originals(self, which: Ints | slice) -> Ints:
        """For each of the windows `which`, its document, or else the first among theirs that has the same text."""
        owners = self.owners[which]
        _, firsts, texts = np.unique(self.documents.originals[owners], return_index=True, return_inverse=True)
        return owners[firsts][texts]

    def in_copies(self, which: Ints | slice) -> Ints:
        """The places among the windows `which` of those whose document repeats an earlier one of theirs."""
        return np.flatnonzero(self.originals(which) != self.owners[which])

    @property
    def identity(self) -> list[object]:
        """All that `order` and `sample` depend on, for the cache."""
        return [self.hash, self.context, self.shares, self.shares and self._by_source]

    @cached_property
    def _by_source(self) -> list[tuple[int, int]]:
        """The windows and the bytes of each source that has a share."""
        edges = self.owners.searchsorted(self.documents.sources.searchsorted(range(len(self.shares or ()) + 1)))
        return [(b - a, int(self.sizes[a:b].sum())) for a, b in pairwise(edges.tolist())]

    def epochs(self, bytes_read: float) -> list[float]:
        """How often each source is read, where they are mixed by weight. Else one figure, which holds for all."""
        if not self.shares:
            return [bytes_read / self.total_bytes]
        return [bytes_read * share / size for share, (_, size) in zip(self.shares, self._by_source, strict=True)]

    def order(self, seed: int, skip: int = 0) -> Iterator[Ints]:
        """The training order, less its first `skip` windows, in blocks of window numbers, without end."""
        if not self.shares:
            return shuffled(len(self), seed, skip)
        rates = [share * count / size for share, (count, size) in zip(self.shares, self._by_source, strict=True)]
        return mixed([count for count, _ in self._by_source], rates, seed, skip)

    def shuffled(self, seed: int, skip: int = 0) -> Iterator[bytes]:
        """The windows of `order`."""
        return chain.from_iterable(map(self.take, self.order(seed, skip)))

    def sample(self, max_bytes: int, seed: int = 0) -> list[bytes]:
        """Random windows of at most `max_bytes` in all. Only weights make one come twice."""
        if self.shares:
            blocks = self.order(seed)
        else:
            drawn = permutation(len(self), seed)
            blocks = (drawn[start : start + BLOCK] for start in range(0, len(self), BLOCK))
        sample: list[bytes] = []
        room = min(max_bytes, self.total_bytes)
        for block in blocks:
            filled = self.sizes[block].cumsum()
            sample += self.take(block[filled <= room])
            if (room := room - filled[-1]) < 0:
                return sample or [self[block[0]][:max_bytes]]
        return sample


def stored_windows(documents: Documents, context: int, cache: Cache, shares: Sequence[float] | None = None) -> Windows:
    """The windows of documents that are in the cache. They are cut once, and cached too."""

    def build(folder: Path) -> Metadata:
        jobs = [partial(_write_hash, documents, folder), partial(_write_windows, documents, context, folder)]
        meter = workers.Meter("cutting windows", 2 * documents.total_bytes)
        list(workers.run(jobs, meter, parallel=documents.total_bytes > 8 * workers.PARALLEL_BYTES))
        return {}

    entry = cache.get("windows", [cache.name_of(documents.folder), context], build)
    return Windows(documents, context, shares, entry.folder)


def _write_hash(documents: Documents, folder: Path, advance: workers.Advance) -> None:
    (folder / "hash").write_text(documents.digest(advance))


def _write_windows(documents: Documents, context: int, folder: Path, advance: workers.Advance) -> None:
    write_columns(folder, WINDOW, [])  # The files are needed even if there is no document.
    for owners, offsets, sizes in divide(documents, context):
        write_columns(folder, WINDOW, [np.rec.fromarrays([owners, offsets, sizes], WINDOW)])
        advance(int(sizes.sum()))
