"""Reads a run's training, validation and test text, and describes their sizes and their alphabet."""

import logging
import os
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hchunk.config.data import HELD_OUT, SPLITS, DataConfig, Source
from hchunk.data.cache import Cache
from hchunk.data.corpus.holdout import hold_out
from hchunk.data.corpus.overlap import Overlap, Unseen, unseen
from hchunk.data.corpus.store import read_store
from hchunk.data.corpus.table import Documents
from hchunk.data.corpus.windows import SAMPLE_BYTES, Windows, stored_windows
from hchunk.data.sources.find import AllExcluded, absolute, identity_of, list_sources
from hchunk.data.sources.listing import Listing, glob_warnings
from hchunk.data.streams import is_stdin
from hchunk.errors import HchunkError, naming
from hchunk.support.hashing import hash_of
from hchunk.support.results import Result
from hchunk.support.warnings import collecting, warn
from hchunk.support.workers import batched

log = logging.getLogger("hchunk")
# An alphabet leaves out the text's rarest byte values, up to this share of it, such as a genome's few Ns.
RARE = 0.001
# A text with fewer bytes than this for each value is too short to show its alphabet.
MIN_USES = 100
# Amino acids, with their signs for a gap and a stop, are fewer.
SMALL = 32


class SplitSize(Result):
    documents: int
    bytes: int


class CorpusSizes(Result):
    hash: str | None = None
    train: SplitSize
    validation: SplitSize
    test: SplitSize | None = None

    @property
    def splits(self) -> dict[str, SplitSize]:
        return {name: split for name, split in self.items() if name != "hash"}


class MixedSource(Result):
    """A training source that is mixed by weight."""

    source: str
    share: float
    bytes: int
    epochs: dict[str, float]  # by arm


@dataclass(frozen=True)
class Corpus:
    """A run's splits. Each is whole, since a run identifies it by its hash, but only its `unseen` part is scored."""

    train: Windows
    validation: Windows
    test: Windows | None
    unseen: dict[str, Unseen]  # by held-out split
    warnings: list[str]
    cache: Cache

    @property
    def verdict_split(self) -> str:
        return "test" if self.test else "validation"

    @property
    def held_out(self) -> Windows:
        """The split that the verdict is about."""
        return self.test or self.validation

    @property
    def overlaps(self) -> dict[str, Overlap]:
        return {split: found.shared for split, found in self.unseen.items()}

    @cached_property
    def sample(self) -> list[bytes]:
        """The training windows that arms are sized and timed on."""
        return self.train.sample(max(SAMPLE_BYTES, self.train.context))

    @property
    def splits(self) -> dict[str, Windows]:
        return {"train": self.train, "validation": self.validation} | ({"test": self.test} if self.test else {})

    @property
    def hash(self) -> str:
        return hash_of(*(split.hash for split in self.splits.values()))

    def sizes(self) -> CorpusSizes:
        splits = self.splits.items()
        sizes = {name: SplitSize(documents=len(split.documents), bytes=split.total_bytes) for name, split in splits}
        return CorpusSizes(train=sizes["train"], validation=sizes["validation"], test=sizes.get("test"))

    def mixture(self, data: DataConfig, bytes_read: dict[str, float]) -> list[MixedSource]:
        """Describe the sources that are mixed by weight, if any are. `bytes_read` is by arm."""
        return [
            MixedSource(
                source=source.path,
                share=share,
                bytes=self.train.documents.of_source(number).total_bytes,
                epochs={name: self.train.epochs(read)[number] for name, read in bytes_read.items()},
            )
            for number, (source, share) in enumerate(zip(data.sources("train"), self.train.shares or (), strict=False))
        ]


def source_names(data: DataConfig, split: str) -> list[str]:
    """Return the names of a split's sources, in the order in which `Windows.sources` numbers them."""
    return [absolute(source.path) for source in data.sources_of(split)]


def with_own_splits(data: DataConfig, leave_out: Path | None = None) -> DataConfig:
    """Fill in a held-out split that the config does not name, not even as null, if every training source has one.

    Text that is mixed by weight keeps its automatic validation split, which follows the weights.
    """
    sources = data.sources("train")
    wanted = [split for split in ("validation", "test") if split not in data.model_fields_set]
    if not wanted or data.shares or not all(os.path.exists(os.path.expanduser(source.path)) for source in sources):
        return data

    def listed(given: DataConfig, split: str) -> list[Listing]:
        return list_sources(given.sources(split), [leave_out] if leave_out else [], lambda listing: 0)

    def files(given: DataConfig, split: str) -> set[Hashable]:
        return {identity_of(file, listing.source) for listing in listed(given, split) for file in listing.files}

    entries = [
        entry if isinstance(entry, str) else Source(**entry.model_dump(exclude_unset=True, exclude={"weight"}))
        for entry in data.train
    ]
    listings = listed(data, "train")
    for split in (split for split in wanted if all(split in listing.splits for listing in listings)):
        filled = data.model_copy(update={split: entries})
        with suppress(AllExcluded):
            # A config may validate on the test files. Then they cannot be its test split as well.
            if not files(filled, "validation") & files(filled, "test"):
                log.info("data.%s is the %s split of %s", split, split, ", ".join(source.path for source in sources))
                data = filled
    return data


