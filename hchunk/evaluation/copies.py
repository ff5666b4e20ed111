"""Counts the scored documents that are copies, and finds the repeats that the intervals do not allow for."""

from collections.abc import Iterator

import numpy as np

from hchunk.data.arrays import Ints
from hchunk.data.passages import PASSAGE, folded, hashes_everywhere
from hchunk.data.windows import Windows
from hchunk.evaluation.intervals import clusters

# From this share of the bytes on, copies get a warning in place of a note.
MANY_COPIES = 0.01
# A text that holds everything twice has half the variance that it should. Boilerplate stays well under this.
MANY_REPEATS = 0.4
# More text than this is sampled, in evenly spaced stretches, which bounds the memory.
MAX_CHECKED, STRETCHES = 2**23, 128
SAMPLED_BITS = 3  # Repeats are counted on one passage in 2**3.
_ALL = slice(None)


def count_copies(windows: Windows, which: Ints | slice = _ALL) -> int:
    """How many of the documents of the windows `which` repeat an earlier one of them."""
    return len(np.unique(windows.owners[which][windows.in_copies(which)]))


def about_copies(windows: Windows) -> tuple[list[str], list[str]]:
    """The notes, and the warnings."""
    if not (copies := count_copies(windows)):
        return [], []
    total, share = len(np.unique(windows.owners)), windows.sizes[windows.in_copies(_ALL)].sum() / windows.total_bytes
    sentence = (
        f"{copies:,} of the {total:,} scored documents {'is a copy' if copies == 1 else 'are copies'} of another, "
        f"which leaves {total - copies:,} distinct. Copies count in the scores, but are resampled together for the "
        "intervals."
    )
    if share < MANY_COPIES:
        return [sentence], []
    return [], [f"{sentence} They are {share:.0%} of the bytes: remove them to weigh each text once."]


def about_repeats(windows: Windows) -> Iterator[str]:
    """Only whole copies are resampled together, and not near copies, nor the repeats inside one long document."""
    if (share := repeated_share(windows, clusters(windows))) >= MANY_REPEATS:
        yield (
            f"About {share:.0%} of the scored text repeats earlier passages, so the intervals may be too narrow. "
            "Remove near copies, or give them one data.group."
        )


def repeated_share(windows: Windows, parts: Ints) -> float:
    """About what share of a text repeats a passage from an earlier part of it. `parts` has each window's part."""
    places = (windows.sizes.cumsum() - windows.sizes) % -(-windows.total_bytes // STRETCHES)
    which = np.flatnonzero(places < MAX_CHECKED // STRETCHES)
    texts = list(map(folded, windows.take(which)))
    hashes = hashes_everywhere(b"".join(texts), PASSAGE)
    # Choosing by the hash takes all of a passage's occurrences or none.
    chosen = np.flatnonzero(hashes >> np.uint64(64 - SAMPLED_BITS) == 0)
    part = parts[which][np.cumsum(list(map(len, texts))).searchsorted(chosen, "right")]
    _, firsts, passages = np.unique(hashes[chosen], return_index=True, return_inverse=True)
    return float(np.mean(part != part[firsts][passages])) if len(chosen) else 0.0
