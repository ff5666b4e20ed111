"""The text that `hchunk eval` scores: how it is read, and what the models' training text tells about it."""

import codecs
import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hchunk.config import Reading
from hchunk.config.data import SCORED, Source
from hchunk.data.arguments import reading_of
from hchunk.data.cache import Cache, holds_texts
from hchunk.data.corpus.corpus import source_names
from hchunk.data.corpus.documents import read_documents
from hchunk.data.corpus.overlap import Overlap
from hchunk.data.corpus.store import Store, read_store
from hchunk.data.corpus.windows import SAMPLE_BYTES, Windows, stored_windows
from hchunk.data.formats import suffix_format
from hchunk.data.sources.find import absolute, list_sources
from hchunk.errors import HchunkError
from hchunk.evaluation.fairness import choice_causes
from hchunk.evaluation.judge import Conditions
from hchunk.evaluation.labels import FREQUENT_WORDS, frequent_words
from hchunk.evaluation.pools import find_pools, written
from hchunk.model.storage.folder import Origin
from hchunk.runs.folder import RunFolder, run_of
from hchunk.runs.planning import about_starts
from hchunk.runs.stored.models import Models
from hchunk.runs.stored.text import first_located, held_out, search_training, training_text
from hchunk.support.text import decoded, invalid_bytes
from hchunk.support.warnings import warn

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
    """How `hchunk eval` reads the text that it is given: as its runs read theirs, but for the options given."""

    given: dict[str, Any]  # by the keys of FLAGS
    of_runs: dict[str, list[Any]]  # for each key that is not given, the values that the runs have

    @classmethod
    def of(cls, given: dict[str, Any], origins: Collection[Origin]) -> "EvalReading":
        """A `given` value that is empty or zero turns the runs' setting off."""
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
        return reading_of(self.inherited | self.given | off)

    def source(self, path: str) -> Source:
        """Make the source for a path. The runs' format gives way where every file's name says its own."""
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
    """Whether text that was decoded from `encoding` was really UTF-8, which other encodings hardly ever are."""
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
    """The reading settings of a run's scored sources, or where those differ, of its `data` section."""
    first, *others = map(_flat, origin.data.sources_of(origin.data.verdict_split))
    shared = _flat(origin.data)
    return {key: first[key] if all(other[key] == first[key] for other in others) else shared[key] for key in INHERITED}


# How much of the training text is enough to rank its words.
WORD_SAMPLE_BYTES = 20_000_000
# If the training text cannot be searched again, the run's recorded overlap must be under this share.
TELLING_SHARE = 0.001


class ScoredText(NamedTuple):
    name: str
    windows: Windows  # less what was trained on
    overlaps: dict[str, Overlap]  # with the training text of each model, if that could be read
    conditions: Conditions
    source_names: list[str]
    # A report reads these again for the documents' ids.
    sources: list[Source]
    leave_out: list[Path]


def given_text(paths: list[str], how: EvalReading, models: Models, context: int, cache: Cache) -> ScoredText:
    """Read the text of `--data`. The files of the scored runs are left out of it, unless a path points into the run."""
    runs = {run_of(folder) or folder.resolve() for folder in models.folders.values()}
    leave_out = [run for run in runs if not any(Path(absolute(path)).resolve().is_relative_to(run) for path in paths)]
    sources = [how.source(path) for path in paths]
    store = read_store(sources, cache, leave_out, needs_group="group" in how.given)
    whole = stored_windows(store.documents, context, cache)
    how.check(store, whole)
    warn(*store.warnings)
    unseen = _less_training(models, whole, SCORED, cache)
    name = ", ".join("the given texts" if holds_texts(path) else path for path in paths)
    return ScoredText(name, *unseen, store.names, sources, leave_out)


def held_out_text(models: Models, split: str | None, context: int) -> ScoredText:
    """Read the text that the models' runs held out."""
    origins = {folder: models.origins[name] for name, folder in models.local.items()}
    whole, split = held_out(origins, context, split)
    unseen = _less_training(models, whole, split)
    folder, origin = first_located(origins)
    names, sources, run = source_names(origin.data, split), origin.data.sources_of(split), run_of(folder)
    return ScoredText(f"the {split} split", *unseen, names, sources, [run] if run else [])


def _less_training(
    models: Models, windows: Windows, split: str, own_cache: Cache | None = None
) -> tuple[Windows, dict[str, Overlap], Conditions]:
    """Leave out what the models trained on. Returns the `windows`, `overlaps` and `conditions` of a `ScoredText`."""
    found, training, overlaps, lost = search_training(models.local, windows, own_cache)
    warn(*about_starts({name: models.configs[name].arm for name in models.local}), *found.warnings(split))
    causes = list(found.causes(split))
    lost |= {name: "A model from the Hub comes without it." for name in models.hub if name in models.origins}
    if unsure := [name for name in lost if split == SCORED or not _was_clean(models.folders[name], split)]:
        causes.append(
            f"{unsure[0]}'s data.train cannot be read again, so the {split} text may have been trained on. "
            + lost[unsure[0]]
        )
    causes += choice_causes(find_pools(models.folders)) if split == "test" else ()
    return found.windows, overlaps, Conditions(split, causes, training)


def _was_clean(model: Path, split: str) -> bool:
    """Whether the results of the model's run show that next to none of a held-out split was trained on."""
    results = RunFolder(model.parent).results()
    found = results and results.overlap.get(split)
    return bool(found and found.bytes < TELLING_SHARE * found.bytes_checked)


def count_frequent_words(paths: list[str], how: Reading, models: Models, windows: Windows) -> set[str]:
    """The frequent words of the text in `paths`, or else of the first model's training text, or else of `windows`."""
    texts: Iterable[bytes]
    if paths:
        texts = (document.text for document in read_documents(paths, how.model_copy(update={"group": None})))
    else:
        texts = _training_sample(models) or windows
    if len(frequent := frequent_words(texts)) < FREQUENT_WORDS:
        warn(f"All {len(frequent):,} words that were counted are frequent. Give --words a longer text.")
    return frequent


def _training_sample(models: Models) -> list[bytes]:
    if name := next(iter(models.local), None):
        with suppress(HchunkError, OSError):
            return training_text(models.local[name]).sample(WORD_SAMPLE_BYTES)
    whose = f"{models.local[name]}: its" if name else "The"
    warn(
        f"{whose} training text is not at hand, so words were counted in the scored text, "
        "which takes some rare ones for frequent. Give --words."
    )
    return []
