"""Hashes the source of a plug-in, so that a model is not run with other code than it was trained with.

The hash covers the class, and the statements of the user's own that define the names it uses. Each counts by its syntax
tree, which comments, layout, the file's place and the Python version do not change. The values of variables are never
read. They can differ between processes, as a device or the order of a set does, and would lock a user out of a model.
"""

import __future__

import ast
import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

from hchunk.support.hashing import json_hash

DIGITS = 12
ACCEPTED = "accepted_edits"  # the attribute in which a class lists the edits that changed nothing
_CELLS = "_ih"  # the variable in which IPython keeps the source of every cell that has run
_NO_EFFECT = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}  # fields of a syntax tree
_Definition = ast.FunctionDef | ast.ClassDef


def code_hash(part: type) -> str | None:
    """Return the hash of a class. It is None if Python has kept no source of it, as after `exec`."""
    reader = _Reader(part)
    if module := sys.modules.get(part.__module__):
        reader.follow(module, part.__name__, nested="." in part.__qualname__)
    return json_hash(sorted(reader.hashes))[:DIGITS] if reader.hashes else None


def is_in_notebook(part: type) -> bool:
    """Whether a notebook has this class under its name. A later cell may then redefine what the class uses."""
    module = sys.modules.get(part.__module__)
    return hasattr(module, _CELLS) and getattr(module, part.__name__, None) is part


class _Reader:
    """Collects the hash of each statement that a class depends on."""

    def __init__(self, part: type) -> None:
        self.part = part
        self.packages = {base.__module__.partition(".")[0] for base in part.__mro__ if hasattr(base, "role")}
        self.statements: dict[ModuleType, list[ast.stmt]] = {}
        self.followed: set[tuple[ModuleType, str]] = set()
        self.hashes: set[str] = set()

    def follow(self, module: ModuleType, name: str, *, nested: bool = False) -> None:
        """Add the statements that define a name, and all that they use. A `nested` class lies inside a function."""
        if (module, name) in self.followed or not self._is_own(module):
            return
        self.followed.add((module, name))
        if module not in self.statements:
            self.statements[module] = list(_statements(module))
        statements = self.statements[module]
        if nested:
            statements = [node for one in statements for node in ast.walk(one) if isinstance(node, ast.ClassDef)]
        for statement in reversed(statements):
            if isinstance(statement, ast.ImportFrom):
                self._follow_import(module, statement, name)
            elif _sets(statement, name):
                self._add(module, statement)
            if _replaces(statement, name):
                break

    def _follow_import(self, module: ModuleType, statement: ast.ImportFrom, name: str) -> None:
        for alias in statement.names:
            if (alias.asname or alias.name) in (name, "*") and name in vars(module):
                source = resolve_name("." * statement.level + (statement.module or ""), module.__package__)
                if source in sys.modules:
                    self.follow(sys.modules[source], alias.name if alias.asname else name)

    def _add(self, module: ModuleType, statement: ast.stmt) -> None:
        if isinstance(statement, ast.ClassDef):
            _strip(statement, is_plugin=statement.name == self.part.__name__)
        self.hashes.add(json_hash(_plain(statement)))
        attributes = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
        for name in _globals_of(statement):
            self._follow_use(module, name, attributes)

    def _follow_use(self, module: ModuleType, name: str, attributes: set[str]) -> None:
        """Follow a name. If it is a module, as in `helpers.squash`, follow the `attributes` that it has."""
        if not isinstance(value := vars(module).get(name), ModuleType):
            self.follow(module, name)
        elif self._is_own(value):
            for attribute in attributes & vars(value).keys():
                self._follow_use(value, attribute, attributes - {attribute})

    def _is_own(self, module: ModuleType) -> bool:
        """Whether a module is the user's or the plug-in's, and not a library's."""
        package, folders = module.__name__.partition(".")[0], PurePath(vars(module).get("__file__") or "").parts
        is_library = package in sys.stdlib_module_names or "site-packages" in folders or "dist-packages" in folders
        return package not in ("hchunk", "torch") and (package in self.packages or not is_library)


def _statements(module: ModuleType) -> Iterator[ast.stmt]:
    """Yield a module's top-level statements, with those under `if __name__ == "__main__"` one by one."""
    try:
        sources = vars(module).get(_CELLS) or [inspect.getsource(module)]
    except (OSError, TypeError):
        return
    for source in sources:
        with suppress(SyntaxError):  # Such a cell never ran.
            for statement in ast.parse(source).body:
                if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
                    yield from statement.body
                else:
                    yield statement


def _sets(node: ast.AST, name: str) -> bool:
    """Whether a statement sets the global `name`, or an item or an attribute of it."""
    if isinstance(node, _Definition):
        return node.name == name
    if isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return ast.unparse(node).replace("[", ".").partition(".")[0] == name
    return not isinstance(node, ast.comprehension) and any(_sets(child, name) for child in ast.iter_child_nodes(node))


def _replaces(statement: ast.stmt, name: str) -> bool:
    """Whether a statement makes the earlier ones that set `name` void, as a cell does that is run again."""
    if isinstance(statement, ast.ImportFrom):
        return any((alias.asname or alias.name) == name for alias in statement.names)
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return _sets(statement, name) and name not in _globals_of(statement)
    return isinstance(statement, _Definition) and statement.name == name


def _globals_of(statement: ast.stmt) -> Iterator[str]:
    """Yield the global names that a statement reads. The compiler tells them from local ones."""

    def read_by(code: CodeType) -> Iterator[str]:
        yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from read_by(inner)

    with suppress(SyntaxError):  # A `nonlocal` or an `await` does not compile out of its place.
        without_annotations = __future__.annotations.compiler_flag
        yield from read_by(compile(ast.Module([statement], []), "", "exec", without_annotations, optimize=0))


def _strip(kind: ast.ClassDef, *, is_plugin: bool) -> None:
    """Remove from a class what no model depends on: how it is registered, its accepted edits, its options' defaults."""
    kind.decorator_list = [one for one in kind.decorator_list if "register(" not in ast.unparse(one)]
    kind.body = [member for member in kind.body if not _sets(member, ACCEPTED)] or [ast.copy_location(ast.Pass(), kind)]
    for member in kind.body:
        if is_plugin and isinstance(member, ast.FunctionDef) and member.name == "__init__":
            defaults = member.args.kw_defaults
            member.args.kw_defaults = [None if isinstance(one, ast.Constant) else one for one in defaults]


def _plain(node: Any) -> Any:
    """Write a syntax tree without its docstrings and annotations. `ast.dump` would differ between Python versions."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _does_nothing(item)]
    if isinstance(node, ast.AnnAssign):
        return _plain(ast.Assign([node.target], node.value or ast.Constant(...)))
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _NO_EFFECT}
    if isinstance(node, ast.JoinedStr):  # Some versions add empty parts to an f-string.
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    return [type(node).__name__, {name: _plain(value) for name, value in fields.items() if value not in (None, [])}]


def _does_nothing(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
