"""`hchunk generate`: continue a prompt."""

import os
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Device, Plugins, Precision
from hchunk.errors import HchunkError
from hchunk.support.text import decoded, printable

app = typer.Typer()


@app.command()
def generate(
    model: Annotated[str, Argument(help="A model folder, such as runs/first/hnet, or OWNER/NAME on the Hub.")],
    prompt: Annotated[str, Argument(help='The text to carry on, which can be "". A - reads standard input.')],
    max_bytes: Annotated[int, Option(help="The most new bytes.")] = 200,
    temperature: Annotated[float, Option(help="0 takes the likeliest byte or token every time.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from this many of the likeliest bytes or tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw from the fewest that hold this share of the probability.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text; repeatable.")] = None,
    marks: Annotated[bool, Option("--marks", help="Mark where chunks or tokens start.")] = False,
    raw: Annotated[bool, Option("--raw", help="Write the exact bytes, unescaped, to a file or a pipe.")] = False,
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
) -> None:
    """Carry a prompt on, and print the new text as it comes."""
    with terminal.session(plugin) as reporter:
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
            reporter.stop()
            _write(printable(decoded(text)).encode())
        for character in characters:
            _write(character.encode())
        _write(b"\n")


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
