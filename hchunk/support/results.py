"""The base of every result: typed fields for our code, and a plain dict for JSON and for users' programs."""

import pkgutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, ClassVar, Self, Union, dataclass_transform, get_args, get_origin, get_type_hints

import yaml

from hchunk.errors import ArgumentError
from hchunk.report.display import View, as_html, as_text, view
from hchunk.support.files import RESULTS_VERSION
from hchunk.support.local_paths import shareable

if TYPE_CHECKING:
    import pandas

_REQUIRED: Any = object()


@dataclass_transform(kw_only_default=True)
class _Fields:
    """Tells a type checker that subclasses take their fields as keyword arguments, as dataclasses do."""


class Result(dict[str, Any], _Fields):
    """Declare fields as in a dataclass. Each is both `result.name` and `result["name"]`.

    A field whose default is None has no key while it is None. Any other field always has one.
    """

    _defaults: ClassVar[dict[str, Any]] = {}
    _main_table: ClassVar[str] = "arms"  # the field that `to_pandas` takes by default
    _quoted: ClassVar[tuple[str, ...]] = ()  # fields that quote users' text, which `shareable` must not shorten

    def __init_subclass__(cls) -> None:
        own = {name: vars(cls).get(name, _REQUIRED) for name in cls.__annotations__}
        cls._defaults = {name: value for base in cls.__mro__[::-1] for name, value in _defaults_of(base).items()} | own
        for name in own:
            if hasattr(dict, name):
                raise TypeError(f"{cls.__name__}.{name} would hide the dict's own {name}")
            setattr(cls, name, _field(name))

    def __init__(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None, /, **fields: Any) -> None:
        if items is not None:  # Libraries copy a dict by calling its class on it.
            super().__init__(items, **fields)
            return
        values = self._defaults | fields
        if wrong := [name for name, value in values.items() if value is _REQUIRED or name not in self._defaults]:
            raise TypeError(f"{type(self).__name__}: missing or unknown fields: {', '.join(wrong)}")
        for name, value in values.items():
            setattr(self, name, value)

    @classmethod
    def parse(cls, content: Mapping[str, Any]) -> Self:
        """Give stored JSON its types. No key is added, removed or checked."""
        hints, result = get_type_hints(cls), cls.__new__(cls)
        result.update({name: _parsed(hints.get(name), value) for name, value in content.items()})
        return result

    def replace(self, **changes: Any) -> Self:
        """Return a shallow copy with some fields changed."""
        result = self.copy()
        for name, value in changes.items():
            if name not in self._defaults:
                raise TypeError(f"{type(self).__name__} has no field {name}")
            setattr(result, name, value)
        return result

    def to_pandas(self, table: str | None = None) -> "pandas.DataFrame":
        """Return one of the result's lists or dicts of records as a data frame.

        Args:
            table: The field to take, such as "arms" or "comparisons". The default is the result's main table.

        Returns:
            A row for each record. A dict's keys become the index, and nested fields get columns such as `by.kind`.

        Raises:
            ArgumentError: `table` is not a field that holds records.
        """
        import pandas

        tables = [name for name, value in self.items() if _records(value)]
        table = table or (self._main_table if self._main_table in self else next(iter(tables), ""))
        if not isinstance(table, str) or (records := _records(self.get(table))) is None:
            raise ArgumentError(f"to_pandas: table should be one of {', '.join(tables) or 'none'}, not {table!r}.")
        frame = pandas.json_normalize(records)
        return frame.set_axis(list(self[table])) if isinstance(self[table], dict) else frame

    def __repr__(self) -> str:
        return as_text(self._view()).strip("\n") or super().__repr__()

    def _repr_html_(self) -> str | None:
        return as_html(shareable(self)._view())

    def _view(self) -> View:
        with suppress(AttributeError, LookupError):  # A user may have deleted keys. The result then shows as a dict.
            return list(view(self))
        return []

    def copy(self) -> Self:
        result = type(self)(self)
        vars(result).update(vars(self))
        return result

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        result = self.copy()
        result.update(deepcopy(dict(self), memo))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled, (f"{type(self).__module__}.{type(self).__qualname__}", dict(self), vars(self))

    def __or__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        result = self.copy()
        result.update(other)
        return result


def unpickled(name: str, content: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Rebuild a pickled result, as a plain dict if its class has moved. Users' pickles refer to this function."""
    try:
        result = pkgutil.resolve_name(name)(content)
    except (ImportError, AttributeError, ValueError):
        return content
    vars(result).update(state)
    return result


def _records(value: Any) -> list[dict[str, Any]] | None:
    """Return the records of a list or a dict of records, and None for any other value."""
    records = list(value.values()) if isinstance(value, dict) else value
    if isinstance(records, list) and all(isinstance(record, dict | NoneType) for record in records):
        return [record or {} for record in records]
    return None


def _defaults_of(base: type) -> dict[str, Any]:
    return vars(base).get("_defaults", {})


def _field(name: str) -> property:
    """Return a property that reads and writes the key `name`."""

    def read(result: Result) -> Any:
        if (value := result.get(name, result._defaults[name])) is _REQUIRED:
            raise AttributeError(f"this {type(result).__name__} has no {name}")
        return value

    def write(result: Result, value: Any) -> None:
        if value is None and result._defaults[name] is None:
            result.pop(name, None)
        else:
            result[name] = value

    return property(read, write)


def _parsed(hint: Any, value: Any) -> Any:
    """Turn the dicts inside a JSON value into the results that its type hint names."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return _parsed(arguments[0], value)
    if isinstance(value, dict) and origin is dict:
        return {key: _parsed(arguments[1], item) for key, item in value.items()}
    if isinstance(value, dict) and origin is None and isinstance(hint, type) and issubclass(hint, Result):
        return hint.parse(value)
    return [_parsed(arguments[0], item) for item in value] if isinstance(value, list) and origin is list else value


class Versioned(Result):
    """A whole result, as a file or `--json` holds it."""

    format_version: int = RESULTS_VERSION


# PyYAML looks up a value's exact type, so it would not dump a result as a dict.
for dumper in (yaml.Dumper, yaml.SafeDumper):
    dumper.add_multi_representer(Result, dumper.represent_dict)
