"""The text that `hchunk eval` scores, and what the models' training text tells about it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hchunk.comparison.models import Models
from hchunk.comparison.reading import EvalReading
from hchunk.config import Reading
from hchunk.config.data import SCORED, Source
from hchunk.data.cache import Cache, holds_texts
from hchunk.data.corpus import source_names
from hchunk.data.documents import read_documents
from hchunk.data.overlap import Overlap
from hchunk.data.sources import absolute
from hchunk.data.store import read_store
from hchunk.data.windows import Windows, stored_windows
from hchunk.errors import HchunkError
from hchunk.evaluation.judge import Conditions
from hchunk.evaluation.labels import FREQUENT_WORDS, frequent_words
from hchunk.evaluation.pools import about_choosing, find_pools
from hchunk.runs.folder import run_of, stored_results
from hchunk.runs.stored_text import first_located, held_out, search_training, training_text
from hchunk.runs.warnings import about_starts

# How much of the training text is enough to rank its words.
WORD_SAMPLE_BYTES = 20_000_000
# A share of trained-on text that could decide a verdict, if it cannot be left out.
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


def given_text(
    paths: list[str], how: EvalReading, models: Models, context: int, cache: Cache, warnings: list[str]
) -> ScoredText:
    """The text of `--data`. The files of the scored runs are left out of it, unless a path points into the run."""
    runs = {run_of(folder) or folder.resolve() for folder in models.folders.values()}
    leave_out = [run for run in runs if not any(Path(absolute(path)).resolve().is_relative_to(run) for path in paths)]
    sources = [how.source(path) for path in paths]
    store = read_store(sources, cache, leave_out, needs_group="group" in how.given)
    whole = stored_windows(store.documents, context, cache)
    how.check(store, whole)
    warnings += store.warnings
    unseen = _less_training(models, whole, SCORED, warnings, cache)
    name = ", ".join("the given texts" if holds_texts(path) else path for path in paths)
    return ScoredText(name, *unseen, store.names, sources, leave_out)


def held_out_text(models: Models, split: str | None, context: int, warnings: list[str]) -> ScoredText:
    """The text that the models' runs held out."""
    origins = {folder: models.origins[name] for name, folder in models.local.items()}
    whole, split = held_out(origins, context, split, warnings)
    unseen = _less_training(models, whole, split, warnings)
    folder, origin = first_located(origins)
    names, sources, run = source_names(origin.data, split), origin.data.sources_of(split), run_of(folder)
    return ScoredText(f"the {split} split", *unseen, names, sources, [run] if run else [])


def _less_training(
    models: Models, windows: Windows, split: str, warnings: list[str], own_cache: Cache | None = None
) -> tuple[Windows, dict[str, Overlap], Conditions]:
    """The `windows`, `overlaps` and `conditions` of a `ScoredText`."""
    found, training, overlaps, lost = search_training(models.local, windows, own_cache)
    warnings += [*about_starts({name: models.configs[name].arm for name in models.local}), *found.warnings(split)]
    causes = list(found.causes(split))
    lost |= {name: "A model from the Hub comes without it." for name in models.hub if name in models.origins}
    if unsure := [name for name in lost if split == SCORED or not _was_clean(models.folders[name], split)]:
        causes.append(
            f"{unsure[0]}'s data.train cannot be read again, so the {split} text may have been trained on. "
            + lost[unsure[0]]
        )
    causes += about_choosing(find_pools(models.folders)) if split == "test" else ()
    return found.windows, overlaps, Conditions(split, causes, training)


def _was_clean(model: Path, split: str) -> bool:
    """Whether the results of the model's run show that next to none of a held-out split was trained on."""
    results = stored_results(model.parent)
    found = results and (results.overlap or {}).get(split)
    return bool(found and found.bytes < TELLING_SHARE * found.bytes_checked)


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
