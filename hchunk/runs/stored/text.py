"""Reads the training and held-out text of stored models again, and checks that it has not changed."""

from pathlib import Path
from typing import NamedTuple

from hchunk.config import ArmConfig, DataConfig
from hchunk.config.data import HELD_OUT
from hchunk.data.cache import Cache
from hchunk.data.corpus.corpus import read_split
from hchunk.data.corpus.overlap import Overlap, Unseen, unseen
from hchunk.data.corpus.windows import Windows
from hchunk.errors import HchunkError
from hchunk.model.storage.folder import ModelFolder, Origin
from hchunk.model.storage.private_paths import HIDDEN, PATHS
from hchunk.runs.folder import run_of
from hchunk.support.arguments import one_of
from hchunk.support.hub import Repository
from hchunk.support.warnings import collecting


def training_text(folder: Path) -> Windows:
    """The training windows of the model in `folder`. Raises `HchunkError` or `OSError` if they are lost or changed."""
    origin = ModelFolder(folder).origin()
    with collecting():  # The run has given these warnings already.
        train = read_split(_located(origin), "train", ModelFolder(folder).config().context, run_of(folder))
    if train.hash != origin.train_hash:
        raise HchunkError("It has changed. Restore it.")
    return train


def first_located(origins: dict[Path, Origin]) -> tuple[Path, Origin]:
    """Return the first model whose run knows where its text is, or else the first model."""
    return min(origins.items(), key=lambda item: _is_hidden(item[1]))


def _is_hidden(origin: Origin) -> bool:
    return any(source.path == HIDDEN for source in origin.data.all_sources)


def _located(origin: Origin) -> DataConfig:
    if _is_hidden(origin):
        raise HchunkError(f"Only its run knows where that text is, by the file ARM.{PATHS} beside the model's folder.")
    return origin.data


def earlier_texts(arm: ArmConfig) -> list[Windows] | None:
    """The training texts of the model that an arm starts from, and of those before it. None if one cannot be read."""
    texts, seen = [], set[str]()
    try:
        while (start := arm.start_from) and start.model not in seen:
            seen.add(start.model)
            texts.append(training_text(folder := Path(start.model).expanduser()))
            arm = ModelFolder(folder).config().arm
    except (HchunkError, OSError):  # It was converted, or it or its text is gone.
        return None
    return texts


def own_text(source: str) -> Windows:
    """Return the training text of a model that the user named. Its errors ask for some other text."""
    if Repository.named(source):  # The paths in its config are those of someone else's machine.
        raise HchunkError(f"{source}: a model from the Hub comes without its training text, so name some text.")
    folder = Path(source)
    try:
        return training_text(folder)
    except (HchunkError, OSError) as error:
        raise HchunkError(f"{folder}: its training text is not at hand, so name some text. {error}") from error


def text_key(origin: Origin) -> tuple[str, str, str]:
    """A key that models share if they have the same text, so that it is read just once for them."""
    return repr(origin.data), origin.train_hash, origin.held_out_hash


def held_out(origins: dict[Path, Origin], context: int, split: str | None) -> tuple[Windows, str]:
    """Read the text that all the models held out. Returns it whole, with the name of its split.

    With no `split`, it is the test split if there is one. Raises `HchunkError` if the models held out different text,
    or if it is lost or has changed.
    """
    folder, origin = first_located(origins)
    if split is not None and one_of(HELD_OUT, "split", split) == "test" and origin.data.verdict_split != "test":
        raise HchunkError(f"{folder}: its run has no data.test. Give the text with --data.")
    if split == "validation":  # A model that has a test split stores only that one's hash, so the texts are read.
        distinct: dict[object, Path] = {}
        for path, other in origins.items():
            distinct.setdefault(text_key(other), path)
        windows, *others = (_read_held_out(path, origins[path], context, split) for path in distinct.values())
        alike = all(other.hash == windows.hash for other in others)
    elif alike := all(other.held_out_hash == origin.held_out_hash for other in origins.values()):
        windows = _read_held_out(folder, origin, context, origin.data.verdict_split)
    if not alike:
        raise HchunkError("These models held out different text. Give --data, with text that none of them trained on.")
    return windows, split or origin.data.verdict_split


def _read_held_out(folder: Path, origin: Origin, context: int, split: str) -> Windows:
    run = run_of(folder)
    try:
        data = _located(origin)
        windows = read_split(data, split, context, run)
        if split == data.verdict_split:
            same = windows.hash == origin.held_out_hash
        else:  # No validation hash was stored. If validation is split off the training text, check that text's hash.
            with collecting():
                same = bool(data.validation) or read_split(data, "train", context, run).hash == origin.train_hash
    except HchunkError as error:
        raise HchunkError(
            f"{folder}: its held-out text cannot be read again, so give --data. {error} "
            "If the corpus has moved, repeat the command that trained it with the new path, which records that."
        ) from error
    if not same:
        raise HchunkError(f"{folder}: its held-out text has changed since it was trained. Restore it, or give --data.")
    return windows


class Searched(NamedTuple):
    text: Unseen
    training: list[Windows]
    overlaps: dict[str, Overlap]  # for each model whose training text was searched
    lost: dict[str, str]  # for each other model, why it was not


def search_training(folders: dict[str, Path], windows: Windows, own_cache: Cache | None = None) -> Searched:
    """Leave out of `windows` what the models, or those that they started from, trained on. See `unseen`."""
    by_text: dict[str, list[str]] = {}
    for name, folder in folders.items():
        by_text.setdefault(ModelFolder(folder).origin().train_hash, []).append(name)
    texts, lost = {}, dict[str, str]()
    for names in by_text.values():
        for name in names:  # A copy outside its run cannot find the text, but another model may.
            try:
                texts[tuple(names)] = training_text(folders[name])
                break
            except (HchunkError, OSError) as error:
                cause = str(error)
        else:
            lost |= dict.fromkeys(names, cause)
    starts = {arm.start_from: arm for arm in (ModelFolder(folder).config().arm for folder in folders.values())}
    earlier = [text for arm in starts.values() for text in earlier_texts(arm) or ()]
    found = unseen(windows, [*texts.values(), *earlier], Cache.shared(), own_cache)
    overlaps = {name: overlap for names, overlap in zip(texts, found.overlaps, strict=False) for name in names}
    return Searched(found, list(texts.values()), overlaps, lost)
