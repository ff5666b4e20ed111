"""The client for the Hugging Face Hub: parses repositories' names, lists and fetches their files, and words failures.

All retrying is left to huggingface_hub. It is slow to import, so each function imports what it needs.
"""

import difflib
import errno
import functools
import logging
import os
import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import quote

from hchunk.errors import HchunkError

log = logging.getLogger("hchunk")

_NAME = re.compile(
    r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\w[\w./-]*))?(:(?P<folder>\w[\w.-]*(/\w[\w.-]*)*)/?)?",
    re.ASCII,
)
_DATA_FILE_URL = re.compile(r"hf://datasets/(?P<name>[^@]+)@(?P<commit>[^/]+)/(?P<path>.+)")
_MAIN_OR_COMMIT = re.compile(r"@(main|[0-9a-f]{40})(:|$)")
# This matches neither a version, as in Qwen2.5-0.5B, nor the mark of an English model, as in whisper-tiny.en.
_FILE_SUFFIX = re.compile(r"\.(?!en$)[A-Za-z][A-Za-z0-9]*$")
_USUAL_FOLDER = re.compile(
    r"(.*_|(my|old|new|saved|trained)-?)?(run|out|output|result|model|checkpoint|ckpt|weight|tokenizer|tok|vocab|data"
    r"|dataset|text|corpus|corpora|sweep|study|studies|exp|experiment|export|converted|artifact|log|config|build|cache"
    r"|download|tmp|temp|scratch|work|home|mnt|path|folder|dir)s?(_.*|-?\d+)?",
    re.IGNORECASE,
)


class MissingFile(HchunkError):
    """The Hub answered that a repository has no such file. A request that failed never raises this."""


@dataclass
class Repository:
    """A model's or a data set's repository, named `OWNER/NAME[@REVISION][:FOLDER]`."""

    source: str  # as the user wrote it, for messages
    name: str
    revision: str | None = None
    folder: str = ""  # The methods take paths that are relative to this folder.
    kind: Literal["model", "dataset"] = "model"
    commit: str | None = None  # Once this is set, every file comes from this commit.
    _failure: Exception | None = field(default=None, init=False)

    @classmethod
    def named(cls, source: str) -> "Repository | None":
        """Parse a model's name on the Hub, or return None if `source` is a local path or looks like one.

        With `@main` or a commit's hash, only an existing path of that very name counts as local.
        """
        if os.path.lexists(source) or not (parts := _NAME.fullmatch(source)):
            return None
        may_be_a_path = any(map(_looks_like_a_path, (parts["name"], source.partition(":")[0])))
        if may_be_a_path and not _MAIN_OR_COMMIT.search(source):
            return None
        return cls(source, parts["name"], parts["revision"], parts["folder"] or "")

    def current_commit(self) -> str:
        """Ask the Hub which commit the revision stands for now."""
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

        # `repo_info` makes the same request, but does not wait for a rate limit or an outage to end.
        url = f"{constants.ENDPOINT}/api/{self.kind}s/{self.name}/revision/{quote(self.revision or 'main', safe='')}"
        with self.requests():
            # A failed connection is not retried, so a machine with no network turns to its caches at once.
            response = http_backoff(
                "GET", url, params={"expand": "sha"}, headers=build_hf_headers(), retry_on_exceptions=()
            )
            hf_raise_for_status(response)
            return response.json()["sha"]

    def fetch(self, patterns: Iterable[str]) -> Path:
        """Download the files that match the glob patterns, and return the local copy of `folder`.

        The first call sets `commit`. If an earlier request has failed, the files come from the client's cache.
        """
        from huggingface_hub import snapshot_download

        if not (self.commit or self._failure):
            with suppress(HchunkError):  # `snapshot_download` would turn to the cache without saying why.
                self.current_commit()
        with self.requests():
            snapshot = snapshot_download(
                self.name,
                repo_type=self.kind,
                revision=self.commit or self.revision,
                allow_patterns=[posixpath.join(self.folder, pattern) for pattern in patterns],
                local_files_only=self._failure is not None,
            )
        if self.commit is None:
            self.commit = Path(snapshot).name
            cached = f", from the cache ({_cause(self._failure)})" if self._failure else ""
            log.info("%s is the Hub's commit %s%s", self.source, self.commit, cached)
        return Path(snapshot, self.folder)

    def fetch_file(self, file: str) -> Path:
        """Download one file without listing the repository, and return its local copy."""
        from huggingface_hub import hf_hub_download

        path, revision = posixpath.join(self.folder, file), self.commit or self.revision
        with self.requests():
            return Path(hf_hub_download(self.name, path, repo_type=self.kind, revision=revision))

    def has_file(self, file: str) -> bool:
        """Ask whether the repository has this file, without downloading it."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        path, revision = posixpath.join(self.folder, file), self.commit or self.revision
        url = hf_hub_url(self.name, path, repo_type=self.kind, revision=revision)
        with suppress(MissingFile), self.requests():
            get_hf_file_metadata(url, retry_on_errors=True)
            return True
        return False

    def checksums_and_sizes(self, urls: Iterable[str]) -> dict[str, tuple[str, int]]:
        """List the checksum and the size of each file, given its `hf://` URL."""
        from huggingface_hub import HfFileSystem, constants

        # fsspec gives one instance for equal arguments, so this reuses the listings that `datasets` has made.
        system = HfFileSystem(endpoint=constants.ENDPOINT, token=None)
        with self.requests():
            return {url: ((entry := system.info(url))["blob_id"], entry["size"]) for url in urls}

    @contextmanager
    def requests(self) -> Iterator[None]:
        """Give the block's requests a time limit, and turn its errors into an `HchunkError` that names the source."""
        from huggingface_hub.errors import RemoteEntryNotFoundError

        _announce(self.source, os.path.abspath(self.source))
        try:
            with _time_limit(), _raising_refusals():
                yield
        except HchunkError:
            raise
        except RemoteEntryNotFoundError as error:
            raise MissingFile(self._message(error)) from error
        except Exception as error:  # The client also lets the errors of its HTTP library through.
            self._failure = self._failure or error  # After one failure, a later error says only that nothing is cached.
            raise HchunkError(self._message(self._failure)) from self._failure

    def _message(self, error: Exception) -> str:
        return f"{self.source}: is not a local path, and cannot be read from the Hub ({_cause(error)})."


