"""The `data` section."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, ValidationError, field_validator

from hchunk.config.base import Count, Name, Positive, Section, listed

PYTHON = "builtin:python"  # the running Python's standard library
SPLITS = ("train", "validation", "test")
HELD_OUT = SPLITS[1:]
# The role of a source that `eval` is given. It stands for a folder's test split, if there is one.
SCORED = "scored"
# Two runs may differ in these keys if their text comes out the same.
COVERED_BY_HASH = {"fasta", "holdout_groups"}

DataFormat = Literal[
    "auto", "text", "lines", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "wet", "fasta", "fastq"
]


class FastaConfig(Section):
    upper: bool = True
    """Puts sequences in upper case. In a genome, lower case marks repeats, and is no part of the sequence."""
    split_at_n: Annotated[Count, Field(le=1_000_000)] | None = None
    """Splits a sequence at each run of this many `N` or `n`, or more, and leaves the run out."""


class Reading(Section):
    """How files become documents."""

    field: str = "text"
    """The field or column that holds a record's text. `a.b` goes into a nested record."""
    format: DataFormat = "auto"
    """One format for every file. `auto` goes by suffix, and then by content."""
    separator: Name | None = None
    """The line between the documents of a text file, such as an end-of-text marker."""
    encoding: Name | None = None
    """The files' encoding, if it is not UTF-8. They are converted, and scored over their bytes in UTF-8."""
    group: Name | None = None
    """The field that groups documents, or `file` or `folder`."""
    exclude: Annotated[list[Name], BeforeValidator(listed)] | None = None
    """Files and folders to leave out, as patterns like those of a .gitignore."""
    max_bytes: Count | None = None
    """The most text to read from each source of each split."""
    fasta: FastaConfig = FastaConfig()
    """How to read FASTA and FASTQ files."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f'"{name}" is not a text encoding, such as utf-16, cp1252 or gb18030') from None
        return name

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, line: str | None) -> str | None:
        if line and ("\n" in line or "\r" in line):
            raise ValueError("is what a line holds, without its end. For one document a line, set format to lines")
        return line


class Source(Reading):
    """A path with keys of its own, which win over those of `data`."""

    path: Name
    weight: Annotated[Positive, Field(ge=1e-12, le=1e15)] | None = None

    _splits: tuple[str, ...] = ()
    _held_out: tuple["Source", ...] = ()

    @classmethod
    def of(
        cls, entry: "str | Source", reading: Reading, splits: tuple[str, ...] = (), held_out: Iterable["Source"] = ()
    ) -> "Source":
        """Give an entry of the config the keys of `reading` that it leaves out."""
        own = {"path": entry} if isinstance(entry, str) else entry.model_dump(exclude_unset=True)
        shared = reading.model_dump(include=set(Reading.model_fields))
        source = cls.model_validate(shared | own | {"fasta": shared["fasta"] | own.get("fasta", {})})
        source._splits, source._held_out = splits, tuple(held_out)
        return source

    @property
    def splits(self) -> tuple[str, ...]:
        """This source's split, followed by the other splits that the config names."""
        return self._splits

    @property
    def held_out(self) -> tuple["Source", ...]:
        """For a training source, the sources of the run's other splits."""
        return self._held_out


def _entry(value: Any) -> str | Source:
    """Check one source. pydantic itself would word a mistake in a union once for each of its members."""
    if isinstance(value, Source) or (isinstance(value, str) and value):
        return value
    if not isinstance(value, dict):
        raise ValueError("should be a path, or a mapping such as {path: books/, weight: 2}")
    try:
        return Source.model_validate(value)
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise ValueError(f'unknown key "{key}". A source has: {", ".join(Source.model_fields)}') from None
        raise ValueError(f"{key}: {first['msg'].removeprefix('Input ').removeprefix('Value error, ')}") from None


def _as_written(entry: str | Source) -> Any:
    return entry if isinstance(entry, str) else entry.model_dump(exclude_unset=True)


Entry = Annotated[str | Source, PlainValidator(_entry), PlainSerializer(_as_written)]
Entries = Annotated[list[Entry], BeforeValidator(listed), Field(min_length=1)]


class DataConfig(Reading):
    train: Entries
    """A source, or a list of them. A source is a path, or a mapping with a `path`, a `weight`, and its own values for
    the keys above."""
    validation: Entries | None = None
    """If it is not given, a training folder's own is used. Else, and with null, it is split off from `train`."""
    test: Entries | None = None
    """Scored once, at the end. The verdict uses it where it is given, or where a training folder has one."""
    holdout_bytes: Count = 2_000_000
    """Roughly the most text to split off."""
    holdout_test: bool = False
    """With no `test`, splits one off from `train`, as for validation. A study turns this on."""
    holdout_groups: bool | None = None
    """true splits off whole groups, and false a part of every group. null takes whole groups if there are many, and
    they are not languages."""

    @field_validator("validation", "test")
    @classmethod
    def _check_unweighted(cls, entries: list[str | Source] | None) -> list[str | Source] | None:
        if any(isinstance(entry, Source) and entry.weight for entry in entries or ()):
            raise ValueError("held-out text is scored once, byte for byte, so only data.train takes a weight")
        return entries

    def sources(self, split: str) -> list[Source]:
        splits = split, *(other for other in SPLITS if other != split and getattr(self, other))
        held_out = [source for other in HELD_OUT for source in self.sources(other)] if split == "train" else []
        return [Source.of(entry, self, splits, held_out) for entry in getattr(self, split) or ()]

    @property
    def all_sources(self) -> list[Source]:
        return [source for split in SPLITS for source in self.sources(split)]

    @property
    def verdict_split(self) -> str:
        return "test" if self.test or self.holdout_test else "validation"

    def sources_of(self, split: str) -> list[Source]:
        """The sources that a split is read from: its own, or those of the training text that it is split off from."""
        return self.sources(split) or self.sources("train")

    @property
    def shares(self) -> list[float] | None:
        """Each source's share of the training bytes. None where no source has a weight."""
        weights = [source.weight for source in self.sources("train")]
        total = sum(weight or 1 for weight in weights)
        return [(weight or 1) / total for weight in weights] if len(weights) > 1 and any(weights) else None

    @property
    def paths(self) -> list[str]:
        return [source.path for source in self.all_sources]

    def moved_to(self, paths: Iterable[str]) -> "DataConfig":
        """Return a copy in which the sources have these `paths`, in order."""
        left = iter(paths)

        def moved(entry: str | Source) -> str | Source:
            return next(left) if isinstance(entry, str) else entry.model_copy(update={"path": next(left)})

        given = {split: entries for split in SPLITS if (entries := getattr(self, split))}
        return self.model_copy(update={split: list(map(moved, entries)) for split, entries in given.items()})

    def beyond_hash(self) -> dict[str, Any]:
        """The keys to compare between runs. The corpus's hash covers the paths and COVERED_BY_HASH."""
        return self.moved_to(["PATH"] * len(self.paths)).model_dump(exclude=COVERED_BY_HASH)
