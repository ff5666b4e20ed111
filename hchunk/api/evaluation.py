"""Scores saved runs and models."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hchunk.api.arguments import PRECISIONS, OneOrMore, listed, one_of, reading
from hchunk.api.held_out import held_out, scored_data
from hchunk.api.report import Report, Text
from hchunk.api.run_folder import UNFINISHED, holds_run, run_of
from hchunk.config.data import Source
from hchunk.data.cache import Cache
from hchunk.data.corpus import read_training
from hchunk.data.documents import read_documents
from hchunk.data.overlap import about_overlap, overlap
from hchunk.data.sources import absolute
from hchunk.data.store import read_store
from hchunk.data.windows import Windows, stored_windows
from hchunk.errors import HchunkError
from hchunk.evaluation.attribution import BY, Attribution
from hchunk.evaluation.comparison import compare
from hchunk.evaluation.labels import FREQUENT_WORDS, frequent_words
from hchunk.evaluation.recipes import about_choosing, find_pools
from hchunk.evaluation.scoring import Tally
from hchunk.files import PathLike, versioned
from hchunk.models.devices import pick_device
from hchunk.models.folder import ModelConfig, arms_in, is_model, read_model_config

log = logging.getLogger("hchunk")


def evaluate(
    models: OneOrMore,
    data: OneOrMore = (),
    *,
    split: str | None = None,
    report: PathLike | None = None,
    by: str | Iterable[str] = (),
    words: OneOrMore = (),
    field: str = "text",
    data_format: str = "auto",
    group: str | None = None,
    encoding: str | None = None,
    exclude: OneOrMore = (),
    max_bytes: int | None = None,
    fasta_upper: bool = False,
    fasta_split_at_n: int | None = None,
    device: str = "auto",
    precision: str = "float32",
) -> dict[str, Any]:
    """Score run folders and model folders on the same text, as `hchunk eval --json` does.

    A folder of runs, such as a sweep's, stands for them all, and arms that differ only in their seed are pooled.

    With no `data`, the text is the runs' `split`: "validation", or "test", which is the default where they have one.
    The source "-" is standard input. The arguments from `field` to `fasta_split_at_n` are the config's `data` keys,
    for the text in `data`.

    `report` is a folder for the scaling report. Where several settings of an arm share a budget, only the best on
    the validation split is then scored.

    `by` takes any of "frequency", "kind", "position", "noise" and "tokenization", to show where the loss goes. The
    frequent words are those of the text in `words`, or else of the first model's training text.
    """
    one_of(PRECISIONS, "precision", precision)
    by = [one_of(BY, "by", each.strip()) for entry in listed(by) for each in entry.split(",")]
    if (words := listed(words)) and "frequency" not in by:
        raise HchunkError("--words needs --by frequency.")
    if (data := listed(data)) and split:
        raise HchunkError("--split names a run's own held-out text, so it cannot go with --data.")
    chosen = pick_device(device)
    models = listed(models)
    folders = _named([folder for path in models for folder in _model_folders(Path(path))])
    if not folders:
        raise HchunkError("Name at least one run or model folder.")
    if writer := report is not None and Report(Path(report)):
        folders = writer.choose(folders, chosen)
    configs = {folder: read_model_config(folder) for folder in folders.values()}
    context = min(config.context for config in configs.values())
    unfinished = [run for path in map(Path, models) for run in (path, *_runs_in(path)) if (run / UNFINISHED).exists()]
    warnings = [f"{path}: the run is unfinished, and only its finished arms are scored." for path in unfinished]
    if any(config.context != context for config in configs.values()):
        warnings.append(f"These models differ in context. All are scored on windows of {context} bytes, the shortest.")
    origins = {folder: config.origin for folder, config in configs.items()}
    own = next(iter(origins.values())).data
    how = reading(
        field,
        data_format,
        group=group or own.group,
        encoding=encoding,
        exclude=exclude,
        max_bytes=max_bytes,
        fasta_upper=fasta_upper,
        fasta_split_at_n=fasta_split_at_n,
    )
    with Cache.temporary() as cache:
        if sources := data:
            scored = {run_of(folder) or folder.resolve() for folder in configs}
            # Text that is named inside a run is wanted.
            runs = [run for run in scored if not any(Path(absolute(s)).resolve().is_relative_to(run) for s in sources)]
            text = Text(", ".join(sources), [Source.of(source, how) for source in sources], runs)
            store = read_store(text.sources, cache, runs, needs_group=bool(group))
            windows, sources = stored_windows(store.documents, context, cache), store.names
            warnings += store.notices
        elif how != reading(field, data_format, group=own.group):
            raise HchunkError(
                "--group, --encoding, --exclude, --max-bytes and the FASTA options need --data: "
                "a run's own held-out text is read as its config says."
            )
        else:
            windows, sources = held_out(origins, context, split, warnings)
            text = Text.held_out(scored_data(own, split), next(iter(origins)))
            if own.test and split != "validation":
                warnings += about_choosing(find_pools(folders))
        overlaps = _overlaps({name: (folder, configs[folder]) for name, folder in folders.items()}, windows, warnings)
        frequent: set[str] = set()
        if words:
            frequent = frequent_words(
                each.text for each in read_documents(words, how.model_copy(update={"group": None}), warnings)
            )
        elif "frequency" in by:
            frequent = frequent_words(_trained_on(*next(iter(configs.items())), warnings) or windows)
        if "frequency" in by and len(frequent) < FREQUENT_WORDS:
            warnings.append(f"All {len(frequent):,} words that were counted are frequent. Give --words a longer text.")
        if "tokenization" in by and not any(config.arm.tokenizer for config in configs.values()):
            warnings.append("None of these models reads tokens, so --by tokenization shows nothing.")
        attribution = Attribution(windows, by, frequent, precision) if by else None
        tallies: dict[str, Tally] = {}
        results = compare(folders, windows, chosen, precision, sources, attribution, tallies)
        results = versioned(results | {"overlap": overlaps, "warnings": warnings + results["warnings"]})
        return writer.write(results, tallies, windows, text) if writer else results


def _model_folders(path: Path) -> list[Path]:
    if path.is_file():
        raise HchunkError(f"{path}: is a file, not a run or model folder. Each text to score needs its own --data.")
    if is_model(path):
        return [path]
    found = arms_in(path)
    if not found and (runs := _runs_in(path)):
        inside = {str(each): each for run in runs for each in _model_folders(run) if is_model(each)}
        # The points of a sweep share the arms that their keys do not touch.
        copies = {copy for pool in find_pools(inside).values() for copy in pool.copies}
        return [folder for name, folder in inside.items() if name not in copies] or [path]
    return found or [path]  # Reading `path` itself says what is wrong.


def _runs_in(path: Path) -> list[Path]:
    return sorted(each for each in path.glob("*/") if holds_run(each))


def _named(folders: list[Path]) -> dict[str, Path]:
    """A folder's own name, with as many of its parents' in front as it takes to tell it from the others."""
    unique = {folder.resolve(): folder for folder in folders}
    parts = dict.fromkeys(unique, 1)
    while True:
        names = {path: Path(*path.parts[-count:]).as_posix() for path, count in parts.items()}
        uses = Counter(names.values())
        if len(uses) == len(names):
            return {name: unique[path] for path, name in names.items()}
        parts = {path: count + (uses[names[path]] > 1) for path, count in parts.items()}


def _training_text(folder: Path, config: ModelConfig) -> Windows:
    train = read_training(config.origin.data, config.context, run_of(folder))
    if train.hash != config.origin.train_hash:
        raise HchunkError("It has changed.")
    return train


def _trained_on(folder: Path, config: ModelConfig, warnings: list[str]) -> list[bytes]:
    """Enough of the training text to rank its words."""
    try:
        return _training_text(folder, config).sample(20_000_000)
    except (HchunkError, OSError):
        warnings.append(
            f"{folder}: its training text is not at hand, so words were counted in the scored text, "
            "which takes some rare ones for frequent. Give --words."
        )
        return []


def _overlaps(
    models: dict[str, tuple[Path, ModelConfig]], windows: Windows, warnings: list[str]
) -> dict[str, dict[str, int] | None]:
    """Of the scored text with each model's training text. None where that is not at hand."""
    by_text: dict[str, list[str]] = {}
    for name, (_, config) in models.items():
        by_text.setdefault(config.origin.train_hash, []).append(name)
    overlaps: dict[str, dict[str, int] | None] = dict.fromkeys(models)
    for names in by_text.values():
        folder, config = models[names[0]]
        try:
            found = overlap(_training_text(folder, config), windows, Cache.shared())
        except (HchunkError, OSError) as error:
            log.info("The training text of %s was not searched for the scored text. %s", ", ".join(names), error)
            continue
        overlaps |= dict.fromkeys(names, found)
        whose = f"{', '.join(names)}: " if len(by_text) > 1 else ""
        warnings += [whose + each for each in about_overlap("scored", found)]
    return overlaps
