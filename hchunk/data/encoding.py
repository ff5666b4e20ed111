"""Tokenizers, and the training windows as ids, from the cache: tokenizing is far slower than a GPU reads."""

import hashlib
import logging
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hchunk.config import TokenizerConfig
from hchunk.data import workers
from hchunk.data.arrays import Buffer, Ints, fetch_soon, load, mapped, slabs
from hchunk.data.balance import languages, tokenizer_sample
from hchunk.data.cache import Cache, Facts
from hchunk.data.windows import Windows, batched
from hchunk.tokenizers import Subwords, Tokenizer, identity, load_tokenizer, make_tokenizer
from hchunk.tokenizers.dropout import Dropout

log = logging.getLogger("hchunk")

JOB_BYTES = 2**22
ENCODED_AT_ONCE = 2**18
PARALLEL_BYTES = 2**23
LEAST_REACH = 2**20
# A smaller file is in memory soon enough, and asking for each window would only cost time.
FETCHED_AHEAD_FROM = 2**28

Block = tuple[Ints, Ints]  # where some windows' ids start and end


class Encoded(NamedTuple):
    size: int  # of the window, in bytes
    ids: NDArray[Any]  # of any integer type, and read-only


def trained_tokenizer(settings: TokenizerConfig, windows: Windows, cache: Cache) -> Subwords:
    def build(folder: Path) -> Facts:
        log.info("Making the tokenizer %s", settings.source or f"{settings.kind}, of {settings.vocab_size:,} tokens")
        tokenizer = make_tokenizer(settings, tokenizer_sample(settings, windows))
        (folder / "tokenizer.json").write_text(tokenizer.to_json(), encoding="utf-8")
        return {}

    inputs = [identity(settings), windows.identity, version("tokenizers")]
    if settings.balance < 1:
        inputs.append(hashlib.sha256(languages(windows).tobytes()).hexdigest())
    entry = cache.get("tokenizer", inputs, build)
    return load_tokenizer(entry.folder / "tokenizer.json")


def as_bytes(windows: Windows, seed: int, skip: int) -> Iterator[Encoded]:
    def blocks() -> Iterator[tuple[Ints, Block]]:
        for which in windows.order(seed, skip):
            starts, sizes = windows.offsets[which], windows.sizes[which]
            yield sizes, (starts, starts + sizes)

    return _views(windows.documents.text, np.dtype(np.uint8), blocks())


def afresh(windows: Windows, tokenizer: Tokenizer, seed: int, skip: int) -> Iterator[Encoded]:
    for texts in batched(windows.shuffled(seed, skip), ENCODED_AT_ONCE):
        yield from map(Encoded, map(len, texts), tokenizer.encode(texts))


def with_dropout(windows: Windows, dropout: Dropout, seed: int, skip: int) -> Iterator[Encoded]:
    """A window's ids follow from its place in the stream, so they differ by epoch, and are the same on resuming."""
    for texts in batched(windows.shuffled(seed, skip), ENCODED_AT_ONCE):
        yield from map(Encoded, map(len, texts), dropout.encode(texts, seed, skip))
        skip += len(texts)


class CachedIds:
    """The ids of every window, or of those that the first `expected` bytes of one seed's order take in."""

    def __init__(self, windows: Windows, tokenizer: Subwords, seed: int, expected: float, cache: Cache) -> None:
        self.windows, self.tokenizer, self.seed = windows, tokenizer, seed
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        inputs = [windows.hash, windows.context, hashlib.sha256(tokenizer.to_json().encode()).hexdigest()]
        # Rounded up, so that runs of about one budget share an entry.
        reach = int(2 ** (np.ceil(2 * np.log2(max(1.05 * expected, LEAST_REACH))) / 2))
        if not (entry := cache.find("ids", inputs)):
            whole = min(windows.epochs(reach)) > 0.5
            part = [] if whole else [windows.identity, seed, reach]
            entry = cache.get("ids", inputs + part, partial(self._build, None if whole else reach))
        self.ids = mapped(entry.folder / "ids")
        self.numbers: Ints = load(entry.folder / "numbers", "<i8")
        self.edges: Ints = load(entry.folder / "edges", "<i8")

    def stream(self, skip: int) -> Iterator[Encoded]:
        """Should a run get further than expected, the rest is encoded as it is read."""

        def blocks() -> Iterator[tuple[Ints, Block]]:
            nonlocal skip
            for which in self.windows.order(self.seed, skip):
                at = self.numbers.searchsorted(which).clip(max=len(self.numbers) - 1)
                known = int(np.append(self.numbers[at] == which, False).argmin())
                yield self.windows.sizes[which[:known]], (self.edges[at[:known]], self.edges[at[:known] + 1])
                skip += known
                if known < len(which):
                    return

        yield from _views(self.ids, self.dtype, blocks())
        yield from afresh(self.windows, self.tokenizer, self.seed, skip)

    def _build(self, reach: int | None, folder: Path) -> Facts:
        wanted = np.full(len(self.windows), reach is None)
        blocks = self.windows.order(self.seed)
        while reach and reach > 0:
            which = next(blocks)
            wanted[which] = True
            reach -= int(self.windows.sizes[which].sum())
        total = int(self.windows.sizes.sum(where=wanted))
        jobs = (partial(_encode, self.windows, which, self.tokenizer, self.dtype) for which in self._share_out(wanted))
        meter, end = workers.Meter("tokenizing", total), 0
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

    def _share_out(self, wanted: NDArray[np.bool_]) -> Iterator[Ints]:
        for rows in slabs(len(wanted)):
            if len(which := rows.start + np.flatnonzero(wanted[rows])):
                jobs = self.windows.sizes[which].cumsum() // JOB_BYTES
                yield from np.split(which, np.flatnonzero(np.diff(jobs)) + 1)


def _encode(
    windows: Windows, which: Ints, tokenizer: Tokenizer, dtype: np.dtype[Any], advance: workers.Advance
) -> tuple[Ints, Ints, NDArray[Any]]:
    encoded: list[NDArray[Any]] = []
    for texts in batched(windows.take(which), ENCODED_AT_ONCE):
        encoded += tokenizer.encode(texts)
        advance(sum(map(len, texts)))
    return which, np.array(list(map(len, encoded))), np.concatenate(encoded).astype(dtype)


def _views(buffer: Buffer, dtype: np.dtype[Any], blocks: Iterator[tuple[Ints, Block]]) -> Iterator[Encoded]:
    """While one block is read, the system is fetching the next from disk."""
    ids = np.frombuffer(buffer, dtype)

    def fetched(block: tuple[Ints, Block]) -> tuple[Ints, Block]:
        if len(buffer) >= FETCHED_AHEAD_FROM:
            fetch_soon(buffer, *((edges * dtype.itemsize).tolist() for edges in block[1]))
        return block

    for block, _ in pairwise(chain(map(fetched, blocks), [None])):
        assert block
        sizes, (starts, ends) = block
        views = [ids[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        yield from map(Encoded, sizes.tolist(), views)
