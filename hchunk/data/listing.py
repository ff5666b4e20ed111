"""What a source comes to, before any of it is read."""

from dataclasses import dataclass

from hchunk.config.data import Source
from hchunk.data.file import File
from hchunk.data.stats import ReadStats


@dataclass(frozen=True)
class Listing:
    """A source, and the files that it stands for."""

    source: Source
    files: list[File]
    stats: ReadStats
    splits: list[str]  # those that its folder has, of which `files` are one

    @property
    def globs(self) -> list[tuple[str, bool]]:
        """Each glob of `exclude` that was tried, and whether it matched a file or, once they are read, a member."""
        stats, globs = self.stats, self.source.exclude or ()
        return [(glob, bool(stats[f"matched {glob}"])) for glob in globs if stats[f"tried {glob}"]]
