"""Writing files whole or not at all, and hchunk's versioned JSON."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError

from hchunk.errors import HchunkError, WriteError

# Of models, checkpoints and unfinished runs. Raise it when an earlier release could not read what is written.
FORMAT_VERSION = 13
# Of results and `--json`, which have only ever gained keys.
RESULTS_VERSION = 1
MAX_JSON_BYTES = 64 * 2**20

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path, *, through_link: bool = True) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block succeeds.

    If `path` is a link, its target is replaced. Turn `through_link` off where that is shared, as in the Hub's cache.
    """
    with naming_failed_write(path):
        if path.exists() and not path.is_file():  # A pipe or a device is written to, never replaced.
            yield path
            return
        target = path.resolve() if through_link else path
        scratch = target.with_name(f".{target.name}.partial")
        scratch.touch()
        try:
            mode = scratch.stat().st_mode
            yield scratch
            scratch.chmod(mode)  # safetensors leaves a file that only its owner can read, whatever the umask.
            with scratch.open("rb+") as file:  # Else a machine that dies could keep the new name and lose the content.
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def naming_failed_write(name: PathLike) -> Iterator[None]:
    """Raise `WriteError` for a failure in the block. The system's own message for a full disk names no file."""
    try:
        yield
    except (BrokenPipeError, HchunkError):
        raise
    except (OSError, SafetensorError) as error:
        raise WriteError(f"{name}: cannot be written ({getattr(error, 'strerror', None) or error}).") from error


@contextmanager
def utf8_path(path: Path) -> Iterator[str]:
    """A name for the file that safetensors takes: it opens none that is not UTF-8."""
    if not re.search("[\udc80-\udcff]", str(path)):
        yield str(path)
        return
    with path.open("rb") as file:
        yield f"/dev/fd/{file.fileno()}"


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def versioned(content: dict[str, Any], version: int = RESULTS_VERSION) -> dict[str, Any]:
    return {"format_version": version, **content}


def write_json(path: Path, content: dict[str, Any], version: int = FORMAT_VERSION) -> None:
    write_text(path, json.dumps(versioned(content, version), indent=2, allow_nan=False) + "\n")


def rewrite_json(path: Path, content: dict[str, Any]) -> None:
    """Write back what `read_plain_json` gave, with changes. It keeps its version, and a link's target is left alone."""
    with replacing(path, through_link=False) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def is_ours(path: Path) -> bool:
    """Whether `write_json` wrote it. It may be of any size, unless another program has saved it again."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if file.read(64).split()[:2] == [b"{", b'"format_version":']:
            return True
    with suppress(HchunkError):
        return "format_version" in read_plain_json(path)
    return False


def holds_results(path: Path) -> bool:
    """Whether `write_json` wrote this results file. Raises `HchunkError` if a later release did."""
    if found := is_ours(path):
        with path.open("rb") as file:
            version = re.search(rb'"format_version":\s*(\d+)', file.read(MAX_JSON_BYTES))
        unversioned({"format_version": int(version[1]) if version else None}, path, RESULTS_VERSION)
    return found


def check_output_folder(out: Path, option: str, *, reusable: bool, holding: str = "") -> None:
    """Raise `HchunkError` unless `out` is new, is empty but for hidden files, or is `reusable`.

    For the message, `option` is the flag that named it, and `holding` what a reusable folder holds: "run to resume".
    """
    if out.exists() and not out.is_dir():
        raise HchunkError(f"{out}: is a file, and {option} must be a folder.")
    if out.exists() and not reusable and any(not entry.name.startswith(".") for entry in out.iterdir()):
        lacks = f", and holds no {holding}" if holding else ""
        raise HchunkError(f"{out}: is not empty{lacks}. Choose another {option}.")


def read_bounded(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise HchunkError(f"{path}: is over the limit of {limit // 2**20} MiB.")
    return content


def read_plain_json(path: Path) -> dict[str, Any]:
    """A JSON object. Any other JSON gives an empty one."""
    try:
        content = json.loads(read_bounded(path, MAX_JSON_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise HchunkError(f"{path}: cannot be read as JSON ({error}).") from error
    return content if isinstance(content, dict) else {}


def read_json(path: Path) -> dict[str, Any]:
    """The content of a file that `write_json` wrote, less its version."""
    return unversioned(read_plain_json(path), path)


def unversioned(content: Any, path: Path, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise HchunkError(f"{path}: has no format_version, so hchunk did not write it.")
    if version > newest:
        raise HchunkError(f"{path}: has format_version {version}; this hchunk reads {newest}. Upgrade hchunk.")
    return content


def model_format(folder: Path) -> Literal["hchunk", "transformers", "official"] | None:
    """Tell by its config.json what kind of model a folder holds. This is the one test of "is this our model?".

    "transformers" is one of our models that was converted for that library, and "official" is a checkpoint of the
    official H-Net. Any other folder gives None. Raises `HchunkError` if the config.json is not JSON.
    """
    config = read_plain_json(path) if (path := folder / "config.json").is_file() else {}
    if config.get("model_type") == "hchunk":
        return "transformers"
    return "official" if "arch_layout" in config else "hchunk" if "format_version" in config else None
