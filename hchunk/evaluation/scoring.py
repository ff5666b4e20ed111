"""Scores text in bits per byte: the summed loss in bits, over the text's own length in bytes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hchunk.data.corpus.windows import pieces
from hchunk.errors import HchunkError
from hchunk.kernels.attention import without_cudnn
from hchunk.model.devices import explaining_failures
from hchunk.model.fused import FusedNetwork
from hchunk.model.language_model import LanguageModel
from hchunk.report.display import as_html, view
from hchunk.support.workers import batched
from hchunk.tokenizers import Bytes, Codec, Ids

if TYPE_CHECKING:
    import pandas

Floats = NDArray[np.float64]
AnyScorer = TypeVar("AnyScorer", bound="Scorer")

# PyTorch gets through this many bytes sooner than a compiler builds the kernels.
SMALL_JOB = 2**18


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """What `Model.score` returns.

    `bits[i]` is the cost of `text[ends[i - 1] : ends[i]]`, which is a byte, a character or a token. The first of these
    starts at 0.
    """

    bits: Floats
    ends: Ids
    text: bytes = b""

    @property
    def bits_per_byte(self) -> float:
        """The total bits over the text's length in bytes, or NaN for an empty text."""
        return float(self.bits.sum() / self.ends[-1]) if len(self.ends) else math.nan

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a data frame with a row for each byte or token: its `start`, `end`, `text` and `bits`."""
        return span_frame(self.text, np.stack([np.append(0, self.ends)[:-1], self.ends], axis=1)).assign(bits=self.bits)

    def __repr__(self) -> str:
        size = int(self.ends[-1]) if len(self.ends) else 0
        tokens = f" in {len(self.ends):,} tokens" * (len(self.ends) < size)
        return f"<Score: {self.bits_per_byte:.4f} bits per byte, over {size:,} bytes{tokens}>"

    def _repr_html_(self) -> str | None:
        return as_html(view(self))


def span_frame(text: bytes, spans: Ids) -> "pandas.DataFrame":
    r"""Return a row for each span, with its `start`, `end` and `text`. A byte of a cut character is written as \xNN."""
    import pandas

    parts = [text[start:end].decode(errors="backslashreplace") for start, end in spans.tolist()]
    return pandas.DataFrame({"start": spans[:, 0], "end": spans[:, 1], "text": parts})


@dataclass(frozen=True)
class Tally:
    """A model's loss on a list of windows, and how many positions it read them in."""

    bits: Floats  # of each window
    bytes: int
    positions: list[int]  # the total at each level, outermost first
    units: Ids  # the number of innermost positions in each window
    levels: Sequence[Ids] = ()  # each window's length at each level; the cache does not keep them

    @property
    def bits_per_byte(self) -> float:
        return float(self.bits.sum() / self.bytes)

    @property
    def bytes_per_unit(self) -> float:
        return self.bytes / self.positions[-1]


class Scorer(Protocol):
    """What scoring needs of a model. `LanguageModel` and the wrapper of transformers' models both provide it."""

    @property
    def tokenizer(self) -> Codec: ...

    @property
    def device(self) -> torch.device: ...

    def costs(self, batch: list[Ids]) -> tuple[Tensor, list[Ids]]:
        """Return each id's loss in nats, and the sequences' lengths at each level."""


@dataclass(frozen=True)
class OpenEnded:
    """Charges a token model for the event that a byte model pays for: that the text starts with a window's bytes.

    A window's own tokens also say that a token ends where the window does. That costs a 3-mer model 24 bits on a read
    of 151 bases, since it has hardly ever seen a token of one base. So a window's probability is summed over the ways
    to cover its end: the window's own tokens up to some edge, and then any token that begins with the remaining bytes.
    """

    model: LanguageModel

    @property
    def tokenizer(self) -> Codec:
        return self.model.tokenizer

    @property
    def device(self) -> torch.device:
        return self.model.device

    def costs(self, batch: list[Ids]) -> tuple[Tensor, list[Ids]]:
        """Return each token's loss in nats, and the sequences' lengths at each level.

        The sum lowers a window's loss. Its last tokens share that gain in proportion to their losses, so none falls
        below zero.
        """
        predicted = self.model.predict(batch)
        nats = predicted.nats.cpu().numpy().astype(np.float64)
        ends = np.cumsum([len(ids) for ids in batch]).tolist()
        ways = [dict(_ways_to_end(self.tokenizer, ids, end)) for ids, end in zip(batch, ends, strict=True)]
        last_tokens = {row: tokens for own in ways for row, tokens in own.items()}
        counts = np.array(list(map(len, last_tokens.values())))
        log_p = np.logaddexp.reduceat(-predicted.nats_of(last_tokens), counts.cumsum() - counts)
        covered = dict(zip(last_tokens, log_p, strict=True))
        for own, end in zip(ways, ends, strict=True):
            first = min(own)
            total = -np.logaddexp.reduce([covered[row] - nats[first:row].sum() for row in own])
            nats[first:end] *= max(total, 0) / (nats[first:end].sum() or 1)
        return torch.from_numpy(nats), predicted.levels


