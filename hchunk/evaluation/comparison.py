"""Scores several models on the same windows, and compares each pair."""

import logging
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import torch

from hchunk.data.corpus import FEW_DOCUMENTS
from hchunk.data.windows import SAMPLE_BYTES, Windows
from hchunk.evaluation import cautions
from hchunk.evaluation.intervals import groups, margin
from hchunk.evaluation.scoring import Tally, tally
from hchunk.models.folder import load_model, read_model_config

log = logging.getLogger("hchunk")


def compare(folders: dict[str, Path], windows: Windows, device: torch.device, precision: str) -> dict[str, Any]:
    """The `arms`, `comparisons` and `warnings` of a result."""
    origins = {name: read_model_config(folder).origin for name, folder in folders.items()}
    tallies: dict[str, Tally] = {}
    warnings = list(cautions.about_encoding("held-out", windows.sample(SAMPLE_BYTES)))
    for name, folder in folders.items():
        reader, origin = load_model(folder, device), origins[name]
        tallies[name] = tally(reader, _announced(name, windows), precision)
        found = (
            *cautions.about_router(reader.arm, tallies[name]),
            *cautions.about_training(reader, origin.epochs, origin.steps),
            *cautions.about_budget(origin),
        )
        warnings += [f"{name}: {caution}" for caution in found]

    group = groups(windows)
    if len({origin.budget for origin in origins.values()}) > 1:
        budgets = ", ".join(f"{name} {origin.budget:.3g}" for name, origin in origins.items())
        warnings.append(f"These models did not have equal FLOPs: {budgets}.")
    if len({origin.train_hash for origin in origins.values()}) > 1:
        warnings.append("These models were not trained on the same text.")
    if len(folders) > 1 and (count := group.max() + 1) < FEW_DOCUMENTS:
        warnings.append(
            f"The held-out text is too short for a reliable interval: it has {count} of {FEW_DOCUMENTS} windows."
        )

    comparisons = []
    for b, a in combinations(tallies, 2):
        difference = tallies[a].bits_per_byte - tallies[b].bits_per_byte
        half = margin(tallies[a].bits - tallies[b].bits, windows.sizes, group)
        low, high = (None, None) if half is None else (difference - half, difference + half)
        comparisons.append(
            {"a": a, "b": b, "difference": difference, "low": low, "high": high, "covers": "held-out sample"}
        )
    arms = {
        name: {"bits_per_byte": each.bits_per_byte, "bytes_scored": each.bytes, "bytes_per_unit": each.bytes_per_unit}
        for name, each in tallies.items()
    }
    return {"arms": arms, "comparisons": comparisons, "warnings": warnings}


def _announced(name: str, windows: Windows) -> Iterator[bytes]:
    for done, window in enumerate(windows, 1):
        yield window
        if done % 64 == 0 or done == len(windows):
            log.info(
                "%d of %d windows", done, len(windows), extra={"task": f"scoring {name}", "done": done / len(windows)}
            )
