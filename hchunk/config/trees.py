"""A config before it is checked: a tree of dicts, lists and text, from YAML, from Python values, or from overrides.

Every scalar in a tree is text or None, and the config's types read it. YAML's own guesses get `1e16`, `no` and `007`
wrong.
"""

import json
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml

from hchunk.errors import ArgumentError, HchunkError
from hchunk.support.files import read_bounded

Tree = dict[str, Any]
Override = str | tuple[str, Any]  # "KEY=VALUE", or a dotted key with a Python value

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, and refuses duplicate keys and trees past the limits."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count the values with every alias written out, since ten lines of aliases can stand for a billion."""
        mark = self.peek_event().start_mark
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested over the limit of {MAX_DEPTH} levels", problem_mark=mark)
        alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not alias:
            inside = {"sequence": node.value, "mapping": chain.from_iterable(node.value)}.get(node.id, ())
            node.size = 1 + sum(child.size for child in inside)
        if not hasattr(node, "size"):
            raise yaml.MarkedYAMLError(problem="an alias stands inside its own anchor", problem_mark=mark)
        if node.size > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"holds over the limit of {MAX_VALUES:,} values", problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f'duplicate key "{key.value}"', problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(~|null|Null|NULL|)$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), None)


def read_yaml(path: Path, name: str = "") -> Any:
    """Read a YAML file as a tree. Messages call the file `name`."""
    return _parse(read_bounded(path, MAX_BYTES), name or str(path))


def dump_yaml(tree: Tree) -> str:
    return yaml.safe_dump(tree, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def as_tree(value: Any, name: str, depth: int = 0) -> Any:
    """Copy a Python value into a tree. Raises `ArgumentError`, naming `name`, for what a config cannot hold."""
    if depth > MAX_DEPTH:
        raise ArgumentError(f"{name}: nested over the limit of {MAX_DEPTH} levels.")
    if hasattr(value, "tolist"):  # numpy's numbers and arrays
        value = value.tolist()
    if value is None or isinstance(value, str | os.PathLike):
        return value and os.fspath(value)
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return {str(key): as_tree(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_tree(item, name, depth + 1) for item in value]
    raise ArgumentError(f"{name}: a config cannot hold a {type(value).__name__}.")


def overridden(tree: Tree, overrides: Iterable[Override]) -> Tree:
    """Return a copy of the tree with each override written in, in order."""
    for override in overrides:
        key, value = _parsed(override) if isinstance(override, str) else (override[0], as_tree(*override[::-1]))
        if key.count(".") >= MAX_DEPTH:
            raise HchunkError(f'"{key[:40]}...": no key has more than {MAX_DEPTH} parts between dots.')
        tree = _assign(tree, key.split("."), value)
    return tree


def key_of(override: Override) -> str:
    return override.partition("=")[0] if isinstance(override, str) else override[0]


def as_text(value: Any, name: str) -> str:
    """Write a Python value as the VALUE of an override. A sweep records its points in that form."""
    as_tree(value, name)  # It refuses what a config cannot hold.

    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else as_tree(other, name)

    # JSON is YAML too, but PyYAML reads neither a pair of surrogates nor most control characters.
    text = json.dumps(value, ensure_ascii=False, default=plain)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def dotted(tree: Mapping[str, Any], whole: Iterable[str] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its dotted key. An empty dict is a leaf, and so is the value of a key in `whole`."""
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and name not in whole:
            yield from dotted(value, whole, f"{name}.")
        else:
            yield name, value


def _parsed(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not equals:
        raise HchunkError(f'"{override}": write an override as KEY=VALUE, such as flops=1e15.')
    # Anything else is taken as it stands: YAML would stumble over `*.txt`, and cut `books #2` short.
    is_yaml = value in ("", "null") or value[0] in "[{'\""
    return key, _parse(value, override) if is_yaml else value


def _parse(text: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise HchunkError(f"{origin}{line}: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise HchunkError(f"{origin}: not UTF-8 text ({error.reason}, at position {error.position}).") from None
    except (RecursionError, ValueError, KeyError, AttributeError) as error:  # A wrong !!tag gives these.
        raise HchunkError(f"{origin}: cannot be read as YAML ({error}).") from None


def _assign(tree: Any, keys: list[str], value: Any) -> Any:
    """Return a changed copy, since YAML anchors can share one mapping between arms."""
    if not keys:
        return value
    tree = tree if isinstance(tree, dict) else {}
    return tree | {keys[0]: _assign(tree.get(keys[0]), keys[1:], value)}
