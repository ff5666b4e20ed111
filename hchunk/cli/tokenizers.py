"""The `hchunk tokenizer` commands."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Json, Overwrite, Plugins, Quote, reads_text
from hchunk.errors import HchunkError
from hchunk.report.display import warned
from hchunk.support.warnings import warn

app = typer.Typer(help="Train, use and compare tokenizers.", no_args_is_help=True)

_WHICH = "A tokenizer's file or folder, or a name on the Hub. A tiktoken file needs its pattern: FILE#cl100k_base."
Name = Annotated[str, Argument(metavar="TOKENIZER", help=_WHICH)]
Names = Annotated[list[str], Argument(metavar="TOKENIZER", help=_WHICH)]
File = Annotated[Path | None, Argument(help="The default is standard input.")]
Data = Annotated[list[str] | None, Option(help="A file, folder or glob of text; repeatable.")]
Page = Annotated[Path | None, Option(help="An HTML file to write, with plots.")]


def _read(file: Path | None) -> bytes:
    return sys.stdin.buffer.read() if file in (None, Path("-")) else file.read_bytes()


@app.command()
@reads_text
def train(
    out: Annotated[Path, Option(help="The tokenizer.json to write.")],
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="PATH | KEY=VALUE", help="Text, and keys of an arm's tokenizer, such as kind=superbpe."),
    ] = None,
    overwrite: Overwrite = False,
    from_model: Annotated[
        str | None, Option(metavar="MODEL", help="Take an H-Net's commonest chunks, on PATH or its training text.")
    ] = None,
    shift: Annotated[int | None, Option(help="With --from-model: as for `hchunk boundaries`.")] = None,
    plugin: Plugins = None,
    **reading: Any,
) -> None:
    """Train a tokenizer, distil one from a model, or with source=TOKENIZER, edit one."""
    overrides = [word for word in arguments or () if re.match(r"[\w.-]+=", word) and not Path(word).exists()]
    paths = [word for word in arguments or () if word not in overrides]
    with terminal.session(plugin):
        trained = hchunk.train_tokenizer(
            paths, overrides, out=out, overwrite=overwrite, from_model=from_model, shift=shift, **reading
        )
    if trained.report:
        from hchunk.report.models import distillation_table  # It imports torch, which only a model needs.

        terminal.show([distillation_table(trained.report)])
    warnings = [f"It loses bytes: {trained.loses}."] if trained.loses else []
    terminal.show([f"{out}: {trained.vocab_size:,} tokens.", *warned(warnings)])


@app.command()
def encode(tokenizer: Name, file: File = None) -> None:
    """Print the ids of a file's exact bytes, as one JSON list."""
    with terminal.session():
        loaded = hchunk.load_tokenizer(tokenizer)
        ids = loaded.encode(text := _read(file))
        if loaded.decode(ids) != text:
            why = loaded.loses or "it changes the text"
            warn(f"{tokenizer} loses bytes: {why}.")
        print(json.dumps(ids))


@app.command()
def decode(tokenizer: Name, file: File = None) -> None:
    """Print the bytes that a JSON list of ids stands for."""
    with terminal.session():
        loaded = hchunk.load_tokenizer(tokenizer)
        mistake = f"{file or 'standard input'}: not one JSON list of whole numbers, such as [15496, 2159]"
        try:
            ids = json.loads(_read(file))
        except (ValueError, RecursionError) as error:
            raise HchunkError(f"{mistake} ({error}).") from None
        if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
            raise HchunkError(f"{mistake}.")
        sys.stdout.buffer.write(loaded.decode(ids))
        sys.stdout.buffer.flush()


@app.command()
@reads_text
def inspect(
    tokenizers: Names,
    data: Data = None,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each tokenizer.")] = False,
    out: Page = None,
    overwrite: Overwrite = False,
    plugin: Plugins = None,
    **reading: Any,
) -> None:
    """Show a vocabulary's near copies, and with --data, its unused tokens and its frequency curve."""
    with terminal.session(plugin):
        results = hchunk.inspect_tokenizers(tokenizers, data or (), out=out, overwrite=overwrite, **reading)
    for result in results:
        if as_json:
            print(json.dumps(result))
        else:
            terminal.show_result(result)


@app.command()
@reads_text
def compare(
    tokenizers: Names,
    data: Annotated[list[str] | None, Option(help="A text; repeatable. The first is the home domain.")] = None,
    parallel: Annotated[list[str] | None, Option(help="The same text in several languages, a file for each.")] = None,
    reference: Annotated[str | None, Option(help="The language whose premium is 1. The default is English.")] = None,
    size: Annotated[list[int] | None, Option(help="Also cut each BPE down to this size; repeatable.")] = None,
    as_json: Json = False,
    out: Page = None,
    overwrite: Overwrite = False,
    quote: Quote = False,
    plugin: Plugins = None,
    **reading: Any,
) -> None:
    """Show bytes per token, entropy and language premiums. An H-Net's folder stands in with its chunks."""
    with terminal.session(plugin):
        result = hchunk.compare_tokenizers(
            tokenizers,
            data or (),
            parallel=parallel or (),
            reference=reference,
            sizes=size or (),
            quote=quote,
            out=out,
            overwrite=overwrite,
            **reading,
        )
    terminal.show_result(result, as_json=as_json)
