"""Finds the held-out text that was trained on, and leaves it out of the windows that are scored.

Both texts are compared in lower case, with no whitespace and no breaks between documents. Every SEED bytes of the
held-out text are hashed, at every offset. The training text then needs hashing only at every eighth, which is a few
passes over it as 64-bit words. Seeds that match and touch make a stretch, and one of PASSAGE bytes is shared text. So
no passage of PASSAGE + 7 bytes is missed. A shorter document is shared if the seeds cover it, or if it equals one of
the training documents.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np

from hchunk.config.data import SCORED
from hchunk.data.cache import Cache, Metadata
from hchunk.data.corpus.table import Documents, Ints, Keys, Mask, load, slabs, write_columns
from hchunk.data.corpus.windows import WINDOW, Windows, divide
from hchunk.support import workers
from hchunk.support.progress import Advance, Meter
from hchunk.support.results import Result
from hchunk.support.text import decoded, encoded
from hchunk.support.workers import batched

PASSAGE = 64  # Fewer bytes than this are often the same by chance.
WORD = 8
SEED = 32
MARGIN = WORD - 1  # The seeds can fall this short of each end of a shared passage.
LONGEST_SHORT = 256  # A document that folds to too little for a seed is looked for among those up to this size.
FOLDED_AT_ONCE = 1024
HELD_AT_ONCE = 2**24  # Each such part of the held-out text takes a pass over the training text.
SCANNED_AT_ONCE = 2**18
JOB_BYTES = 2**26
FILTER_BITS = 27
NEGLIGIBLE = 1e-4  # A smaller share of the held-out text cannot move a score's third decimal.
# Beyond this share, the text is the training text, and too little is left to score.
MOST_SHARED = 0.9

_LOWER, _SPACES = bytes(range(256)).lower(), b" \t\n\r\v\f"
_WIDE_SPACE = re.compile("[\x85\xa0\u2000-\u200b\u2028\u2029\u202f\u3000\ufeff]")
_ODD = list(map(np.uint64, (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0xA24BAED4963EE407, 0x9FB21C651E98DF25)))


def folded(text: bytes) -> bytes:
    """Return the text in lower case, with no whitespace."""
    text = text.translate(_LOWER, _SPACES)
    return text if text.isascii() else encoded(_WIDE_SPACE.sub("", decoded(text).casefold()))


def hashes(text: bytes, length: int, start: int = 0) -> Keys:
    """Hash the `length` bytes at `start`, at `start + WORD`, and so on. `length` is 16, 32 or 64."""
    if len(text) - start < length:
        return np.zeros(0, np.uint64)
    found, words = np.frombuffer(text, np.uint64, (len(text) - start) // WORD, start), 1
    while WORD * words < length:
        mixed = found * _ODD[words.bit_length() - 1]
        mixed ^= mixed >> np.uint64(32)
        mixed *= _ODD[-1]
        found, words = mixed[:-words] + found[words:], 2 * words
    return found * _ODD[0]


def hashes_everywhere(text: bytes, length: int) -> Keys:
    """Hash the `length` bytes at each offset where they fit."""
    found = np.zeros(max(0, len(text) - length + 1), np.uint64)
    for phase in range(WORD):
        found[phase::WORD] = hashes(text, length, phase)
    return found


class Overlap(Result):
    """What a held-out text shares with the training text."""

    passages: int  # A shared document is one.
    bytes: int
    bytes_checked: int


@dataclass(frozen=True)
class Unseen:
    """A held-out text, less what was trained on."""

    windows: Windows  # the whole text, if it `was_trained_on`
    overlaps: list[Overlap]  # with each training text
    shared: Overlap  # with any of them

    @property
    def was_trained_on(self) -> bool:
        return self.shared.bytes > MOST_SHARED * self.shared.bytes_checked

    def warnings(self, split: str) -> Iterator[str]:
        found = self.shared
        if (share := found.bytes / found.bytes_checked) >= NEGLIGIBLE and not self.was_trained_on:
            yield (
                f"{share:.2%} of the {split} text is also in the training text, and was left out of the scores: "
                f"{found.bytes:,} bytes, in {found.passages:,} passage{'s' * (found.passages != 1)}."
            )

    def causes(self, split: str) -> Iterator[str]:
        """Yield the reason to withhold a verdict, if the text was trained on."""
        if self.was_trained_on:
            share = self.shared.bytes / self.shared.bytes_checked
            key = "--data" if split == SCORED else f"data.{split}"
            yield f"{share:.0%} of the {split} text is also in the training text. Give other text as {key}."


def unseen(held_out: Windows, training: Sequence[Windows], cache: Cache, own_cache: Cache | None = None) -> Unseen:
    """Search the `training` texts for the held-out text, and return the windows of what was not found.

    `cache` holds the training texts. `own_cache` holds `held_out`, if that lies in another cache.
    """
    documents, total = held_out.documents, held_out.total_bytes
    inputs = [[train.hash, train.context, held_out.hash, SEED] for train in training]
    entries = (
        cache.get("overlap", key, partial(_search, train, documents))
        for train, key in zip(training, inputs, strict=True)
    )
    each = [np.load(entry.folder / "spans.npy") for entry in entries]
    spans = _merge_spans(np.concatenate([np.zeros((0, 2), np.int64), *each]))
    *overlaps, shared = (
        Overlap(passages=len(own), bytes=int(np.diff(own).sum()), bytes_checked=total) for own in (*each, spans)
    )
    found, own_cache = Unseen(held_out, overlaps, shared), own_cache or cache
    if found.was_trained_on or not len(spans):
        return found
    entry = own_cache.get(
        "windows", [own_cache.name_of(held_out.folder), inputs], partial(_write_unseen, held_out, spans)
    )
    return replace(found, windows=Windows(documents, held_out.context, None, entry.folder))


def _write_unseen(held_out: Windows, spans: Ints, folder: Path) -> Metadata:
    """Write the windows of what lies outside `spans`. Each still belongs to its whole document."""
    documents = held_out.documents
    ends = documents.sizes.cumsum()
    firsts = ends - documents.sizes
    starts, stops = np.sort(np.append(firsts, spans[:, 1])), np.sort(np.append(ends, spans[:, 0]))
    starts, stops = starts[starts < stops], stops[starts < stops]
    owners = ends.searchsorted(starts, "right")
    pieces = replace(documents, starts=starts + (documents.starts - firsts)[owners], sizes=stops - starts)
    for which, offsets, sizes in divide(pieces, held_out.context):
        write_columns(folder, WINDOW, [np.rec.fromarrays([owners[which], offsets, sizes], WINDOW)])
    (folder / "hash").write_text(pieces.digest(lambda count: None))
    return {}


def _merge_spans(spans: Ints, within: int = 0) -> Ints:
    """Sort spans ([n, 2] starts and ends), and join those that are less than `within` apart."""
    starts, ends = np.sort(spans[:, 0]), np.sort(spans[:, 1])
    is_first = starts >= np.append(0, ends[:-1] + within)[: len(starts)]
    return np.stack([starts[is_first], ends[np.roll(is_first, -1)]], axis=1)


class _Folded:
    """The folded documents end to end, with a map from its offsets to those of the original documents end to end."""

    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        owners, self.offsets, self.sizes = map(np.concatenate, zip(*divide(documents, FOLDED_AT_ONCE), strict=True))
        parts = [folded(self._part(number)) for number in range(len(owners))]
        self.text, self.part_edges = b"".join(parts), np.append(0, np.cumsum(list(map(len, parts))))
        self.first_parts = owners.searchsorted(range(len(documents) + 1))
        self.edges = self.part_edges[self.first_parts]  # of the documents
        self.unfolded_edges = np.append(0, self.sizes.cumsum())  # of the parts

    def _part(self, number: int) -> bytes:
        return self.documents.text[self.offsets[number] : self.offsets[number] + self.sizes[number]]

    def unfolded(self, document: int, start: int, end: int) -> tuple[int, int]:
        """Map a span of a document's folded text to whole characters, with any whitespace at the document's ends."""
        first, last = self.unfolded_edges[self.first_parts[document : document + 2]]
        return (
            first if start == self.edges[document] else self._offset(start, is_end=False),
            last if end == self.edges[document + 1] else self._offset(end, is_end=True),
        )

    def _offset(self, at: int, *, is_end: bool) -> int:
        number = int(self.part_edges.searchsorted(at, "left" if is_end else "right")) - 1
        part, wanted = self._part(number), at - self.part_edges[number]
        starts = np.flatnonzero(np.frombuffer(b" " + part[1:] + b" ", np.uint8) & 0xC0 != 0x80)
        place = (bisect_left if is_end else bisect_right)(starts, wanted, key=lambda end: len(folded(part[:end])))
        return int(self.unfolded_edges[number] + starts[place if is_end else place - 1])


def _search(train: Windows, held_out: Documents, folder: Path) -> Metadata:
    held = _Folded(held_out)
    stretches = [_stretches(train, held.text, at, folder) for at in range(0, len(held.text), HELD_AT_ONCE)]
    shared = [*_in_documents(held.edges, np.concatenate([np.zeros((0, 2), np.int64), *stretches]))]
    shared += [(number, held.edges[number], held.edges[number + 1]) for number in _short_copies(train.documents, held)]
    spans = [held.unfolded(*span) for span in _absorb_gaps(sorted(shared), held.edges)]
    np.save(folder / "spans.npy", np.array(spans, np.int64).reshape(-1, 2))
    return {}


def _stretches(train: Windows, text: bytes, start: int, folder: Path) -> Ints:
    """Return the spans ([n, 2]) of one part of `text` that are covered by seeds found in the training text."""
    seeds = hashes_everywhere(text[start : start + HELD_AT_ONCE + PASSAGE], SEED)
    if not len(keys := np.unique(seeds)):
        return np.zeros((0, 2), np.int64)
    (folder / "keys").write_bytes(keys)  # type: ignore[arg-type]
    edges = np.linspace(0, len(train), 2 + train.total_bytes // JOB_BYTES).astype(int).tolist()
    jobs = [partial(_scan, train, folder / "keys", max(0, low - 1), high) for low, high in pairwise(edges)]
    meter, seen = Meter("looking for held-out passages", train.total_bytes), np.zeros(len(keys), bool)
    for found in workers.run(jobs, meter, parallel=len(jobs) > 1):
        seen |= found
    (folder / "keys").unlink()
    starts = start + np.flatnonzero(np.isin(seeds, keys[seen]))
    return _merge_spans(np.stack([starts, starts + SEED], axis=1), within=1)


def _scan(train: Windows, path: Path, first: int, last: int, advance: Advance) -> Mask:
    """Mark which of the sorted keys in `path` occur in the training windows from `first` to `last`."""
    keys: Keys = load(path, np.uint64)
    bits = min(FILTER_BITS, len(keys).bit_length() + 4)
    shift, possible, seen = np.uint64(64 - bits), np.zeros(2**bits, bool), np.zeros(len(keys), bool)
    possible[keys >> shift] = True
    left = b""
    for batch in batched(train.take(slice(first, last)), SCANNED_AT_ONCE):
        text = left + folded(unfolded := b"".join(batch))
        found = hashes(text, SEED)
        left, likely = text[WORD * len(found) :], np.sort(found[possible[(found >> shift).view(np.int64)]])
        places = keys.searchsorted(likely).clip(max=len(keys) - 1)
        seen[places[keys[places] == likely]] = True
        advance(len(unfolded))
    return seen


def _in_documents(edges: Ints, stretches: Ints) -> Iterator[tuple[int, int, int]]:
    """Yield each document's shared spans, with margins. A stretch that strays into a document by chance is cut."""
    for start, end in stretches.tolist():
        for number in range(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(end))):
            first, last = edges[number : number + 2].tolist()
            low, high = max(start, first), min(end, last)
            is_whole = low - first <= MARGIN and last - high <= MARGIN and 2 * (high - low) > last - first
            if is_whole + (end - start >= PASSAGE) + (high - low >= SEED) >= 2:  # Any one can be by chance.
                yield number, max(first, low - MARGIN), min(last, high + MARGIN)


