"""The command that scores trained models."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import (
    DATA_FORMAT,
    FASTA_UPPER,
    FIELD,
    Device,
    Encoding,
    Exclude,
    FastaSplit,
    Json,
    MaxBytes,
    Overwrite,
    Plugins,
    Precision,
    Quote,
    Separator,
)

app = typer.Typer()


@app.command("eval")
def evaluate(
    models: Annotated[
        list[str],
        Argument(
            metavar="RUN_OR_MODEL",
            help="Run, model or sweep folders; OWNER/NAME on the Hub; or hf:NAME_OR_FOLDER for a transformers model.",
        ),
    ],
    data: Annotated[
        list[str] | None,
        Option(help="A file, folder, glob, hub:NAME or - (standard input); repeatable. Else the run's held-out text."),
    ] = None,
    split: Annotated[
        str | None, Option(help="The runs' own text to score: validation or test. Else test, where they have one.")
    ] = None,
    context: Annotated[
        int | None, Option(metavar="BYTES", help="The windows' size. Else the models' own, or 4096 for hf: alone.")
    ] = None,
    report: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write a scaling report, of each arm's best setting on validation for each budget."),
    ] = None,
    overwrite: Overwrite = False,
    quote: Quote = False,
    group: Annotated[
        str | None, Option(help='Give a verdict for each value of this field, or each "file" or "folder".')
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(help="Show where the loss goes: frequency, kind, position, noise or tokenization; repeatable."),
    ] = None,
    words: Annotated[
        list[str] | None, Option(help="The text to count frequent words in; repeatable. Else the training text.")
    ] = None,
    as_json: Json = False,
    field: Annotated[str | None, FIELD] = None,
    data_format: Annotated[str | None, DATA_FORMAT] = None,
    encoding: Encoding = None,
    separator: Separator = None,
    exclude: Exclude = None,
    max_bytes: MaxBytes = None,
    fasta_upper: Annotated[bool | None, FASTA_UPPER] = None,
    fasta_split_at_n: FastaSplit = None,
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
) -> None:
    """Score trained models on the same text, in bits per byte. Arms that differ only in seed are pooled.

    --data is read with the runs' own field, format, encoding, separator, group and FASTA settings, unless given.
    """
    with terminal.session(plugin):
        results = hchunk.evaluate(
            models,
            data or (),
            split=split,
            context=context,
            report=report,
            overwrite=overwrite,
            quote=quote,
            by=by or (),
            words=words or (),
            field=field,
            data_format=data_format,
            group=group,
            encoding=encoding,
            separator=separator,
            exclude=exclude or (),
            max_bytes=max_bytes,
            fasta_upper=fasta_upper,
            fasta_split_at_n=fasta_split_at_n,
            device=device,
            precision=precision,
        )
    terminal.show_result(results, as_json=as_json)
    if not as_json:
        page = f"Report: {report / 'index.html'}. " if report and results.scaling else ""
        terminal.show([f"{page}Add --json for every figure and every pair of arms."])