def read_corpus(
    data: DataConfig, context: int, leave_out: Path | None = None, earlier: Sequence[Windows] = ()
) -> Corpus:
    """Read and split a run's text, less the folder `leave_out`. `earlier` has what its starting models trained on."""
    cache = Cache.shared()
    # The small splits first, so that a mistake in one of them shows at once.
    stores = {}
    for split in (split for split in reversed(SPLITS) if getattr(data, split)):
        sources = _sources(data, split)
        with naming(f"data.{split}") if split != "train" else nullcontext():
            stores[split] = read_store(sources, cache, [leave_out] if leave_out else [])
    documents = {split: store.documents for split, store in stores.items()}
    with collecting() as warnings:
        warn(*(warning for store in reversed(stores.values()) for warning in store.source_warnings))
        warn(*glob_warnings(tried for store in stores.values() for tried in store.globs))
        documents |= _split_off(documents["train"], data, cache)
    _check_mixture(data, documents["train"])
    train = stored_windows(documents["train"], context, cache, data.shares)
    held = {split: stored_windows(documents[split], context, cache) for split in HELD_OUT if split in documents}
    found = {split: unseen(windows, [train, *earlier], cache) for split, windows in held.items()}
    warnings += found[data.verdict_split].warnings(data.verdict_split)
    return Corpus(train, held["validation"], held.get("test"), found, warnings, cache)


def _split_off(train: Documents, data: DataConfig, cache: Cache) -> dict[str, Documents]:
    """Split off the held-out splits that have no sources of their own. Return them and the rest, by split."""
    parts = {}
    if not data.validation:
        train, parts["validation"] = hold_out(train, "validation", data, cache)
    if data.holdout_test and not data.test:
        train, parts["test"] = hold_out(train, "test", data, cache)
    return parts | {"train": train}


def read_split(data: DataConfig, split: str, context: int, leave_out: Path | None = None) -> Windows:
    """Read one whole split of a stored run, with no weights. Training text that would take long is refused."""
    cache, name = Cache.shared(), split if getattr(data, split) else "train"
    # The run itself has said which of a folder's splits it left out.
    sources = [Source.of(source, data, (name, *SPLITS), source.held_out) for source in data.sources(name)]
    store = read_store(sources, cache, [leave_out] if leave_out else [], if_quick=split == "train")
    warn(*store.source_warnings)
    documents = _split_off(store.documents, data, cache)[split] if name == "train" else store.documents
    return stored_windows(documents, context, cache)


def _sources(data: DataConfig, split: str) -> list[Source]:
    sources = data.sources(split)
    if any(is_stdin(source.path) for source in sources):
        raise HchunkError(f"data.{split}: a run reads its text again, so it cannot be standard input. Save it first.")
    return sources


def _check_mixture(data: DataConfig, train: Documents) -> None:
    for number, source in enumerate(data.sources("train") if data.shares else ()):
        if not len(train.of_source(number)):
            raise HchunkError(
                f"data.train: {source.path} has no text left to give its weight to: "
                "its files are in an earlier source, or its groups are held out."
            )


def alphabet(texts: Iterable[bytes]) -> bytes | None:
    """Return the byte values that make up a text, the commonest first, or None if it is too short to tell."""
    batches = (np.frombuffer(b"".join(batch), np.uint8) for batch in batched(texts, SAMPLE_BYTES))
    counts = np.sum([np.bincount(batch, minlength=256) for batch in batches], axis=0)
    order = np.argsort(-counts, kind="stable")
    # No model reaches the 0 bits of an alphabet of one.
    size = max(2, int(counts[order].cumsum().searchsorted((1 - RARE) * counts.sum())) + 1)
    return bytes(order[:size].tolist()) if counts.sum() >= MIN_USES * size else None


def is_small(letters: bytes | None) -> bool:
    """True if the alphabet is that of sequences, such as DNA or proteins, which have no words."""
    return letters is not None and len(letters) <= SMALL and b" " not in letters
