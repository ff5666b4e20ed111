"""Trains a tokenizer on windows, and streams windows as ids. Both are cached: tokenizing is slower than a GPU reads."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib.metadata import version
from itertools import islice, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hchunk.config import TokenizerConfig
from hchunk.data.cache import Cache, Metadata
from hchunk.data.corpus.table import Buffer, Ints, Prefetcher, load, mapped, slabs
from hchunk.data.corpus.windows import Windows
from hchunk.errors import HchunkError
from hchunk.support import workers
from hchunk.support.hashing import hash_of
from hchunk.support.progress import Advance, Meter
from hchunk.support.workers import batched
from hchunk.tokenizers import Ids, Subwords, identity, load_tokenizer, make_tokenizer
from hchunk.tokenizers.dropout import LONGEST_WORD, Sampler, mark_words

JOB_BYTES = 2**22
ENCODED_AT_ONCE = 2**18
PARALLEL_BYTES = 2**23
MIN_REACH = 2**20
DROPOUT_JOB_BYTES = 2**19
# A run that ends within these jobs starts no process.
DROPOUT_JOBS_IN_PROCESS = 16

Encode = Callable[[Sequence[bytes]], list[Ids]]


class Encoded(NamedTuple):
    """One window as a model reads it."""

    size: int  # of the window, in bytes
    ids: NDArray[Any]  # of any integer type, and read-only


class EncodedBlock(NamedTuple):
    """Some windows: their sizes in bytes, and where their ids start and end."""

    sizes: Ints
    starts: Ints
    ends: Ints


def as_bytes(windows: Windows, seed: int, skip: int) -> Iterator[Encoded]:
    """Yield the windows in training order, less the first `skip`, with their bytes as ids."""

    def blocks() -> Iterator[EncodedBlock]:
        for which in windows.order(seed, skip):
            starts, sizes = windows.offsets[which], windows.sizes[which]
            yield EncodedBlock(sizes, starts, starts + sizes)

    return _views(windows.documents.text, np.dtype(np.uint8), blocks())


class CachedIds:
    """The token ids of every window, or only of the first `expected` bytes in one seed's order.

    With `marked`, the ids carry the word marks of `mark_words`, which `with_dropout` needs.
    """

    def __init__(
        self, windows: Windows, tokenizer: Subwords, seed: int, expected: float, cache: Cache, *, marked: bool = False
    ) -> None:
        self.windows, self.seed = windows, seed
        self.encode: Encode = partial(mark_words, tokenizer) if marked else tokenizer.encode
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2 ** (15 if marked else 16) else "<u4")
        inputs = [windows.hash, windows.context, hash_of(tokenizer.to_json())]
        if marked:
            inputs += ["marked", LONGEST_WORD]
        # Rounded up, so that runs of about one budget share an entry.
        reach = int(2 ** (np.ceil(2 * np.log2(max(1.05 * expected, MIN_REACH))) / 2))
        if not (entry := cache.find("ids", inputs)):
            whole = min(windows.epochs(reach)) > 0.5
            part = [] if whole else [windows.identity, seed, reach]
            entry = cache.get("ids", inputs + part, partial(self._build, None if whole else reach))
        self.ids = mapped(entry.folder / "ids")
        self.numbers: Ints = load(entry.folder / "numbers", "<i8")
        self.edges: Ints = load(entry.folder / "edges", "<i8")

    def stream(self, skip: int) -> Iterator[Encoded]:
        """Yield the windows in training order, less the first `skip`. Those past the cached ones are encoded here."""

        def blocks() -> Iterator[EncodedBlock]:
            nonlocal skip
            whole = len(self.numbers) == len(self.windows)
            for which in self.windows.order(self.seed, skip):
                at = which if whole else self.numbers.searchsorted(which).clip(max=len(self.numbers) - 1)
                known = int(np.append(self.numbers[at] == which, False).argmin())
                yield EncodedBlock(
                    self.windows.sizes[which[:known]], self.edges[at[:known]], self.edges[at[:known] + 1]
                )
                skip += known
                if known < len(which):
                    return

        yield from _views(self.ids, self.dtype, blocks())
        for texts in batched(self.windows.shuffled(self.seed, skip), ENCODED_AT_ONCE):
            yield from map(Encoded, map(len, texts), self.encode(texts))

    def _build(self, reach: int | None, folder: Path) -> Metadata:
        wanted = np.full(len(self.windows), reach is None)
        blocks = self.windows.order(self.seed)
        while reach and reach > 0:
            which = next(blocks)
            wanted[which] = True
            reach -= int(self.windows.sizes[which].sum())
        total = int(self.windows.sizes.sum(where=wanted))
        jobs = (partial(_encode, self.windows, which, self.encode, self.dtype) for which in self._jobs(wanted))
        meter, end = Meter("tokenizing", total), 0
        with (
            (folder / "ids").open("wb") as ids,
            (folder / "edges").open("wb") as edges,
            (folder / "numbers").open("wb") as numbers,
        ):
            edges.write(bytes(8))
            for which, lengths, some in workers.run(jobs, meter, parallel=total > PARALLEL_BYTES):
                numbers.write(which.astype("<i8").tobytes())
                edges.write((end + lengths.cumsum()).astype("<i8").tobytes())
                ids.write(some.tobytes())
                end += len(some)
        return {}

    def _jobs(self, wanted: NDArray[np.bool_]) -> Iterator[Ints]:
        for rows in slabs(len(wanted)):
            if len(which := rows.start + np.flatnonzero(wanted[rows])):
                jobs = self.windows.sizes[which].cumsum() // JOB_BYTES
                yield from np.split(which, np.flatnonzero(np.diff(jobs)) + 1)


def with_dropout(marked: CachedIds, sampler: Sampler, skip: int) -> Generator[Encoded, None, None]:
    """Yield the training stream with BPE-dropout.

    A window's ids depend on its place in the stream, so they differ between epochs and are the same after resuming.
    """

    def jobs(first: int) -> Iterator[workers.Job[tuple[NDArray[Any], EncodedBlock]]]:
        for batch in batched(marked.stream(first), DROPOUT_JOB_BYTES, attrgetter("size")):
            sizes, ids = zip(*batch, strict=True)
            ends = np.cumsum(list(map(len, ids)))
            yield partial(_sample, sampler, np.array(sizes), np.concatenate(ids), ends, marked.seed, first)
            first += len(batch)

    waiting, silent = jobs(skip), Meter("dropout", 0)
    for some, apart in (islice(waiting, DROPOUT_JOBS_IN_PROCESS), False), (waiting, True):
        with closing(workers.run(some, silent, parallel=apart)) as results:
            for ids, block in results:
                yield from _cut(ids, block)


def _sample(
    sampler: Sampler, sizes: Ints, marked: NDArray[Any], ends: Ints, seed: int, first: int, _: Advance
) -> tuple[NDArray[Any], EncodedBlock]:
    ids, ends = sampler.sample(marked, ends, seed, first)
    return ids, EncodedBlock(sizes, np.append(0, ends[:-1]), ends)


def _encode(
    windows: Windows, which: Ints, encode: Encode, dtype: np.dtype[Any], advance: Advance
) -> tuple[Ints, Ints, NDArray[Any]]:
    encoded: list[NDArray[Any]] = []
    for texts in batched(windows.take(which), ENCODED_AT_ONCE):
        encoded += encode(texts)
        advance(sum(map(len, texts)))
    return which, np.array(list(map(len, encoded))), np.concatenate(encoded).astype(dtype)


def _views(buffer: Buffer, dtype: np.dtype[Any], blocks: Iterator[EncodedBlock]) -> Iterator[Encoded]:
    """Yield each window's ids as a view of `buffer`, while the system fetches the next block from disk."""
    ids, prefetcher = np.frombuffer(buffer, dtype), Prefetcher(buffer)
    current: Iterable[Encoded] = ()
    for block in blocks:
        prefetcher.fetch(block.starts * dtype.itemsize, block.ends * dtype.itemsize)
        yield from current
        current = _cut(ids, block)
    yield from current


