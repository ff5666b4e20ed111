"""What all that comes from the Hugging Face Hub has in common: how it is named, and how requests for it are made."""

import difflib
import errno
import functools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hchunk.errors import HchunkError
from hchunk.support.text import duration

log = logging.getLogger("hchunk")

Answer = TypeVar("Answer")

TOO_MANY_REQUESTS = 429
MAX_WAIT_SECONDS = 3600
OUTAGES = (500, 502, 503, 504)
MAX_OUTAGE_SECONDS, SECONDS_BETWEEN_TRIES = 30, 4
# Where the Hub does not say how long to wait, the wait doubles from the first of these to the second.
GUESSED_SECONDS = (5, 300)

_ADDRESS = re.compile(
    r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\w[\w./-]*))?(:(?P<folder>\w[\w.-]*(/\w[\w.-]*)*)/?)?",
    re.ASCII,
)
_MEANT = re.compile(r"@(main|[0-9a-f]{40})(:|$)")
# A version, as in Qwen2.5-0.5B, is no file's suffix. Nor is the mark of an English model, as in whisper-tiny.en.
_SUFFIX = re.compile(r"\.(?!en$)[A-Za-z][A-Za-z0-9]*$")
_USUAL_FOLDER = re.compile(
    r"(.*_|(my|old|new|saved|trained)-?)?(run|out|output|result|model|checkpoint|ckpt|weight|tokenizer|tok|vocab|data"
    r"|dataset|text|corpus|corpora|sweep|study|studies|exp|experiment|export|converted|artifact|log|config|build|cache"
    r"|download|tmp|temp|scratch|work|home|mnt|path|folder|dir)s?(_.*|-?\d+)?",
    re.IGNORECASE,
)


class Address(NamedTuple):
    """`OWNER/NAME[@REVISION][:FOLDER]`, of a model or a tokenizer."""

    name: str
    revision: str | None
    folder: str


def address(source: str) -> Address | None:
    """Parse a name on the Hub, or return None for what is or looks like a local path.

    With `@main` or a commit's hash, a name is the Hub's whatever it looks like.
    """
    if os.path.lexists(source) or not (parts := _ADDRESS.fullmatch(source)):
        return None
    if not _MEANT.search(source) and any(map(_looks_like_a_path, (parts["name"], source.partition(":")[0]))):
        return None
    return Address(parts["name"], parts["revision"], parts["folder"] or "")


def _looks_like_a_path(name: str) -> bool:
    first, _, rest = name.partition("/")
    if os.path.lexists(first) or _USUAL_FOLDER.fullmatch(first) or _SUFFIX.search(name):
        return True
    with suppress(OSError):
        return any(Path(near, rest).exists() for near in difflib.get_close_matches(first, os.listdir()) if rest)
    return False


def cause(error: Exception) -> str:
    """An error of the Hub's client or of its HTTP library, as part of a sentence."""
    answered = _answered(error)
    words = re.sub(
        r"\(Request ID: [^)]*\)| (Please make sure|Make sure|For more information).*",
        "",
        " ".join(str(answered or error).split()),
    )
    words = " ".join(words.split())[:200].rstrip(".") or type(error).__name__
    response = answered and answered.response
    if answered and (response.status_code in (401, 403) or response.headers.get("x-error-code") == "RepoNotFound"):
        return f"{words}. If it is private or gated, get access to it and log in: hf auth login"
    return words


def patiently(call: Callable[[], Answer], subject: str) -> Answer:
    """Make the requests for `subject`, which is a name as the user wrote it, or a file's address.

    The Hub's client gives up after five tries, or after one, so `call` is repeated through a rate limit or an outage.
    """
    if "://" not in subject:
        _announce(subject, os.path.abspath(subject))
    started, waited = time.monotonic(), 0.0
    while True:
        try:
            with _time_limit():
                return call()
        except Exception as error:
            if any(getattr(link, "errno", None) == errno.ENOLCK for link in _chain(error)):
                raise HchunkError(
                    f"{subject}: the Hub's client cannot lock its own cache. Set HF_HOME to a folder on a local disk."
                ) from error
            status = (answered := _answered(error)) and answered.response.status_code
            waited = max(waited, time.monotonic() - started)  # The client waits too.
            wait: float = SECONDS_BETWEEN_TRIES
            if status == TOO_MANY_REQUESTS:
                guess = min(max(waited, GUESSED_SECONDS[0]), GUESSED_SECONDS[1])
                wait = max(1, _asked_wait(answered.response.headers) or guess)
                if waited + wait > MAX_WAIT_SECONDS:
                    raise HchunkError(
                        f"{subject}: the Hub still answers 429 (too many requests) after {duration(waited)}, and the "
                        f"next try would be in {duration(wait)}. Try again later, or log in for a higher limit: "
                        "hf auth login"
                    ) from error
            elif status not in OUTAGES or waited + wait > MAX_OUTAGE_SECONDS:
                raise
        phrase = HTTPStatus(status).phrase.lower()
        log.warning("%s: the Hub answers %d (%s). Trying again in %s.", subject, status, phrase, duration(wait))
        time.sleep(wait)
        waited += wait


@functools.cache
def _announce(name: str, path: str) -> None:
    """Say so once for each `path` that the name could have meant. It is a warning unless the user asked for the Hub."""
    level = logging.INFO if name.startswith("hub:") or _MEANT.search(name) else logging.WARNING
    log.log(level, "%s is not a local path, so it is taken from the Hugging Face Hub.", name)


@contextmanager
def _time_limit() -> Iterator[None]:
    """Give the client's own time limit to the requests that it would send with none, as it does a listing."""
    from huggingface_hub import constants, get_session  # It is slow to import.

    def limit(request: Any) -> None:
        limits = request.extensions["timeout"].items()
        request.extensions["timeout"] = {step: seconds or constants.HF_HUB_ETAG_TIMEOUT for step, seconds in limits}

    hooks = get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those that led to it, unless it is one that has been explained already."""
    while error and not isinstance(error, HchunkError):
        yield error
        error = error.__cause__ or error.__context__


def _answered(error: Exception) -> Any:
    """The error, of those that led to this one, that holds the Hub's `response`. It is None if the Hub gave none."""
    return next((link for link in _chain(error) if hasattr(getattr(link, "response", None), "status_code")), None)


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    """Retry-After has seconds or a date. The Hub's own RateLimit has the seconds until the limit is lifted, as `t`."""
    after = headers.get("retry-after", "")
    for read in (int, lambda date: parsedate_to_datetime(date).timestamp() - time.time()):
        with suppress(ValueError):
            return read(after)
    lifted = re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))
    return int(lifted[1]) + 1 if lifted else None
