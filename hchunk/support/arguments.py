"""What every public function does first: it checks its arguments against its annotations, and shows its progress.

Check and normalise the arguments that several public functions share.
"""

import difflib
import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from numbers import Real
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from hchunk.errors import ArgumentError, HchunkError
from hchunk.support.files import PathLike
from hchunk.support.progress import showing_progress

OneOrMore = PathLike | Iterable[PathLike]

PRECISIONS = ("float32", "bfloat16")
MAX_SHIFT = 4  # bytes, which reach across any one character


def listed(values: OneOrMore) -> list[str]:
    return [os.fspath(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]


def one_of(choices: Collection[str], name: str, value: str) -> str:
    if value not in choices:
        raise HchunkError(f'{name}: "{value}" is not one of {", ".join(choices)}.')
    return value


def checked_shift(shift: int | None) -> int | None:
    if shift and abs(shift) > MAX_SHIFT:
        raise HchunkError(f"--shift must be a whole number from -{MAX_SHIFT} to {MAX_SHIFT}.")
    return shift


Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_NAMES: dict[Any, str] = {
    str: "a string",
    bytes: "bytes",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    os.PathLike: "a path",
    Mapping: "a dict",
    NoneType: "None",
}
_WRONG: Any = object()


def public(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """A call that does not fit the signature raises an `ArgumentError`, which names the argument."""
    signature, title = inspect.signature(function), function.__name__

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keys: Arguments.kwargs) -> Returned:
        if unknown := [key for key in keys if key not in signature.parameters]:
            nearest = difflib.get_close_matches(unknown[0], signature.parameters.keys() - {"self"}, n=1, cutoff=0)[0]
            raise ArgumentError(f'{title}: has no argument "{unknown[0]}". Did you mean "{nearest}"?')
        try:
            bound = signature.bind_partial(*arguments, **keys)
        except TypeError as error:
            by_name = inspect.getfullargspec(function).kwonlyargs
            hint = f" These go by name: {', '.join(by_name)}." if by_name and "positional" in str(error) else ""
            raise ArgumentError(f"{title}: {error}.{hint}") from None
        for name, value in bound.arguments.items():
            bound.arguments[name] = _checked(value, signature.parameters[name].annotation, f"{title}: {name}")
        for name, parameter in signature.parameters.items():
            if name not in bound.arguments and parameter.default is parameter.empty:
                raise ArgumentError(f'{title}: the argument "{name}" is missing.')
        with showing_progress():
            return function(*bound.args, **bound.kwargs)

    return call


def _checked(value: Any, hint: Any, name: str) -> Any:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    for option in options:
        if (fitted := _fitted(value, option, name)) is not _WRONG:
            return fitted
    raise ArgumentError(f"{name} should be {_described(hint)}, not {_brief(value)}.")


def _fitted(value: Any, hint: Any, name: str) -> Any:
    """The value as the function should get it, or _WRONG. numpy's and torch's scalars stand for Python's."""
    kind = get_origin(hint) or hint
    if kind in (Any, inspect.Parameter.empty):
        return value
    if kind is bool:
        return flag if isinstance(flag := _scalar(value), bool) else _WRONG
    if kind in (int, float):
        return _number(value, kind)
    if kind is bytes:
        with suppress(TypeError, ValueError):
            return bytes(value) if memoryview(value).itemsize == 1 else _WRONG
        return _WRONG
    if kind is Iterable:
        return _items(value, get_args(hint)[0], name)
    return value if isinstance(value, kind) else _WRONG


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _number(value: Any, kind: type) -> Any:
    if isinstance(number := _scalar(value), Real) and not isinstance(number, bool):
        with suppress(ValueError, OverflowError):
            return kind(number) if kind is float or kind(number) == number else _WRONG
    return _WRONG


def _items(values: Any, hint: Any, name: str) -> Any:
    kinds = get_args(hint) or (hint,)
    if not isinstance(values, Iterable):
        return _WRONG
    if hint is Any or (isinstance(values, str) and str in kinds):  # One string stands for a list of one.
        return values
    if isinstance(values, str) or (isinstance(values, bytes) and hint is not int):
        return _WRONG
    if bytes in kinds and (isinstance(values, Mapping) or hasattr(values, "columns")):
        raise ArgumentError(f'{name} is a {type(values).__name__}, whose keys are no texts. Pick one, as in ["text"].')
    return [item if type(item) in kinds else _checked(item, hint, f"{name}[{at}]") for at, item in enumerate(values)]


def _described(hint: Any) -> str:
    if get_origin(hint) in (Union, UnionType):
        *others, last = dict.fromkeys(map(_described, get_args(hint)))
        return f"{', '.join(others)} or {last}" if others else last
    if (kind := get_origin(hint) or hint) is Iterable:
        return "a list"
    return _NAMES.get(kind) or f"a loaded {kind.__name__}"


def _brief(value: Any) -> str:
    plain = isinstance(value, str | bytes | int | float | list | tuple | NoneType) or type(value) is dict
    return reprlib.repr(value) if plain else f"a {type(value).__name__}"
