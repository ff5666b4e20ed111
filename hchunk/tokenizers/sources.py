"""Load a tokenizer from a file, a folder or the Hugging Face Hub. No code from any of them is run.

A source may end in `#PATTERN`, for a file that does not say how to split text into words.
"""

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

import tokenizers

from hchunk.config.tokenizer import MAX_VOCABULARY
from hchunk.errors import HchunkError, naming
from hchunk.support.files import model_format, read_json
from hchunk.support.hub import Repository
from hchunk.tokenizers import foreign
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.subwords import Encoder, Subwords

FILE = "tokenizer.json"
REFERENCE = "reference_tokenizer.json"  # the tokenizer that a byte model's boundaries are compared with
# A folder's tokenizer is loaded from the first of these that the folder holds.
_IN_FOLDER = (FILE, "tokenizer.model", "*merges.txt", "vocab.bpe", "*.tiktoken", "*.model", "*.model.v*", "*.spm")
FILES = (*_IN_FOLDER, "*vocab.json", "encoder.json", foreign.SETTINGS)
_FORMATS = f"a {FILE}, a SentencePiece model, a tiktoken file, or a vocab.json with its merges.txt"


def _split_pattern(source: str) -> tuple[str, str | None]:
    """Split `LOCATION#PATTERN` into its two parts, either of which can hold a "#" of its own."""
    for mark in re.finditer("#", "" if os.path.lexists(os.path.expanduser(source)) else source):
        location = source[: mark.start()]
        if os.path.lexists(os.path.expanduser(location)) or Repository.named(location):
            return location, source[mark.end() :]
    return source, None


def local(source: str) -> Path | None:
    """Return the path that a source names, or None for a name on the Hub."""
    location, _ = _split_pattern(source)
    return None if Repository.named(location) else Path(location).expanduser()


def anchored(source: str) -> str:
    """Make a local source's path absolute, keeping its `#PATTERN`. A name on the Hub is returned unchanged."""
    location, _ = _split_pattern(source)
    return os.path.abspath(path) + source.removeprefix(location) if (path := local(source)) else source


def names_file(source: str) -> bool:
    """True if the name's last part looks like a tokenizer's file, and not like a folder."""
    name = PurePosixPath(source)
    return name.suffix.lower() == ".json" or any(map(name.match, FILES))


def locate(source: str) -> Path:
    """Return the local file that a source's tokenizer is loaded from, downloading it if it is on the Hub."""
    location, _ = _split_pattern(source)
    repository = Repository.named(location)
    path = _download(repository) if repository else Path(location).expanduser()
    with naming(location):
        return file_in(path) if path.is_dir() else path


def _candidates(folder: Path) -> list[Path]:
    """List the folder's files that match the first pattern of `_IN_FOLDER` to match any."""
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _IN_FOLDER)), [])


def file_in(folder: Path) -> Path:
    """Return the file that a folder's tokenizer is loaded from. Raise if the folder has none, or several."""
    if len(found := _candidates(folder)) == 1:
        return found[0]
    if found:
        raise HchunkError(f"has several tokenizers. Name one of: {', '.join(path.name for path in found)}.")
    if arms := sorted(folder.glob(f"*/{FILE}")):
        raise HchunkError(f"has no {FILE}. Name one of: {', '.join(str(arm.parent) for arm in arms)}.")
    raise HchunkError(f"has no {FILE}, and no other tokenizer. hchunk reads {_FORMATS}.")


def _download(repository: Repository) -> Path:
    """Download the named file, or a folder's tokenizer.json. If the folder has none, download its other formats."""
    is_file = names_file(repository.folder)
    folder, file = posixpath.split(repository.folder) if is_file else (repository.folder, FILE)
    repository = replace(repository, folder=folder)
    try:
        path = repository.fetch_file(file)
    except HchunkError:
        if is_file or not _candidates(copy := repository.fetch(FILES)):
            raise
        return copy
    return repository.fetch(FILES) / file if foreign.pair(path) else path


def load_source(source: str) -> Subwords:
    """Load the tokenizer of a file, a folder or a name on the Hub."""
    return load_tokenizer(locate(source), _split_pattern(source)[1])


def load_tokenizer(path: Path, pattern: str | None = None) -> Subwords:
    """Load a file, ignoring its truncation, padding, dropout, and any special tokens that it puts around a text."""
    if not path.exists():
        hint = " A folder on the Hub is written OWNER/NAME:FOLDER." * (not Path(path.parts[0]).exists())
        raise HchunkError(f"{path}: no such file.{hint}")
    try:
        spec, library = _read(path, pattern)
        spec |= dict.fromkeys(("truncation", "padding", "post_processor"))
        if "dropout" in spec["model"]:
            spec = specs.with_model(spec, dropout=None)
        if not 0 <= max(specs.vocabulary(spec).values(), default=-1) < MAX_VOCABULARY:
            raise ValueError(f"it must have from 1 to {MAX_VOCABULARY:,} ids")
        return Subwords.adopted(spec, library)
    except HchunkError as error:
        raise HchunkError(f"{path}: {error}") from error
    except Exception as error:  # The libraries raise plain Exceptions.
        raise HchunkError(f"{path}: not {_FORMATS} that hchunk can read ({error}).") from error


def _read(path: Path, pattern: str | None) -> tuple[specs.Spec, Encoder | None]:
    """Read a file in the format that its content shows.

    The name is not enough: Llama 2's tokenizer.model is a SentencePiece model, and Llama 3's is a tiktoken file.
    """
    if files := foreign.pair(path):
        return foreign.read_vocab_merges(*files, pattern), None
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if foreign.is_tiktoken(content):
        return foreign.read_tiktoken(content, pattern), None
    if pattern is not None:
        raise HchunkError("only a tiktoken file or a merges.txt takes a #PATTERN. Leave it out.")
    if foreign.is_sentencepiece(content):
        return foreign.read_sentencepiece(content)
    return specs.spec_of(tokenizers.Tokenizer.from_str(content.decode())), None


def local_model(source: str) -> Path | None:
    """The path, if `source` is one of hchunk's model folders. Other makers' folders have a config.json too."""
    path = local(source)
    return path if path and model_format(path) == "hchunk" else None


def local_files(sources: Iterable[str]) -> list[str]:
    """List the files that the local ones of these tokenizers are read from."""
    paths = [locate(source) for source in sources if local(source)]
    return [str(file) for path in paths for file in foreign.pair(path) or [path]]


def reads_bytes(source: str) -> bool:
    """True if `source` is the folder of an hchunk model that has no tokenizer."""
    folder = local_model(source)
    return folder is not None and not read_json(folder / "config.json").get("arm", {}).get("tokenizer")


def open_tokenizer(source: str) -> Subwords:
    """Load a source's tokenizer as `load_source` does, but refuse the folder of a model that reads bytes."""
    if reads_bytes(source):
        file = Path(source, REFERENCE if Path(source, REFERENCE).expanduser().exists() else FILE)
        hint = f" For the tokenizer that it is compared with, name {file}." * file.expanduser().exists()
        raise HchunkError(f"{source}: this model reads bytes or characters, so it has no tokens.{hint}")
    return load_source(source)
