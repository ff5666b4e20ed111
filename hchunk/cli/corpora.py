"""The command that prepares a corpus."""

import json

import typer

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Config, Json, Overrides

app = typer.Typer()


@app.command()
def prepare(config: Config, overrides: Overrides = None, as_json: Json = False) -> None:
    """Cache a run's windows, tokenizers and ids, with no GPU.

    The cache is the folder HCHUNK_CACHE, else ~/.cache/hchunk. HCHUNK_WORKERS is the number of processes.
    """
    with terminal.session():
        summary = hchunk.prepare(config, overrides or ())
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        terminal.show_prepared(summary)
