"""Generation by one arm, at the start of a window and at its end."""

import time

import numpy as np
import torch

from hchunk.generation.batch import generating
from hchunk.generation.prediction import prefill
from hchunk.generation.sampling import choose
from hchunk.generation.settings import Settings
from hchunk.models.cache import Cache
from hchunk.models.folder import Reader
from hchunk.tokenizers import Ids

BATCHES = 1, 32
SECONDS = 2.0  # for each batch size, after one round of warming up
STEPS = 48


def time_generation(reader: Reader, windows: list[bytes], precision: str) -> dict[str, float]:
    """Each step draws a unit, and then reads the text's own: an untrained model's would not chunk as text does."""
    ids, random = np.concatenate(reader.tokenizer.encode(windows)), np.random.default_rng(0)
    length = max(1, round(reader.network.context * len(ids) / sum(map(len, windows))))
    steps, figures = min(STEPS, -(-length // 4)), {}

    def passages(size: int, length: int) -> Ids:
        return ids.take(random.integers(len(ids), size=(size, 1)) + np.arange(length), mode="wrap")

    with generating(reader, precision):
        for size in BATCHES:
            caches = [Cache.empty(size, reader.device) for _ in range(2)]
            for cache, read in zip(caches, (0, length - steps), strict=True):
                prefill(reader, list(passages(size, read)), cache)
            rounds: list[list[float]] = []
            while len(rounds) < 2 or sum(early + late for _, early, late in rounds[1:]) < SECONDS:
                rows = passages(size, steps)
                rounds.append([reader.tokenizer.sizes[rows].sum(), *(_seconds(reader, rows, each) for each in caches)])
            written, early, late = np.sum(rounds[1:], axis=0).tolist()
            # Attention's cost grows in a straight line, so the two ends give the mean over a window.
            figures[f"generated_per_second_{size}"] = 2 * written / (early + late)
            figures[f"generation_late_over_early_{size}"] = late / early
    return figures


def _seconds(reader: Reader, rows: Ids, cache: Cache) -> float:
    """Of reading the rows one unit at a time, after what the cache holds."""
    cache, settings, draws = cache.copy(list(range(len(rows)))), Settings(max_bytes=0), [0.5] * len(rows)
    cache.rows.tolist()  # Waits for the device, as each `choose` does.
    started = time.perf_counter()
    for units in rows.T.tolist():
        logits, _ = reader.network.advance(torch.tensor(units, device=reader.device), cache)
        choose(logits, draws, settings)
    return time.perf_counter() - started