@contextmanager
def open_url(url: str, *, download: bool) -> Iterator[IO[bytes]]:
    """Stream a remote file. With `download`, a data set's file on the Hub is kept whole in the client's cache."""
    import fsspec
    from huggingface_hub import hf_hub_download

    try:
        with _time_limit():
            if download and (at := _DATA_FILE_URL.fullmatch(url)):
                copy = hf_hub_download(at["name"], at["path"], repo_type="dataset", revision=at["commit"])
                stream = open(copy, "rb")  # noqa: SIM115
            else:
                system, path = fsspec.url_to_fs(url)
                stream = system.open(path, "rb")
        with stream:
            yield stream
    except (HchunkError, UnicodeError):
        raise
    except Exception as error:  # Each HTTP library has its own kinds of error.
        raise HchunkError(f"{url}: cannot be fetched or read ({_cause(error)}).") from error


def _cause(error: Exception) -> str:
    """Say why a request failed and what to do about it, in words that fit between parentheses."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    chain = list(_chain(error))
    if any(getattr(link, "errno", None) == errno.ENOLCK for link in chain):
        return "the Hub's client cannot lock its own cache. Set HF_HOME to a folder on a local disk"
    refusal: Any = next((link for link in chain if hasattr(getattr(link, "response", None), "status_code")), None)
    status = refusal and refusal.response.status_code
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "429: too many requests. Try again later, or log in for a higher rate limit: hf auth login"
    # A LocalEntryNotFoundError says only that nothing is cached, and hides why the Hub was not reached.
    reason = refusal or next((link for link in chain if not isinstance(link, LocalEntryNotFoundError)), error)
    words = " ".join(str(reason).split())
    words = re.sub(r"\(Request ID: [^)]*\)| (Please make sure|Make sure|For more information).*", "", words)
    words = " ".join(words.split())[:200].rstrip(".") or type(error).__name__
    if refusal and (status in (401, 403) or refusal.response.headers.get("x-error-code") == "RepoNotFound"):
        return f"{words}. If it is private or gated, get access to it and log in: hf auth login"
    return words


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that led to it, up to the first `HchunkError`."""
    while error and not isinstance(error, HchunkError):
        yield error
        error = error.__cause__ or error.__context__


def _looks_like_a_path(name: str) -> bool:
    """True if the name starts with an existing or a usual folder, has a file's suffix, or misspells a real path."""
    first, _, rest = name.partition("/")
    if os.path.lexists(first) or _USUAL_FOLDER.fullmatch(first) or _FILE_SUFFIX.search(name):
        return True
    with suppress(OSError):
        return any(Path(near, rest).exists() for near in difflib.get_close_matches(first, os.listdir()) if rest)
    return False


@functools.cache
def _announce(source: str, path: str) -> None:
    """Log that `source` is taken from the Hub, once for each local `path` that it could have meant.

    The message is a warning unless the user asked for the Hub, with `hub:`, `@main` or a commit's hash.
    """
    level = logging.INFO if source.startswith("hub:") or _MAIN_OR_COMMIT.search(source) else logging.WARNING
    log.log(level, "%s is not a local path, so it is taken from the Hugging Face Hub.", source)


def _time_limit() -> AbstractContextManager[None]:
    """Apply HF_HUB_ETAG_TIMEOUT to the requests that the client would send with no time limit, such as listings."""
    from huggingface_hub import constants

    def limit(request: Any) -> None:
        limits = request.extensions["timeout"].items()
        request.extensions["timeout"] = {step: seconds or constants.HF_HUB_ETAG_TIMEOUT for step, seconds in limits}

    return _hook("request", limit)


@contextmanager
def _raising_refusals() -> Iterator[None]:
    """If the block fails right after a 429 or a server error, raise that. HfFileSystem reports it as a missing file."""
    last: deque[Any] = deque(maxlen=1)
    try:
        with _hook("response", last.append):
            yield
    except Exception:
        if last and (last[0].status_code == HTTPStatus.TOO_MANY_REQUESTS or last[0].is_server_error):
            last[0].raise_for_status()
        raise


@contextmanager
def _hook(event: Literal["request", "response"], function: Callable[[Any], None]) -> Iterator[None]:
    """Call `function` with each request or response of the client during the block."""
    from huggingface_hub import get_session

    hooks = get_session().event_hooks[event]
    hooks.append(function)
    try:
        yield
    finally:
        hooks.remove(function)
