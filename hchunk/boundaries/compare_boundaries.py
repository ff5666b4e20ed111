"""Compare a model's boundaries with references, and count its chunks by length and by text.

A reference is what `--against` names: words, characters, a tokenizer, another model, or a gold file.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Unpack

import numpy as np

from hchunk.boundaries.agreement import Agreement, Reference, agreement, tokens_of
from hchunk.boundaries.segmentation import Segmented, segment, segment_texts, stage_count
from hchunk.config import Reading
from hchunk.data.arguments import Data, ReadingOptions, as_sources, given_keys, reading_of
from hchunk.data.corpus.documents import read_sources
from hchunk.data.corpus.windows import character_starts
from hchunk.data.formats.base import DocumentPart, to_bytes
from hchunk.errors import HchunkError
from hchunk.integrations import hub
from hchunk.loading import Model
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import ModelFolder
from hchunk.report.display import view
from hchunk.report.models import boundary_comparison_view
from hchunk.support.arguments import OneOrMore, checked_shift, listed, public
from hchunk.support.hub import Repository
from hchunk.support.readable import Contexts, Quoting
from hchunk.support.results import Result, Versioned
from hchunk.support.text import decoded, token_text
from hchunk.support.warnings import collecting, warn
from hchunk.tokenizers.sources import local_model, names_file, open_tokenizer

SEGMENTS = "segments"
_WORD = re.compile(r"\S+")
_CHOICES = (
    "--against takes words, characters, bpe, a tokenizer, a model folder, "
    f'or a JSON Lines or Parquet file whose records have a text and its "{SEGMENTS}".'
)


def open_reference(name: str, model: LanguageModel, precision: str, reading: Reading, shift: int | None) -> Reference:
    """Return the reference that `name` stands for. "bpe" is the tokenizer in the folder of `model`.

    Unless `shift` is 0, tokens and another model's chunks are in whole characters, as the model's own are.
    """
    if builtin := {"words": _words, "characters": _characters}.get(name):
        return builtin
    if name == "bpe":
        return tokens_of(model.bpe, model, shift)
    if folder := _model_folder(name):
        other = ModelFolder(folder).load(model.device)
        if other.arm.tokenizer:
            return tokens_of(other.bpe, model, shift)
        return lambda ours: next(segment_texts(other, [ours.document.text], precision, None if shift else shift))
    path = Path(name).expanduser()
    if path.is_file() and not names_file(name):
        return Gold(str(path), reading)
    try:
        tokenizer = open_tokenizer(name)
    except HchunkError as error:
        raise HchunkError(f"{error} {_CHOICES}") from error
    tokenizer.name = f"{name}: its tokens cannot be placed in the text. It"
    return tokens_of(tokenizer, model, shift)


def _words(ours: Segmented) -> Segmented:
    first_characters = [word.start() for word in _WORD.finditer(decoded(ours.document.text))]
    return ours.with_starts(ours.characters[first_characters].tolist())


def _characters(ours: Segmented) -> Segmented:
    return ours.with_starts(ours.characters.tolist())


def _model_folder(name: str) -> Path | None:
    """Return the folder if `name` is an hchunk model. Any other repository on the Hub stands for its tokenizer."""
    if not (repository := Repository.named(name)) or "/" not in repository.name:
        return local_model(name)
    is_ours = bool(repository.folder) and not names_file(repository.folder)  # It names one of a run's models.
    with suppress(HchunkError):
        is_ours = is_ours or bool(local_model(str(repository.fetch(["config.json"]))))
    return hub.model_folder(name) if is_ours else None


class Gold:
    """A file of gold segmentations, held in memory. A document's segmentation is looked up by its text."""

    def __init__(self, path: str, reading: Reading) -> None:
        self.path, self.may_be_cut, by_text = path, bool(reading.max_bytes), defaultdict(list)
        # Every format can read one more field beside the text, as the record's group.
        how = Reading(field=reading.field, encoding=reading.encoding, group=SEGMENTS)
        with collecting():  # Warnings about that group would mean nothing to the user.
            for number, record in enumerate(read_sources([path], how), 1):
                by_text[record.text].append(list(_gold_starts(record, f"{path}, record {number}")))
        # Records with the same text take turns.
        self.starts = {text: cycle(segmentations) for text, segmentations in by_text.items()}

    def __call__(self, ours: Segmented) -> Segmented:
        whole = text = ours.document.text
        if self.may_be_cut and text not in self.starts:  # `max_bytes` cuts a source's last document short.
            whole = next((known for known in self.starts if known.startswith(text)), text)
        if whole not in self.starts:
            raise HchunkError(
                f'{self.path}: has no record with the text of "{ours.document.id}". '
                "Leave out PATH, to score the file's own texts."
            )
        return ours.with_starts([at for at in next(self.starts[whole]) if at < len(text)])


def _gold_starts(record: DocumentPart, place: str) -> Iterator[int]:
    """Yield the byte offset of each of a record's segments. They may leave out the whitespace between them."""
    try:
        segments = json.loads(record.group or "")
    except (ValueError, RecursionError):
        segments = None
    if not (isinstance(segments, list) and all(isinstance(piece, str) for piece in segments)):
        raise HchunkError(f'{place}: has no "{SEGMENTS}" that are a list of strings. {_CHOICES}')
    text, offsets, at = decoded(record.text), character_starts(record.text), 0
    for piece in (decoded(to_bytes(piece)) for piece in segments if piece):
        while not text.startswith(piece, at) and text[at : at + 1].isspace():
            at += 1
        if not text.startswith(piece, at):
            raise HchunkError(f'{place}: the segment "{piece[:40]}" is not next in the text, "{text[at : at + 40]}".')
        yield int(offsets[at])
        at += len(piece)
    if text[at:].strip():
        raise HchunkError(f'{place}: the segments end before the text does, at "{text[at : at + 40]}".')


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
