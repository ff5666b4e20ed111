"""`hchunk.accept`: lets a model load after its files were edited on purpose."""

from pathlib import Path

import torch

from hchunk.integrations.transformers_folder import load_from_transformers
from hchunk.model.storage.folder import ModelFolder
from hchunk.support.arguments import public
from hchunk.support.files import PathLike, model_format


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
    folder = ModelFolder(Path(model).expanduser())
    with folder.accepting() as edited:
        if model_format(folder.path) == "transformers":
            load_from_transformers(folder.path)
        else:
            folder.load(torch.device("cpu"))
    return edited
