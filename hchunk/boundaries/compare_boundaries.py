"""Compare a model's boundaries with references, and count its chunks by length and by text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np

from hchunk.boundaries.agreement import Agreement, agreement
from hchunk.boundaries.references import Gold, open_reference
from hchunk.boundaries.segmentation import Segmented, segment, stage_count
from hchunk.config import Reading
from hchunk.data.arguments import ReadingOptions, given_keys, reading_of
from hchunk.data.corpus.documents import read_sources
from hchunk.data.sources.in_memory import Data, as_sources
from hchunk.errors import HchunkError
from hchunk.loading import Model
from hchunk.model.language_model import LanguageModel
from hchunk.report.display import view
from hchunk.report.models import boundary_comparison_view
from hchunk.support.arguments import OneOrMore, checked_shift, listed, public
from hchunk.support.readable import Contexts, Quoting
from hchunk.support.results import Result, Versioned
from hchunk.support.text import token_text
from hchunk.support.warnings import collecting, warn

SECTION_BYTES = 2**20
COMMONEST = 100
MAX_DISTINCT = 2**20


class CommonChunk(Result):
    text: str
    count: int


class ChunkStatistics(Quoting):
    """The chunks of one stage. Lengths are in bytes."""

    chunks: int
    mean: float
    median: int
    percentile_99: int
    longest: int
    inside_characters: float  # the share of the chunks that start inside a character
    lengths: list[list[int]]  # pairs of a length and its count
    commonest: list[CommonChunk]

    _quoted = ("commonest",)


class BoundaryComparison(Versioned):
    """What `hchunk.compare_boundaries` returns."""

    documents: int
    bytes: int
    windows: int  # the number of forced starts, which is one for each document
    shift: int | None  # as it was given
    agreement: list[Agreement]
    stages: list[ChunkStatistics]
    warnings: list[str]


view.register(BoundaryComparison, boundary_comparison_view)


@dataclass
class _ChunkCounts:
    """The counts behind a `ChunkStatistics`, summed over texts."""

    stage: int
    lengths: Counter[int] = field(default_factory=Counter)
    texts: Counter[bytes] = field(default_factory=Counter)
    contexts: Contexts = field(default_factory=Contexts)
    inside_characters: int = 0
    max_error: int = 0  # the most by which a count in `texts` can be too low

    def add(self, segmented: Segmented) -> None:
        chunks, starts = segmented.chunks(self.stage), segmented.starts[self.stage]
        self.lengths.update(map(len, chunks))
        self.texts.update(chunks)
        self.contexts.add(segmented.document.text, starts)
        self.inside_characters += len(starts) - int(np.isin(starts, segmented.characters, assume_unique=True).sum())
        if len(self.texts) > MAX_DISTINCT:  # Forgetting the rarer half bounds the memory.
            commoner = self.texts.most_common(MAX_DISTINCT // 2)
            self.texts = Counter(dict(commoner))
            self.max_error += commoner[-1][1]

    def result(self) -> ChunkStatistics:
        lengths, counts = np.array(sorted(self.lengths.items())).T
        total = int(counts.sum())
        median, percentile_99 = lengths[counts.cumsum().searchsorted([total / 2, total * 0.99])].tolist()
        commonest = dict(self.texts.most_common(COMMONEST))
        return ChunkStatistics(
            chunks=total,
            mean=float(lengths @ counts / total),
            median=median,
            percentile_99=percentile_99,
            longest=int(lengths[-1]),
            inside_characters=self.inside_characters / total,
            lengths=np.stack([lengths, counts], axis=1).tolist(),
            commonest=[CommonChunk(text=token_text(text), count=n) for text, n in commonest.items()],
        ).quoting(commonest, self.contexts)


@public
def compare_boundaries(
    model: Model,
    data: Data = (),
    *,
    against: OneOrMore = (),
    shift: int | None = None,
    **reading: Unpack[ReadingOptions],
) -> BoundaryComparison:
    """Score a model's boundaries against others, and count its chunks.

    Args:
        model: A model from `hchunk.load`.
        data: The text, as for `export_boundaries`. The default is the text of the first gold file in `against`.
        against: Each is "words", "characters", "bpe", a tokenizer, a model, or a file of gold segmentations.
        shift: As for `export_boundaries`.
        **reading: How to read the text, as for `export_boundaries`.

    Returns:
        A `BoundaryComparison`. As a dict, it is what `hchunk boundaries --against ... --json` prints.

    Raises:
        HchunkError: The text or a reference cannot be read, or a gold segmentation does not fit its text.
    """
    how = reading_of(given_keys(reading))
    sources = as_sources(data, how, "data")
    with collecting() as warnings:
        result = _compare(model._inner, model._precision, sources, how, listed(against), checked_shift(shift))
    return result.replace(warnings=warnings)


def _compare(
    model: LanguageModel, precision: str, sources: list[str], reading: Reading, against: list[str], shift: int | None
) -> BoundaryComparison:
    """Score the boundaries against each reference and count the chunks, in one pass over the text."""
    references = {name: open_reference(name, model, precision, reading, shift) for name in dict.fromkeys(against)}
    golds = [reference for reference in references.values() if isinstance(reference, Gold)]
    if not sources and not golds:
        raise HchunkError("Name at least one file or folder of text. Only a file of gold segmentations brings its own.")
    result = BoundaryComparison(documents=0, bytes=0, windows=0, shift=shift, agreement=[], stages=[], warnings=[])
    parts = read_sources(sources or [golds[0].path], reading)
    # A gold segmentation is looked up by its whole text, which must therefore fit in one section.
    section_bytes = max([SECTION_BYTES, *(len(text) for gold in golds for text in gold.starts)])
    stages = [_ChunkCounts(stage) for stage in range(stage_count(model))]

    def counted() -> Iterator[Segmented]:
        for section in segment(model, parts, precision, shift, section_bytes):
            result.documents += not section.document.offset
            result.bytes += len(section.document.text)
            for stage in stages:
                stage.add(section)
            yield section

    result.agreement = agreement(counted(), references)
    result.windows = result.documents
    result.stages = [stage.result() for stage in stages]
    if error := max(stage.max_error for stage in stages):
        warn(f"The text has so many different chunks that a chunk's count can be up to {error:,} too low.")
    return result
