"""Hashes the code of a plug-in, so that a model is never run with other code than it was trained with.

The hash covers the class, and all the functions, classes and constants of the user's own that it refers to. A function
counts by its syntax tree, which comments, layout, the file's place and the Python version do not change. A library's
function or class counts by its name alone.
"""

import ast
import dis
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

from hchunk.support.hashing import hash_of, json_hash

DIGITS = 12
ACCEPTED = "accepted_edits"  # the attribute in which a class lists the edits that changed nothing
_NO_EFFECT = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}  # fields of a syntax tree
_Function = ast.FunctionDef | ast.Lambda
_OPTION = int, float, str, list, tuple, dict, NoneType  # what an option's default can be

# What each piece of code and each container held when it was first seen, by its id. A file may be edited while its
# code runs, and a dict may fill up as a cache. Each entry also holds the object, so that its id is not reused.
_first_seen: dict[int, tuple[object, Any]] = {}


def code_hash(part: type) -> str | None:
    """Return the hash of a class. It is None if Python has kept no source of it, as after `exec`."""
    walk = _Walk(part)
    description = walk.describe(part)
    return json_hash(description)[:DIGITS] if walk.has_source else None


class _Walk:
    """Describes a class, and all that it refers to, in values that JSON can hold."""

    def __init__(self, part: type) -> None:
        self.packages = {base.__module__.partition(".")[0] for base in part.__mro__ if hasattr(base, "role")}
        self.init = vars(part).get("__init__")
        self.seen: dict[int, int] = {}
        self.has_source = False

    def describe(self, value: Any) -> Any:
        # Arrays and dtypes are known without importing torch, which `hchunk --help` must not wait for.
        if hasattr(type(value), "tolist"):
            return _first(value, lambda array: hash_of(ascii(array.tolist())))
        if isinstance(value, int | float | complex | str | bytes | range | None) or type(value).__name__ == "dtype":
            return ascii(value)
        if isinstance(value, tuple):
            return list(map(self.describe, value))
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, _first(value, copy)), key=repr)
        if isinstance(value, re.Pattern):
            return self.describe((value.pattern, value.flags))
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, partial):
            return self.describe((value.func, value.args, *sorted(value.keywords.items())))
        if not (isinstance(value, list | dict) or self._is_own(value)):
            # A library's decorator keeps the user's function in one of these.
            inner = (getattr(value, name, None) for name in ("__wrapped__", "__func__", "fn", "_init_fn"))
            if not isinstance(value, ModuleType) and (wrapped := next(filter(callable, inner), None)):
                return self.describe(wrapped) if self._is_own(inspect.unwrap(wrapped)) else _name(value)
            return _name(value)
        if id(value) in self.seen:
            return self.seen[id(value)]
        self.seen[id(value)] = len(self.seen)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, list | dict):
            held = _first(value, copy)
            return self.describe(tuple(held.items() if isinstance(held, dict) else held))
        state = _first(value, lambda _: dict(getattr(value, "__dict__", {})))
        return self.describe((type(value), *sorted(item for item in state.items() if item[0][0] != "_")))

    def _is_own(self, value: Any) -> bool:
        """Whether a module, a function, a class or an object's class is the user's, and not a library's."""
        if isinstance(value, FunctionType):
            name = value.__globals__.get("__name__", "")
        else:
            kind = value if isinstance(value, type) else type(value)
            name = value.__name__ if isinstance(value, ModuleType) else kind.__module__
        package = name.partition(".")[0]
        folders = PurePath(getattr(sys.modules.get(name), "__file__", None) or "").parts
        is_library = package in sys.stdlib_module_names or bool({"site-packages", "dist-packages"} & {*folders})
        return package not in ("hchunk", "torch") and (package in self.packages or not is_library)

    def _class(self, kind: type) -> Any:
        methods = map(inspect.unwrap, vars(kind).values())
        trees = [tree for method in methods if isinstance(method, FunctionType) for tree in _trees(method.__code__)]
        # What a method sets on the class itself, such as a count of calls, is state and not code.
        state = {
            node.attr
            for tree in trees
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store and ast.unparse(node.value) != "self"
        }
        members = {
            name: self.describe(member)
            for name, member in sorted(vars(kind).items())
            if name != ACCEPTED and name not in state and not self._is_pythons(name, member)
        }
        return [self.describe(kind.__bases__), members]

    def _is_pythons(self, name: str, member: Any) -> bool:
        """Whether Python or a library added this member, as it does to a dataclass. Those vary with the version."""
        function = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
        if isinstance(function, FunctionType) and self._is_own(function) and _trees(function.__code__):
            return name.startswith("__annotate")
        return name.startswith("_") and (name.endswith("_") or function is not None)

    def _function(self, function: FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        self.has_source |= bool(trees := _trees(code))
        # The defaults are left out of the syntax, since their values are described below.
        syntax = [
            _plain([getattr(tree, "decorator_list", []), inspect.getargs(code).args, tree.body]) for tree in trees
        ]
        used = {name: scope[name] for name in _names(code, "LOAD_GLOBAL") if name in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                used[name] = cell.cell_contents
        # A variable that the function sets is its state, and a name such as __file__ is Python's.
        state = set(_names(code, "STORE_GLOBAL", "STORE_DEREF"))
        used = {name: value for name, value in used.items() if name not in state and not name.endswith("__")}
        attributes = set(_names(code, "LOAD_ATTR", "LOAD_METHOD"))
        outside = {name: self._used(value, attributes) for name, value in sorted(used.items())}
        # A model stores the values of its options, so their defaults make no difference to it.
        keywords = sorted((function.__kwdefaults__ or {}).items())
        keywords = [
            (name, value) for name, value in keywords if not (function is self.init and isinstance(value, _OPTION))
        ]
        return [syntax, outside, self.describe((function.__defaults__, *keywords))]

    def _used(self, value: Any, attributes: set[str]) -> Any:
        """Describe a variable. Of the user's own module, only the `attributes` that the function reads count."""
        if not (isinstance(value, ModuleType) and self._is_own(value)):
            return self.describe(value)
        return {
            name: self._used(vars(value)[name], attributes - {name}) for name in sorted(attributes & {*vars(value)})
        }


def _name(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _first(value: Any, read: Any) -> Any:
    if id(value) not in _first_seen:
        _first_seen[id(value)] = value, read(value)
    return _first_seen[id(value)][1]


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    """Yield the names that these operations take, in the code and in the functions inside it."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner, *operations)


def _trees(code: CodeType) -> list[_Function]:
    """Return the syntax tree of a function, or of each lambda on its line. The list is empty if there is no source."""

    def read(code: CodeType) -> list[_Function]:
        linecache.checkcache(code.co_filename)
        lines = linecache.getlines(code.co_filename) if code.co_filename != "<string>" else []
        return [
            tree
            for tree in _functions_in("".join(lines))
            if getattr(tree, "name", "<lambda>") == code.co_name
            and min(part.lineno for part in (tree, *getattr(tree, "decorator_list", ()))) == code.co_firstlineno
        ]

    return _first(code, read)


@lru_cache(8)
def _functions_in(source: str) -> list[_Function]:
    with suppress(SyntaxError):
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, _Function)]
    return []


def _plain(node: Any) -> Any:
    """Write a syntax tree without its docstrings and annotations. `ast.dump` would differ between Python versions."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not (isinstance(item, ast.Expr) and type(item.value) is ast.Constant)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _NO_EFFECT}
    if isinstance(node, ast.JoinedStr):  # Some versions add empty parts to an f-string.
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    return [type(node).__name__, {name: _plain(value) for name, value in fields.items() if value not in (None, [])}]
