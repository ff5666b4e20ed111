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
    ids = np.concatenate(reader.tokenizer.encode(windows))
    length = max(1, round(reader.network.context * len(ids) / sum(map(len, windows))))
    steps, random, figures = min(STEPS, -(-length // 4)), np.random.default_rng(0), {}
    with generating(reader, precision):
        for size in BATCHES:
            rounds: list[tuple[int, float, float]] = []
            deadline = time.perf_counter() + SECONDS
            while len(rounds) < 2 or time.perf_counter() < deadline:
                rows = ids.take(random.integers(len(ids), size=(size, 1)) + np.arange(length), mode="wrap")
                early, late = (_seconds(reader, each, steps) for each in (rows[:, -steps:], rows))
                rounds.append((int(reader.tokenizer.sizes[rows[:, -steps:]].sum()), early, late))
            written, early, late = np.sum(rounds[1:], axis=0).tolist()
            # Attention's cost grows in a straight line, so the two ends give the mean over a window.
            figures[f"generated_per_second_{size}"] = 2 * written / (early + late)
            figures[f"generation_late_over_early_{size}"] = late / early
    return figures


def _seconds(reader: Reader, rows: Ids, steps: int) -> float:
    """Of the rows' last units, one at a time."""
    cache, settings, draws = Cache.empty(len(rows), reader.device), Settings(max_bytes=steps), [0.5] * len(rows)
    choose(prefill(reader, list(rows[:, :-steps]), cache), draws, settings)  # Choosing waits for the device.
    started = time.perf_counter()
    for units in rows[:, -steps:].T.tolist():
        logits, _ = reader.network.advance(torch.tensor(units, device=reader.device), cache)
        choose(logits, draws, settings)
    return time.perf_counter() - started
