"""`hchunk.convert`: converts between official H-Net checkpoints, hchunk's model folders and transformers' folders."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from hchunk.errors import HchunkError
from hchunk.integrations.hub import model_folder
from hchunk.integrations.official_config import CONTEXT, PUBLISHED, OfficialConfig, read_official_config
from hchunk.integrations.official_weights import our_weights
from hchunk.integrations.transformers_folder import load_from_transformers, save_for_transformers
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import WEIGHTS, ModelFolder, Origin, arms_in
from hchunk.support.arguments import one_of, public
from hchunk.support.files import PathLike, check_output_folder, model_format
from hchunk.support.hub import Repository

log = logging.getLogger("hchunk")

TARGETS = ("hchunk", "transformers")
USUAL_FILES = ("model.pt", "model.safetensors", "pytorch_model.bin")  # what trainers call their weights


@public
def convert(source: PathLike, *, out: PathLike, to: str = "hchunk", config: PathLike | None = None) -> Path:
    """Convert a model to another format. No code from it is run.

    Args:
        source: An official H-Net checkpoint, as a file that a trainer saved or a folder that holds one. Or one of
            hchunk's model folders, or one that was converted for transformers. A name on the Hub can stand for any
            such folder.
        out: A new or empty folder.
        to: "hchunk" for an ordinary model folder, or "transformers" for one that opens after `import hchunk.hf`.
        config: An official checkpoint's JSON config. By default it is NAME.json or config.json beside NAME.pt, or
            else the published one of that name.

    Returns:
        The folder `out`.

    Raises:
        HchunkError: The source cannot be read, its tensors do not fit its config, or `out` is not empty or cannot
            be written.
    """
    one_of(TARGETS, "to", to)
    check_output_folder(out := Path(out), "--out", reusable=False)
    model, origin = _read(os.fspath(source), None if config is None else Path(config))
    log.info("Writing %s", out)
    with _emptied_on_error(out):
        if to == "transformers":
            save_for_transformers(out, model)
        else:
            ModelFolder(out).save(model, origin)
    return out


def _read(source: str, config: Path | None) -> tuple[LanguageModel, Origin | None]:
    repository = None if source.endswith(".pt") else Repository.named(source)
    if repository and "/" not in repository.name:
        repository = None
    # Only the configs are fetched at first, so that a mistake shows before the weights are downloaded.
    path = repository.fetch(["*.json"]) if repository else Path(source).expanduser()
    if not (repository or path.exists()):
        raise HchunkError(f"{source}: no such file or folder.")
    ours = "hchunk" in map(model_format, [path, *arms_in(path)])
    if ours or model_format(path) == "transformers":
        if config:
            raise HchunkError(f"--config is for an official checkpoint, and {source} has its own.")
        if ours:
            model = ModelFolder(folder := model_folder(source) if repository else path).load(torch.device("cpu"))
            # An edited model loses its origin, since the copy's new checksums would hide the edit.
            return model, None if model.edited else ModelFolder(folder).config().origin
        return load_from_transformers(repository.fetch([WEIGHTS]) if repository else path), None
    if repository:
        official, name = _official_config(config, path, repository.name.partition("/")[2], source)
        checkpoint = _checkpoint(repository.fetch(["*.pt"]), source)
    else:
        checkpoint = _checkpoint(path, source) if path.is_dir() else path
        official, name = _official_config(config, checkpoint.parent, checkpoint.stem, source)
    model = LanguageModel.build(official.arm(name), None, CONTEXT, "meta")
    log.info("Reading %s", checkpoint)
    model.network.load_state_dict(our_weights(checkpoint, official, model.network), assign=True)
    return model, None


def _checkpoint(folder: Path, source: str) -> Path:
    found = sorted(folder.glob("[!.]*.pt")) or sorted([*folder.glob("[!.]*.ckpt"), *folder.glob("[!.]*.pth")])
    if len(found) != 1:
        found = [folder / name for name in USUAL_FILES if (folder / name).is_file()][:1] or found
    if len(found) > 1:
        raise HchunkError(f"{source}: has several checkpoints. Name one of: {', '.join(map(str, found))}.")
    if not found:
        raise HchunkError(f"{source}: holds neither a .pt file nor one of hchunk's models.")
    return found[0]


def _official_config(given: Path | None, folder: Path, name: str, source: str) -> tuple[OfficialConfig, str]:
    """Return the checkpoint's config, and its name for messages."""
    beside = (path for path in (folder / f"{name}.json", folder / "config.json") if path.is_file())
    if path := given or next(beside, None):
        return read_official_config(path), str(path)
    if name not in PUBLISHED:
        raise HchunkError(
            f"{source}: has no config.json beside it. Give one with --config. "
            f"hchunk knows only the configs of {', '.join(PUBLISHED)}."
        )
    log.info("Using the published config of %s", name)
    return PUBLISHED[name], name


@contextmanager
def _emptied_on_error(out: Path) -> Iterator[None]:
    """Make the folder. If the block fails, remove what it wrote there, so that the same command can run again."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HchunkError(f"{out}: cannot be made ({error.strerror}).") from error
    before = set(out.iterdir())
    try:
        yield
    except BaseException:
        for path in set(out.iterdir()) - before:
            path.unlink()
        raise
