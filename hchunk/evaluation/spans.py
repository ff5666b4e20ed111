"""Divides the losses of models that read different units among the same parts of a text.

A token's loss cannot be divided among its bytes. So the text is cut into *spans* wherever all the compared models end a
unit, and each span goes to one part. Every model pays for the same event in a span: that the text goes on with these
bytes. The spans' losses add up to the window's.
"""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from hchunk.data.corpus.windows import Windows
from hchunk.evaluation.results import PartLoss
from hchunk.evaluation.scoring import Floats, Score, Scorer, Tally, encoded_batches, inference, tally, with_kernels
from hchunk.tokenizers import Bytes, Ids


class Split(NamedTuple):
    """One way to sort bytes into parts."""

    names: list[str]
    label: Callable[[bytes], Ids]  # from a window, each byte's index in `names`


class Partition:
    """One model's loss so far in each part of a split."""

    def __init__(self, names: list[str], windows: int) -> None:
        self.names, self.bits, self.bytes = names, np.zeros((windows, len(names))), np.zeros(len(names))

    def add(self, number: int, labels: Ids, score: Score) -> None:
        """Add one window's loss. Each span of `score` goes, whole, to the lowest of its bytes' `labels`."""
        starts = np.append(0, score.ends[:-1])
        parts = np.minimum.reduceat(labels, starts)
        self.bits[number] = np.bincount(parts, score.bits, len(self.names))
        self.bytes += np.bincount(parts, score.ends - starts, len(self.names))

    def losses(self) -> dict[str, PartLoss]:
        total = int(self.bytes.sum())
        return {
            name: PartLoss(
                bytes=size, bits=bits, bits_per_byte=bits / size if size else None, contribution=bits / total
            )
            for name, bits, size in zip(self.names, self.bits.sum(0).tolist(), map(int, self.bytes), strict=True)
        }


class TokenModel(Scorer, Protocol):
    def log_probabilities(self, batch: list[Ids]) -> Iterable[Tensor]:
        """Return the whole prediction at each position of each window, [T, vocabulary]."""


def prefix_bits(model: TokenModel, windows: Iterable[bytes], precision: str) -> Iterator[Floats]:
    """Yield, for each window and each of its units, the cost of the event that the text starts with the bytes so far.

    The token " a" also says that " an" and " about" do not follow, which a byte model pays for only at the next byte.
    Left in, that would move bits between neighbouring spans. So each edge gets the sum that `OpenEnded` takes at a
    window's end: over the own tokens up to some edge, and then any token that begins with the remaining bytes.
    """
    tokenizer, model = model.tokenizer, with_kernels(model, precision)

    @lru_cache(2**16)
    def covering(start: bytes, known: int) -> Ids:
        tokens = tokenizer.covering(start)
        return tokens if known >= tokenizer.vocab_size else tokens[tokens < known]  # A pretrained model can lack some.

    def costs(ids: Ids, log_p: Tensor) -> Floats:
        pieces, ways, covers = [tokenizer.pieces[token] for token in ids.tolist()], [], []
        known = log_p.shape[1]
        for row in range(len(ids)):
            rest = b""
            for last in range(row, len(ids)):
                if not len(tokens := covering(rest := rest + pieces[last], known)):
                    break
                ways.append((row, last, len(tokens)))
                covers.append(tokens)
        rows, lasts, counts = np.array(ways).T
        at = np.append(np.arange(len(ids)), rows.repeat(counts)), np.concatenate([ids, *covers])
        own, others = np.split(log_p[tuple(map(torch.from_numpy, at))].cpu().double().numpy(), [len(ids)])
        covered = np.logaddexp.reduceat(others, counts.cumsum() - counts)
        total = np.full(len(ids), -np.inf)
        np.logaddexp.at(total, lasts, (own.cumsum() - own)[rows] + covered)
        total = np.maximum(total, own.cumsum())  # `covering` leaves out special tokens.
        return -total[np.append(tokenizer.units(ids)[0][1:], len(ids)) - 1] / math.log(2)

    for batch in encoded_batches(model, windows):
        with inference(model, precision):
            found = list(map(costs, batch, model.log_probabilities(batch)))
        yield from found


class RunningLoss(NamedTuple):
    """One model's loss, kept until all models are scored. It takes eight times the text's size, so it lies on disk."""

    bits: Floats  # at each byte that ends a unit, the bits since the window's start; elsewhere NaN
    edges: frozenset[bytes]  # a hash of where its units end, or nothing if they are bytes


def tally_running(
    model: Scorer, windows: Windows, texts: Iterable[bytes], precision: str, watch: Callable[[Score], None]
) -> tuple[Tally, RunningLoss]:
    """Run `tally` on `texts`, which iterates over `windows`, and keep the running loss."""
    reads_bytes, edges = isinstance(model.tokenizer, Bytes), hashlib.sha256()
    prefixes = prefix_bits(cast(TokenModel, model), windows, precision)

    def keep(score: Score) -> None:
        bits = np.full(score.ends[-1], np.nan)
        bits[score.ends - 1] = score.bits.cumsum() if reads_bytes else next(prefixes)
        bits[-1] = score.bits.sum()
        file.write(bits.tobytes())
        edges.update(score.ends.tobytes())
        watch(score)

    with tempfile.TemporaryFile() as file:
        found = tally(model, texts, precision, keep)
        file.flush()
        bits = np.asarray(np.memmap(file, np.float64, "r"))
    return found, RunningLoss(bits, frozenset([] if reads_bytes else [edges.digest()]))


class SharedSpans:
    """Each model's loss in each part of each split, over the spans that some set of models all end on."""

    def __init__(
        self,
        windows: Windows,
        splits: Mapping[str, Split],
        losses: Mapping[str, RunningLoss],
        sets: Iterable[list[str]],
    ) -> None:
        """Divide the losses for each of these `sets` of models. Sets that have the same tokens share the work."""
        self._losses, self._found = losses, dict[frozenset[bytes], dict[str, dict[str, Partition]]]()
        for models in sets:
            found = self._found.setdefault(self._edges(models), {})
            for model in set(models) - found.keys():
                found[model] = {by: Partition(split.names, len(windows)) for by, split in splits.items()}
        for number, (window, end) in enumerate(zip(windows, windows.sizes.cumsum(), strict=True)):
            labels = {by: split.label(window) for by, split in splits.items()}
            for found in self._found.values():
                running = np.stack([losses[model].bits[end - len(window) : end] for model in found])
                lasts = np.flatnonzero(np.isfinite(running).all(0))
                for partitions, bits in zip(found.values(), np.diff(running[:, lasts], prepend=0), strict=True):
                    for by, partition in partitions.items():
                        partition.add(number, labels[by], Score(bits, lasts + 1))

    def _edges(self, models: list[str]) -> frozenset[bytes]:
        return frozenset[bytes]().union(*(self._losses[model].edges for model in models))

    def of(self, models: list[str]) -> dict[str, dict[str, Partition]]:
        """Return the partitions of one of the `sets`, by model and split. Other models may come with them."""
        return self._found[self._edges(models)]
