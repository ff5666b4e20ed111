"""Checks the files that a command will write. No command replaces an input, or a model's or a run's file."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from hchunk.config import Reading
from hchunk.config.data import Source
from hchunk.data.sources import hub
from hchunk.data.sources.find import list_sources
from hchunk.errors import HchunkError
from hchunk.model.plugins import registry
from hchunk.support.files import PathLike, is_ours

WEIGHTS = ("*.safetensors", "*.pt", "*.pth", "*.ckpt", "pytorch_model*.bin")
# A model's other files, in hchunk's folders and in those of transformers.
MODEL_FILES = (
    *("*config.json", "*tokenizer*.json", "*.model", "*.index.json", "*tokens*.json", "vocab.*", "merges.txt"),
    *("README.md", "metrics.csv", "history.jsonl"),
)
RUN_FILES = (
    *("*.yaml", "results.json", "unfinished.json", "sweep.json", "study.json", "*.paths.json", "*.history.jsonl"),
    *("report.html", "ranking.csv", "commands.jsonl"),
)


def writable(
    out: PathLike, inputs: Iterable[str], how: Reading, corpus: Iterable[Source] = (), *, overwrite: bool
) -> Path:
    """Check `out` before the work starts, and make its folder. See `check_replaceable`."""
    check_replaceable([path := Path(out)], inputs, how, corpus, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def check_replaceable(
    paths: list[Path],
    inputs: Iterable[str],
    how: Reading,
    corpus: Iterable[Source],
    *,
    overwrite: bool,
    option: str = "--out",
) -> None:
    """Raise `HchunkError` unless each file is new, or may be replaced. A pipe or a device is only written to.

    `inputs` are the texts and files that the command was given, and `corpus` is what its models were trained on.
    """
    if folder := next(filter(Path.is_dir, paths), None):
        raise HchunkError(f"{folder}: is a folder, where a file would be written. Choose another {option}.")
    if not (existing := list(filter(Path.is_file, paths))):
        return
    # Every file in a given folder is protected, since a split that this command does not read is still corpus.
    inputs = list(inputs)
    named = (os.path.expanduser(name.name if (name := hub.parse(entry)) else entry) for entry in inputs)
    files = _files([*(Source.of(entry, how) for entry in inputs), *corpus])
    read = set(filter(None, map(_identity, [*named, *files, *registry.loaded_files()])))
    for path in existing:
        if owner := _owner(path.absolute()) or _owner(path.resolve()):
            raise HchunkError(f"{path}: is a file of a {owner}, and is never replaced. Choose another {option}.")
        around = [*path.resolve().parents, *Path(os.path.abspath(path)).parents]
        if not read.isdisjoint(map(_identity, [path, *around])):
            raise HchunkError(
                f"{path}: is part of an input or of a model's corpus, and is never replaced. Choose another {option}."
            )
    if not overwrite:
        raise HchunkError(f"{existing[0]}: exists already. Choose another {option}, or replace it with --overwrite.")


def is_read(path: Path, corpus: Iterable[Source]) -> bool:
    """Return True if this file, which must exist, is among the files of the sources."""
    return _identity(path) in map(_identity, _files(list(corpus)))


def _owner(path: Path) -> str | None:
    """Return "model" or "run" if the file is part of one."""
    folder = path.parent
    has_weights = any(any(folder.glob(pattern)) for pattern in WEIGHTS)
    is_model = is_ours(folder / "config.json") or (has_weights and (folder / "config.json").exists())
    if any(map(path.match, WEIGHTS + MODEL_FILES * is_model)):
        return "model"
    is_run = any(is_ours(folder / name) for name in ("unfinished.json", "sweep.json", "study.json"))
    is_run = is_run or (is_ours(folder / "results.json") and (folder / "config.yaml").exists())
    return "run" if is_run and any(map(path.match, RUN_FILES)) else None


def _files(sources: list[Source]) -> Iterator[str | int]:
    """Yield the local files of the sources, with 0 for standard input."""
    for source in {repr(source): source for source in sources}.values():
        with suppress(HchunkError):  # Reading the source will report what is wrong.
            if not (name := hub.parse(source.path)) or name.is_local:
                yield from (0 if file.is_stdin else file.path for file in list_sources([source])[0].files)


def _identity(place: PathLike | int) -> tuple[int, int] | None:
    """Return a file's device and inode, which are the same under all its names, links included."""
    try:
        status = os.stat(place)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
