"""`hchunk.accept`: lets a model load after an edit that was meant, in our folders and in those for transformers."""

from pathlib import Path

import torch

from hchunk.errors import HchunkError
from hchunk.integrations.transformers_folder import is_for_transformers, load_from_transformers
from hchunk.model.storage.checksums import CONFIG, checksum, recorded
from hchunk.model.storage.folder import check_is_model, load_model
from hchunk.support.arguments import public
from hchunk.support.files import PathLike, read_plain_json, rewrite_json


@public
def accept(model: PathLike) -> list[str]:
    """Accept a model's files as they are now, though they differ from those that it was saved with.

    The first checksums stay on record. So `evaluate` warns of the edit, until the original is put back.

    Args:
        model: A model folder, or one that was converted for transformers.

    Returns:
        The names of the edited files.

    Raises:
        HchunkError: The model has no checksums, or does not load as it is now. Nothing is accepted then.
    """
    check_is_model(folder := Path(model).expanduser())
    config = read_plain_json(path := folder / CONFIG)
    if not (saved := recorded(folder, config)):
        raise HchunkError(f"{path}: has no checksums, as before format 7, so the model loads with or without an edit.")
    edits = {name: found for name in saved if (found := checksum(folder, name, config)) != saved[name]}
    _record(path, config, edits)
    try:
        if is_for_transformers(folder):
            load_from_transformers(folder)
        else:
            load_model(folder, torch.device("cpu"))
    except HchunkError:
        _record(path, read_plain_json(path), config.get("accepted", {}))
        raise
    return list(edits)


def _record(path: Path, config: dict[str, object], edits: dict[str, str]) -> None:
    if config.get("accepted", {}) != edits:
        rewrite_json(path, config | {"accepted": edits})