def _cut(ids: NDArray[Any], block: EncodedBlock) -> Iterator[Encoded]:
    """Slice out each window's ids. `tuple.__new__` saves the Python call that `Encoded(...)` makes for each."""
    views = [ids[start:end] for start, end in zip(block.starts.tolist(), block.ends.tolist(), strict=True)]
    return map(tuple.__new__, repeat(Encoded), zip(block.sizes.tolist(), views, strict=True))


def _language_keys(windows: Windows) -> NDArray[Any]:
    """Return each window's group, or its source if the text has no groups."""
    return windows.groups if windows.documents.groups.any() else windows.sources


def tokenizer_sample(settings: TokenizerConfig, windows: Windows) -> list[bytes]:
    """Draw the text that a tokenizer trains on.

    Each language's share is proportional to its size to the power `balance`, so a small language may be repeated.
    """
    if settings.balance == 1:
        return windows.sample(settings.max_bytes)
    labels = _language_keys(windows)
    order = np.random.default_rng(0).permutation(len(windows))
    order = order[labels[order].argsort(kind="stable")]
    members = np.split(order, np.unique(labels[order], return_index=True)[1][1:])
    if len(members) < 2:
        raise HchunkError("balance: needs several languages. Name a source for each, or set data.group or --group.")
    sizes = np.array([windows.sizes[which].sum() for which in members])
    weights = sizes**settings.balance
    quotas = (weights / weights.sum() * min(settings.max_bytes, windows.total_bytes)).astype(np.int64)
    sample: list[bytes] = []
    for which, size, quota in zip(members, sizes.tolist(), quotas.tolist(), strict=True):
        repeats, rest = divmod(quota, size)
        filled = windows.sizes[which].cumsum()
        whole = int(filled.searchsorted(rest, side="right"))
        sample += list(windows.take(which)) * repeats if repeats else []
        sample += windows.take(which[:whole])
        sample.append(windows[which[whole]][: rest - (filled[whole - 1] if whole else 0)])
    return sample


def trained_tokenizer(settings: TokenizerConfig, windows: Windows, cache: Cache) -> Subwords:
    """Train a tokenizer on the windows, or load it from the cache."""

    def build(folder: Path) -> Metadata:
        tokenizer = make_tokenizer(settings, tokenizer_sample(settings, windows))
        (folder / "tokenizer.json").write_text(tokenizer.to_json(), encoding="utf-8")
        return {}

    inputs = [identity(settings), windows.identity, version("tokenizers")]
    if settings.balance < 1:
        inputs.append(hash_of(_language_keys(windows).tobytes()))
    entry = cache.get("tokenizer", inputs, build)
    return load_tokenizer(entry.folder / "tokenizer.json")
