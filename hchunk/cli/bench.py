"""The command that times steps and kernels."""

import typer

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import ConfigAndOverrides, Json, Plugins, config_and_overrides

app = typer.Typer()


@app.command()
def bench(arguments: ConfigAndOverrides = None, as_json: Json = False, plugin: Plugins = None) -> None:
    """Time each arm's training steps, and each kernel."""
    with terminal.session(plugin):
        figures = hchunk.benchmark(*config_and_overrides(arguments))
    terminal.show_result(figures, as_json=as_json)
