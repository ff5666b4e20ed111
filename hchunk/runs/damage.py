"""What a run's folder has lost: what can be made again, what cannot, and what a comparison would be left without."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hchunk.boundaries.history import history_file
from hchunk.errors import HchunkError
from hchunk.model.storage.checksums import CONFIG, FILES, REFERENCE, TOKENIZER, WEIGHTS, check, checksum, json_checksum
from hchunk.model.storage.folder import TOKENIZER_CONFIG, is_model, read_model_config, subwords_file, tokenizer_files
from hchunk.runs.folder import (
    REPORT,
    RESULTS,
    STUDY,
    SWEEP,
    UNFINISHED,
    arm_names,
    holds_run,
    models_of,
    stored_results,
)
from hchunk.runs.planning import Plan
from hchunk.support.files import read_plain_json, utf8_path, write_text
from hchunk.training.checkpoint import checkpoints
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.metrics import about_gaps, read_metrics

log = logging.getLogger("hchunk")

CARD = "README.md"
REBUILT = "%s: was missing or damaged, and has been written again."


def check_models(*runs: Path) -> None:
    """Raise `HchunkError` for all the finished arms that only training could make whole again.

    That would take their whole budget and replace their results, so the user decides.
    """
    faults = []
    for folder in (run / name for run in runs for name in arm_names(run)):
        try:
            _check_model(folder)
        except HchunkError as error:
            faults.append(f"{error}\nTo train that arm again instead, remove {folder}.")
    if faults:
        raise HchunkError("\n".join(faults))


def _check_model(folder: Path) -> None:
    if not (is_model(folder) or _has_lost_config(folder)):
        return
    config = read_model_config(folder)
    if not (weights := folder / WEIGHTS).exists():
        raise HchunkError(f"{weights}: is missing, and cannot be rebuilt from the run's other files. Restore it.")
    if config.checksums:
        lost = [path.name for path in _lost_tokenizers(folder)]
        check(folder, read_plain_json(folder / CONFIG), [name for name in FILES if name not in lost])
        return
    checksum(folder, TOKENIZER, {})  # An older model's files can only be checked for being readable.
    try:
        with utf8_path(weights) as path:
            safe_open(path, "numpy")
    except (OSError, SafetensorError) as error:
        raise HchunkError(f"{weights}: cannot be read ({error}).") from error


def _has_lost_config(folder: Path) -> bool:
    """A run that was killed while it saved a model leaves weights with no config too, and merely goes on."""
    if is_model(folder) or not (folder / WEIGHTS).exists() or checkpoints(folder):
        return False
    results = stored_results(folder.parent)
    return not (folder.parent / UNFINISHED).exists() or bool(results and folder.name in results.arms)


def _lost_tokenizers(folder: Path) -> Iterator[Path]:
    """Only a checksum can tell that a tokenizer which was made again is the model's own."""
    if (config := read_model_config(folder)).checksums:
        for name in [TOKENIZER, *[REFERENCE, TOKENIZER_CONFIG] * (REFERENCE in config.checksums)]:
            try:
                json_checksum((folder / name).read_bytes())
            except (FileNotFoundError, ValueError, RecursionError):
                yield folder / name


def restore_tokenizers(plan: Plan, out: Path) -> None:
    for name, arm in plan.arms.items():
        for path in _lost_tokenizers(out / name) if is_model(out / name) else ():
            config = read_model_config(path.parent)
            text = (tokenizer_files(arm.model) | {subwords_file(config): arm.model.bpe.to_json()})[path.name]
            if path.name in config.checksums and json_checksum(text) != config.checksums[path.name]:
                raise HchunkError(
                    f"{path}: is missing or damaged, and the config now gives another tokenizer. "
                    f"Restore it, or remove {path.parent} to train that arm again."
                )
            write_text(path, text)
            log.warning(REBUILT, path)


