"""Loads a tokenizer from a file, a folder or the Hugging Face Hub. No code from any of them is run.

A source may end in `#PATTERN`, for a file that does not say how to split text into words.
"""

import os
import posixpath
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PurePosixPath

import tokenizers

from hchunk.config.tokenizer import MAX_VOCABULARY
from hchunk.errors import HchunkError, naming
from hchunk.support import hub
from hchunk.support.files import read_json
from hchunk.tokenizers import foreign
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.subwords import Encoder, Subwords

FILE = "tokenizer.json"
REFERENCE = "reference_tokenizer.json"  # A byte model does not read it: its boundaries are compared with these tokens.
# The file that stands for a folder is the first of these that it holds.
_IN_FOLDER = (FILE, "tokenizer.model", "*merges.txt", "vocab.bpe", "*.tiktoken", "*.model", "*.model.v*", "*.spm")
FILES = (*_IN_FOLDER, "*vocab.json", "encoder.json", foreign.SETTINGS)
_FORMATS = f"a {FILE}, a SentencePiece model, a tiktoken file, or a vocab.json with its merges.txt"


def _split(source: str) -> tuple[str, str | None]:
    """A source's place and its pattern. Either can hold a "#" of its own."""
    for mark in re.finditer("#", "" if os.path.lexists(os.path.expanduser(source)) else source):
        if os.path.lexists(os.path.expanduser(place := source[: mark.start()])) or hub.address(place):
            return place, source[mark.end() :]
    return source, None


def local(source: str) -> Path | None:
    """The path that a source stands for, or None for a name on the Hub."""
    return None if hub.address(place := _split(source)[0]) else Path(place).expanduser()


def anchored(source: str) -> str:
    """The same source, from any working directory."""
    return os.path.abspath(path) + source.removeprefix(_split(source)[0]) if (path := local(source)) else source


def names_file(source: str) -> bool:
    """Whether a name ends as a tokenizer's file does."""
    name = PurePosixPath(source)
    return name.suffix.lower() == ".json" or any(map(name.match, FILES))


def locate(source: str) -> Path:
    place, _ = _split(source)
    path = _fetch(place, found) if (found := hub.address(place)) else Path(place).expanduser()
    with naming(place):
        return file_in(path) if path.is_dir() else path


def _candidates(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _IN_FOLDER)), [])


def file_in(folder: Path) -> Path:
    """The file that a folder's tokenizer is loaded from."""
    if len(found := _candidates(folder)) == 1:
        return found[0]
    if found:
        raise HchunkError(f"has several tokenizers. Name one of: {', '.join(path.name for path in found)}.")
    if arms := sorted(folder.glob(f"*/{FILE}")):
        raise HchunkError(f"has no {FILE}. Name one of: {', '.join(str(arm.parent) for arm in arms)}.")
    raise HchunkError(f"has no {FILE}, and no other tokenizer. hchunk reads {_FORMATS}.")


def _fetch(source: str, found: hub.Address) -> Path:
    """Download a tokenizer's file, or else the folder's files of the other formats."""
    import huggingface_hub  # It is slow to import.

    named = names_file(found.folder)
    file = found.folder if named else posixpath.join(found.folder, FILE)
    one = partial(huggingface_hub.hf_hub_download, found.name, file, revision=found.revision)
    patterns = [posixpath.join(posixpath.dirname(file), pattern) for pattern in FILES]
    others = partial(huggingface_hub.snapshot_download, found.name, revision=found.revision, allow_patterns=patterns)
    try:
        try:
            path = Path(hub.patiently(one, source))
        except huggingface_hub.errors.EntryNotFoundError:
            if named or not _candidates(folder := Path(hub.patiently(others, source), found.folder)):
                raise
            return folder
        return Path(hub.patiently(others, source), file) if foreign.pair(path) else path
    except HchunkError:
        raise
    except Exception as error:  # Those of the Hub's client, and of whichever HTTP library it uses.
        raise HchunkError(
            f"{source}: no such file or folder, and the Hub gave no {file} for it ({hub.cause(error)})."
        ) from error


def load_source(source: str) -> Subwords:
    return load_tokenizer(locate(source), _split(source)[1])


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
    """The content tells the format: Llama 2's tokenizer.model is SentencePiece's, and Llama 3's is tiktoken's."""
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
    ours = path and (path / "config.json").is_file() and b'"format_version"' in (path / "config.json").read_bytes()
    return path if ours else None


def local_files(tokenizers: Iterable[str]) -> list[str]:
    paths = [locate(source) for source in tokenizers if local(source)]
    return [str(file) for path in paths for file in foreign.pair(path) or [path]]


def reads_bytes(source: str) -> bool:
    folder = local_model(source)
    return folder is not None and not read_json(folder / "config.json").get("arm", {}).get("tokenizer")


def open_tokenizer(source: str) -> Subwords:
    if reads_bytes(source):
        file = Path(source, REFERENCE if Path(source, REFERENCE).expanduser().exists() else FILE)
        hint = f" For the tokenizer that it is compared with, name {file}." * file.expanduser().exists()
        raise HchunkError(f"{source}: this model reads bytes, so it has no tokens.{hint}")
    return load_source(source)
