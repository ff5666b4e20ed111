"""What all that comes from the Hugging Face Hub has in common: how it is named, and waiting out a rate limit."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hchunk.errors import HchunkError
from hchunk.text import duration

log = logging.getLogger("hchunk")

Answer = TypeVar("Answer")

TOO_MANY_REQUESTS = 429
MAX_WAIT_SECONDS = 3600
# Where the Hub does not say how long to wait, the wait doubles from the first of these to the second.
GUESSED_SECONDS = (5, 300)

_ADDRESS = re.compile(
    r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?(?<!\.json))(@(?P<revision>\w[\w./-]*))?(:(?P<folder>\w[\w.-]*(/\w[\w.-]*)*)/?)?",
    re.ASCII,
)


class Address(NamedTuple):
    """`OWNER/NAME[@REVISION][:FOLDER]`, of a model or a tokenizer."""

    name: str
    revision: str | None
    folder: str


def address(source: str) -> Address | None:
    """None for a local path: one that exists, whose first part exists, or that has three parts or more."""
    if os.path.lexists(source) or not (parts := _ADDRESS.fullmatch(source)):
        return None
    if any(Path(text.partition("/")[0]).exists() for text in (source, parts["name"])):
        return None
    return Address(parts["name"], parts["revision"], parts["folder"] or "")


def cause(error: Exception) -> str:
    """An error of the Hub's client or of its HTTP library, as part of a sentence."""
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__


def patiently(call: Callable[[], Answer], subject: str) -> Answer:
    """Call again, for up to an hour, while the Hub answers 429. Its client gives up after five tries, or after one."""
    started, waited = time.monotonic(), 0.0
    while True:
        try:
            return call()
        except Exception as error:
            if any(getattr(link, "errno", None) == errno.ENOLCK for link in _chain(error)):
                raise HchunkError(
                    f"{subject}: the Hub's client cannot lock its own cache. Set HF_HOME to a folder on a local disk."
                ) from error
            if (headers := _refusal(error)) is None:
                raise
            waited = max(waited, time.monotonic() - started)  # The client waits too.
            wait = max(1, _asked_wait(headers) or min(max(waited, GUESSED_SECONDS[0]), GUESSED_SECONDS[1]))
            if waited + wait > MAX_WAIT_SECONDS:
                raise HchunkError(
                    f"{subject}: the Hub still answers 429 (too many requests) after {duration(waited)}, and the next "
                    f"try would be in {duration(wait)}. Try again later, or log in for a higher limit: hf auth login"
                ) from error
        log.warning("%s: the Hub answers 429 (too many requests). Trying again in %s.", subject, duration(wait))
        time.sleep(wait)
        waited += wait


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those that led to it, unless it is one that has been explained already."""
    while error and not isinstance(error, HchunkError):
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: Exception) -> Mapping[str, str] | None:
    """The headers of the 429 that led to an error, if one did."""
    responses: Iterator[Any] = (getattr(link, "response", None) for link in _chain(error))
    return next((found.headers for found in responses if getattr(found, "status_code", 0) == TOO_MANY_REQUESTS), None)


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    """Retry-After has seconds or a date. The Hub's own RateLimit has the seconds until the limit is lifted, as `t`."""
    after = headers.get("retry-after", "")
    for read in (int, lambda date: parsedate_to_datetime(date).timestamp() - time.time()):
        with suppress(ValueError):
            return read(after)
    lifted = re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))
    return int(lifted[1]) + 1 if lifted else None
