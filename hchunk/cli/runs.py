"""The commands that plan, prepare and train a run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Config, Json, Overrides, Plugins

app = typer.Typer()


@app.command()
def train(
    config: Config,
    out: Annotated[Path, Option(help="The run's folder. A run in it is resumed, or gains the new arms.")],
    overrides: Overrides = None,
    plugin: Plugins = None,
) -> None:
    """Train every arm to the same FLOPs, and compare them."""
    with terminal.session(plugin):
        results = hchunk.train(config, overrides or (), out=out)
    if not results:  # Of several processes, only the first has them.
        return
    terminal.show_result(results)
    terminal.show([f"Curves, boundaries and details: {out / 'report.html'}"])


@app.command()
def plan(
    config: Config,
    overrides: Overrides = None,
    timed: Annotated[bool, Option(help="Time a few steps, for the expected time and memory on this machine.")] = True,
    as_json: Json = False,
    plugin: Plugins = None,
) -> None:
    """Show sizes, FLOPs per byte, steps, epochs, time and memory, with no training."""
    with terminal.session(plugin):
        summary = hchunk.plan(config, overrides or (), timed=timed)
    terminal.show_result(summary, as_json=as_json)


@app.command()
def prepare(config: Config, overrides: Overrides = None, as_json: Json = False, plugin: Plugins = None) -> None:
    """Cache a run's windows, tokenizers, ids and n-grams, with no GPU.

    The cache is the folder HCHUNK_CACHE, else ~/.cache/hchunk. HCHUNK_WORKERS is the number of processes.
    """
    with terminal.session(plugin):
        summary = hchunk.prepare(config, overrides or ())
    terminal.show_result(summary, as_json=as_json)
