"""Times a model's generation, one byte or token at each step."""

import logging

import numpy as np
import torch

from hchunk.generation.batch import generating
from hchunk.generation.prediction import Settings, choose, prefill
from hchunk.model.decoding import DecodingState
from hchunk.model.language_model import LanguageModel
from hchunk.model.stepping import fastest_stepper
from hchunk.support.results import Result
from hchunk.tokenizers import Ids
from hchunk.training.timing import repeat, timed

log = logging.getLogger("hchunk")

BATCH_SIZES = 1, 32
MAX_WINDOW_BYTES = 8192
GENERATION_SECONDS = 2.0  # for each batch size, after one round of warming up
STEPS_A_ROUND = 48


class GenerationFigures(Result):
    """For each batch size that fits in memory: bytes a second, and a step's cost at a window's end over its start."""

    generated_per_second_1: float | None = None
    generation_late_over_early_1: float | None = None
    generated_per_second_32: float | None = None
    generation_late_over_early_32: float | None = None


def time_generation(model: LanguageModel, windows: list[bytes], context: int, precision: str) -> GenerationFigures:
    """Time cached decoding of passages from `windows`, at each batch size, with up to `context` bytes in the cache.

    Each step samples a unit, but is fed the passage's next unit. So all arms read the same text, and the time does not
    depend on how a model's own output would split into chunks.
    """
    ids, figures = np.concatenate(model.tokenizer.encode(windows)), {}
    length = max(1, round(min(context, MAX_WINDOW_BYTES) * len(ids) / sum(map(len, windows))))
    with generating(model, precision):
        for size in BATCH_SIZES:
            try:
                written, early, late = _time_both_ends(model, ids, size, length)
            except torch.OutOfMemoryError:
                log.warning("Generation at batch %d does not fit in memory, and is left out.", size)
                continue
            # Attention's cost grows in a straight line, so the two ends give the mean over a window.
            figures[f"generated_per_second_{size}"] = 2 * written / (early + late)
            figures[f"generation_late_over_early_{size}"] = late / early
    return GenerationFigures(**figures)


def _time_both_ends(model: LanguageModel, ids: Ids, size: int, length: int) -> list[float]:
    """Decode random passages. Return their bytes, and the seconds at the start and at the end of `length` units."""
    steps, random = min(STEPS_A_ROUND, -(-length // 4)), np.random.default_rng(0)
    ends = model.tokenizer.sizes[ids].cumsum()

    def passages(units: int) -> Ids:
        # Places are drawn in bytes, so that they are the same for every arm.
        firsts = ends.searchsorted(random.random((size, 1)) * ends[-1])
        return ids.take(firsts + np.arange(units), mode="wrap")

    caches = [DecodingState.empty(size, model.device) for _ in range(2)]
    for cache, read in zip(caches, (0, length - steps), strict=True):
        prefill(model, list(passages(read)), cache)

    def one_round() -> list[float]:
        rows = passages(steps)
        return [model.tokenizer.sizes[rows].sum(), *(_decoding_seconds(model, rows, cache) for cache in caches)]

    one_round()
    return np.sum(repeat(one_round, GENERATION_SECONDS), axis=0).tolist()


def _decoding_seconds(model: LanguageModel, rows: Ids, cache: DecodingState) -> float:
    """Time decoding `rows` one unit at a time, from a copy of `cache`."""
    cache, settings, draws = cache.copy(list(range(len(rows)))), Settings(max_bytes=0), [0.5] * len(rows)
    stepper = fastest_stepper(model.network)

    def decode() -> None:
        for units in rows.T.tolist():
            logits, _ = stepper.advance(torch.tensor(units, device=model.device), cache)
            choose(logits, draws, settings)

    return timed(decode, model.device)[0]
