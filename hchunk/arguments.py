"""Check and normalise the arguments that several public functions share."""

import os
from collections.abc import Collection, Iterable

from hchunk.errors import HchunkError
from hchunk.files import PathLike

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
