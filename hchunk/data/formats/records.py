"""JSON Lines, and JSON that holds an array of records."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from hchunk.data.formats.base import DocumentPart, OpenFile
from hchunk.data.streams import BLOCK
from hchunk.errors import HchunkError

# An array, or an object that is spread over lines.
NOT_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{[ \t]*[\r\n])")
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def read_json_lines(given: OpenFile) -> Iterator[DocumentPart]:
    if given.file.card.field:
        yield from read_json(given)
        return
    for number, line in enumerate(given.stream, 1):
        try:
            if not (text := line.decode().removeprefix("\ufeff").rstrip()):
                continue
            record = _DECODER.decode(text)
        except UnicodeDecodeError:
            raise HchunkError(
                f"{given.at('line', number)}: not UTF-8. Name its encoding with data.encoding or --encoding."
            ) from None
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise HchunkError(
                f"{given.at('line', number)}: not valid JSON ({cause}). JSON Lines has one whole object a line."
            ) from None
        if not isinstance(record, dict):
            hint = " For one array of records, set data.format=json." if isinstance(record, list) else ""
            raise HchunkError(f'{given.at("line", number)}: not a JSON object, such as {{"text": "..."}}.{hint}')
        yield given.part(record, "line", number, exact_id=True)


def read_json(given: OpenFile) -> Iterator[DocumentPart]:
    """Read an array of records, or JSON Lines, which many .json files really hold."""
    if not (given.file.card.field or NOT_LINES.match(given.stream.peek())):
        yield from read_json_lines(given)
        return
    for number, value in enumerate(_under_field(given) if given.file.card.field else _JsonValues(given), 1):
        yield given.part(
            value if isinstance(value, dict) else {given.source.field: value}, "record", number, exact_id=True
        )


def _under_field(given: OpenFile) -> Iterator[Any]:
    """Yield the records under the key that a data set's card names."""
    key = given.file.card.field
    for value in _JsonValues(given):
        if not (isinstance(value, dict) and key in value):
            raise HchunkError(f'{given.name}: has no key "{key}", which its card gives as its "field".')
        yield from value[key] if isinstance(value[key], list) else [value[key]]


class _JsonValues:
    """Iterates over a file's top-level values and the items of its top-level arrays, one in memory at a time.

    ijson will not do: it refuses NaN in any field, and its fast parser turns a lone surrogate into "?".
    """

    def __init__(self, given: OpenFile) -> None:
        self.given, self.stream = given, io.TextIOWrapper(given.stream, "utf-8-sig")
        self.text, self.at, self.lines = "", 0, 1

    def __iter__(self) -> Iterator[Any]:
        while self._peek():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    raise self._invalid("Expecting ',' or ']'" if self._peek() else "it ends inside an array", self.at)

    def _more(self) -> bool:
        if block := self.stream.read(max(BLOCK, len(self.text) - self.at)):
            self.lines += self.text.count("\n", 0, self.at)
            self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)

    def _peek(self) -> str:
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._more():
                return self.text[self.at : self.at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self.at += found
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self.at = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut_short and self._more()):
                    raise self._invalid(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error), self.at) from None
            else:
                return value

    def _invalid(self, cause: str, at: int) -> HchunkError:
        line = self.lines + self.text.count("\n", 0, at)
        return HchunkError(f"{self.given.at('line', line)}: not valid JSON ({cause}).")
