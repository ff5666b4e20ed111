"""How `hchunk eval` reads the text that it is given: as its runs read theirs, but for the settings that it is told."""

import codecs
import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from hchunk.config import Reading
from hchunk.config.data import SCORED, Source
from hchunk.config.loading import validate
from hchunk.data.cache import holds_texts
from hchunk.data.formats import suffix_format
from hchunk.data.sources import list_sources
from hchunk.data.store import Store
from hchunk.data.windows import SAMPLE_BYTES, Windows
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import written
from hchunk.model.origin import Origin
from hchunk.text import decoded, invalid_bytes

log = logging.getLogger("hchunk")

FASTA = {"upper": "--fasta-upper or --no-fasta-upper", "split_at_n": "--fasta-split-at-n"}
# The settings that say what a file's text is. `exclude` and `max_bytes` choose among a run's own files.
INHERITED = {
    "field": "--field",
    "format": "--data-format",
    "encoding": "--encoding",
    "separator": "--separator",
    "group": "--group",
} | FASTA
FLAGS = INHERITED | {"exclude": "--exclude", "max_bytes": "--max-bytes"}
APPLIES_TO: dict[str, tuple[str, ...]] = {
    "field": ("jsonl", "json", "csv", "tsv", "parquet", "arrow"),
    "separator": ("text",),
}
APPLIES_TO |= dict.fromkeys(FASTA, ("fasta", "fastq"))


@dataclass(frozen=True)
class EvalReading:
    given: dict[str, Any]  # by the keys of FLAGS
    of_runs: dict[str, list[Any]]  # for each key that is not given, the values that the runs have

    @classmethod
    def of(cls, arguments: dict[str, Any], origins: Collection[Origin]) -> "EvalReading":
        """An argument that is None is not given. One that is empty or zero turns the runs' setting off."""
        given = {key: value for key, value in arguments.items() if value is not None}
        runs = [_settings(origin) for origin in origins]
        return cls(given, {key: list(dict.fromkeys(run[key] for run in runs)) for key in INHERITED if key not in given})

    @property
    def inherited(self) -> dict[str, Any]:
        """The settings that the runs agree on, less the defaults."""
        defaults = _flat(Reading())
        return {
            key: values[0] for key, values in self.of_runs.items() if len(values) == 1 and values != [defaults[key]]
        }

    @property
    def reading(self) -> Reading:
        off = {key: None for key in ("separator", "split_at_n", "group") if not self.given.get(key, True)}
        keys = self.inherited | self.given | off
        fasta = {key: keys.pop(key) for key in FASTA if key in keys}
        return validate(Reading, keys | {"fasta": fasta}, "data")

    def source(self, path: str) -> Source:
        """The runs' format gives way where every file's name says its own."""
        source = Source.of(path, self.reading, (SCORED,))
        if "format" in self.inherited and not holds_texts(path):
            (listing,) = list_sources([source])
            if all(suffix_format(file) != "text" for file in listing.files):
                return source.model_copy(update={"format": "auto"})
        return source

    def refuse_without_data(self) -> None:
        if flags := [FLAGS[key] for key in self.given]:
            raise HchunkError(f"{flags[0]} needs --data: a run's own held-out text is read as its config says.")

    def check(self, store: Store, windows: Windows) -> None:
        """Refuse a setting that could not be applied to the text that was read. Name those that the runs gave."""
        defaults = _flat(Reading()) | {"upper": None}
        applying = {key for key in INHERITED if key not in APPLIES_TO or not store.formats.isdisjoint(APPLIES_TO[key])}
        for key, formats in APPLIES_TO.items():
            if key not in applying and self.given.get(key) and self.given[key] != defaults[key]:
                flag, kinds = FLAGS[key].split()[0], " or ".join(formats)
                raise HchunkError(f"{flag}: no file was read as {kinds}. If one is such a file, set --data-format.")
            if key in applying and key in FASTA and len(self.of_runs.get(key, ())) > 1:
                raise HchunkError(f"These models differ in data.fasta.{key}. Choose with {FLAGS[key]}.")
        if (encoding := self.inherited.get("encoding")) and _was_utf8(windows.sample(SAMPLE_BYTES), encoding):
            raise HchunkError(f"The run's data.encoding is {encoding}, but this text is UTF-8. Give --encoding utf-8.")
        if taken := [_setting(key, value) for key, value in self.inherited.items() if key in applying - {"group"}]:
            log.info("Reading the text as the run did, with %s.", ", ".join(taken))


def _was_utf8(sample: Iterable[bytes], encoding: str) -> bool:
    """Text in an encoding of one or two bytes a character is hardly ever UTF-8 too, unless it is ASCII."""
    if codecs.lookup(encoding).name.startswith("utf-8"):
        return False
    as_stored = b"".join(decoded(window).encode(encoding, "ignore") for window in sample)
    foreign = len(as_stored) - len(as_stored.decode("ascii", "ignore"))
    return invalid_bytes(as_stored) < foreign / 10


def _setting(key: str, value: Any) -> str:
    return f"data.{'fasta.' * (key in FASTA)}{key}={written(value)}"


def _flat(reading: Reading) -> dict[str, Any]:
    return dict(reading) | dict(reading.fasta)


def _settings(origin: Origin) -> dict[str, Any]:
    """Those of the run's scored sources, or where they differ, those of its `data` section."""
    first, *others = map(_flat, origin.data.sources_of(origin.data.verdict_split))
    shared = _flat(origin.data)
    return {key: first[key] if all(other[key] == first[key] for other in others) else shared[key] for key in INHERITED}
