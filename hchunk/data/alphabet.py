"""The byte values that a text is made of."""

from collections.abc import Iterable

import numpy as np

from hchunk.data.windows import SAMPLE_BYTES, batched

# An alphabet leaves out the text's rarest byte values, up to this share of it, such as a genome's few Ns.
RARE = 0.001
# A text with fewer bytes than this for each value is too short to show its alphabet.
MIN_USES = 100
# Amino acids, with their signs for a gap and a stop, are fewer.
SMALL = 32


def alphabet(texts: Iterable[bytes]) -> bytes | None:
    """The commonest byte value first. It is None if the text is too short to tell."""
    batches = (np.frombuffer(b"".join(batch), np.uint8) for batch in batched(texts, SAMPLE_BYTES))
    counts = np.sum([np.bincount(batch, minlength=256) for batch in batches], axis=0)
    order = np.argsort(-counts, kind="stable")
    # No model reaches the 0 bits of an alphabet of one.
    size = max(2, int(counts[order].cumsum().searchsorted((1 - RARE) * counts.sum())) + 1)
    return bytes(order[:size].tolist()) if counts.sum() >= MIN_USES * size else None


def is_small(letters: bytes | None) -> bool:
    """Whether the alphabet is that of sequences, such as DNA or proteins, which have no words."""
    return letters is not None and len(letters) <= SMALL and b" " not in letters
