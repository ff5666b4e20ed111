"""Counts the files and records that reading skips or finds malformed, and words a warning for each kind."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

MAX_NAMED = 10  # files in one warning
WORDING = {
    "hidden": "left out {count:,} hidden, linked or special entries, such as {example}.",
    "excluded": "left out {count:,} files that data.exclude matches, such as {example}.",
    "repeated": "left out {count:,} files that had been read already, such as {example}.",
    "taken": "left out {count:,} files that an earlier source read, such as {example}. Its own verdict, if it has "
    "text left for one, is over the rest. For one over all of it, score it by itself.",
    "split": "read its {example}.",
    "held out": "left out {count:,} files that data.validation or data.test names: {names}.",
    "unnamed": "took {count:,} files that are named for none of its splits as training text: {names}.",
    "no split": "left out {count:,} files that are named for none of its splits: {names}.",
    "other splits": "left out these splits, which hub:NAME::SPLIT can name: {names}.",
    "mixed": "has files that are named for different splits, such as {example}, and they were read as one.",
    "about": "left out {count:,} files that are about its data: {names}.",
    "unread card": "was not read as its card says, so the settings in {example} played no part. For them, name the "
    "card's folder, or write hub:FOLDER::SPLIT.",
    "broken card": "was read by its files' names, since its card does not fit them. {example}",
    "plain": "beside its records, read {count:,} files as one plain text each: {names}. If they are not part of the "
    "corpus, leave them out with data.exclude.",
    "script": "has a loading script, {example}, which was not run. Its data files were read as they are.",
    "missing": "lacks {count:,} shards, going by the names of those that it has, such as {example}.",
    "empty files": "{count:,} files are empty, or have no text: {names}.",
    "unended": "{count:,} Arrow files lack the mark at their end, so they may be cut short: {names}.",
    "binary": "left out {count:,} files that are not text: {names}.",
    "marked": "{count:,} files start as if with the byte-order mark of another encoding, such as {example}. They were "
    "read as data.encoding says. If that is wrong for them, make them a source with its own encoding.",
    "conversations": "read {count:,} conversations as what their turns say, with a blank line between and no roles.",
    "markers": "{count:,} files hold end-of-text markers, such as {example}. Each was read as one document, markers "
    "and all. To divide them, give the marker as data.separator or --separator.",
    "unseparated": "no text file has a line that is data.separator, so each is one document, such as {example}.",
    "no fields": "{count:,} files were read as plain text, in which data.field plays no part, such as {example}. "
    "If they are tables, set data.format or --data-format.",
    "empty": "skipped {count:,} of {total:,} documents, which had no text.",
    "titles": "skipped {count:,} lines above a table's header, such as in {example}.",
    "headers": "skipped {count:,} rows that repeat their table's header, such as {example}.",
    "short rows": "{count:,} rows have fewer cells than their header, such as {example}.",
    "bare quotes": "{count:,} rows have quotes that were kept as text, since their table is not quoted, such as "
    "{example}.",
    "joined": "{count:,} rows have a quoted cell over several lines that could each be a row, such as {example}.",
    "not letters": "{count:,} characters of its sequences are no bases or amino acids, such as in {example}.",
    "gaps": "left out {count:,} bases in runs of N.",
    "ungrouped": '{count:,} documents have no group, and count as the group "(none)". The first is {example}.',
    "doubtful": "{count:,} files were taken byte for byte, which may be a mistake. {example}",
    "not text": "{count:,} files were taken byte for byte, though they do not look like text. {example}",
    "cut": "read the first {example} bytes of text, as data.max_bytes asks, and left the rest.",
}


@dataclass
class ReadStats:
    """One source's counts: of each problem in WORDING, and of ordinary events, such as documents that were "kept"."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)  # the first of each kind, or the first few files

    def __getitem__(self, kind: str) -> int:
        return self.counts.get(kind, 0)

    def add(self, kind: str, example: object = "", count: int = 1) -> None:
        if count:
            self.counts[kind] = self[kind] + count
            if kind not in self.examples:
                self.examples[kind] = [str(example)]

    def add_each(self, kind: str, names: Iterable[str]) -> None:
        """Count files, and keep up to MAX_NAMED of their names for the warning."""
        if names := list(names):
            self._extend(kind, len(names), names)

    def merge(self, other: "ReadStats") -> None:
        for kind, count in other.counts.items():
            self._extend(kind, count, other.examples[kind])

    def _extend(self, kind: str, count: int, examples: list[str]) -> None:
        self.counts[kind] = self[kind] + count
        self.examples[kind] = [*self.examples.get(kind, ()), *examples][:MAX_NAMED]

    def listed(self, kind: str) -> str:
        names = self.examples[kind]
        return ", ".join(names) + " and others" * (self[kind] > len(names))

    def warnings(self, source: str) -> Iterator[str]:
        quiet = {
            "ungrouped": not self["grouped"],  # Such a source is refused, or has no need of groups.
            "unseparated": self["separated"],
            "plain": not self["of records"],
        }
        for kind, wording in WORDING.items():
            if self[kind] and not quiet.get(kind):
                facts = {"count": self[kind], "example": self.examples[kind][0], "names": self.listed(kind)}
                yield f"{source}: " + wording.format(**facts, total=self["kept"] + self["empty"])
