"""Times generation by one arm, at the start of a window and at its end."""

import logging
import time

import numpy as np
import torch

from hchunk.generation.batch import generating
from hchunk.generation.prediction import prefill
from hchunk.generation.sampling import Settings, choose
from hchunk.model.decoding import DecodingState
from hchunk.model.storage.folder import LanguageModel
from hchunk.support.results import Result
from hchunk.tokenizers import Ids

log = logging.getLogger("hchunk")

BATCHES = 1, 32
LONGEST = 8192  # bytes of a window
SECONDS = 2.0  # for each batch size, after one round of warming up
STEPS = 48


class GenerationFigures(Result):
    """For each of BATCHES that fits in memory: bytes a second, and a step's cost at a window's end over its start."""

    generated_per_second_1: float | None = None
    generation_late_over_early_1: float | None = None
    generated_per_second_32: float | None = None
    generation_late_over_early_32: float | None = None


def time_generation(model: LanguageModel, windows: list[bytes], precision: str) -> GenerationFigures:
    """Time cached decoding of passages from `windows`, at each batch size.

    Each step samples a unit but feeds the passage's next one, since an untrained model's would not chunk as text does.
    """
    ids, figures = np.concatenate(model.tokenizer.encode(windows)), {}
    length = max(1, round(min(model.network.context, LONGEST) * len(ids) / sum(map(len, windows))))
    with generating(model, precision):
        for size in BATCHES:
            try:
                written, early, late = _rounds(model, ids, size, length)
            except torch.OutOfMemoryError:
                log.warning("Generation at batch %d does not fit in memory, and is left out.", size)
                continue
            # Attention's cost grows in a straight line, so the two ends give the mean over a window.
            figures[f"generated_per_second_{size}"] = 2 * written / (early + late)
            figures[f"generation_late_over_early_{size}"] = late / early
    return GenerationFigures(**figures)


def _rounds(model: LanguageModel, ids: Ids, size: int, length: int) -> list[float]:
    """Decode random passages. Returns their bytes, and their seconds at the start and at the end of `length` units."""
    steps, random = min(STEPS, -(-length // 4)), np.random.default_rng(0)

    def passages(units: int) -> Ids:
        return ids.take(random.integers(len(ids), size=(size, 1)) + np.arange(units), mode="wrap")

    caches = [DecodingState.empty(size, model.device) for _ in range(2)]
    for cache, read in zip(caches, (0, length - steps), strict=True):
        prefill(model, list(passages(read)), cache)
    rounds: list[list[float]] = []
    while len(rounds) < 2 or sum(early + late for _, early, late in rounds[1:]) < SECONDS:
        rows = passages(steps)
        rounds.append([model.tokenizer.sizes[rows].sum(), *(_seconds(model, rows, cache) for cache in caches)])
    return np.sum(rounds[1:], axis=0).tolist()


def _seconds(model: LanguageModel, rows: Ids, cache: DecodingState) -> float:
    """The seconds that it takes to decode `rows` one unit at a time, from a copy of `cache`."""
    cache, settings, draws = cache.copy(list(range(len(rows)))), Settings(max_bytes=0), [0.5] * len(rows)
    cache.rows.tolist()  # Waits for the device, as each `choose` does.
    started = time.perf_counter()
    for units in rows.T.tolist():
        logits, _ = model.network.advance(torch.tensor(units, device=model.device), cache)
        choose(logits, draws, settings)
    return time.perf_counter() - started
