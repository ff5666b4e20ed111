"""The chunkers, blocks and auxiliary losses that a config can name: hchunk's own, and users' plug-ins.

A name in a config never imports arbitrary code. A plug-in runs only if the user imports it, names its file, or has
installed its package.
"""

import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from hchunk.errors import HchunkError
from hchunk.model.plugins.code_hash import ACCEPTED, code_hash, is_in_notebook
from hchunk.support.files import PathLike
from hchunk.support.hashing import hash_of
from hchunk.support.warnings import warn

ENTRY_POINTS = "hchunk.plugins"

Class = TypeVar("Class", bound=type)

_classes: dict[str, Any] = {}
_files: list[Path] = []
_hashes: dict[type, str | None] = {}  # taken when a class is registered, since its file may be edited later


def register(name: str) -> Callable[[Class], Class]:
    """Make a class known to configs, as in `@hchunk.register("gate")`.

    Args:
        name: What a config calls it. A block's name is one letter, as in a layout. Any other is 2 to 64 letters,
            digits, `-` and `_`.

    Returns:
        A decorator for a subclass of `Chunker`, `Layer` or `AuxiliaryLoss`, from `hchunk.plugins`.

    Raises:
        HchunkError: If the name is malformed, or another class has it.
    """
    if not isinstance(name, str):
        raise HchunkError('register: takes a name, as in @hchunk.register("gate").')

    def add(part: Class) -> Class:
        if not (isinstance(part, type) and (role := getattr(part, "role", None))):
            raise HchunkError(f'register: "{name}" must be a subclass of one of the classes in hchunk.plugins.')
        if role == "block" and not re.fullmatch("[A-Za-z]", name):
            raise HchunkError(f'register: "{name}" cannot name a block, which a layout gives as one letter.')
        if role != "block" and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{1,63}", name):
            raise HchunkError(f'register: "{name}" must be 2 to 64 letters, digits, - and _, starting with a letter.')
        # The same module may define the class again, as a notebook's cell does.
        taken = _classes.get(name, part)
        renamed = taken.__qualname__ != part.__qualname__ and part.__module__ != "__main__"
        if renamed or taken.__module__ != part.__module__:
            raise HchunkError(f'register: the name "{name}" is taken by {taken.__module__}.{taken.__qualname__}.')
        _classes[name] = part
        if is_plugin(part) and part not in _hashes:
            _hashes[part] = code_hash(part)
        return part

    return add


def find(role: str, name: str) -> Any:
    """Return the class with this name and role, from an entry point if need be. Raise `HchunkError` if none has it."""
    if name not in _classes:
        for entry in entry_points(group=ENTRY_POINTS, name=name):
            if isinstance(loaded := entry.load(), type):  # Else it is a module, which has called `register`.
                register(name)(loaded)
    if name in _classes and _classes[name].role == role:
        return _classes[name]
    known = ", ".join(known for known, part in _classes.items() if part.role == role) or "none"
    raise HchunkError(
        f'there is no {role} "{name}" (known: {known}). If it is a plug-in, that plug-in is missing: '
        "give its file with --plugin FILE, import its module, or install its package."
    )


def is_plugin(part: type) -> bool:
    return not part.__module__.startswith("hchunk.")


def hashes(names: Iterable[str]) -> dict[str, str | None]:
    """Return the hash of each of these registered plug-ins, or None for one that has no source."""
    classes = {name: _classes[name] for name in names}
    _hashes.update({part: code_hash(part) for part in classes.values() if is_in_notebook(part)})
    return {name: _hashes.get(part) for name, part in classes.items()}


def require_unchanged(trained: Mapping[str, str | None]) -> None:
    """Raise `HchunkError` if a registered plug-in has another hash than in training, and does not accept that edit."""
    for name, now in hashes(name for name in trained if trained[name] and name in _classes).items():
        part, before = _classes[name], trained[name]
        accepted = edits if isinstance(edits := vars(part).get(ACCEPTED), dict) else {}
        if now is None:
            warn(f'The {part.role} "{name}" has no source here, so it may differ from the one that was trained.')
        elif now not in (before, accepted.get(before)):
            alike = [old for old, new in accepted.items() if new in (before, now)]
            line = f"{ACCEPTED} = {json.dumps(dict.fromkeys([*alike, before], now))}"
            raise HchunkError(
                f'the {part.role} "{name}" has changed since training: its hash was {before}, and is now {now}. '
                f"Restore its code. If you know that it computes the same, add this line to {part.__name__}: {line}"
            )


def load_file(file: PathLike) -> None:
    """Import a Python file for the classes that it registers. A second call does nothing."""
    if (path := Path(file).expanduser().resolve()) in _files:
        return
    name = f"hchunk_plugin_{hash_of(os.fsencode(path))[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise HchunkError(f"--plugin {file}: " + ("is not a .py file." if path.exists() else "no such file."))
    sys.path.append(str(path.parent))  # Like a script, it may import the files beside it.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    _files.append(path)


def loaded_files() -> list[Path]:
    return list(_files)


def raised_by_plugin(error: BaseException) -> bool:
    """True if a plug-in's code is on the error's traceback. Such an error is shown with its traceback."""
    plugins = {base.__module__ for part in _classes.values() if is_plugin(part) for base in part.__mro__}
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        module.startswith("hchunk_plugin_") or (module in plugins and not re.match(r"(hchunk|torch)\.", module))
        for module in modules
    )


@dataclass(frozen=True)
class Bundle:
    """Plug-ins, packed for a child process of hchunk's. A class from a script or a notebook is pickled by value."""

    files: tuple[Path, ...] = ()
    pickled: bytes = b""
    digest: str = ""  # changes when the plug-ins' code does
    hashes: tuple[str | None, ...] = ()  # A child cannot read a notebook's source, so it is told these.

    @classmethod
    def of(cls, names: Iterable[str]) -> "Bundle":
        if not (classes := {name: _classes[name] for name in names}):
            return cls()
        import cloudpickle

        pickled = cloudpickle.dumps(classes)
        sources = (getattr(inspect.getmodule(part), "__file__", None) for part in classes.values())
        code = b"".join(Path(source).read_bytes() for source in sources if source and os.path.isfile(source))
        return cls(tuple(_files), pickled, hash_of(pickled, code), tuple(hashes(classes).values()))

    def install(self) -> None:
        """Register the plug-ins in this process."""
        if self.pickled:
            import cloudpickle

            for file in self.files:
                load_file(file)
            _classes.update(classes := cloudpickle.loads(self.pickled))
            for part, known in zip(classes.values(), self.hashes, strict=True):
                _hashes.setdefault(part, known)
            # torch.compile looks for a function's globals in the module that it names, and a script's have none here.
            for part in classes.values():
                for _, method in inspect.getmembers(part, inspect.isfunction):
                    if (scope := inspect.unwrap(method).__globals__).get("__name__") == "__main__":
                        vars(sys.modules["__main__"]).update(scope)
