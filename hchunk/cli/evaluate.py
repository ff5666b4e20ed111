"""The commands that run trained models over texts: `hchunk eval` and `hchunk boundaries`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import (
    Device,
    Json,
    Model,
    Overwrite,
    Plugins,
    Precision,
    Quote,
    Shift,
    reads_text,
)
from hchunk.errors import HchunkError

app = typer.Typer()


@app.command("eval")
@reads_text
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
        Option(help="A file, folder, glob, hub:NAME or - (standard input); repeatable. By default, the held-out text."),
    ] = None,
    split: Annotated[
        str | None, Option(help="The runs' own text to score: validation or test. By default test, if they have one.")
    ] = None,
    context: Annotated[
        int | None,
        Option(metavar="BYTES", help="The windows' size. By default the models' own, or 4096 if all are hf: models."),
    ] = None,
    report: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Write a scaling report. For each budget it takes each arm's best setting on validation.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    quote: Quote = False,
    why: Annotated[
        bool, Option("--why", help="Show where in the text the gap lies, and where each arm's FLOPs and parameters go.")
    ] = False,
    by: Annotated[
        list[str] | None,
        Option(
            help="Show where the loss goes: frequency, length, kind, repeats, window, position, chunk, noise or "
            "tokenization; repeatable."
        ),
    ] = None,
    words: Annotated[
        list[str] | None, Option(help="The text to count frequent words in; repeatable. By default, the training text.")
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
    **reading: Any,
) -> None:
    """Score trained models on the same text, in bits per byte. Arms that differ only in seed are pooled.

    --data is read with the runs' own field, format, encoding, separator, group and FASTA settings, unless given.
    Each group gets a verdict of its own.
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
            why=why,
            by=by or (),
            words=words or (),
            device=device,
            precision=precision,
            **reading,
        )
    terminal.show_result(results, as_json=as_json)
    if not as_json:
        page = f"Report: {report / 'index.html'}. " if report and results.scaling else ""
        terminal.show([f"{page}Add --json for every figure and every pair of arms."])


@app.command()
@reads_text
def boundaries(
    model: Model,
    paths: Annotated[
        list[str] | None, Argument(metavar="PATH", help="Files, folders, globs, hub:NAME or - (standard input).")
    ] = None,
    format: Annotated[
        str | None, Option(help="jsonl, parquet, text or html. By default the suffix of --out decides, or it is jsonl.")
    ] = None,
    out: Annotated[Path | None, Option(help="A file to write, in place of standard output.")] = None,
    overwrite: Overwrite = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Add the router's probabilities.")] = False,
    characters: Annotated[bool, Option("--characters", help="Add offsets in characters.")] = False,
    chunks: Annotated[bool, Option("--chunks", help="Add the chunks' text.")] = False,
    history: Annotated[
        bool, Option("--history", help="In html, show how boundaries moved in training. It quotes validation text.")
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
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
    **reading: Any,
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
    with terminal.session(plugin) as progress:
        if against and (unused := next(filter(writing.get, writing), None)):
            raise HchunkError(f"--{unused} is for the export. --against prints its scores, as JSON with --json.")
        if not against and as_json:
            raise HchunkError("--json needs --against. The export is JSON Lines already.")
        if not against and not paths:
            raise HchunkError("Name at least one file or folder of text.")
        loaded = hchunk.load(model, device=device, precision=precision)
        if not against:
            if out is None and sys.stdout.isatty():
                progress.stop()
            hchunk.export_boundaries(loaded, paths or (), shift=shift, **writing, **reading)
            return
        result = hchunk.compare_boundaries(loaded, paths or (), against=against, shift=shift, **reading)
    terminal.show_result(result, as_json=as_json)
