"""The text that `hchunk eval` scores, and what the models' training text tells about it."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hchunk.comparison.models import Models
from hchunk.config import Reading
from hchunk.config.data import Source
from hchunk.data.cache import Cache
from hchunk.data.documents import read_documents
from hchunk.data.overlap import Overlap, about_overlap, overlap
from hchunk.data.sources import absolute
from hchunk.data.store import read_store
from hchunk.data.windows import Windows, stored_windows
from hchunk.errors import HchunkError
from hchunk.evaluation.labels import FREQUENT_WORDS, frequent_words
from hchunk.evaluation.pools import about_choosing, find_pools
from hchunk.runs.folder import run_of
from hchunk.runs.stored_text import held_out, scored_data, training_text
from hchunk.runs.warnings import about_starts

log = logging.getLogger("hchunk")

# How much of the training text is enough to rank its words.
WORD_SAMPLE_BYTES = 20_000_000


class ScoredText(NamedTuple):
    name: str
    windows: Windows
    source_names: list[str]
    # A report reads these again for the documents' ids.
    sources: list[Source]
    leave_out: list[Path]


def given_text(
    paths: list[str],
    how: Reading,
    models: Models,
    context: int,
    cache: Cache,
    warnings: list[str],
    *,
    needs_group: bool,
) -> ScoredText:
    """The text of `--data`. The files of the scored runs are left out of it, unless a path points into the run."""
    runs = {run_of(folder) or folder.resolve() for folder in models.folders.values()}
    leave_out = [run for run in runs if not any(Path(absolute(path)).resolve().is_relative_to(run) for path in paths)]
    sources = [Source.of(path, how) for path in paths]
    store = read_store(sources, cache, leave_out, needs_group=needs_group)
    warnings += store.warnings
    windows = stored_windows(store.documents, context, cache)
    return ScoredText(", ".join(paths), windows, store.names, sources, leave_out)


def held_out_text(models: Models, split: str | None, context: int, warnings: list[str]) -> ScoredText:
    """The text that the models' runs held out."""
    origins = {folder: models.origins[name] for name, folder in models.local.items()}
    windows, source_names = held_out(origins, context, split, warnings)
    folder, origin = next(iter(origins.items()))
    data, run = scored_data(origin.data, split), run_of(folder)
    if data.test:
        warnings += about_choosing(find_pools(models.folders))
    name = "the test split" if data.test else "the validation split"
    sources = data.sources("test") or data.sources("validation") or data.sources("train")
    return ScoredText(name, windows, source_names, sources, [run] if run else [])


def training_overlaps(models: Models, windows: Windows, warnings: list[str]) -> dict[str, Overlap]:
    """What `windows` share with the training text, for each local model whose training text can be read."""
    by_text: dict[str, list[str]] = {}
    for name in models.local:
        by_text.setdefault(models.origins[name].train_hash, []).append(name)
    overlaps: dict[str, Overlap] = {}
    for train_hash, names in by_text.items():
        warnings += about_starts({name: models.configs[name].arm for name in names}, train_hash)
        try:
            train = training_text(models.local[names[0]])
            found = overlap(train, windows, Cache.shared())
        except (HchunkError, OSError) as error:
            log.info("The training text of %s was not searched for the scored text. %s", ", ".join(names), error)
            continue
        overlaps |= dict.fromkeys(names, found)
        whose = f"{', '.join(names)}: " if len(by_text) > 1 else ""
        warnings += [whose + warning for warning in about_overlap("scored", found, train.documents, windows.documents)]
    return overlaps


def count_frequent_words(
    paths: list[str], how: Reading, models: Models, windows: Windows, warnings: list[str]
) -> set[str]:
    """The frequent words of the text in `paths`, or else of the first model's training text, or else of `windows`."""
    texts: Iterable[bytes]
    if paths:
        texts = (document.text for document in read_documents(paths, how.model_copy(update={"group": None}), warnings))
    else:
        texts = _training_sample(models, warnings) or windows
    if len(frequent := frequent_words(texts)) < FREQUENT_WORDS:
        warnings.append(f"All {len(frequent):,} words that were counted are frequent. Give --words a longer text.")
    return frequent


def _training_sample(models: Models, warnings: list[str]) -> list[bytes]:
    if name := next(iter(models.local), None):
        with suppress(HchunkError, OSError):
            return training_text(models.local[name]).sample(WORD_SAMPLE_BYTES)
    whose = f"{models.local[name]}: its" if name else "The"
    warnings.append(
        f"{whose} training text is not at hand, so words were counted in the scored text, "
        "which takes some rare ones for frequent. Give --words."
    )
    return []
