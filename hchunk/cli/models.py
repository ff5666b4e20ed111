"""The commands that take one model: they generate with it, convert it, or accept its edits."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Device, Model, Plugins, Precision
from hchunk.errors import HchunkError
from hchunk.support.text import decoded, printable

app = typer.Typer()


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Argument(help='The text to continue, which can be "". Give - to read standard input.')],
    max_bytes: Annotated[int, Option(help="Generate at most this many bytes.")] = 200,
    temperature: Annotated[float, Option(help="0 takes the likeliest byte or token every time.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Sample from this many of the likeliest bytes or tokens.")] = None,
    top_p: Annotated[
        float, Option(help="Sample from the fewest bytes or tokens that hold this share of the probability.")
    ] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the samples repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text; repeatable.")] = None,
    marks: Annotated[bool, Option("--marks", help="Mark where chunks or tokens start.")] = False,
    raw: Annotated[bool, Option("--raw", help="Write the exact bytes, unescaped, to a file or a pipe.")] = False,
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
) -> None:
    """Continue a prompt, and print the new text as it comes."""
    with terminal.session(plugin) as progress:
        if raw and (marks or sys.stdout.isatty()):
            raise HchunkError(
                "--raw writes the model's bytes as they are: send them to a file or a pipe, with no --marks."
            )
        loaded = hchunk.load(model, device=device, precision=precision)
        text = sys.stdin.buffer.read() if prompt == "-" else os.fsencode(prompt)
        keys: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        keys["stop"] = [os.fsencode(string) for string in stop or ()]
        if raw:
            _write(loaded.generate(text, max_bytes, **keys))
            return
        characters = loaded.stream(text, max_bytes, marks=marks, **keys)
        if sys.stdout.isatty():
            progress.stop()
            _write(printable(decoded(text)).encode())
        for character in characters:
            _write(character.encode())
        _write(b"\n")


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


@app.command()
def convert(
    source: Annotated[
        str, Argument(help="An official H-Net's .pt file or folder, a model folder, or OWNER/NAME on the Hub.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    to: Annotated[
        str, Option(metavar="FORMAT", help="hchunk, or transformers for a model that opens after `import hchunk.hf`.")
    ] = "hchunk",
    config: Annotated[
        Path | None, Option(metavar="FILE", help="An official checkpoint's JSON config, if none lies beside it.")
    ] = None,
    plugin: Plugins = None,
) -> None:
    """Make a model folder from an official H-Net checkpoint, or convert a model for transformers."""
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
