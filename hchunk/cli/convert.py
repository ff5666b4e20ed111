"""`hchunk convert`: read an official H-Net checkpoint, or write a folder for transformers."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Plugins

app = typer.Typer()


@app.command()
def convert(
    source: Annotated[
        str, Argument(help="An official H-Net's .pt file or folder, a model folder, or OWNER/NAME on the Hub.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    to: Annotated[
        str, Option(metavar="FORMAT", help="hchunk, or transformers, which opens it after `import hchunk.hf`.")
    ] = "hchunk",
    config: Annotated[
        Path | None, Option(metavar="FILE", help="An official checkpoint's JSON config, if none lies beside it.")
    ] = None,
    plugin: Plugins = None,
) -> None:
    """Make a model folder of an official H-Net checkpoint, or convert a model for transformers."""
    with terminal.session(plugin):
        hchunk.convert(source, out=out, to=to, config=config)
    terminal.show([f"The model is in {out}."])
