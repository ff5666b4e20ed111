"""Check the public functions' arguments that say which text to read, and how."""

from hchunk.config import Reading
from hchunk.config.base import validate
from hchunk.data.corpus.documents import to_bytes
from hchunk.support.arguments import OneOrMore, listed


def as_bytes(text: bytes | str) -> bytes:
    return to_bytes(text) if isinstance(text, str) else bytes(memoryview(text))


def reading(
    field: str,
    data_format: str,
    encoding: str | None = None,
    exclude: OneOrMore = (),
    max_bytes: int | str | None = None,
    fasta_upper: bool = True,
    fasta_split_at_n: int | None = None,
    separator: str | None = None,
    *,
    group: str | None = None,
) -> Reading:
    """Validate the arguments that stand for keys of the config's `data` section."""
    keys = {"field": field, "format": data_format, "encoding": encoding, "group": group, "max_bytes": max_bytes}
    fasta = {"upper": fasta_upper, "split_at_n": fasta_split_at_n}
    more = {"separator": separator, "exclude": listed(exclude) or None, "fasta": fasta}
    return validate(Reading, keys | more, "data")
