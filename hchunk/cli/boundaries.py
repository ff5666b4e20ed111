"""`hchunk boundaries`: export a model's boundaries, or compare them with others."""

import sys
from pathlib import Path
from typing import Annotated, Any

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
    Json,
    MaxBytes,
    Overwrite,
    Plugins,
    Precision,
    Separator,
    Shift,
)
from hchunk.errors import HchunkError

app = typer.Typer()


@app.command()
def boundaries(
    model: Annotated[str, Argument(help="A model folder, such as runs/first/hnet, or OWNER/NAME on the Hub.")],
    paths: Annotated[
        list[str] | None, Argument(metavar="PATH", help="Files, folders, globs, hub:NAME or - (standard input).")
    ] = None,
    format: Annotated[
        str | None, Option(help="jsonl, parquet, text or html. Else by the suffix of --out, or jsonl.")
    ] = None,
    out: Annotated[Path | None, Option(help="A file to write, in place of standard output.")] = None,
    overwrite: Overwrite = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Add the router's probabilities.")] = False,
    characters: Annotated[bool, Option("--characters", help="Add offsets in characters.")] = False,
    chunks: Annotated[bool, Option("--chunks", help="Add the chunks' text.")] = False,
    history: Annotated[
        bool, Option("--history", help="In html, add the course of training, which quotes some validation text.")
    ] = False,
    shift: Shift = None,
    against: Annotated[
        list[str] | None,
        Option(
            metavar="WHAT",
            help="In place of the export, score the starts against words, characters, bpe (the model's own), "
            "a tokenizer, a model folder or a file of gold segments; repeatable.",
        ),
    ] = None,
    as_json: Json = False,
    field: Field = "text",
    data_format: DataFormat = "auto",
    encoding: Encoding = None,
    separator: Separator = None,
    exclude: Exclude = None,
    max_bytes: MaxBytes = None,
    fasta_upper: FastaUpper = True,
    fasta_split_at_n: FastaSplit = None,
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
) -> None:
    """Export where a model starts its chunks or tokens, or compare that with other boundaries."""
    writing: dict[str, Any] = {
        "out": out,
        "overwrite": overwrite,
        "history": history,
        "format": format,
        "probabilities": probabilities,
        "characters": characters,
        "chunks": chunks,
    }
    reading: dict[str, Any] = {
        "field": field,
        "data_format": data_format,
        "encoding": encoding,
        "separator": separator,
        "exclude": exclude or (),
        "max_bytes": max_bytes,
        "fasta_upper": fasta_upper,
        "fasta_split_at_n": fasta_split_at_n,
    }
    with terminal.session(plugin) as reporter:
        if against and (unused := next(filter(writing.get, writing), None)):
            raise HchunkError(f"--{unused} is for the export. --against prints its scores, as JSON with --json.")
        if not against and as_json:
            raise HchunkError("--json needs --against. The export is JSON Lines already.")
        if not against and not paths:
            raise HchunkError("Name at least one file or folder of text.")
        loaded = hchunk.load(model, device=device, precision=precision)
        if not against:
            if out is None and sys.stdout.isatty():
                reporter.stop()
            hchunk.export_boundaries(loaded, paths or (), shift=shift, **writing, **reading)
            return
        result = hchunk.compare_boundaries(loaded, paths or (), against=against, shift=shift, **reading)
    terminal.show_result(result, as_json=as_json)
