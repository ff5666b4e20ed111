"""Check the arguments of public functions: their types, through pydantic, and the values that several of them share."""

import difflib
import functools
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from inspect import Parameter, Signature, signature
from types import NoneType, UnionType
from typing import Annotated, Any, ParamSpec, TypeVar, Union, Unpack, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, Field, InstanceOf, ValidationError, validate_call

from hchunk.errors import ArgumentError, HchunkError
from hchunk.support.files import PathLike
from hchunk.support.progress import showing_in_notebook

OneOrMore = PathLike | Iterable[PathLike]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

PRECISIONS = ("float32", "bfloat16")
MAX_SHIFT = 4  # bytes, which reach across any one character

# What a message asks for, by the type of pydantic's error, or by the class that an instance check names.
_EXPECTED = {
    "bool_type": "True or False",
    "int_type": "a whole number",
    "float_type": "a number",
    "bytes_type": "bytes",
    "list_type": "a list",
    "str": "a string",
    "PathLike": "a path",
    "Mapping": "a dict",
    "Iterable": "a list",
    "NoneType": "None",
    "Model": "a loaded Model",
}


def listed(values: OneOrMore) -> list[str]:
    """Return one path or string, or several, as a list of strings."""
    return [os.fspath(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]


def one_of(choices: Collection[str], name: str, value: str) -> str:
    """Return the value of the argument `name`, or raise `HchunkError` if it is not among the choices."""
    if value not in choices:
        raise HchunkError(f'{name}: "{value}" is not one of {", ".join(choices)}.')
    return value


def checked_shift(shift: int | None) -> int | None:
    """Return the shift of boundaries, or raise `HchunkError` if it is out of range."""
    if shift and abs(shift) > MAX_SHIFT:
        raise HchunkError(f"--shift must be a whole number from -{MAX_SHIFT} to {MAX_SHIFT}.")
    return shift


def public(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Make a function check its arguments against its annotations, and show its progress in a notebook.

    A call that does not fit raises `ArgumentError`, which names the function and the argument.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keys: Any) -> Returned:
        try:
            arguments, checked = _validator(function)(*arguments, **keys)
        except ValidationError as error:
            faults = error.errors()
            if raised := [fault["ctx"]["error"] for fault in faults if "error" in fault.get("ctx", ())]:
                raise raised[0] from None  # The caller's own generator raised it.
            raise ArgumentError(f"{function.__name__}: {_message(faults, _parameters(function))}") from None
        with showing_in_notebook():
            return function(*arguments, **{key: checked[key] for key in keys})

    return call


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    """Return the function's parameters, with `**keys: Unpack[SomeTypedDict]` as one optional parameter for each key."""
    found = []
    for parameter in signature(function).parameters.values():
        if get_origin(parameter.annotation) is Unpack:
            hints = get_type_hints(get_args(parameter.annotation)[0])
            found += [Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=hints[key]) for key in hints]
        else:
            found.append(parameter)
    return found


@functools.cache
def _validator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Build a function that checks `function`'s arguments and returns them, so that no error of its body is caught."""

    def arguments_of(*arguments: Any, **keys: Any) -> Any:
        return arguments, keys

    parameters = _parameters(function)
    arguments_of.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    arguments_of.__annotations__ = {parameter.name: _rule(parameter.annotation) for parameter in parameters}
    return validate_call(config={"strict": True, "arbitrary_types_allowed": True})(arguments_of)


def _rule(hint: Any) -> Any:
    """Rewrite an annotation for pydantic, which would copy a mapping and wrap a data set in an iterator."""
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Any, Parameter.empty):
        return Any
    if kind in (Union, UnionType):
        return Annotated[Union[tuple(map(_rule, inner))], Field(union_mode="left_to_right")]  # noqa: UP007
    if kind is Iterable and inner != (Any,):
        return Annotated[list[_rule(inner[0])], Field(fail_fast=True), BeforeValidator(_as_list)]  # type: ignore[misc]
    if kind in (bool, int, float, bytes):
        return Annotated[kind, BeforeValidator(_as_builtin)]
    return InstanceOf[kind] if isinstance(kind, type) else hint  # type: ignore[misc,valid-type]


def _as_builtin(value: Any) -> Any:
    """Return the same value in Python's own type: for a scalar of numpy's or torch's, for 1e6, and for a bytearray."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return bytes(value) if isinstance(value, bytearray) else value


def _as_list(value: Any) -> Any:
    """Return an iterable's items, or a string as a list of one. A dict or a table would give only its keys."""
    if not isinstance(value, Iterable) or isinstance(value, Mapping) or hasattr(value, "columns"):
        return value
    return [value] if isinstance(value, str) else list(value)


def _message(faults: list[Any], parameters: list[Parameter]) -> str:
    """Describe one of the faults that pydantic found. A missing argument comes last, since a typo also causes one."""
    first = min(faults, key=lambda fault: fault["type"].startswith("missing"))
    kind, where, names = first["type"], first["loc"][0], [parameter.name for parameter in parameters]
    if kind == "unexpected_positional_argument":
        by_name = ", ".join(parameter.name for parameter in parameters if parameter.kind is Parameter.KEYWORD_ONLY)
        return "too many positional arguments." + (f" These go by name: {by_name}." if by_name else "")
    name = names[where] if isinstance(where, int) else where
    if kind == "unexpected_keyword_argument":
        nearest = difflib.get_close_matches(name, set(names) - {"self"}, n=1, cutoff=0)
        return f'has no argument "{name}".' + (f' Did you mean "{nearest[0]}"?' if nearest else "")
    if kind == "multiple_argument_values":
        return f'the argument "{name}" is given twice.'
    if kind.startswith("missing"):
        return f'the argument "{name}" is missing.'
    return _wrong_type(name, [fault for fault in faults if fault["loc"][0] == where])


def _wrong_type(name: str, faults: list[Any]) -> str:
    """Say what an argument, or else its wrong item, should be. A union has one fault for each of its types."""
    by_item: dict[str, list[Any]] = {}
    for fault in faults:
        by_item.setdefault("".join(f"[{at}]" for at in fault["loc"][1:] if isinstance(at, int)), []).append(fault)
    item = max(by_item, key=len)
    *others, last = dict.fromkeys(map(_expected, by_item[item]))
    expected = f"{', '.join(others)} or {last}" if others else last
    return f"{name}{item} should be {expected}, not {_brief(by_item[item][0]['input'])}."


def _expected(fault: Any) -> str:
    kind = fault.get("ctx", {}).get("class", fault["type"])
    return _EXPECTED.get(kind) or fault["msg"].removeprefix("Input should be ")


def _brief(value: Any) -> str:
    plain = isinstance(value, str | bytes | int | float | list | tuple | NoneType)
    return reprlib.repr(value) if plain else f"a {type(value).__name__}"
