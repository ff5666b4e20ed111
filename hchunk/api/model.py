"""A trained model, and the export of its boundaries."""

import logging
import sys
from itertools import chain, islice
from pathlib import Path

from hchunk.api.arguments import PRECISIONS, OneOrMore, as_bytes, listed, one_of, reading, writable
from hchunk.data.documents import Document, read_documents
from hchunk.errors import HchunkError
from hchunk.evaluation.boundaries import segment
from hchunk.evaluation.scoring import Score, score_text
from hchunk.files import PathLike, replacing
from hchunk.models.devices import pick_device
from hchunk.models.folder import Reader, load_model
from hchunk.report.export import FORMATS, Export

log = logging.getLogger("hchunk")


class Model:
    """What `hchunk.load` returns. A str is read as UTF-8, and a long text is cut into windows as in training."""

    def __init__(self, _reader: Reader, _precision: str) -> None:
        self._reader, self._precision = _reader, _precision

    def score(self, text: bytes | str) -> Score:
        """The cost in bits of each byte, or of each token for a token model."""
        return score_text(self._reader, as_bytes(text), self._precision)

    def boundaries(self, text: bytes | str) -> list[list[int]]:
        """The byte offsets where chunks start: one list a stage, outermost first. A token model gives one list."""
        (segmented,) = segment(self._reader, [Document("", as_bytes(text))], self._precision)
        return segmented.starts


def load(path: PathLike, *, device: str = "auto", precision: str = "float32") -> Model:
    """Load a model folder, such as "runs/first/hnet"."""
    one_of(PRECISIONS, "precision", precision)
    return Model(load_model(Path(path), pick_device(device)), precision)


def export_boundaries(
    model: Model,
    data: OneOrMore,
    *,
    out: PathLike | None = None,
    format: str | None = None,
    probabilities: bool = False,
    field: str = "text",
    data_format: str = "auto",
    encoding: str | None = None,
    exclude: OneOrMore = (),
    max_bytes: int | None = None,
    fasta_upper: bool = False,
    fasta_split_at_n: int | None = None,
) -> None:
    """Write the boundaries of each document in `data` to the file `out`, or else to standard output.

    `format` is "jsonl", "parquet", "text" or "html". By default it follows the suffix of `out`, else it is "jsonl".
    The source "-" is standard input. The arguments from `field` on are the config's `data` keys.
    """
    reader, sources, path = model._reader, listed(data), None if out is None else Path(out)
    by_suffix = {each.suffix: name for name, each in FORMATS.items()}
    name = one_of(FORMATS, "format", format or by_suffix.get(path.suffix.lower() if path else "", "jsonl"))
    if probabilities and not (reader.arm.chunker and FORMATS[name].has_probabilities):
        raise HchunkError("--probabilities needs a model with a chunker, and the format jsonl or parquet.")
    if path is None and name == "parquet":
        raise HchunkError("The format parquet needs --out FILE.")
    how = reading(
        field,
        data_format,
        encoding=encoding,
        exclude=exclude,
        max_bytes=max_bytes,
        fasta_upper=fasta_upper,
        fasta_split_at_n=fasta_split_at_n,
    )
    if path:
        writable(path, sources, how)

    notices: list[str] = []
    documents = read_documents(sources, how, notices)
    first = list(islice(documents, 1))  # So that a bad file is reported before anything is written.
    beside = None if reader.arm.tokenizer else reader.bpe
    export = Export(segment(reader, chain(first, documents), model._precision), probabilities, beside)
    if path is None:
        FORMATS[name].write(export, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    else:
        with replacing(path) as scratch, scratch.open("wb") as stream:
            FORMATS[name].write(export, stream)
    for notice in notices:
        log.warning("%s", notice)
