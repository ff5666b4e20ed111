"""The formats of `hchunk boundaries`. Each streams its documents."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import pyarrow
import pyarrow.parquet

from hchunk.evaluation.boundaries import Segmented
from hchunk.report.pages import boundaries_page
from hchunk.report.text import marked, printable
from hchunk.tokenizers import Tokenizer


@dataclass(frozen=True)
class Export:
    documents: Iterator[Segmented]
    probabilities: bool
    beside: Tokenizer | None  # whose tokens a page shows next to the model's chunks

    def records(self) -> Iterator[dict[str, Any]]:
        for each in self.documents:
            record: dict[str, Any] = {
                "id": each.document.id,
                "length": len(each.document.text),
                "starts": each.starts,
                "windows": each.windows,
            }
            if self.probabilities:
                # Eight places keep every float32 on its own side of 0.5.
                record["probabilities"] = [[round(p, 8) for p in stage] for stage in each.probabilities]
            yield record


def _jsonl(export: Export, stream: BinaryIO) -> None:
    stream.writelines(f"{json.dumps(record)}\n".encode() for record in export.records())


def _parquet(export: Export, stream: BinaryIO) -> None:
    offsets = pyarrow.list_(pyarrow.int64())
    columns = {"id": pyarrow.string(), "length": pyarrow.int64(), "starts": pyarrow.list_(offsets), "windows": offsets}
    if export.probabilities:
        columns["probabilities"] = pyarrow.list_(pyarrow.list_(pyarrow.float32()))
    schema = pyarrow.schema(columns)
    records = (each | {"id": str(each["id"]).encode(errors="backslashreplace")} for each in export.records())
    with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        while rows := list(islice(records, 256)):
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))


def _text(export: Export, stream: BinaryIO) -> None:
    stream.writelines(
        f"==> {printable(str(each.document.id))} <==\n{marked(each)}\n".encode() for each in export.documents
    )


def _html(export: Export, stream: BinaryIO) -> None:
    documents = (
        {"model": each, "tokenizer": each.tokenized(export.beside)} if export.beside else {"tokenizer": each}
        for each in export.documents
    )
    stream.writelines(part.encode() for part in boundaries_page(documents))


class Format(NamedTuple):
    write: Callable[[Export, BinaryIO], None]
    suffix: str
    has_probabilities: bool


FORMATS = {
    "jsonl": Format(_jsonl, ".jsonl", True),
    "parquet": Format(_parquet, ".parquet", True),
    "text": Format(_text, ".txt", False),
    "html": Format(_html, ".html", False),
}
