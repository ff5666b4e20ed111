"""Keeps local paths out of a model's folder, which is made to be uploaded.

config.json has a placeholder for each path. The paths themselves lie beside the folder, in the run's ARM.paths.json.
That file also records where a corpus has moved to, so a model's own files never change.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hchunk.config.data import SPLITS
from hchunk.errors import HchunkError
from hchunk.support.files import read_json, write_json

HIDDEN = "(private)"
PATHS = "paths.json"
# A value that matches is no local path, since a run makes every local path absolute.
_PUBLIC_CORPUS = re.compile(r"(builtin|hub):\w[\w.@:/-]*")
_TOKENIZER_ON_HUB = re.compile(r"\w[\w.-]*(/[\w.-]+)?([@#:][^\\].*)?")

ConfigJson = dict[str, Any]


def beside(model: Path, name: str) -> Path:
    """The path of a file that a run keeps for a model, and that does not travel with the model."""
    folder = model.resolve() if model.name in ("", "..") else model
    return folder.with_name(f"{folder.name}.{name}")


def without_paths(content: ConfigJson) -> ConfigJson:
    """Return a copy with a placeholder for each local path."""
    content = copy.deepcopy(content)
    for holder, key in _places(content):
        public = _TOKENIZER_ON_HUB if key == "source" else _PUBLIC_CORPUS
        holder[key] = holder[key] if public.fullmatch(holder[key]) else HIDDEN
    return content


def save_paths(model: Path, content: ConfigJson) -> None:
    """Write ARM.paths.json. It also gets the checksums in `content`, by which a renamed model finds it again."""
    paths = [holder[key] for holder, key in _places(content)]
    if _saved_paths(model, content) != paths or not beside(model, PATHS).exists():  # A finished run may be read-only.
        write_json(beside(model, PATHS), {"checksums": content.get("checksums"), "paths": paths})


def with_paths(model: Path, content: ConfigJson) -> ConfigJson:
    """Return a copy with the paths that the model's run keeps for it. Outside its run, a model has none."""
    content = copy.deepcopy(content)
    with suppress(AttributeError, TypeError):  # Validation will say what is wrong with the content.
        places, paths = list(_places(content)), _saved_paths(model, content)
        for (holder, key), path in zip(places, paths, strict=True) if len(paths) == len(places) else ():
            holder[key] = path
    return content


def _saved_paths(model: Path, content: ConfigJson) -> list[str]:
    checksums = content.get("checksums") or None
    others = sorted(model.resolve().parent.glob(f"*.{PATHS}")) if checksums else []
    for file in [beside(model, PATHS), *others]:
        with suppress(HchunkError, KeyError):
            if ((saved := read_json(file))["checksums"] or None) == checksums:
                return saved["paths"]
    return []


def _places(content: ConfigJson) -> Iterator[tuple[Any, Any]]:
    """Yield each dict or list that holds a path, with the key or the index."""
    arm, data = content.get("arm") or {}, (content.get("origin") or {}).get("data") or {}
    for section, key in (("tokenizer", "source"), ("start_from", "model")):
        if (arm.get(section) or {}).get(key):
            yield arm[section], key
    readings = [data]
    for entries in (data.get(split) or [] for split in SPLITS):
        for at, entry in enumerate(entries):
            yield (entries, at) if isinstance(entry, str) else (entry, "path")
            readings += [] if isinstance(entry, str) else [entry]
    for globs in (reading.get("exclude") or [] for reading in readings):
        yield from ((globs, at) for at in range(len(globs)))
