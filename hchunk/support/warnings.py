"""How a warning gets from the code that finds its cause to the user: in a result's `warnings`, or else in the log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("hchunk")

_collected: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


def warn(*warnings: str) -> None:
    """Add the warnings to the list of the innermost `collecting` block, each once. Outside any, log them."""
    collected = _collected.get()
    for warning in warnings:
        if collected is None:
            log.warning("%s", warning)
        elif warning not in collected:
            collected.append(warning)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Yield the list that gets the block's warnings. A block that ignores the list silences them."""
    token = _collected.set(collected := list[str]())
    try:
        yield collected
    finally:
        _collected.reset(token)
