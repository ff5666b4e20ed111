"""The commands that take a config."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Config, Json, Overrides

app = typer.Typer()


@app.command()
def train(
    config: Config,
    out: Annotated[Path, Option(help="The run's folder. A run in it is resumed, or gains the new arms.")],
    overrides: Overrides = None,
) -> None:
    """Train every arm to the same FLOPs, and compare them."""
    with terminal.session():
        results = hchunk.train(config, overrides or (), out=out)
    if results:  # Of several processes, only the first has them.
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
