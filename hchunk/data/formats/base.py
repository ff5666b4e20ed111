"""What the readers of all formats share: their input and output, and finding a record's text, id and group."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from hchunk.config.data import Reading, Source
from hchunk.data.stats import ReadStats
from hchunk.data.streams import SourceFile, Stream
from hchunk.errors import HchunkError
from hchunk.support.progress import Advance

NO_GROUP = "(none)"
MISSING: Any = object()  # the value of a field that a record lacks
# The fields that may hold a conversation, in a record that has no "text".
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
BETWEEN_TURNS = "\n\n"
_CONTENT = ("content", "value", "text")


class DocumentPart(NamedTuple):
    """A document, or a part of one, so that a long document need not fit in memory."""

    id: str | int
    text: bytes
    group: str | None
    continues: bool = False  # whether it belongs to the same document as the part before


def to_bytes(text: str) -> bytes:
    """Encode text as UTF-8. A lone surrogate, such as half an emoji in scraped JSON, becomes its three bytes."""
    return text.encode("utf-8", "surrogatepass")


def matching_field(name: str, fields: Iterable[str]) -> str | None:
    """Return the field called `name`, or else one that differs only in letter case or in spaces around it."""
    fields = list(fields)
    for same in (str, str.lower, lambda field: field.strip().lower()):
        wanted = same(name)
        for field in fields:
            if same(field) == wanted:
                return field
    return None


def look_up(record: Any, name: str) -> Any:
    """Return a record's field, or MISSING. A dot in `name` goes into a nested record, unless a field has that name."""
    if not isinstance(record, dict):
        return MISSING
    if name in record:
        return record[name]
    if (field := matching_field(name, record)) is not None:
        return record[field]
    outer, dot, inner = name.partition(".")
    return look_up(look_up(record, outer), inner) if dot else MISSING


def text_of(record: dict[str, Any], how: Reading) -> tuple[Any, bool]:
    """Return the value that holds a record's text, and whether it was joined from a conversation."""
    value = look_up(record, how.field)
    if isinstance(value, str | bytes | None) and how.field not in CONVERSATION_FIELDS:
        return value, False
    others = CONVERSATION_FIELDS if value is MISSING and how.field == "text" else ()
    for turns in (value, *(look_up(record, name) for name in others)):
        if (text := conversation_text(turns)) is not None:
            return text, True
    return value, False


@dataclass(frozen=True)
class OpenFile:
    """The input of a format's reader: a stream of plain bytes, with its file and its source's settings."""

    stream: Stream
    seekable: IO[bytes] | None  # the same bytes, where they can be read in any order
    file: SourceFile
    source: Source
    stats: ReadStats
    advance: Advance  # reports the bytes that are not read through `stream`
    lines_before: Callable[[], int]  # counts the file's lines before the stream's start
    wants_ids: bool

    @property
    def name(self) -> str:
        return self.file.name

    def at(self, unit: str, number: int) -> str:
        """Name a place in the file for a message, such as "a.jsonl, line 3"."""
        return f"{self.name}, {unit} {number + self.lines_before()}"

    def no_field(self, place: str, fields: Iterable[str]) -> HchunkError:
        found = ", ".join(fields) or "none"
        found = found if len(found) < 1000 else f"{found[:1000]}..."
        return HchunkError(f'{place}: no field "{self.source.field}" (it has: {found}). Set data.field or --field.')

    def part(self, record: dict[str, Any], unit: str, number: int, *, exact_id: bool = False) -> DocumentPart:
        """Turn a record into a document. With `exact_id`, only a field spelt "id" gives the document's id."""
        text, is_conversation = text_of(record, self.source)
        if is_conversation:
            self.stats.add("conversations")
        if text is MISSING:
            raise self.no_field(self.at(unit, number), record)
        if isinstance(text, str):
            text = to_bytes(text)
        elif not isinstance(text, bytes | None):
            raise HchunkError(
                f'{self.at(unit, number)}: the field "{self.source.field}" holds a value of type '
                f"{type(text).__name__}, not a string."
            )
        own = None if not self.wants_ids else record.get("id") if exact_id else look_up(record, "id")
        name = self.file.path if own is None or own is MISSING else own if isinstance(own, int) else as_label(own)
        group = self.group(look_up(record, self.source.group), record) if self.source.group and text else None
        return DocumentPart(name, text or b"", group)

    def group(self, value: Any, fields: Iterable[str] = ()) -> str | None:
        """Name and count one document's group. The groups "file" and "folder" need no field of that name."""
        if not self.source.group:
            return None
        if value is MISSING and self.source.group in ("file", "folder"):
            folder, slash, _ = self.file.relative.partition("/")
            below = self.file.relative if self.source.group == "file" else folder if slash else ""
            value = "/".join(filter(None, (self.file.origin, below))) or "."
        if value is not MISSING:
            self.stats.add("grouped")
        if value is MISSING or value is None or value == "":
            first = not self.stats["ungrouped"]
            self.stats.add("ungrouped", first and f"in {self.name} (it has: {', '.join(fields) or 'no fields'})")
            return NO_GROUP
        return as_label(value)


def as_label(value: Any) -> str:
    """Turn any field's value into a string, for use as an id or a group's name."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return json.dumps(value, default=str) if isinstance(value, dict | list | float | bool) else str(value)


def conversation_text(turns: Any) -> str | None:
    """Join the contents of a chat's turns, or return None if `turns` is not a list of turns or the JSON of one.

    The roles are left out, since every chat template writes them differently.
    """
    if isinstance(turns, str | bytes):
        with suppress(ValueError, RecursionError):
            turns = json.loads(turns)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None
    if turns and not any(key in turn for turn in turns for key in _CONTENT):
        return None
    said = [_content(next((turn[key] for key in _CONTENT if turn.get(key) is not None), "")) for turn in turns]
    return None if None in said else BETWEEN_TURNS.join(filter(None, said))


def _content(content: Any) -> str | None:
    """Return the text of a turn's content, which is a string or a list of parts. Images and tool calls have none."""
    if isinstance(content, list):
        texts = [part.get("text") or "" if isinstance(part, dict) else part for part in content]
        return "".join(texts) if all(isinstance(text, str) for text in texts) else None
    return content if isinstance(content, str) else None
