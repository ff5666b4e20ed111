"""Print results on standard output, and progress and errors on standard error."""

import json
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hchunk.errors import HchunkError
from hchunk.model.plugins import registry
from hchunk.report.display import View, as_text, view
from hchunk.support.progress import StderrDisplay
from hchunk.support.text import printable


@contextmanager
def session(plugins: Iterable[Path] | None = None) -> Iterator[StderrDisplay]:
    """Load plug-ins and show progress. Turn a user's mistake into one message, and exit status 2."""
    try:
        with StderrDisplay() as progress:
            for file in plugins or ():
                registry.load_file(file)
            yield progress
    except BrokenPipeError:  # `| head` is no mistake; typer ends quietly.
        raise
    except (HchunkError, OSError) as error:
        if os.environ.get("HCHUNK_DEBUG", "") not in ("", "0") or registry.raised_by_plugin(error):
            print(printable("".join(traceback.format_exception(error))), file=sys.stderr)
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(2) from None


def show_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def show(parts: View) -> None:
    print(as_text(parts), end="")


def show_result(result: object, *, as_json: bool = False) -> None:
    if as_json:
        show_json(result)
    else:
        show(view(result))
