"""`hchunk.evaluate`: scores saved runs and models."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from hchunk.config import Context, Section
from hchunk.config.base import validate
from hchunk.data.arguments import Data, ReadingOptions, as_sources, given_keys
from hchunk.data.cache import Cache
from hchunk.errors import HchunkError
from hchunk.evaluation.attribution import BY, WHY, WHY_IN_WORDS, AttributionRequest
from hchunk.evaluation.labels import has_words
from hchunk.evaluation.pools import STUDY
from hchunk.evaluation.result_files import Evaluation
from hchunk.evaluation.scored_models import score_models
from hchunk.evaluation.verdicts import compare
from hchunk.integrations.pretrained import Pretrained
from hchunk.loading import Model
from hchunk.model.devices import pick_device
from hchunk.model.storage.folder import ModelFolder
from hchunk.report.display import view
from hchunk.report.pages import ReportFolder, check_report_folder
from hchunk.report.views import evaluation_view
from hchunk.report.why import explained
from hchunk.runs.folder import run_of
from hchunk.runs.stored.models import Models, find_models
from hchunk.runs.stored.ranking import best_settings
from hchunk.runs.stored.scaling_report import scaling_report
from hchunk.runs.stored.scored_text import EvalReading, count_frequent_words, given_text, held_out_text
from hchunk.support.arguments import PRECISIONS, OneOrMore, listed, one_of, public
from hchunk.support.files import PathLike
from hchunk.support.warnings import collecting, warn

# In bytes, where no model of ours says otherwise.
PRETRAINED_CONTEXT = 4096

view.register(Evaluation, evaluation_view)


@public
def evaluate(
    models: PathLike | Model | Iterable[PathLike | Model],
    data: Data = (),
    *,
    split: str | None = None,
    context: int | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    quote: bool = False,
    why: bool = False,
    by: str | Iterable[str] = (),
    words: OneOrMore = (),
    device: str = "auto",
    precision: str = "float32",
    **reading: Unpack[ReadingOptions],
) -> Evaluation:
    """Score run folders and model folders on the same text, as `hchunk eval --json` does.

    Args:
        models: Model, run, sweep or study folders, names on the Hub, or "hf:NAME_OR_FOLDER" for a causal model of
            transformers. Arms that differ only in their seed are pooled. A model from `hchunk.load` is scored with the
            weights that it has now, on its own device.
        data: Paths or texts, as for `export_boundaries`. Passages that a model trained on are left out. The default is
            the runs' own held-out text.
        split: With no `data`, "validation" or "test". The default is "test" where the runs have one.
        context: The windows' size in bytes. The default is the shortest of our models', or else 4096.
        report: A folder for the scaling report. Where several settings of an arm share a budget, only the best on the
            validation split is then scored. A study's folder is scored so too, unless `split` is "validation".
        overwrite: Replace an earlier report.
        quote: Let the report's page name the groups, which it otherwise numbers.
        why: Show where each arm's FLOPs and parameters go, where in the text the gap between the arms lies, and what an
            H-Net's main network is worth. It adds each `by` that says something about this text.
        by: Any of "frequency", "length", "kind", "repeats", "window", "position", "chunk", "noise" and "tokenization",
            to show where the loss goes.
        words: The text to count frequent words in. The default is the first model's training text.
        device, precision: As for `load`.
        **reading: How to read `data`, as for `export_boundaries`. All but `exclude` and `max_bytes` default to the
            runs' own settings.

    Returns:
        The `winner` or None, the causes that have `withheld` the verdict, the scores in `arms`, each pair's difference
        in `comparisons`, and `warnings`. With `why`, the key `why` says where the gap lies. The result is a dict whose
        keys are also attributes.

    Raises:
        HchunkError: A model or a text cannot be read, or the arguments do not go together.
    """
    one_of(PRECISIONS, "precision", precision)
    by = [one_of(BY, "by", name.strip()) for entry in listed(by) for name in entry.split(",")]
    if (words := listed(words)) and "frequency" not in by and not why:
        raise HchunkError("--words needs --why or --by frequency.")
    torch_device = pick_device(device)
    given = [models] if isinstance(models, str | os.PathLike | Model) else models
    arguments = [one if isinstance(one, Model) else os.fspath(one) for one in given]
    found, best = find_models(arguments), None
    how = EvalReading.of(given_keys(reading), found.origins.values())
    # Texts may lack the field that the runs were grouped by, as files may.
    if not (paths := as_sources(data, how.reading.model_copy(update={"group": reading.get("group") or None}), "data")):
        how.refuse_without_data()
    elif split:
        raise HchunkError("--split names a run's own held-out text, so it cannot go with --data.")
    _check_local(found, needs_held_out=not paths, needs_report=report is not None)
    if report is not None:
        # A report inside a sweep's folder is left out of the corpus, as all of that folder is.
        runs = filter(None, map(run_of, found.local.values()))
        is_inside = any(Path(report).resolve().is_relative_to(run) for run in runs)
        corpus = (
            [] if is_inside else [source for folder in found.local.values() for source in ModelFolder(folder).sources()]
        )
        check_report_folder(Path(report), paths + words, how.reading, corpus, overwrite=overwrite)
    elif overwrite or quote:
        raise HchunkError("--overwrite and --quote need --report.")
    is_study = all(isinstance(one, str) and Path(one, STUDY).is_file() for one in arguments)
    if report is not None or (is_study and split != "validation"):
        best = best_settings(found.local, torch_device)
        found = replace(found, local=best.folders)

    with Cache.temporary() as cache, collecting() as warnings:
        warn(*found.warnings)
        context = _context(context, found)
        text = given_text(paths, how, found, context, cache) if paths else held_out_text(found, split, context)
        pretrained = [Pretrained.open(name) for name in found.pretrained]
        if "chunk" in by and not any(config.arm.layout.stages for config in found.configs.values()):
            warn("None of these models makes chunks, so --by chunk shows nothing.")
        if why:
            by += [*WHY, *(WHY_IN_WORDS if words or has_words(text.windows) else ())]
        frequent = set[str]()
        if "frequency" in by:
            frequent = count_frequent_words(words, how.reading, found, text.windows)
        if "tokenization" in by and not (pretrained or any(config.arm.tokenizer for config in found.configs.values())):
            warn("None of these models reads tokens, so --by tokenization shows nothing.")

        request = AttributionRequest(by, frequent, counts_parts=why) if by else None
        scored = score_models(found.folders, text.windows, torch_device, precision, pretrained, request, found.loaded)
        conditions = text.conditions
        if best:
            causes = [*conditions.causes, *best.causes(text.windows)]
            conditions = conditions._replace(causes=causes, trials=best.trials)
        verdicts = compare(scored, text.source_names, conditions)
        results = Evaluation(
            **verdicts.replace(warnings=warnings + verdicts.warnings),
            split=None if paths else conditions.split,
            overlap={name: text.overlaps.get(scored.models_of(name)[0]) for name in verdicts.arms},
        )
        if best is None:
            return explained(results) if why else results
        out = None if report is None else ReportFolder(Path(report), quote)
        return scaling_report(out, results, scored, best, text, why=why)


def _check_local(models: Models, *, needs_held_out: bool, needs_report: bool) -> None:
    """Refuse what needs runs on this machine: only they have held-out text, and settings to choose among."""
    if needs_report and models.loaded:
        raise HchunkError("report: is made of stored runs, so give folders in place of loaded models.")
    if models.local and not models.hub:
        return
    if needs_held_out:
        name = [*models.hub, *models.converted, *models.pretrained][0]
        raise HchunkError(f"{name}: has no held-out text on this machine. Give the text to score with --data.")
    if needs_report:
        raise HchunkError("--report needs runs on this machine, and takes no hchunk model from the Hub.")


class _Windows(Section):
    context: Context


def _context(asked: int | None, models: Models) -> int:
    """The size of the windows to score, in bytes."""
    contexts = {config.context for config in models.configs.values()}
    shortest = min(contexts, default=PRETRAINED_CONTEXT)
    if asked is None:
        if len(contexts) > 1:
            warn(f"These models differ in context. All are scored on windows of {shortest} bytes, the shortest.")
        return shortest
    asked = validate(_Windows, {"context": asked}, "eval").context
    if contexts and asked > shortest:
        raise HchunkError(f"--context: {asked:,} is more than the {shortest:,} bytes that one of these models reads.")
    return asked