def _ways_to_end(tokenizer: Codec, ids: Ids, end: int) -> Iterator[tuple[int, Ids]]:
    """Yield each row from which one token can cover the rest of a window, with all such tokens.

    The window's tokens are `ids`, and its rows in the batch stop before `end`.
    """
    rest = b""
    for back, token in enumerate(ids[::-1], 1):
        if len(rest := tokenizer.pieces[token] + rest) > tokenizer.longest:
            return
        if len(tokens := tokenizer.covering(rest)):
            yield end - back, tokens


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


def with_kernels(model: AnyScorer, precision: str, *, build: bool = True) -> AnyScorer:
    """Return a model for one job, which runs on the CPU's kernels if they can stand in for its network.

    With `build=False`, it takes them only if they are built already.
    """
    if not isinstance(model, LanguageModel):
        return model
    with inference(model, precision):
        return replace(model, fused=FusedNetwork.for_inference(model.network, build=build))


def batch_bytes(model: Scorer) -> int:
    return 8192 if model.device.type == "cpu" else 65_536


def encoded_batches(model: Scorer, windows: Iterable[bytes]) -> Iterator[list[Ids]]:
    return map(model.tokenizer.encode, batched(windows, batch_bytes(model)))


def as_arm(model: Scorer) -> Scorer:
    """Wrap our models of tokens or characters in `OpenEnded`. A pretrained one is scored as its library scores it."""
    return OpenEnded(model) if isinstance(model, LanguageModel) and not isinstance(model.tokenizer, Bytes) else model


def score_batch(model: Scorer, batch: list[Ids], precision: str) -> tuple[Floats, list[Ids]]:
    """Return each unit's bits, and the sequences' lengths at each level."""
    with inference(model, precision):
        nats, levels = model.costs(batch)
    if not np.isfinite(bits := nats.cpu().double().numpy() / math.log(2)).all():
        raise HchunkError("The model gives scores that are not finite: its weights are damaged, or training diverged.")
    return bits, levels


def tally(
    model: Scorer, windows: Iterable[bytes], precision: str = "float32", watch: Callable[[Score], None] | None = None
) -> Tally:
    """Score `windows` for a comparison, each from a start symbol. `watch` is called with each window's score."""
    return _tally(as_arm(with_kernels(model, precision)), windows, precision, watch)


def _tally(model: Scorer, windows: Iterable[bytes], precision: str, watch: Callable[[Score], None] | None) -> Tally:
    bits, scored, lengths = [], 0, []
    for batch in encoded_batches(model, windows):
        units, levels = score_batch(model, batch, precision)
        bits.append(np.add.reduceat(units, levels[0].cumsum() - levels[0]))
        for ids, losses in zip(batch, np.split(units, levels[0].cumsum()[:-1]), strict=True):
            firsts, ends = model.tokenizer.units(ids)
            scored += int(ends[-1])
            if watch:
                watch(Score(np.add.reduceat(losses, firsts), ends))
        lengths.append(levels)
    joined = np.hstack(lengths)
    return Tally(np.concatenate(bits), scored, joined.sum(1).tolist(), joined[-1], list(joined))


def score_texts(model: LanguageModel, texts: Sequence[bytes], precision: str = "float32") -> list[Score]:
    """Score each text's own bytes or tokens, without `OpenEnded`, in windows of the model's context."""
    windows = [list(pieces(text, model.network.context)) if text else [] for text in texts]
    found: list[Score] = []
    if any(windows):
        model = with_kernels(model, precision, build=sum(map(len, texts)) > SMALL_JOB)
        _tally(model, chain.from_iterable(windows), precision, found.append)
    by_window, scores = iter(found), []
    for text, own in zip(texts, windows, strict=True):
        parts = [Score(np.zeros(0), np.zeros(0, dtype=np.int64)), *islice(by_window, len(own))]
        sizes = np.concatenate([np.diff(part.ends, prepend=0) for part in parts])
        scores.append(Score(np.concatenate([part.bits for part in parts]), sizes.cumsum(), text))
    return scores
