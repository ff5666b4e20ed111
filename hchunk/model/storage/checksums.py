"""The checksums in a model's config.json, of all that decides its scores. Models from before format 7 have none.

`checksums` has those of the files as hchunk saved them, and `accepted` those of the edits that the user meant.
"""

import hashlib
import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hchunk.errors import HchunkError
from hchunk.tokenizers.sources import REFERENCE as REFERENCE

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
FILES = CONFIG, WEIGHTS, TOKENIZER, REFERENCE


def json_checksum(text: str | bytes) -> str:
    """The same whatever the line ends, the indent, the order of keys, or the way that a number is written."""
    return hashlib.sha256(json.dumps(json.loads(text, parse_int=float), sort_keys=True).encode()).hexdigest()


def checksum(folder: Path, name: str, config: dict[str, Any]) -> str:
    """Of one of the `FILES`, as it is now. `config` is the content of config.json."""
    if name == CONFIG:  # The corpus may move, and has hashes of its own.
        origin = config["origin"] | {"data": None} if isinstance(config.get("origin"), dict) else None
        return json_checksum(json.dumps([config.get("context"), config.get("arm"), origin]))
    try:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() if name == WEIGHTS else json_checksum(file.read())
    except (OSError, ValueError, RecursionError) as error:
        raise HchunkError(f"{folder / name}: cannot be read ({error}).") from error


def checksums(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Of each file that the model has."""
    return {name: checksum(folder, name, config) for name in FILES if name == CONFIG or (folder / name).exists()}


def with_checksums(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The config.json to write, once the other files are in the folder."""
    return config | {"checksums": checksums(folder, config)}


def recorded(folder: Path, config: dict[str, Any], key: str = "checksums") -> dict[str, str]:
    if not isinstance(found := config.get(key, {}), dict) or found.keys() - FILES:
        raise HchunkError(f"{folder / CONFIG}: {key}: should have a checksum for some of {', '.join(FILES)}.")
    return found


def check(folder: Path, config: dict[str, Any], names: Iterable[str] = FILES) -> tuple[str, ...]:
    """Return those of the files that have an accepted edit. Raise `HchunkError` for any other change."""
    saved, accepted = recorded(folder, config), recorded(folder, config, "accepted")
    found = {name: checksum(folder, name, config) for name in names if name in saved}
    edited = tuple(name for name in found if found[name] != saved[name])
    if changed := [str(folder / name) for name in edited if found[name] != accepted.get(name)]:
        raise HchunkError(
            f"{' and '.join(changed)}: not what this model was saved with, since the checksum in its {CONFIG} differs. "
            f"Restore the original, or if the edit was meant, run: hchunk accept {shlex.quote(str(folder))}"
        )
    return edited
