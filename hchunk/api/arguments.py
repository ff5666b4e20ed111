"""Checks on the arguments that several calls share."""

import os
from collections.abc import Collection, Iterable

from hchunk.config import Reading
from hchunk.config_file import validate
from hchunk.errors import HchunkError
from hchunk.files import PathLike

OneOrMore = PathLike | Iterable[PathLike]

PRECISIONS = ("float32", "bfloat16")


def listed(values: OneOrMore) -> list[str]:
    return [os.fspath(each) for each in ([values] if isinstance(values, str | os.PathLike) else values)]


def one_of(choices: Collection[str], name: str, value: str) -> str:
    if value not in choices:
        raise HchunkError(f'{name}: "{value}" is not one of {", ".join(choices)}.')
    return value


def reading(
    field: str,
    data_format: str,
    *,
    encoding: str | None = None,
    group: str | None = None,
    exclude: OneOrMore = (),
    max_bytes: int | str | None = None,
    fasta_upper: bool = False,
    fasta_split_at_n: int | None = None,
) -> Reading:
    """The keys of `data` that say how to read files, from the arguments that stand for them."""
    keys = {"field": field, "format": data_format, "encoding": encoding, "group": group, "max_bytes": max_bytes}
    fasta = {"upper": fasta_upper, "split_at_n": fasta_split_at_n}
    return validate(Reading, keys | {"exclude": listed(exclude) or None, "fasta": fasta}, "data")
