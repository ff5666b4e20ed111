"""The prefix space: a space put before a text, so that its first word has the same tokens as any other word.

hchunk adds it whether or not the text starts with a space. The library's `add_prefix_space` adds it only where there is
none, so that "a" and " a" come out alike, and no decoder can tell which it was.
"""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hchunk.tokenizers.spec import MARKER, Spec, applied, has_marker, steps, with_steps

# Blank lines get none, so that a paragraph break stays one token.
_LINE = r"\n(?=[^\r\n])"
_AT_START = {"type": "Prepend", "prepend": " "}
_AT_LINES = {"type": "Replace", "pattern": {"Regex": _LINE}, "content": "\n "}
_UNDO_START = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_UNDO_LINES = {"type": "Replace", "pattern": {"String": "\n "}, "content": "\n"}


@dataclass(frozen=True)
class PrefixSpace:
    """Whether a space is added at the start of a text, and at the start of each later line."""

    start: bool = False
    lines: bool = False

    @classmethod
    def named(cls, name: str) -> "PrefixSpace":
        """Read the setting `prefix_space`."""
        return cls(name != "none", name == "lines")

    @classmethod
    def taken_from(cls, spec: Spec) -> tuple["PrefixSpace", Spec]:
        """Return the prefix space that a tokenizer.json asks for, and that file's spec without it."""
        normalizers = steps(spec, "normalizer")
        start = normalizers[:1] == [_AT_START] or (
            has_marker(spec) and normalizers[:1] == [_AT_START | {"prepend": MARKER}]
        )
        lines = start and normalizers[1:2] == [_AT_LINES]
        return cls(start, lines), with_steps(spec, "normalizer", normalizers[start + lines :])

    def written_into(self, spec: Spec) -> Spec:
        """Write the prefix into a file's spec, so that the stock library adds and removes it too."""
        if not self.start:
            return spec
        spec = with_steps(spec, "normalizer", [_AT_START, *[_AT_LINES] * self.lines, *steps(spec, "normalizer")])
        decoders = steps(spec, "decoder")
        if _UNDO_START in decoders:
            return spec
        return with_steps(spec, "decoder", [*decoders, {"type": "Fuse"}, *[_UNDO_LINES] * self.lines, _UNDO_START])

    def add(self, text: bytes) -> bytes:
        if not (self.start and text):
            return text
        return b" " + (re.sub(_LINE.encode(), b"\n ", text) if self.lines else text)

    def remove(self, text: bytes) -> bytes:
        text = text.replace(b"\n ", b"\n") if self.lines else text
        return text.removeprefix(b" ") if self.start else text

    def after(self, last: bytes, piece: bytes) -> bytes:
        """Return the bytes that a token adds to the text, without any prefix space.

        `last` is the byte before the token in `add`'s result, or empty at the start.
        """
        return self.remove(last + piece)[len(self.remove(last)) :]

    def stems(self, text: bytes) -> dict[bytes, list[int]]:
        """Map each form that `add` can give this text, when a byte follows, to the values of that byte.

        There can be two forms, since a new line gets its space only if it is not blank.
        """
        breaks = list(b"\r\n")
        found = {self.add(text + b"a")[:-1]: [value for value in range(256) if value not in breaks]}
        found.setdefault(self.add(text + b"\n")[:-1], []).extend(breaks)
        return found

    def places(self, text: bytes) -> NDArray[np.int64]:
        """Return the offsets of the prefix spaces in a result of `add`."""
        values = np.frombuffer(text, dtype=np.uint8)
        first = np.append(self.start, (values[:-1] == ord("\n")) & self.lines)[: len(values)]
        return np.flatnonzero(first & (values == ord(" ")))


def without_prefix(spec: Spec) -> Spec:
    """Switch off whatever puts a space before the text, unless it also puts one before each word."""
    normalizers, splitters = steps(spec, "normalizer"), steps(spec, "pre_tokenizer")
    if len(kept := [step for step in normalizers if not _adds_prefix(step)]) < len(normalizers):
        spec = with_steps(spec, "normalizer", kept)
    for place, splitter in enumerate(splitters):
        if splitter.get("add_prefix_space") and not place:
            change: Spec = {"add_prefix_space": False}
        elif splitter.get("prepend_scheme") in (("first",) if place else ("first", "always")):
            change = {"prepend_scheme": "never"}
        else:
            continue
        splitters[place] = splitter | change
        decoders = [step | change if step["type"] == splitter["type"] else step for step in steps(spec, "decoder")]
        spec = with_steps(with_steps(spec, "pre_tokenizer", splitters), "decoder", decoders)
    return spec


def _adds_prefix(normalizer: Spec) -> bool:
    return any(applied("normalizer", normalizer, f"{start}a b") == ["  a b"] for start in (" ", MARKER))


def unconditional(spec: Spec) -> Spec:
    """Replace the library's prefix space by hchunk's, if the spec adds one only at the start of the text."""
    prefix, rest = PrefixSpace.taken_from(spec)
    return spec if (bare := without_prefix(rest)) is rest else PrefixSpace(True, prefix.lines).written_into(bare)
