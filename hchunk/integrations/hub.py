"""Find the folder of an hchunk model, downloading it if the model is on the Hugging Face Hub."""

import glob
import os
from pathlib import Path

from hchunk.errors import HchunkError
from hchunk.model.devices import pick_device
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import ModelFolder, arms_in
from hchunk.support.files import PathLike, model_format, read_json, read_plain_json
from hchunk.support.hub import Repository

_MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "reference_tokenizer.json", "history.jsonl")


def hub_models(source: str, *, only_one: bool = False) -> dict[str, Path] | None:
    """Download the model, or the run's models, that `source` names on the Hub.

    Returns each model's local folder by the model's name, or None if `source` is a local path. With `only_one`, a run
    is refused.
    """
    if not (repository := Repository.named(source)) or "/" not in repository.name:
        return None
    # The configs are checked first, so that no weights are fetched for a model that cannot be loaded.
    root = repository.fetch(["config.json", "*/config.json", "results.json"])
    if ModelFolder(root).exists:
        folders = {source: root}
    else:
        separator = "/" if repository.folder else ":"
        folders = {f"{source.rstrip('/')}{separator}{arm.name}": arm for arm in arms_in(root)}
    if not folders:
        raise HchunkError(
            f"{source}: is on the Hub, but has no config.json, so it holds no model. "
            f"If it is an official H-Net: hchunk convert {source} --out DIR"
        )
    for name, folder in folders.items():
        if model_format(folder) in ("transformers", "official"):
            raise HchunkError(f"{name}: is in another format. Convert it: hchunk convert {name} --out DIR")
        if "model_type" in read_plain_json(folder / "config.json"):
            raise HchunkError(f"{name}: is a transformers model. To score it: hchunk eval hf:{name}")
        read_json(folder / "config.json")  # It refuses another program's file, and a later release's.
    if only_one and source not in folders:
        raise HchunkError(f"{source}: not a model. Name one of its models: {', '.join(folders)}.")
    files = [folder.relative_to(root) / file for folder in folders.values() for file in _MODEL_FILES]
    repository.fetch(glob.escape(file.as_posix()) for file in files)
    return folders


def model_folder(source: PathLike) -> Path:
    """Return the local folder of one model, downloading the model if it is on the Hub."""
    name = os.fspath(source)
    if name.startswith("hf:") and not os.path.lexists(name):
        raise HchunkError(f"{name}: only `hchunk eval` takes a transformers model.")
    return (hub_models(name, only_one=True) or {name: Path(name)})[name]


def open_model(source: PathLike, device: str = "auto") -> LanguageModel:
    """Load one model, from a folder or from the Hub."""
    chosen = pick_device(device)  # A wrong device is reported before the download starts.
    return ModelFolder(model_folder(source)).load(chosen)
