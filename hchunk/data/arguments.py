"""The arguments of the public functions that say how to read text."""

from typing import Any, TypedDict

from hchunk.config import Reading
from hchunk.config.base import validate
from hchunk.data.formats.base import to_bytes
from hchunk.support.arguments import OneOrMore, listed

_CONFIG_KEYS = {"data_format": "format", "fasta_upper": "upper", "fasta_split_at_n": "split_at_n"}


class ReadingOptions(TypedDict, total=False):
    """Each stands for a key of the config's `data` section, and None for its default."""

    field: str | None
    data_format: str | None
    group: str | None
    encoding: str | None
    separator: str | None
    exclude: OneOrMore | None
    max_bytes: int | None
    fasta_upper: bool | None
    fasta_split_at_n: int | None


def given_keys(options: ReadingOptions) -> dict[str, Any]:
    """The options that were given, by the last part of their key in the config."""
    given = options | {"exclude": listed(options.get("exclude") or ()) or None}
    return {_CONFIG_KEYS.get(name, name): value for name, value in given.items() if value is not None}


def reading_of(keys: dict[str, Any]) -> Reading:
    """Validate keys in the form that `given_keys` returns."""
    fasta = {key: keys[key] for key in ("upper", "split_at_n") if key in keys}
    return validate(Reading, {key: keys[key] for key in keys if key not in fasta} | {"fasta": fasta}, "data")


def as_bytes(text: bytes | str) -> bytes:
    return to_bytes(text) if isinstance(text, str) else bytes(memoryview(text))
