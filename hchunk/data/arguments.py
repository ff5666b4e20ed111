"""Check the public functions' arguments that say which text to read, and how."""

from collections.abc import Iterable
from pathlib import Path

from hchunk.arguments import OneOrMore, listed
from hchunk.config import Reading
from hchunk.config.data import Source
from hchunk.config.loading import validate
from hchunk.data.documents import to_bytes
from hchunk.data.sources import list_sources
from hchunk.errors import HchunkError
from hchunk.files import PathLike


def as_bytes(text: bytes | str) -> bytes:
    return to_bytes(text) if isinstance(text, str) else bytes(memoryview(text))


def writable(out: PathLike, sources: Iterable[str], how: Reading) -> Path:
    """Check, before the work starts, that `out` is neither a folder nor an input. Create its parent folder."""
    path = Path(out)
    if path.is_dir():
        raise HchunkError(f"{path}: is a folder, and --out must be a file.")
    inputs = list_sources([Source.of(source, how) for source in sources]) if path.exists() else []
    if path.resolve() in {Path(file.path).resolve() for listing in inputs for file in listing.files}:
        raise HchunkError(f"{path}: is also an input, and would be overwritten. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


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
