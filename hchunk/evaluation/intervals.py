"""The paired 95% interval of a difference in bits per byte."""

import numpy as np

from hchunk.data.corpus import FEW_DOCUMENTS, HOLDOUT_BLOCKS
from hchunk.data.windows import Windows
from hchunk.evaluation.scoring import Floats
from hchunk.tokenizers import Ids

RESAMPLES = 4000
# Beyond this many, neighbouring documents are drawn together, which bounds the time.
MOST_GROUPS = 20_000


def groups(windows: Windows) -> Ids:
    """For each window, the group that it is resampled with: its document, or a block where documents are few.

    Windows of one document are alike, so resampling them one by one would give too narrow an interval.
    """
    documents = len(windows.documents)
    if documents >= FEW_DOCUMENTS:
        return windows.owners * min(documents, MOST_GROUPS) // documents
    blocks = windows.starts // -(-windows.total_bytes // HOLDOUT_BLOCKS)
    return np.unique(windows.owners * HOLDOUT_BLOCKS + blocks, return_inverse=True)[1]


def margin(bits: Floats, sizes: Ids, group: Ids) -> float | None:
    """Half the interval's width, from each window's difference in bits and its bytes. One group gives None."""
    summed, total = np.bincount(group, bits), np.bincount(group, sizes)
    n = len(total)
    if n < 2:
        return None
    random = np.random.default_rng(0)
    draws = (random.integers(n, size=n) for _ in range(RESAMPLES))
    ratios = np.array([summed[drawn].sum() / total[drawn].sum() for drawn in draws])
    # The bootstrap's own percentiles are too narrow for few groups; Student's t and n / (n - 1) make up for it.
    # Where a few groups hold most of the bytes, there are in effect fewer (Kish's effective sample size).
    freedom = max(1, round(total.sum() ** 2 / (total**2).sum()) - 1)
    return float(student_t(0.975, freedom) * np.sqrt(n / (n - 1)) * ratios.std())


def student_t(quantile: float, freedom: int) -> float:
    """With `t = sqrt(freedom) * tan(angle)`, the density is proportional to `cos(angle) ** (freedom - 1)`."""
    edges = np.linspace(-np.pi / 2, np.pi / 2, 200_001)
    mass = (np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1)).cumsum()
    return float(np.sqrt(freedom) * np.tan(np.interp(quantile, mass / mass[-1], edges[1:])))
