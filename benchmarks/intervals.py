"""How often the 95% interval holds the true difference, on simulated held-out texts that have copies.

Run `python benchmarks/intervals.py`. Each text is cut and clustered by hchunk itself. Its windows then get a random
difference: the sum of one for the group, one for the document and one for the window. A copy gets its original's.
"""

import json
from collections.abc import Iterable

import numpy as np

from hchunk.config.data import Source
from hchunk.data.cache import Cache
from hchunk.data.corpus.store import read_store
from hchunk.data.corpus.windows import stored_windows
from hchunk.evaluation.intervals import Estimates, clusters

DRAWS, CONTEXT, TRUTH = 2000, 16, 0.1
random = np.random.default_rng(0)


def coverage(
    texts: Iterable[int], groups: Iterable[int] | None = None, length: int = 4, by_text: float = 1, family: int = 1
) -> float:
    """Return the share of simulated differences whose interval holds the truth.

    `texts` and `groups` give each document's text and group as a number. A text has `length` windows. `by_text` scales
    the documents' own differences, and each run of `family` consecutive groups shares one difference.
    """
    numbers = np.array(list(texts))
    labels = np.zeros_like(numbers) if groups is None else np.array(list(groups))
    with Cache.temporary() as cache:
        records = ({"text": f"{n:0{length * CONTEXT}}", "group": str(g)} for n, g in zip(numbers, labels, strict=True))
        (path := cache.root / "text.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
        source = Source(path=str(path), group=None if groups is None else "group")
        windows = stored_windows(read_store([source], cache).documents, CONTEXT, cache)
        sizes, cluster = windows.sizes.copy(), clusters(windows)
    # A text takes the difference of its home group, which is drawn from the groups that hold a copy of it.
    homes = np.array([random.choice(labels[numbers == text]) for text in range(numbers.max() + 1)])
    covered = 0
    for _ in range(DRAWS):
        own = by_text * random.normal(size=(len(homes), 1)) + random.normal(size=(len(homes), length))
        shared = random.normal(size=labels.max() + 1)[homes // family, None] * (groups is not None)
        bits = sizes * (TRUTH + 0.05 * (own + shared)[numbers].ravel())
        found = Estimates({"a": bits, "b": 0 * bits}, sizes, cluster, {}).difference("a", "b")
        covered += found["low"] <= TRUTH <= found["high"]
    return covered / DRAWS


if __name__ == "__main__":
    strays = random.integers(120, size=120)
    forked = (7 * np.arange(12)[:, None] + [0, 1, 2, 3, 4, 0, 1, 2, 5, 6]).ravel()
    cases = {
        "12 documents, no copies": lambda: coverage(range(12)),
        "12 documents, each 25 times": lambda: coverage([*range(12)] * 25),
        "40 documents, the nth 100 // n times": lambda: coverage(np.arange(40).repeat(100 // np.arange(1, 41))),
        "3 long documents, each 10 times": lambda: coverage([*range(3)] * 10, length=40, by_text=0),
        "12 groups, each with 2 mirrors": lambda: coverage([*range(60)] * 3, np.arange(180) // 5),
        "12 groups, each with a fork": lambda: coverage(forked, np.arange(120) // 5, family=2),
        "20 groups that share one document": lambda: coverage([*range(100), *[100] * 20], np.arange(120) % 20),
        "20 groups, half copies from any group": lambda: coverage([*range(120), *strays], np.arange(240) % 20),
    }
    for name, case in cases.items():
        print(f"{name}: {case():.1%}", flush=True)
