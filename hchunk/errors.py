"""The errors for problems that the user can fix, and helpers that raise them."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class HchunkError(Exception):
    """A problem that the user can fix. The message names the file or key, and the cause."""


class ArgumentError(HchunkError, TypeError):
    """An argument is missing, unknown or of the wrong type. It is also a `TypeError`, as Python's own error is."""


class WriteError(HchunkError, OSError):
    """A file could not be written. It is also an `OSError`, as Python's own error is."""


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put `subject`, a file or a key, in front of the message of any `HchunkError` from the block."""
    try:
        yield
    except HchunkError as error:
        raise HchunkError(f"{subject}: {error}") from error


def require(module: str, extra: str) -> Any:
    """Import and return an optional `module`, or raise `HchunkError` with the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HchunkError(f"{module} cannot be imported ({error}). Run: pip install 'hchunk[{extra}]'") from error
