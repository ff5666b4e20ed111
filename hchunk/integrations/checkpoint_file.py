"""Find an official H-Net's tensors in a file that a trainer saved. No code from the file is run."""

import logging
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from hchunk.errors import HchunkError
from hchunk.files import utf8_path

log = logging.getLogger("hchunk")

EMBEDDING = "embeddings.weight"  # Every official model has one, so what stands before this name is a model's prefix.
# torch.compile, DDP, FSDP, activation checkpointing and Lightning put these into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|model|_\w+_wrapped_module|_forward_module)\.")
# Where trainers keep the model itself, as opposed to an average of it or the optimiser's moments.
_USUAL_PLACE = re.compile(r"(((model_?)?state(_dict)?|net|network|weights)\.)*")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the model's state dict, under the official code's names."""
    models = list(_models(_load(path), "", set()))
    if not models:
        raise HchunkError(f'{path}: has no tensor whose name ends in "{EMBEDDING}", so it holds no official H-Net.')
    usual = [(place, own) for place, own in models if _USUAL_PLACE.fullmatch(_WRAPPERS.sub("", place))] or models
    places = ", ".join(place + EMBEDDING for place, _ in usual)
    weights: dict[str, Tensor] = {}
    # A trainer may hold one model twice, with and without a wrapper.
    for name, tensor in (entry for _, own in usual for entry in own):
        if (first := weights.setdefault(name, tensor)) is not tensor and not first.equal(tensor):
            raise HchunkError(f"{path}: has several models, at {places}, whose {name} differs. Save just one of them.")
    if len(usual) < len(models):
        log.info("%s has several sets of weights. Taking the one with %s", path, places)
    return {name: tensor.detach() for name, tensor in weights.items()}


def _models(content: object, place: str, seen: set[int]) -> Iterator[tuple[str, list[tuple[str, Tensor]]]]:
    """Yield the place and the named tensors of each model, at any depth of dicts and lists."""
    if not isinstance(content, dict | list | tuple) or id(content) in seen:
        return
    seen.add(id(content))
    items = list(content.items() if isinstance(content, dict) else enumerate(content))
    tensors = [(_WRAPPERS.sub("", str(key)), value) for key, value in items if isinstance(value, Tensor)]
    prefixes = sorted({name.removesuffix(EMBEDDING) for name, _ in tensors if f".{name}".endswith(f".{EMBEDDING}")})
    for prefix in prefixes:
        inner = tuple(other for other in prefixes if len(other) > len(prefix))
        own = [(name, tensor) for name, tensor in tensors if name.startswith(prefix) and not name.startswith(inner)]
        yield place + prefix, [(name.removeprefix(prefix), tensor) for name, tensor in own]
    for key, value in items:
        yield from _models(value, f"{place}{key}.", seen)


class _Placeholder:
    """Stands in for each class or function that `weights_only` does not know, such as that of a trainer's options.

    It makes an OrderedDict, the one type to which torch's unpickler gives both entries and attributes.
    """

    def __new__(cls, *arguments: object) -> Any:
        made: OrderedDict[object, object] = OrderedDict()
        made.__dict__ = _NoAttributes()
        return made


class _NoAttributes(dict[str, object]):
    def update(self, *state: Any, **more: Any) -> None:
        """Drop an object's state, which need not be a dict."""


def _load(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            with utf8_path(path) as file:
                return load_file(file)
        zipped = zipfile.is_zipfile(path)
        unknown = get_unsafe_globals_in_checkpoint(path) if zipped else []
        with safe_globals(
            [((lambda *_: []) if name == "collections.deque" else _Placeholder, name) for name in unknown]
        ):
            return torch.load(path, "cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise HchunkError(f"{path}: {_why_unreadable(path, error)}") from error


def _why_unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot be read ({error.strerror})."
    if isinstance(error, pickle.UnpicklingError) and (refused := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"holds {refused[1]}, which is more than tensors, and loading it could run code. "
            "If you trust the file, load it yourself, and save just its tensors."
        )
    if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path):
        return "has a pickle that weights_only=True refuses. Save just its tensors, with torch.save's default protocol."
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            return 'is a Git LFS pointer, not the file itself. Run "git lfs pull".'
    return f"is cut short, damaged or not a file of torch.save ({type(error).__name__})."
