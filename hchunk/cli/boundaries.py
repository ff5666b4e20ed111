"""The command that exports a model's boundaries."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import (
    DataFormat,
    Device,
    Encoding,
    Exclude,
    FastaSplit,
    FastaUpper,
    Field,
    MaxBytes,
    Precision,
)

app = typer.Typer()


@app.command()
def boundaries(
    model: Annotated[Path, Argument(help="A model folder, such as runs/first/hnet.")],
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Files, folders, globs, hub:NAME or - (standard input).")
    ],
    format: Annotated[
        str | None, Option(help="jsonl, parquet, text or html. Else by the suffix of --out, or jsonl.")
    ] = None,
    out: Annotated[Path | None, Option(help="A file to write, in place of standard output.")] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add the router's probabilities.")] = False,
    field: Field = "text",
    data_format: DataFormat = "auto",
    encoding: Encoding = None,
    exclude: Exclude = None,
    max_bytes: MaxBytes = None,
    fasta_upper: FastaUpper = False,
    fasta_split_at_n: FastaSplit = None,
    device: Device = "auto",
    precision: Precision = "float32",
) -> None:
    """Export where a model starts its chunks or tokens."""
    with terminal.session():
        loaded = hchunk.load(model, device=device, precision=precision)
        hchunk.export_boundaries(
            loaded,
            paths,
            out=out,
            format=format,
            probabilities=probabilities,
            field=field,
            data_format=data_format,
            encoding=encoding,
            exclude=exclude or (),
            max_bytes=max_bytes,
            fasta_upper=fasta_upper,
            fasta_split_at_n=fasta_split_at_n,
        )
