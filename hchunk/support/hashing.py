"""The one hash that hchunk uses, SHA-256, for bytes, for files and for JSON."""

import hashlib
import json
from pathlib import Path

# For text that arrives in pieces.
Hasher = hashlib.sha256


def hash_of(*parts: bytes | memoryview | str) -> str:
    """Return the hash of the parts joined together, in hexadecimal. A string counts as its UTF-8."""
    hasher = Hasher()
    for part in parts:
        hasher.update(part.encode("utf-8", "surrogateescape") if isinstance(part, str) else part)
    return hasher.hexdigest()


def file_hash(path: Path) -> str:
    """Return the hash of a file's bytes, which are read a block at a time."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, Hasher).hexdigest()


def json_hash(content: object) -> str:
    """Return a hash of anything that JSON can hold. The order of a dict's keys does not change it."""
    return hash_of(json.dumps(content, sort_keys=True))
