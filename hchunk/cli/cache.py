"""The command that lists and prunes the cache."""

from typing import Annotated

import typer
from typer import Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Json

app = typer.Typer()


@app.command()
def cache(
    prune: Annotated[bool, Option("--prune", help="Remove what no live process uses.")] = False,
    older_than: Annotated[float, Option(metavar="DAYS", help="Keep what was used within this many days.")] = 0,
    keep_bytes: Annotated[float, Option(metavar="BYTES", help="Stop once the cache is this small, such as 20e9.")] = 0,
    texts: Annotated[
        bool, Option("--texts", help="Also remove texts from Python, which may have no other copy.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the cache of prepared text, or prune it.

    The cache is the folder HCHUNK_CACHE, else ~/.cache/hchunk. The least recently used entries are removed first.
    """
    with terminal.session():
        if prune:
            contents = hchunk.prune_cache(older_than=older_than, keep_bytes=keep_bytes, texts=texts)
        elif older_than or keep_bytes or texts:
            raise hchunk.HchunkError("--older-than, --keep-bytes and --texts say what to prune, so they need --prune.")
        else:
            contents = hchunk.list_cache()
    terminal.show_result(contents, as_json=as_json)
