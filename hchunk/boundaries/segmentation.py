"""Find where a model's chunks or tokens start, as byte offsets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise, tee

import numpy as np

from hchunk.data.characters import character_starts
from hchunk.data.documents import Document
from hchunk.data.windows import cut, pieces
from hchunk.evaluation.scoring import Floats, encoded_batches, inference
from hchunk.model.folder import LanguageModel
from hchunk.model.sequences import pack
from hchunk.tokenizers import Ids, Tokenizer

# For one window and one stage: the starts, and the router's probability at each candidate.
Routed = tuple[Ids, Floats]


@dataclass(frozen=True)
class Segmented:
    """A document with the byte offsets where its chunks start."""

    document: Document
    windows: list[int]  # where each window starts, which is a forced start at every stage
    starts: list[list[int]]  # one list a stage, outermost first
    probabilities: list[list[float]]  # outermost: one a byte; further in: one for each start of the stage before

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
        """The same document and windows, with one stage of other starts."""
        return replace(self, starts=[starts], probabilities=[])

    def shifted(self, shift: int) -> "Segmented":
        """Every start but the forced ones, `shift` bytes later. One that leaves its window is dropped."""
        if not shift:
            return self
        edges = np.array([*self.windows, len(self.document.text)])

        def moved(starts: list[int]) -> list[int]:
            old = np.setdiff1d(np.array(starts, np.int64), edges)
            stays = edges.searchsorted(old, "right") == edges.searchsorted(old + shift, "right")
            return sorted({*self.windows, *(old + shift)[stays].tolist()})

        return replace(self, starts=list(map(moved, self.starts)), probabilities=[])

    def tokenized(self, tokenizer: Tokenizer) -> "Segmented":
        """The same document and windows, cut by a tokenizer."""
        text = self.document.text
        windows = [text[start:end] for start, end in pairwise([*self.windows, None])]
        starts = [tokenizer.starts(ids) + at for at, ids in zip(self.windows, tokenizer.encode(windows), strict=True)]
        return self.with_starts(np.concatenate(starts).tolist())


def stage_count(model: LanguageModel) -> int:
    """How many lists of starts the model gives. A model without a chunker gives one, of its tokens or bytes."""
    return max(1, model.arm.layout.stages)


def segment(model: LanguageModel, documents: Iterable[Document], precision: str = "float32") -> Iterator[Segmented]:
    """Yield each document's boundaries. A batch of windows can span several documents."""
    context = model.network.context
    documents, ahead = tee(documents)
    batches = encoded_batches(model, (window for document in ahead for window in pieces(document.text, context)))
    routed = (window for batch in batches for window in _route(model, batch, precision))
    for document in documents:
        windows = cut(document.text, context)[:-1]
        stages = range(stage_count(model))
        result = Segmented(document, windows, [[] for _ in stages], [[] for _ in stages])
        for at, window in zip(windows, islice(routed, len(windows)), strict=True):
            for stage, (starts, p) in enumerate(window):
                result.starts[stage].extend((at + starts).tolist())
                result.probabilities[stage].extend(p.tolist())
        yield result


def segment_texts(model: LanguageModel, texts: Iterable[bytes], precision: str = "float32") -> Iterator[Segmented]:
    return segment(model, (Document("", text) for text in texts), precision)


def _route(model: LanguageModel, batch: list[Ids], precision: str) -> list[list[Routed]]:
    """Return the starts and the probabilities for each window and each stage."""
    if not model.arm.layout.stages:
        return [[(model.tokenizer.starts(ids), np.zeros(0))] for ids in batch]
    with inference(model, precision):
        stages = model.network.route(pack(batch, read_last=True).to(model.device))
    # The byte that each position reads. The start symbol's forced start, at -1, stands in for the first byte's.
    offsets = stages[0].outer.position.cpu().numpy() - 1
    windows: list[list[Routed]] = [[] for _ in batch]
    for chunks in stages:
        edges = chunks.outer.lengths.cumsum()[:-1]
        probabilities = np.split(chunks.p.cpu().double().numpy(), edges)
        for window, at, p in zip(windows, np.split(offsets, edges), probabilities, strict=True):
            window.append((at[(at != 0) & (p > 0.5)].clip(min=0), p[at != 0]))
        offsets = offsets[chunks.starts.cpu().numpy()]
    return windows