def _short_copies(train: Documents, held: _Folded) -> list[int]:
    """Return the documents that are too short to be sure of a seed, and that equal a training document."""
    sizes = np.diff(held.edges)
    numbers = np.flatnonzero((sizes > 0) & (sizes < SEED + MARGIN)).tolist()
    texts = {number: held.text[held.edges[number] : held.edges[number + 1]] for number in numbers}
    left = set(texts.values())
    for rows in slabs(len(train)) if left else ():
        short = train.sizes[rows] <= LONGEST_SHORT
        spans = zip(train.starts[rows][short].tolist(), train.sizes[rows][short].tolist(), strict=True)
        left.difference_update(folded(train.text[start : start + size]) for start, size in spans)
    return [number for number, text in texts.items() if text not in left]


def _absorb_gaps(spans: list[tuple[int, int, int]], edges: Ints) -> Iterator[tuple[int, int, int]]:
    """Extend shared spans over gaps of under PASSAGE bytes, and to a document's end that is as near.

    Such a gap is the edit in a near copy.
    """
    for number, own in groupby(spans, itemgetter(0)):
        first, last = edges[number : number + 2].tolist()
        for start, end in _merge_spans(np.array(list(own))[:, 1:], within=PASSAGE).tolist():
            yield number, first if start - first < PASSAGE else start, last if last - end < PASSAGE else end
