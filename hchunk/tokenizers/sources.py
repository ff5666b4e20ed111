"""Loads a tokenizer.json from a file, a folder or the Hugging Face Hub. No code from any of them is run."""

import posixpath
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import tokenizers

from hchunk import hub
from hchunk.config.tokenizer import MAX_VOCABULARY
from hchunk.errors import HchunkError
from hchunk.files import read_json
from hchunk.tokenizers import spec as specs
from hchunk.tokenizers.prefix import unconditional
from hchunk.tokenizers.subwords import Subwords

FILE = "tokenizer.json"


def local(source: str) -> Path | None:
    """The path that a source stands for, or None for a name on the Hub."""
    return None if hub.address(source) else Path(source).expanduser()


def locate(source: str) -> Path:
    if found := hub.address(source):
        return _fetch(source, found)
    path = Path(source).expanduser()
    if not (path / FILE).exists() and (arms := sorted(path.glob(f"*/{FILE}"))):
        raise HchunkError(f"{source}: has no {FILE}. Name one of: {', '.join(str(arm.parent) for arm in arms)}.")
    return path / FILE if path.is_dir() else path


def _fetch(source: str, found: hub.Address) -> Path:
    from huggingface_hub import hf_hub_download  # It is slow to import.

    file = found.folder if found.folder.endswith(".json") else posixpath.join(found.folder, FILE)
    try:
        return Path(hub.patiently(partial(hf_hub_download, found.name, file, revision=found.revision), source))
    except HchunkError:
        raise
    except Exception as error:  # Those of the Hub's client, and of whichever HTTP library it uses.
        raise HchunkError(
            f"{source}: no such file or folder, and the Hub gave no {file} for it ({hub.cause(error)})."
        ) from error


def load_tokenizer(path: Path) -> Subwords:
    """Load a file, ignoring its truncation, padding, dropout, and any special tokens that it puts around a text."""
    if not path.exists():
        hint = " A folder on the Hub is written OWNER/NAME:FOLDER." * (not Path(path.parts[0]).exists())
        raise HchunkError(f"{path}: no such file.{hint}")
    try:
        spec = specs.spec_of(tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))
        spec |= dict.fromkeys(("truncation", "padding", "post_processor"))
        if "dropout" in spec["model"]:
            spec = specs.with_model(spec, dropout=None)
        if not 0 <= max(specs.vocabulary(spec).values(), default=-1) < MAX_VOCABULARY:
            raise ValueError(f"it must have from 1 to {MAX_VOCABULARY:,} ids")
        exact = Subwords(changed := unconditional(spec))
        return Subwords(spec) if exact.loses and changed is not spec else exact
    except Exception as error:  # The library raises plain Exceptions.
        raise HchunkError(f"{path}: not a {FILE} that hchunk can read ({error}).") from error


def local_model(source: str) -> Path | None:
    """The path, if `source` is one of hchunk's model folders. Other makers' folders have a config.json too."""
    path = local(source)
    ours = path and (path / "config.json").is_file() and b'"format_version"' in (path / "config.json").read_bytes()
    return path if ours else None


def local_files(tokenizers: Iterable[str]) -> list[str]:
    return [str(locate(source)) for source in tokenizers if local(source)]


def reads_bytes(source: str) -> bool:
    folder = local_model(source)
    return folder is not None and not read_json(folder / "config.json").get("arm", {}).get("tokenizer")


def open_tokenizer(source: str) -> Subwords:
    if reads_bytes(source):
        file = Path(source, FILE)
        hint = f" For the tokenizer that it is compared with, name {file}." * file.expanduser().exists()
        raise HchunkError(f"{source}: this model reads bytes, so it has no tokens.{hint}")
    return load_tokenizer(locate(source))
