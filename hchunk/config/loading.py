"""Reads a preset or a YAML file, applies KEY=VALUE overrides, and explains any mistake."""

import difflib
import json
import os
import re
import reprlib
from collections.abc import Hashable, Iterable, Mapping
from importlib import resources
from itertools import chain
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, NamedTuple, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hchunk.config import Config
from hchunk.config.inheritance import with_inherited
from hchunk.config.migrations import as_begun
from hchunk.config.recipes import renamed
from hchunk.config.sizes import SizeTable
from hchunk.config.starts import with_starts
from hchunk.errors import ArgumentError, HchunkError, naming
from hchunk.support.files import PathLike, read_bounded

Checked = TypeVar("Checked", bound=BaseModel)

ConfigSource = PathLike | Mapping[str, Any]

MAX_BYTES = 2**20
MAX_KEY_PARTS = 32
MAX_VALUES = 100_000
MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the config's types to read: YAML's own guesses get `1e16`, `no` and `007` wrong."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts values as they would be with every alias written out, where ten lines can stand for a billion."""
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


def presets() -> dict[str, Path]:
    files = Path(str(resources.files("hchunk.configs"))).glob("*.yaml")
    return {file.stem: file for file in sorted(files)}


class Template(NamedTuple):
    """A config as it was written, before overrides and checks."""

    name: str  # for messages
    tree: dict[str, Any]
    path: Path | None = None  # the file that it was read from
    recipes: dict[str, str] = {}  # for a run that an earlier release began: today's name for what a recipe was then
    begun: dict[str, Any] | None = None  # the stored config, if a run from before format 8 is to go on

    @classmethod
    def read(cls, source: ConfigSource, name: str = "") -> "Template":
        """`source` is a YAML file, a preset's name, or a dict of what such a file would hold."""
        if isinstance(source, Mapping):
            return cls("config", _parse(_as_yaml(source, "config"), "config"))
        path, name = Path(source) if Path(source).is_file() else presets().get(str(source)), name or str(source)
        if path is None:
            raise HchunkError(f"{name}: no such config file or preset (the presets are: {', '.join(presets())}).")
        if not isinstance(tree := read_yaml(path, name), dict):
            raise HchunkError(f"{name}: a config is a YAML mapping with the keys data, flops and arms.")
        return cls(name, tree, path)

    def changed(self, overrides: Iterable[str]) -> "Template":
        """With the overrides written in."""
        tree, begun_arms = renamed(overridden(self.tree, overrides), self.recipes), []
        if self.begun:
            tree = as_begun(tree, self.begun["data"], begun_arms := list(self.begun["arms"]))
        return Template(self.name, with_inherited(renamed(self.tree, self.recipes), tree, begun_arms))

    def config(self, overrides: Iterable[str] = ()) -> Config:
        changed = self.changed(overrides)
        tree = {key: value for key, value in changed.tree.items() if key not in ("size", "sizes")}
        if "sizes" in changed.tree:
            tree = changed.dial().fill(tree)
        elif "size" in changed.tree:
            raise HchunkError(f'{self.name}: "size" picks a row of "sizes", which it lacks. The preset auto has both.')
        with naming(self.name):
            tree = with_starts(tree)
        return validate(Config, tree, self.name)

    def dial(self) -> SizeTable:
        return validate(
            SizeTable, {key: self.tree[key] for key in SizeTable.model_fields if key in self.tree}, self.name
        )


def read_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    return Template.read(source).config(overrides)


def read_yaml(path: Path, name: str = "") -> Any:
    """Read a YAML file, leaving its scalars as text."""
    return _parse(read_bounded(path, MAX_BYTES), name or str(path))


def overridden(tree: Any, overrides: Iterable[str]) -> Any:
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise HchunkError(f'"{override}": write an override as KEY=VALUE, such as flops=1e15.')
        if key.count(".") >= MAX_KEY_PARTS:
            raise HchunkError(f'"{key[:40]}...": no key has more than {MAX_KEY_PARTS} parts between dots.')
        # Anything else is taken as it stands: YAML would stumble over `*.txt`, and cut `books #2` short.
        structured = value in ("", "null") or value[0] in "[{'\""
        tree = _assign(tree, key.split("."), _parse(value, override) if structured else value)
    return tree


def as_override(key: str, *values: Any) -> str:
    """KEY=VALUE for a Python value. Several make the KEY=A,B,C of a sweep."""
    if not values:
        raise ArgumentError(f"{key}: has no values to sweep. For an empty list, write [[]].")
    return f"{key}={','.join(_as_yaml(value, key) for value in values)}"


def _as_yaml(value: Any, name: str) -> str:
    """JSON is YAML too, but for two things: PyYAML reads neither a pair of surrogates nor most control characters."""

    def plain(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, Mapping | range):
            return dict(other) if isinstance(other, Mapping) else list(other)
        if hasattr(other, "tolist"):  # numpy's numbers and arrays
            return other.tolist()
        raise TypeError(f"a config cannot hold a {type(other).__name__}")

    try:
        text = json.dumps(value, ensure_ascii=False, default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name}: {error}.") from None
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def to_yaml(config: Config) -> str:
    return dump_yaml(config.model_dump())


def dump_yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def validate(kind: type[Checked], tree: Any, origin: str) -> Checked:
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, so it goes first.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise HchunkError(f"{origin}: {_explain(kind, first)}") from None


def _parse(text: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise HchunkError(f"{origin}{line}: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise HchunkError(f"{origin}: not UTF-8 text ({error.reason}, at position {error.position}).") from None
    except (RecursionError, ValueError, KeyError, AttributeError) as error:  # The last three: a misused !!tag.
        raise HchunkError(f"{origin}: cannot be read as YAML ({error}).") from None


def _assign(tree: Any, keys: list[str], value: Any) -> Any:
    """A changed copy, since YAML anchors can share one mapping between arms."""
    if not keys:
        return value
    tree = tree if isinstance(tree, dict) else {}
    return tree | {keys[0]: _assign(tree.get(keys[0]), keys[1:], value)}


def _explain(kind: type[BaseModel], error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"] if part != "[key]"]
    key = ".".join(path)
    match error["type"]:
        case "extra_forbidden":
            valid = _keys_at(kind, path[:-1])
            nearest = difflib.get_close_matches(path[-1], valid, n=1, cutoff=0)[0]
            return f'unknown key "{key}". Did you mean "{nearest}"? The keys here are: {", ".join(valid)}.'
        case "missing":
            return f'the key "{key}" is missing.'
        case "value_error":
            return f"{key}: {error['ctx']['error']}.".removeprefix(": ")
        case "model_type" | "dict_type":
            return f"{key}: should be a mapping of keys to values, not {reprlib.repr(error['input'])}."
        case "string_pattern_mismatch":
            return f"{key}: an arm's name becomes a folder, so use up to 64 letters, digits, - and _."
    return f"{key}: {error['msg'].removeprefix('Input ')} (it is {reprlib.repr(error['input'])})."


def _keys_at(kind: Any, path: list[str]) -> list[str]:
    for name in path:
        kind = get_args(kind)[1] if get_origin(kind) is dict else kind.model_fields[name].annotation
        if isinstance(kind, UnionType):
            kind = get_args(kind)[0]
    return list(kind.model_fields)