def lost_pages(run: Path) -> list[Path]:
    """Those of a finished run's report and model cards that are missing or cut."""
    report, cards = run / REPORT, (folder / CARD for folder in models_of(run))
    is_whole = report.is_file() and b"</html>" in report.read_bytes()
    return [*([] if is_whole else [report]), *(card for card in cards if not card.exists())]


def replaced_arms(run: Path) -> list[str]:
    """The arms of a finished run whose models are not those that its results describe, by what training them took."""
    if (run / UNFINISHED).exists() or not (results := stored_results(run)):
        return []

    def is_described(folder: Path) -> bool:
        config, arm = read_model_config(folder), results.arms[folder.name]
        spent = config.origin.model_dump() if config.origin else {}
        keys = ("flops", "steps", "bytes_trained", "seconds")
        return CONFIG in config.accepted or all(math.isclose(spent.get(key, -1), arm.get(key, -2)) for key in keys)

    return [folder.name for folder in models_of(run) if not is_described(folder)]


def needs_rebuilding(run: Path) -> bool:
    """Whether a finished run has lost a file that can be made again."""
    tokenizers = (path for folder in models_of(run) for path in _lost_tokenizers(folder))
    return not stored_results(run) or bool(lost_pages(run)) or any(tokenizers) or bool(replaced_arms(run))


def about_records(run: Path) -> Iterator[str]:
    """Warn where a run's files no longer tell how its finished arms came about."""
    for folder in models_of(run):
        config, metrics = read_model_config(folder), folder / METRICS
        steps, content = config.origin.steps if config.origin else 0, metrics.read_bytes() if metrics.is_file() else b""
        is_suspect = content.count(b"\n") <= steps or b"\0" in content  # Parsing those of a whole sweep would be slow.
        if is_suspect and (gap := about_gaps(read_metrics(folder), steps)):
            yield f"{metrics}: {gap}"
        if config.checksums and config.arm.chunker and not history_file(folder).exists():
            yield f"{history_file(folder)}: is missing, so the explorer cannot show the course of training."
        if config.accepted and (edited := check(folder, read_plain_json(folder / CONFIG), config.accepted)):
            yield f"{folder}: its {' and '.join(edited)} was edited, so the run's results may not be this model's."


def about_missing_arms(run: Path, name: str) -> Iterator[str]:
    """Warn that a run, which the user calls `name`, lacks some of its own models. Raise if one has lost its config."""
    missing = [arm for arm in arm_names(run) if not is_model(run / arm)]
    if lost := next((run / arm / CONFIG for arm in missing if _has_lost_config(run / arm)), None):
        raise HchunkError(f"{lost}: is missing. Restore it, or name the other arms' folders to score them alone.")
    if (run / UNFINISHED).exists():
        without = f" It has no model yet of {', '.join(missing)}." if missing else ""
        yield f"{name}: the run is unfinished, and only its finished arms are scored.{without}"
    elif missing:
        yield f"{name}: the verdict leaves out arms of the run whose models are missing: {', '.join(missing)}."
    if replaced := replaced_arms(run):
        yield f"{name}: these are not the models that its {RESULTS} describes: {', '.join(replaced)}."


def about_missing_runs(folder: Path) -> Iterator[str]:
    """Warn of what a folder of runs or of models holds, or as a sweep once held, that is no longer found as one."""
    names = {path.parent.parent.name for path in folder.glob(f"*/*/{WEIGHTS}")}
    for record in (SWEEP, STUDY):
        with suppress(HchunkError, KeyError, TypeError):
            rows = read_plain_json(folder / record)["ranking"]
            names |= {model.partition("/")[0] for row in rows for model in row["models"]}
    missing = {name for name in names if not holds_run(folder / name)}
    missing |= {path.parent.name for path in folder.glob(f"*/{WEIGHTS}") if not is_model(path.parent)}
    if missing:
        yield f"{folder}: these are missing or have lost their config, and are left out: {'; '.join(sorted(missing))}."
