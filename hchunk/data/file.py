"""One file of a source."""

import os
import re
from dataclasses import dataclass

from hchunk.data.card import Card

STDIN = "-"
ON_THE_HUB = re.compile(r"hf://datasets/(?P<name>[^@]+)@(?P<commit>[^/]+)/(?P<path>.+)")
NO_CARD = Card()


@dataclass(frozen=True, slots=True)
class File:
    path: str  # or an address on the Hub, or STDIN, or an archive's path and then its member's
    relative: str  # to its source's folder
    origin: str = ""  # what tells that folder from those of other sources, where files or folders are groups
    card: Card = NO_CARD  # of the data set that it belongs to
    members: frozenset[str] | None = None  # of an archive that has splits, those to read
    size: int | None = None  # of an archive's member
    checksum: str = ""  # of a file on the Hub, which stays the same through commits that change other files
    download: bool = False  # whether such a file is fetched whole and kept, and not streamed

    @property
    def name(self) -> str:
        """For messages."""
        return "standard input" if self.is_stdin else self.path

    @property
    def is_stdin(self) -> bool:
        return is_stdin(self.path)

    @property
    def is_remote(self) -> bool:
        return "://" in self.path  # A Path never keeps two slashes in a row.


def is_stdin(source: str) -> bool:
    return source == STDIN and not os.path.exists(source)
