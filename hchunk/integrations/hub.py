"""Models on the Hugging Face Hub, named `OWNER/NAME[@REVISION][:FOLDER]`. Only the files asked for are fetched."""

import glob
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hchunk.errors import HchunkError
from hchunk.model.devices import pick_device
from hchunk.model.storage.folder import LanguageModel, arms_in, is_convertible, is_model, load_model
from hchunk.support.files import PathLike, read_json, read_plain_json
from hchunk.support.hub import address, cause, patiently

log = logging.getLogger("hchunk")

_MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "reference_tokenizer.json", "history.jsonl")


@dataclass
class Repository:
    """A repository on the Hub. All its files come from the commit that the first fetch finds."""

    source: str
    name: str
    revision: str | None
    folder: str
    commit: str | None = None
    _unreachable: str | None = None

    @classmethod
    def named(cls, source: str) -> "Repository | None":
        """Parse a name on the Hub, or return None for a local path."""
        return cls(source, *found) if (found := address(source)) else None

    def fetch(self, patterns: Iterable[str]) -> Path:
        """Download the files of `folder` that match the patterns, and return the folder's local copy."""
        import huggingface_hub  # It is slow to import.

        if self.commit is None:
            try:  # The download itself would turn to the cache in silence.
                patiently(partial(huggingface_hub.model_info, self.name, revision=self.revision), self.source)
            except Exception as error:  # The Hub's client also lets its HTTP library's errors through.
                self._unreachable = cause(error)
        download = partial(
            huggingface_hub.snapshot_download,
            self.name,
            revision=self.commit or self.revision,
            allow_patterns=[f"{self.folder}/{pattern}".lstrip("/") for pattern in patterns],
            local_files_only=self._unreachable is not None,
        )
        try:
            snapshot = patiently(download, self.source)
        except Exception as error:
            why = self._unreachable or cause(error)
            raise HchunkError(f"{self.source}: no such folder, and the Hub did not give it ({why}).") from error
        if self.commit is None:
            self.commit = Path(snapshot).name
            cached = f", from the cache ({self._unreachable})" if self._unreachable else ""
            log.info("%s is the Hub's commit %s%s", self.source, self.commit, cached)
        return Path(snapshot, self.folder)


def hub_models(source: str, *, only_one: bool = False) -> dict[str, Path] | None:
    """Download the model, or the run's models, that `source` names. Return their folders, or None for a path."""
    if not (repository := Repository.named(source)) or "/" not in repository.name:
        return None
    # The configs come first, so that no weights are fetched in vain.
    root = repository.fetch(["config.json", "*/config.json", "results.json"])
    if is_model(root):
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
        try:
            read_json(folder / "config.json")
        except HchunkError as error:
            if is_convertible(content := read_plain_json(folder / "config.json")):
                raise HchunkError(
                    f"{name}: is in another format. Convert it: hchunk convert {name} --out DIR"
                ) from error
            if "model_type" in content:
                raise HchunkError(f"{name}: is a transformers model. To score it: hchunk eval hf:{name}") from error
            raise
    if only_one and source not in folders:
        raise HchunkError(f"{source}: not a model. Name one of its models: {', '.join(folders)}.")
    files = [folder.relative_to(root) / file for folder in folders.values() for file in _MODEL_FILES]
    repository.fetch(glob.escape(file.as_posix()) for file in files)
    return folders


def model_folder(source: PathLike) -> Path:
    """The folder of one model, which is fetched if it is on the Hub."""
    name = os.fspath(source)
    if name.startswith("hf:") and not os.path.lexists(name):
        raise HchunkError(f"{name}: only `hchunk eval` takes a transformers model.")
    return (hub_models(name, only_one=True) or {name: Path(name)})[name]


def open_model(source: PathLike, device: str = "auto") -> LanguageModel:
    """Load one model, from a folder or from the Hub."""
    chosen = pick_device(device)  # A mistake here should not wait for a download.
    return load_model(model_folder(source), chosen)
