"""What a model folder records of the run that made it.

Keeps local paths out of a model's folder, which is made to be uploaded.

config.json has a placeholder for each. The paths themselves lie beside the folder, in the run's ARM.paths.json.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from hchunk.config import DataConfig, Section
from hchunk.config.data import SPLITS
from hchunk.config.migrations import as_stored
from hchunk.errors import HchunkError
from hchunk.support.files import read_json, write_json


class Origin(Section):
    """How a model was trained."""

    data: Annotated[DataConfig, BeforeValidator(as_stored)]
    train_hash: str
    held_out_hash: str
    budget: float
    flops: int
    steps: int
    bytes_trained: int
    epochs: float
    seconds: float
    seed: int
    setups: tuple[str, ...] = ()  # the hardware and the precision; more than one if a resumed run changed them


HIDDEN = "(private)"
FILE = "paths.json"
# A run makes each local path absolute, so these name no place on its machine.
_PUBLIC_CORPUS = re.compile(r"(builtin|hub):\w[\w.@:/-]*")
_TOKENIZER_ON_HUB = re.compile(r"\w[\w.-]*(/[\w.-]+)?([@#:][^\\].*)?")

Content = dict[str, Any]  # of a config.json


def beside(model: Path, name: str) -> Path:
    """One of the files that a run keeps for a model, and that do not travel with it."""
    folder = model.resolve() if model.name in ("", "..") else model
    return folder.with_name(f"{folder.name}.{name}")


def without_paths(content: Content) -> Content:
    content = copy.deepcopy(content)
    for holder, key in _places(content):
        public = _TOKENIZER_ON_HUB if key == "source" else _PUBLIC_CORPUS
        holder[key] = holder[key] if public.fullmatch(holder[key]) else HIDDEN
    return content


def save_paths(model: Path, content: Content) -> None:
    """`content` has the paths, and the checksums by which the model finds them again."""
    paths = [holder[key] for holder, key in _places(content)]
    if _stored(model, content) != paths or not beside(model, FILE).exists():  # A finished run may be read-only.
        write_json(beside(model, FILE), {"checksums": content.get("checksums"), "paths": paths})


def with_private_paths(model: Path, content: Content) -> Content:
    """The content with its paths, if the model is still in its run, under whatever name."""
    content = copy.deepcopy(content)
    with suppress(AttributeError, TypeError):  # Validation will say what is wrong with it.
        places = list(_places(content))
        paths = _stored(model, content) if any(holder[key] == HIDDEN for holder, key in places) else []
        for (holder, key), path in zip(places, paths, strict=True) if len(paths) == len(places) else ():
            holder[key] = path if holder[key] == HIDDEN else holder[key]
    return content


def _stored(model: Path, content: Content) -> list[str]:
    for file in [beside(model, FILE), *sorted(model.resolve().parent.glob(f"*.{FILE}"))]:
        with suppress(HchunkError, KeyError):
            if (stored := read_json(file))["checksums"] == content.get("checksums"):
                return stored["paths"]
    return []


def _places(content: Content) -> Iterator[tuple[Any, Any]]:
    """Each dict or list that holds a path, with the key or the index."""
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
