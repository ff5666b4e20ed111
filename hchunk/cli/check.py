"""The command that tries each way of taking a step."""

import typer

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import ConfigAndOverrides, Json, Plugins, config_and_overrides

app = typer.Typer()


@app.command()
def check(arguments: ConfigAndOverrides = None, as_json: Json = False, plugin: Plugins = None) -> None:
    """Try each way of taking a step on this machine, against the reference."""
    with terminal.session(plugin):
        found = hchunk.check(*config_and_overrides(arguments))
    terminal.show_result(found, as_json=as_json)
    if not found.chosen:
        raise SystemExit(1)
