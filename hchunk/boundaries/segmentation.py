"""Find where a model's chunks or tokens start, as byte offsets."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise, tee

import numpy as np

from hchunk.boundaries.stitching import Stretch, Window, read_sections
from hchunk.data.corpus.documents import Document
from hchunk.data.corpus.windows import character_starts
from hchunk.data.formats.base import DocumentPart
from hchunk.evaluation.scoring import SMALL_JOB, Floats, inference, with_kernels
from hchunk.model.language_model import LanguageModel
from hchunk.tokenizers import Codec, Ids

# Given some windows and their ids, it returns one more row of values for each window: see `stitching.Reader`.
Extra = Callable[[list[Window], list[Ids]], Iterable[Floats]]


@dataclass(frozen=True)
class Segmented:
    """A document, or a section of one, with the byte offsets where its chunks start. The first is always 0."""

    document: Document
    starts: list[list[int]]  # one list a stage, outermost first
    probabilities: list[Floats]  # outermost: one a byte; further in: one for each start of the stage before

    @classmethod
    def of(cls, model: LanguageModel, document: Document, values: Floats) -> "Segmented":
        """Find the starts in `values`, [stages, bytes], which holds the probability of a start at each byte."""
        starts = [np.flatnonzero(row > 0.5) for row in values[: stage_count(model)]]
        inner = (row[outer] for row, outer in zip(values[1:], starts[:-1], strict=False))
        return cls(document, [own.tolist() for own in starts], [values[0], *inner] if model.arm.chunker else [])

    @cached_property
    def characters(self) -> Ids:
        """The byte offset where each character starts."""
        return character_starts(self.document.text)

    def in_characters(self, starts: list[int]) -> Ids:
        """Convert byte offsets to distinct character offsets. A start inside a character moves to its front."""
        return np.unique(self.characters.searchsorted(starts, "right") - 1)

    def chunks(self, stage: int) -> list[bytes]:
        return [self.document.text[start:end] for start, end in pairwise([*self.starts[stage], None])]

    def with_starts(self, starts: list[int]) -> "Segmented":
        """The same document, with one stage of other starts."""
        return replace(self, starts=[starts], probabilities=[])

    def tokenized(self, codec: Codec, *, whole_characters: bool = False) -> "Segmented":
        """The same document, cut by a codec."""
        starts = codec.starts(*codec.encode([self.document.text])).tolist()
        return self.with_starts(self.characters[self.in_characters(starts)].tolist() if whole_characters else starts)

    def spaces_last(self) -> "Segmented":
        """Move each token's leading space to the token before. Tokens start with a space, and chunks end in one."""
        text = self.document.text
        moved = {at + (0 < at < len(text) - 1 and text[at] == 32 != text[at + 1]) for at in self.starts[-1]}
        return self.with_starts(sorted(moved))


def stage_count(model: LanguageModel) -> int:
    """How many lists of starts the model gives. A model without a chunker gives one, of its tokens or bytes."""
    return max(1, model.arm.layout.stages)


def segment(
    model: LanguageModel, parts: Iterable[DocumentPart], precision: str, shift: int | None, size: float = math.inf
) -> Iterator[Segmented]:
    """Yield the boundaries of each document that has text, in sections of about `size` bytes.

    `shift` is as for `stitching.shifted`: None gives the text that each step predicts, and 0 the router's positions.
    """
    return (Segmented.of(model, found.document, found.shifted) for found in route(model, parts, precision, shift, size))


def segment_texts(
    model: LanguageModel, texts: Iterable[bytes], precision: str = "float32", shift: int | None = None
) -> Iterator[Segmented]:
    """Yield each text's boundaries, whole."""
    texts, ahead = tee(texts)
    found = segment(model, (DocumentPart("", text, None) for text in ahead), precision, shift)
    for text in texts:
        yield next(found) if text else Segmented.of(model, Document("", b""), np.zeros((stage_count(model), 0)))


def route(
    model: LanguageModel,
    parts: Iterable[DocumentPart],
    precision: str,
    shift: int | None,
    size: float,
    extra: Extra | None = None,
) -> Iterator[Stretch]:
    """Like `segment`, but yield arrays of probabilities. `extra` adds a last row, with a value for each byte."""
    if model.arm.layout.stages:
        parts, is_large = _looked_ahead(iter(parts))
        model = with_kernels(model, precision, build=is_large)

    def read(windows: list[Window]) -> list[Floats]:
        batch = model.tokenizer.encode([window.text for window in windows])
        if model.arm.layout.stages:
            found = _router_probabilities(model, batch, precision)
        else:
            found = [np.zeros((1, 1 + len(window.text))) for window in windows]
            for values, ids in zip(found, batch, strict=True):
                values[0, 0] = values[0, 1 + model.tokenizer.starts(ids)] = 1
        return list(map(np.vstack, zip(found, extra(windows, batch), strict=True))) if extra else found

    return read_sections(model, parts, read, shift, size)


def _looked_ahead(parts: Iterator[DocumentPart]) -> tuple[Iterator[DocumentPart], bool]:
    """Return the same parts, and whether they are more than a small job."""
    first, size = [], 0
    while size <= SMALL_JOB and (part := next(parts, None)) is not None:
        first.append(part)
        size += len(part.text) + 64  # However short its text, a document takes some time.
    return chain(first, parts), size > SMALL_JOB


def _router_probabilities(model: LanguageModel, batch: list[Ids], precision: str) -> list[Floats]:
    """Return each window's probabilities of a start, [stages, 1 + bytes], with 0 at bytes that a stage never sees.

    A character's probability lies at its last byte, which the router has read when it decides.
    """
    with inference(model, precision):
        stages = model.start_probabilities(batch)
    sizes = [np.append(1, model.tokenizer.sizes[ids]) for ids in batch]  # The start symbol has one column.
    edges, seen = np.cumsum([own.sum() for own in sizes]), np.concatenate(sizes).cumsum() - 1
    values = np.zeros((len(stages), edges[-1]))
    for row, p in zip(values, stages, strict=True):
        row[seen] = own = p.cpu().double().numpy()
        seen = seen[own > 0.5]
    return np.split(values, edges[:-1], axis=1)
