"""A run's training, validation and test text."""

import hashlib
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

from hchunk.config import DataConfig
from hchunk.data.documents import Document, read_documents
from hchunk.data.windows import Windows, pieces
from hchunk.errors import HchunkError

HOLDOUT_SHARE = 0.05
HOLDOUT_BLOCKS = 20
# An interval over fewer documents than this is too rough, so blocks take their place.
FEW_DOCUMENTS = 10


@dataclass(frozen=True)
class Corpus:
    train: Windows
    validation: Windows
    test: Windows | None
    warnings: list[str]

    @property
    def held_out(self) -> Windows:
        """What the verdict rests on."""
        return self.test or self.validation

    @property
    def splits(self) -> dict[str, Windows]:
        return {"train": self.train, "validation": self.validation} | ({"test": self.test} if self.test else {})

    @property
    def hash(self) -> str:
        return hashlib.sha256("".join(split.hash for split in self.splits.values()).encode()).hexdigest()

    def sizes(self) -> dict[str, dict[str, int]]:
        return {
            name: {"documents": len(each.documents), "bytes": each.total_bytes} for name, each in self.splits.items()
        }


def read_corpus(data: DataConfig, context: int, leave_out: Path | None = None) -> Corpus:
    warnings: list[str] = []
    train, validation, test = (
        list(read_documents(sources or [], data, warnings, leave_out))
        for sources in (data.train, data.validation, data.test)
    )
    trained = {document.text for document in train}
    for name, documents in (("validation", validation), ("test", test)):
        if leaked := sum(document.text in trained for document in documents):
            warnings.append(
                f"{leaked:,} of {len(documents):,} {name} documents are also in the training text, "
                "so their scores are too good. Remove them from data.train."
            )
    if not validation:
        train, validation = hold_out(train, data.holdout_bytes)
    return Corpus(
        Windows(train, context), Windows(validation, context), Windows(test, context) if test else None, warnings
    )


def read_held_out(data: DataConfig, context: int, notices: list[str], leave_out: Path | None = None) -> Windows:
    """`Corpus.held_out`, without reading the training text where that can be avoided."""
    if sources := data.test or data.validation:
        return Windows(read_documents(sources, data, notices, leave_out), context)
    documents = list(read_documents(data.train, data, notices, leave_out))
    return Windows(hold_out(documents, data.holdout_bytes)[1], context)


def hold_out(documents: list[Document], max_bytes: int) -> tuple[list[Document], list[Document]]:
    """Training and validation: whole documents, or long contiguous blocks where documents are few."""
    total = sum(len(document.text) for document in documents)
    target = min(max_bytes, int(total * HOLDOUT_SHARE))
    parts = [[document.text] for document in documents]
    chosen = _draw(parts, target, FEW_DOCUMENTS)
    if len(chosen) < FEW_DOCUMENTS or sum(len(text) for (text,) in parts if text in chosen) > 3 * target:
        parts = [pieces(document.text, max(target // HOLDOUT_BLOCKS, 64)) for document in documents]
        chosen = _draw(parts, target, 1)
    train: list[Document] = []
    validation: list[Document] = []
    for document, texts in zip(documents, parts, strict=True):
        for held, run in groupby(texts, key=chosen.__contains__):
            (validation if held else train).append(Document(document.id, b"".join(run)))
    if not train:
        raise HchunkError(
            f"data.train: its {total:,} bytes hold too little distinct text to split off a validation set. "
            "Add text, or set data.validation."
        )
    return train, validation


def _draw(parts: list[list[bytes]], min_bytes: int, min_count: int) -> set[bytes]:
    """Texts in the order of their hashes: the same for every seed, and copies stay on one side of the split."""
    chosen: set[bytes] = set()
    size = 0
    for text in sorted(chain.from_iterable(parts), key=lambda text: hashlib.sha256(text).digest()):
        if size >= min_bytes and len(chosen) >= min_count:
            break
        chosen.add(text)
        size += len(text)
    return chosen
