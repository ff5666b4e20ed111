"""The segmentations that `--against` can name: words, characters, a tokenizer, another model, or a gold file."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path

from hchunk.boundaries.agreement import Reference, tokens_of
from hchunk.boundaries.segmentation import Segmented, segment_texts
from hchunk.config import Reading
from hchunk.data.corpus.documents import read_sources
from hchunk.data.corpus.windows import character_starts
from hchunk.data.formats.base import DocumentPart, to_bytes
from hchunk.errors import HchunkError
from hchunk.integrations import hub
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.folder import ModelFolder
from hchunk.support.hub import Repository
from hchunk.support.text import decoded
from hchunk.support.warnings import collecting
from hchunk.tokenizers.sources import local_model, names_file, open_tokenizer

SEGMENTS = "segments"
_WORD = re.compile(r"\S+")
_CHOICES = (
    "--against takes words, characters, bpe, a tokenizer, a model folder, "
    f'or a JSON Lines or Parquet file whose records have a text and its "{SEGMENTS}".'
)


def open_reference(name: str, model: LanguageModel, precision: str, reading: Reading, shift: int | None) -> Reference:
    """Return the reference that `name` stands for. "bpe" is the tokenizer in the folder of `model`.

    Unless `shift` is 0, tokens and another model's chunks are in whole characters, as the model's own are.
    """
    if builtin := {"words": _words, "characters": _characters}.get(name):
        return builtin
    if name == "bpe":
        return tokens_of(model.bpe, model, shift)
    if folder := _model_folder(name):
        other = ModelFolder(folder).load(model.device)
        if other.arm.tokenizer:
            return tokens_of(other.bpe, model, shift)
        return lambda ours: next(segment_texts(other, [ours.document.text], precision, None if shift else shift))
    path = Path(name).expanduser()
    if path.is_file() and not names_file(name):
        return Gold(str(path), reading)
    try:
        tokenizer = open_tokenizer(name)
    except HchunkError as error:
        raise HchunkError(f"{error} {_CHOICES}") from error
    tokenizer.name = f"{name}: its tokens cannot be placed in the text. It"
    return tokens_of(tokenizer, model, shift)


def _words(ours: Segmented) -> Segmented:
    first_characters = [word.start() for word in _WORD.finditer(decoded(ours.document.text))]
    return ours.with_starts(ours.characters[first_characters].tolist())


def _characters(ours: Segmented) -> Segmented:
    return ours.with_starts(ours.characters.tolist())


def _model_folder(name: str) -> Path | None:
    """Return the folder if `name` is an hchunk model. Any other repository on the Hub stands for its tokenizer."""
    if not (repository := Repository.named(name)) or "/" not in repository.name:
        return local_model(name)
    is_ours = bool(repository.folder) and not names_file(repository.folder)  # It names one of a run's models.
    with suppress(HchunkError):
        is_ours = is_ours or bool(local_model(str(repository.fetch(["config.json"]))))
    return hub.model_folder(name) if is_ours else None


class Gold:
    """A file of gold segmentations, held in memory. A document's segmentation is looked up by its text."""

    def __init__(self, path: str, reading: Reading) -> None:
        self.path, self.may_be_cut, by_text = path, bool(reading.max_bytes), defaultdict(list)
        # Every format can read one more field beside the text, as the record's group.
        how = Reading(field=reading.field, encoding=reading.encoding, group=SEGMENTS)
        with collecting():  # Warnings about that group would mean nothing to the user.
            records = list(read_sources([path], how))
        for number, record in enumerate(records, 1):
            by_text[record.text].append(list(_gold_starts(record, f"{path}, record {number}")))
        # Records with the same text take turns.
        self.starts = {text: cycle(segmentations) for text, segmentations in by_text.items()}

    def __call__(self, ours: Segmented) -> Segmented:
        whole = text = ours.document.text
        if self.may_be_cut and text not in self.starts:  # `max_bytes` cuts a source's last document short.
            whole = next((known for known in self.starts if known.startswith(text)), text)
        if whole not in self.starts:
            raise HchunkError(
                f'{self.path}: has no record with the text of "{ours.document.id}". '
                "Leave out PATH, to score the file's own texts."
            )
        return ours.with_starts([at for at in next(self.starts[whole]) if at < len(text)])


def _gold_starts(record: DocumentPart, place: str) -> Iterator[int]:
    """Yield the byte offset of each of a record's segments. They may leave out the whitespace between them."""
    try:
        segments = json.loads(record.group or "")
    except (ValueError, RecursionError):
        segments = None
    if not (isinstance(segments, list) and all(isinstance(piece, str) for piece in segments)):
        raise HchunkError(f'{place}: has no "{SEGMENTS}" that are a list of strings. {_CHOICES}')
    text, offsets, at = decoded(record.text), character_starts(record.text), 0
    for piece in (decoded(to_bytes(piece)) for piece in segments if piece):
        while not text.startswith(piece, at) and text[at : at + 1].isspace():
            at += 1
        if not text.startswith(piece, at):
            raise HchunkError(f'{place}: the segment "{piece[:40]}" is not next in the text, "{text[at : at + 40]}".')
        yield int(offsets[at])
        at += len(piece)
    if text[at:].strip():
        raise HchunkError(f'{place}: the segments end before the text does, at "{text[at : at + 40]}".')
