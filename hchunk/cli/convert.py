"""The commands that write a model folder: `hchunk convert` and `hchunk accept`."""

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


@app.command()
def accept(model: Annotated[Path, Argument(help="A model folder.")], plugin: Plugins = None) -> None:
    """Let a model load after you have edited its weights, its tokenizer or its config."""
    with terminal.session(plugin):
        edited = hchunk.accept(model)
    done = f"Accepted the edit of {' and '.join(edited)} in {model}. `hchunk eval` will say that it was edited."
    terminal.show([done if edited else f"{model} has no edit to accept."])
