"""Bits per byte: the summed loss in bits, over the text's own length in bytes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hchunk.data.windows import batched, pieces
from hchunk.errors import HchunkError
from hchunk.evaluation.ends import OpenEnded
from hchunk.evaluation.score import Floats as Floats
from hchunk.evaluation.score import Score as Score
from hchunk.kernels.attention import without_cudnn
from hchunk.model.devices import explaining_failures
from hchunk.model.folder import LanguageModel
from hchunk.tokenizers import Ids, Tokenizer


class Scorer(Protocol):
    """What scoring needs of a model. A `LanguageModel` has it, and so has a pretrained model of transformers'."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def device(self) -> torch.device: ...

    def costs(self, batch: list[Ids]) -> tuple[Tensor, list[Ids]]: ...


@dataclass(frozen=True)
class Tally:
    """A model's cost on a list of windows."""

    bits: Floats  # of each window
    bytes: int
    positions: list[int]  # at each level, outermost first
    units: Ids  # the innermost positions of each window

    @property
    def bits_per_byte(self) -> float:
        return float(self.bits.sum() / self.bytes)

    @property
    def bytes_per_unit(self) -> float:
        return self.bytes / self.positions[-1]


@contextmanager
def inference(model: Scorer, precision: str) -> Iterator[None]:
    """Run `model` with no gradients, at `precision`. This overrides any autocast of the caller's."""
    with (
        explaining_failures("Scoring", "Try --device cpu.", "HCHUNK_KERNELS=reference in the environment"),
        torch.no_grad(),
        without_cudnn(),
        torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bfloat16"),
    ):
        yield


def batch_bytes(model: Scorer) -> int:
    return 8192 if model.device.type == "cpu" else 65_536


def encoded_batches(model: Scorer, windows: Iterable[bytes]) -> Iterator[list[Ids]]:
    return map(model.tokenizer.encode, batched(windows, batch_bytes(model)))


def as_arm(model: Scorer) -> Scorer:
    """The model as a comparison charges it. A pretrained one keeps the figure that its own library gives."""
    return OpenEnded(model) if isinstance(model, LanguageModel) and model.arm.tokenizer else model


def score_batch(model: Scorer, batch: list[Ids], precision: str) -> tuple[Floats, list[Ids]]:
    """Each unit's bits, and the sequences' lengths at each level."""
    with inference(model, precision):
        nats, levels = model.costs(batch)
    if not nats.isfinite().all():
        raise HchunkError("The model gives scores that are not finite: its weights are damaged, or training diverged.")
    return nats.cpu().double().numpy() / math.log(2), levels


def tally(
    model: Scorer, windows: Iterable[bytes], precision: str = "float32", watch: Callable[[Score], None] | None = None
) -> Tally:
    """Score `windows` for a comparison, each from a start symbol. `watch` is given each one's score, in order."""
    return _tally(as_arm(model), windows, precision, watch)


def _tally(model: Scorer, windows: Iterable[bytes], precision: str, watch: Callable[[Score], None] | None) -> Tally:
    bits, scored, positions, innermost = [], 0, [], []
    for batch in encoded_batches(model, windows):
        units, levels = score_batch(model, batch, precision)
        bits.append(np.add.reduceat(units, levels[0].cumsum() - levels[0]))
        for ids, losses in zip(batch, np.split(units, levels[0].cumsum()[:-1]), strict=True):
            firsts, ends = model.tokenizer.units(ids)
            scored += int(ends[-1])
            if watch:
                watch(Score(np.add.reduceat(losses, firsts), ends))
        positions.append([lengths.sum() for lengths in levels])
        innermost.append(levels[-1])
    return Tally(np.concatenate(bits), scored, np.sum(positions, axis=0).tolist(), np.concatenate(innermost))


def score_texts(model: LanguageModel, texts: Sequence[bytes], precision: str = "float32") -> list[Score]:
    """The cost of each text's own units, in windows of the model's context. A batch can span several texts."""
    windows = [list(pieces(text, model.network.context)) if text else [] for text in texts]
    found: list[Score] = []
    if any(windows):
        _tally(model, chain.from_iterable(windows), precision, found.append)
    by_window, scores = iter(found), []
    for text, own in zip(texts, windows, strict=True):
        parts = [Score(np.zeros(0), np.zeros(0, dtype=np.int64)), *islice(by_window, len(own))]
        sizes = np.concatenate([np.diff(part.ends, prepend=0) for part in parts])
        scores.append(Score(np.concatenate([part.bits for part in parts]), sizes.cumsum(), text))
    return scores
