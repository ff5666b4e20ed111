"""Finds held-out passages that also occur in the training text, at any offset in either.

Every PASSAGE bytes of the held-out text are hashed, at every offset. The training text then needs hashing only at
every eighth, which is a few passes over it as 64-bit words. So no shared passage under PASSAGE bytes counts, and none
of PASSAGE + 7 or more is missed.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hchunk import parallel
from hchunk.data.arrays import Buffer, Ints, Keys, Rows, load, slabs
from hchunk.data.cache import Cache, Facts
from hchunk.data.table import Documents
from hchunk.data.windows import Windows
from hchunk.results import Result

PASSAGE = 64
WORD = 8
NEGLIGIBLE = 1e-4  # A smaller share of the held-out text cannot move a score's third decimal.
# More held-out text than this is sampled, in evenly spaced stretches, which bounds the memory.
MAX_CHECKED = 2**23
STRETCHES = 128
FILTER_BITS = 26
SAMPLED_BITS = 3  # Repeats within a text are counted on one passage in 2**3.
SCANNED_AT_ONCE = 2**18
JOB_BYTES = 2**28
_ODD = list(map(np.uint64, (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0xA24BAED4963EE407, 0x9FB21C651E98DF25)))


class Overlap(Result):
    """What a held-out text shares with the training text."""

    passages: int
    bytes: int
    bytes_checked: int


def overlap(train: Windows, held_out: Windows, cache: Cache) -> Overlap:
    count = partial(_count, train.documents, held_out.documents)
    return Overlap.parse(cache.get("overlap", [train.hash, held_out.hash], count).facts)


def trained_on(train: Documents, held_out: Documents) -> NDArray[np.bool_]:
    """Which held-out documents equal a training document. This includes those too short for a passage."""
    keys, ranks = np.unique(held_out.keys, return_inverse=True)
    found = np.zeros(len(keys), bool)
    for rows in slabs(len(train)):
        found[_places(keys, train.keys[rows])[1]] = True
    return found[ranks]


def repeated_share(windows: Windows, parts: Ints) -> float:
    """About what share of a text repeats a passage from an earlier part of it. `parts` has each window's part."""
    hashes, whole, _ = _passages(windows.documents)
    # Choosing by the hash takes all of a passage's occurrences or none.
    chosen = np.flatnonzero(whole & (hashes >> np.uint64(64 - SAMPLED_BITS) == 0))
    lows, size = _checked(windows.total_bytes)
    part = parts[windows.sizes.cumsum().searchsorted(np.array(lows)[chosen // size] + chosen % size, "right")]
    _, firsts, passages = np.unique(hashes[chosen], return_index=True, return_inverse=True)
    return float(np.mean(part != part[firsts][passages]) * whole.mean()) if len(chosen) else 0.0


def without_passages(train: Documents, held_out: Documents) -> Rows:
    """The pieces of `train`'s documents that are left when every passage of `held_out` is cut out.

    It searches at every offset, at WORD times the cost of `overlap`, so it is for a small training text.
    """
    hashes, whole, _ = _passages(held_out)
    if not (len(train) and whole.any()):
        return train.rows(slice(None))
    keys, ends = np.sort(hashes[whole]), train.starts + train.sizes
    likely = (match for phase in range(WORD) for match in _likely(train, keys, train.starts[0] + phase, ends[-1]))
    cuts = np.sort(np.concatenate([offsets[_places(keys, found)[0]] for offsets, found in likely]))
    # A piece runs from a document's start or a cut's end to the next of either. Between cuts that overlap it is empty.
    starts, stops = np.sort(np.append(train.starts, cuts + PASSAGE)), np.sort(np.append(ends, cuts))
    starts, stops = starts[starts < stops], stops[starts < stops]
    rows = train.rows(train.starts.searchsorted(starts, "right") - 1)
    rows["starts"], rows["sizes"] = starts, stops - starts
    return rows


def _places(keys: Keys, wanted: Keys) -> tuple[NDArray[np.bool_], Ints]:
    """Which of `wanted` are among the sorted `keys`, and where."""
    at = keys.searchsorted(wanted).clip(max=len(keys) - 1)
    found = keys[at] == wanted
    return found, at[found]


def _hashes(text: Buffer, start: int, end: int) -> Keys:
    """The hashes of the PASSAGE bytes at `start`, at `start + WORD`, and so on."""
    if end - start < PASSAGE:
        return np.zeros(0, np.uint64)
    hashes = np.frombuffer(text, np.uint64, (end - start) // WORD, start)
    for odd, words in zip(_ODD, (1, 2, 4), strict=False):
        mixed = hashes * odd
        mixed ^= mixed >> np.uint64(32)
        mixed *= _ODD[-1]
        hashes = mixed[:-words] + hashes[words:]
    return hashes * _ODD[0]


def _checked(total: int) -> tuple[list[int], int]:
    """Where the stretches to check start in a text of `total` bytes, and their size."""
    count, size = (1, total) if total <= MAX_CHECKED else (STRETCHES, MAX_CHECKED // STRETCHES)
    return [number * total // count for number in range(count)], size


def _stretches(documents: Documents) -> Iterator[tuple[bytes, Ints]]:
    """Yield the stretches of held-out text to check, each with the offsets where documents end in it."""
    ends, (lows, size) = documents.sizes.cumsum(), _checked(documents.total_bytes)
    for low in lows:
        first, last = ends.searchsorted(low, "right"), ends.searchsorted(low + size) + 1
        edges = np.append(low, ends[first:last].clip(max=low + size))
        shifts = (documents.starts[first:last] + documents.sizes[first:last] - ends[first:last]).tolist()
        parts = zip(pairwise(edges.tolist()), shifts, strict=True)
        yield b"".join(documents.text[a + shift : b + shift] for (a, b), shift in parts), edges[1:] - low


def _passages(held_out: Documents) -> tuple[Keys, NDArray[np.bool_], Ints]:
    """For each offset in the checked text, its hash and whether a passage fits there; and where documents end."""
    stretches = list(_stretches(held_out))
    text = b"".join(stretch for stretch, _ in stretches)
    ends = np.concatenate([ends + number * len(stretch) for number, (stretch, ends) in enumerate(stretches)])
    hashes = np.zeros(len(text), np.uint64)
    for phase in range(WORD):
        some = _hashes(text, phase, len(text))
        hashes[phase::WORD][: len(some)] = some
    return hashes, np.repeat(ends, np.diff(ends, prepend=0)) - np.arange(len(text)) >= PASSAGE, ends


def _count(train: Documents, held_out: Documents, folder: Path) -> Facts:
    hashes, whole, ends = _passages(held_out)
    if not whole.any():
        return {"passages": 0, "bytes": 0, "bytes_checked": len(hashes)}

    keys = np.sort(hashes[whole])
    (folder / "keys").write_bytes(keys)  # type: ignore[arg-type]
    edges = pairwise([*range(0, len(train.text), JOB_BYTES), len(train.text)])
    jobs = (partial(_scan, train, folder / "keys", start, stop) for start, stop in edges)
    meter, seen = parallel.Meter("looking for held-out passages", len(train.text)), np.zeros(len(keys), bool)
    for found in parallel.run(jobs, meter, parallel=len(train.text) > JOB_BYTES):
        seen |= found
    (folder / "keys").unlink()

    starts = np.flatnonzero(whole & _places(keys[seen], hashes)[0]) if seen.any() else np.zeros(0, np.int64)
    gaps, owners = np.diff(starts), ends.searchsorted(starts, "right")
    passages = min(len(starts), 1) + np.count_nonzero((gaps > PASSAGE) | (np.diff(owners) > 0))
    covered = min(len(starts), 1) * PASSAGE + gaps.clip(max=PASSAGE).sum()
    return {"passages": int(passages), "bytes": int(covered), "bytes_checked": len(hashes)}


def _scan(train: Documents, path: Path, start: int, stop: int, advance: parallel.Advance) -> NDArray[np.bool_]:
    """Which of the keys in `path` occur inside a training document, in one job's share of the text."""
    keys = load(path, np.uint64)
    seen = np.zeros(len(keys), bool)
    for at, (_, hashes) in zip(range(start, stop, SCANNED_AT_ONCE), _likely(train, keys, start, stop), strict=True):
        seen[_places(keys, np.sort(hashes))[1]] = True
        advance(min(SCANNED_AT_ONCE, stop - at))
    return seen


def _likely(train: Documents, keys: Keys, start: int, stop: int) -> Iterator[tuple[Ints, Keys]]:
    """For each SCANNED_AT_ONCE bytes, yield the offsets and hashes of the training passages that may be in `keys`."""
    bits = min(FILTER_BITS, len(keys).bit_length() + 4)
    shift, possible = np.uint64(64 - bits), np.zeros(2**bits, bool)
    possible[keys >> shift] = True
    for at in range(start, stop, SCANNED_AT_ONCE):
        hashes = _hashes(train.text, at, min(at + SCANNED_AT_ONCE + PASSAGE - WORD, len(train.text)))
        likely = np.flatnonzero(possible[(hashes >> shift).view(np.int64)])
        offsets = at + WORD * likely
        owners = train.starts.searchsorted(offsets, "right") - 1
        inside = (owners >= 0) & (offsets + PASSAGE <= train.starts[owners] + train.sizes[owners])
        yield offsets[inside], hashes[likely[inside]]


def about_overlap(split: str, found: Overlap, train: Documents, held_out: Documents) -> Iterator[str]:
    """Warn unless the passages in `found` and the documents that equal one of `train` are negligible together."""
    copied, total = held_out.sizes[trained_on(train, held_out)], held_out.total_bytes
    # The search for passages passes over short documents, and in a sampled text it can miss long ones.
    share = max(found.bytes / found.bytes_checked + copied[copied < PASSAGE].sum() / total, copied.sum() / total)
    if (share := min(share, 1)) < NEGLIGIBLE:
        return
    passages = f"{found.passages:,} passage{'s' * (found.passages != 1)} of {PASSAGE} bytes or more"
    scope = f"{found.bytes:,} of the {found.bytes_checked:,} bytes checked"
    if len(copied):
        yield (
            f"{len(copied):,} of {len(held_out):,} {split} documents are also in the training text, so their scores "
            f"are too good. Remove them from data.train. In all, {share:.2%} of the {split} text is shared"
            + (f", with {passages}: {scope}." if found.passages else ".")
        )
    else:
        yield (
            f"{share:.2%} of the {split} text is also in the training text, so scores there are too good: "
            f"{passages}, {scope}."
        )
