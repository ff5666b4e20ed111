"""Chunkers decide where chunks start, from earlier positions alone. base.py has the interface."""

from hchunk.config import ArmConfig
from hchunk.model.chunkers.base import Chunker
from hchunk.model.chunkers.entropy import Entropy
from hchunk.model.chunkers.router import Learned
from hchunk.model.chunkers.rules import Space, Stride
from hchunk.model.plugins import registry

CHUNKERS: dict[str, type[Chunker]] = {"learned": Learned, "stride": Stride, "space": Space, "entropy": Entropy}
for name, chunker in CHUNKERS.items():
    registry.register(name)(chunker)


def config_keys(arm: ArmConfig) -> frozenset[str]:
    """Return the keys of `chunker:` that only some kinds read, and that this arm's kind does."""
    return registry.find("chunker", arm.chunker.kind).config_keys if arm.chunker else frozenset()


def needs_rate(arm: ArmConfig) -> bool:
    """True if the arm's chunker needs a target `bytes_per_chunk`, and the config gives none."""
    return arm.chunker is not None and arm.chunker.bytes_per_chunk is None and "bytes_per_chunk" in config_keys(arm)
