"""Scores saved runs and models."""

from collections import Counter
from pathlib import Path
from typing import Any

from hchunk.api.arguments import PRECISIONS, OneOrMore, listed, one_of, reading
from hchunk.api.run_folder import RESULTS, UNFINISHED
from hchunk.data.corpus import read_held_out
from hchunk.data.documents import read_documents
from hchunk.data.windows import Windows
from hchunk.errors import HchunkError
from hchunk.evaluation.comparison import compare
from hchunk.files import read_json, versioned
from hchunk.models.devices import pick_device
from hchunk.models.folder import is_model, read_model_config
from hchunk.models.origin import Origin


def evaluate(
    models: OneOrMore,
    data: OneOrMore = (),
    *,
    field: str = "text",
    data_format: str = "auto",
    device: str = "auto",
    precision: str = "float32",
) -> dict[str, Any]:
    """Score run folders and model folders on the same text, as `hchunk eval --json` does.

    With no `data`, the text is the one that the run's own verdict used.
    """
    one_of(PRECISIONS, "precision", precision)
    chosen = pick_device(device)
    models = listed(models)
    folders = _named([folder for path in models for folder in _model_folders(Path(path))])
    if not folders:
        raise HchunkError("Name at least one run or model folder.")
    configs = {folder: read_model_config(folder) for folder in folders.values()}
    context = min(config.context for config in configs.values())
    unfinished = [path for path in models if Path(path, UNFINISHED).exists()]
    warnings = [f"{path}: the run is unfinished, and only its finished arms are scored." for path in unfinished]
    if any(config.context != context for config in configs.values()):
        warnings.append(f"These models differ in context. All are scored on windows of {context} bytes, the shortest.")
    if sources := listed(data):
        windows = Windows(read_documents(sources, reading(field, data_format), warnings), context)
    else:
        windows = _held_out({folder: config.origin for folder, config in configs.items()}, context, warnings)
    results = compare(folders, windows, chosen, precision)
    return versioned(results | {"warnings": warnings + results["warnings"]})


def _model_folders(path: Path) -> list[Path]:
    if path.is_file():
        raise HchunkError(f"{path}: is a file, not a run or model folder. Each text to score needs its own --data.")
    if is_model(path):
        return [path]
    found = sorted(each.parent for each in path.glob("*/config.json"))
    order = list(read_json(path / RESULTS).get("arms", ())) if (path / RESULTS).is_file() else []
    # The run's own order, since each arm is compared with those before it. Reading `path` itself says what is wrong.
    return sorted(found, key=lambda folder: [*order, folder.name].index(folder.name)) or [path]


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


def _held_out(origins: dict[Path, Origin], context: int, warnings: list[str]) -> Windows:
    folder, origin = next(iter(origins.items()))
    if any(other.held_out_hash != origin.held_out_hash for other in origins.values()):
        raise HchunkError("These models held out different text. Give --data, with text that none of them trained on.")
    run = folder.resolve().parent
    try:
        windows = read_held_out(origin.data, context, warnings, run if (run / RESULTS).exists() else None)
    except HchunkError as error:
        raise HchunkError(f"{folder}: its held-out text cannot be read again, so give --data. {error}") from error
    if windows.hash != origin.held_out_hash:
        raise HchunkError(f"{folder}: its held-out text has changed since it was trained. Restore it, or give --data.")
    return windows
