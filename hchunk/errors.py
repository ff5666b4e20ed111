"""The error for a problem that the user can mend.

Imports the libraries of an optional extra.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class HchunkError(Exception):
    """A problem that the user can mend. The message names the file or key, and the cause."""


class ArgumentError(HchunkError, TypeError):
    """A call with an argument of the wrong kind. Python itself raises a `TypeError` for that, so this is one too."""


class WriteError(HchunkError, OSError):
    """A file could not be written. Python itself raises an `OSError` for that, so this is one too."""


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put `subject`, a file or a key, in front of the message of any `HchunkError` from the block."""
    try:
        yield
    except HchunkError as error:
        raise HchunkError(f"{subject}: {error}") from error


def require(module: str, extra: str) -> Any:
    """Import and return `module`. Raises HchunkError, naming the `extra` to install, if that fails."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HchunkError(f"{module} cannot be imported ({error}). Run: pip install 'hchunk[{extra}]'") from error
