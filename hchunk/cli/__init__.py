"""The command line: it parses arguments, calls one function, and prints."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal

app = typer.Typer(
    help="Train an H-Net against a BPE Transformer at matched FLOPs, and compare them in bits per byte.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Config = Annotated[
    str, Argument(help="A YAML file, or a preset: quickstart, small, small-2stage, large, large-2stage.")
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.train=corpus/ flops=1e15.")
]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
Field = Annotated[str, Option(help="The field of a JSON Lines record that holds its text.")]
DataFormat = Annotated[str, Option(help="How to read the files: auto (by suffix), text or jsonl.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="float32, or bfloat16, in which near-ties can flip boundaries.")]


@app.command()
def train(
    config: Config,
    out: Annotated[Path, Option(help="The run's folder. An unfinished run in it is resumed.")],
    overrides: Overrides = None,
) -> None:
    """Train every arm to the same FLOPs, and compare them."""
    with terminal.session():
        results = hchunk.train(config, overrides or (), out=out)
    terminal.show_run(results, out)


@app.command()
def plan(config: Config, overrides: Overrides = None, as_json: Json = False) -> None:
    """Show sizes, FLOPs per byte, steps and epochs, with no training."""
    with terminal.session():
        summary = hchunk.plan(config, overrides or ())
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        terminal.show_plan(summary)


@app.command("eval")
def evaluate(
    models: Annotated[list[Path], Argument(metavar="RUN_OR_MODEL...", help="Run folders or model folders.")],
    data: Annotated[
        list[str] | None, Option(help="A file, folder or glob; repeatable. Else the run's held-out text.")
    ] = None,
    as_json: Json = False,
    field: Field = "text",
    data_format: DataFormat = "auto",
    device: Device = "auto",
    precision: Precision = "float32",
) -> None:
    """Score trained models on the same text, in bits per byte."""
    with terminal.session():
        results = hchunk.evaluate(
            models, data or (), field=field, data_format=data_format, device=device, precision=precision
        )
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        terminal.show_results(results)


@app.command()
def boundaries(
    model: Annotated[Path, Argument(help="A model folder, such as runs/first/hnet.")],
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Files, folders or globs.")],
    format: Annotated[
        str | None, Option(help="jsonl, parquet, text or html. Else by the suffix of --out, or jsonl.")
    ] = None,
    out: Annotated[Path | None, Option(help="A file to write, in place of standard output.")] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add the router's probabilities.")] = False,
    field: Field = "text",
    data_format: DataFormat = "auto",
    device: Device = "auto",
    precision: Precision = "float32",
) -> None:
    """Export where a model starts its chunks or tokens."""
    with terminal.session():
        loaded = hchunk.load(model, device=device, precision=precision)
        hchunk.export_boundaries(
            loaded, paths, out=out, format=format, probabilities=probabilities, field=field, data_format=data_format
        )


def main(arguments: list[str] | None = None) -> None:
    app(arguments, prog_name="hchunk")
